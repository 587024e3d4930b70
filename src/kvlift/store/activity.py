"""What a store and its clients have done: in all, and over the last few seconds."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from kvlift.tiers.tier import TierOperation

RECENT_SECONDS = 10
MAX_NAMES = 256
"""Clients name their counters, so the number of names is bounded."""


class ActivityCounters:
    """Sums by name and label, as in "transfers disk_read". Only the store's thread may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.totals: dict[str, float] = defaultdict(float)
        self._clock = clock
        self._started_at = clock()
        self._by_second: deque[tuple[int, dict[str, float]]] = deque(maxlen=RECENT_SECONDS + 1)

    @property
    def age(self) -> float:
        return self._clock() - self._started_at

    def add(self, amounts: Mapping[str, float]) -> None:
        second = int(self.age)
        if not self._by_second or self._by_second[-1][0] != second:
            self._by_second.append((second, defaultdict(float)))
        _, this_second = self._by_second[-1]
        for name, amount in amounts.items():
            if name in self.totals or len(self.totals) < MAX_NAMES:
                self.totals[name] += amount
                this_second[name] += amount

    def recent(self) -> tuple[dict[str, float], float]:
        """The sums over about `RECENT_SECONDS`, and the seconds that they cover."""
        age = self.age
        first_second = max(0, int(age) - RECENT_SECONDS)
        sums: dict[str, float] = defaultdict(float)
        for second, amounts in self._by_second:
            if second < first_second:
                continue
            for name, amount in amounts.items():
                sums[name] += amount
        return sums, age - first_second

    def timed(self, operation: TierOperation, label: str, num_bytes: int) -> TierOperation:
        """The same operation, counted as a transfer if it succeeds. Its time in the queue is left out."""
        seconds = 0.0

        def run() -> None:
            nonlocal seconds
            started_at = self._clock()
            operation.run()
            seconds = self._clock() - started_at

        def end(succeeded: bool) -> None:
            operation.end(succeeded)
            if succeeded:
                self.add(
                    {f"transfers {label}": 1, f"transfer_seconds {label}": seconds, f"moved_bytes {label}": num_bytes}
                )

        return TierOperation(run, end)
