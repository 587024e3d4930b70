"""What a store and its clients have done: in all, and over the last few seconds."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from kvlift.tiers.tier import Operation

RECENT_SECONDS = 10
MAX_NAMES = 256


class Activity:
    """Sums by name and label, as `MetricsRecorder.take_news` has them. For the store's thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._started = clock, clock()
        self.totals: dict[str, float] = defaultdict(float)
        self._seconds: deque[tuple[int, dict[str, float]]] = deque(maxlen=RECENT_SECONDS + 1)

    @property
    def age(self) -> float:
        return self._clock() - self._started

    def add(self, amounts: Mapping[str, float]) -> None:
        second = int(self.age)
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append((second, defaultdict(float)))
        for name, amount in amounts.items():
            if name in self.totals or len(self.totals) < MAX_NAMES:
                self.totals[name] += amount
                self._seconds[-1][1][name] += amount

    def recent(self) -> tuple[dict[str, float], float]:
        """The sums, and the seconds that they cover."""
        age = self.age
        first, sums = max(0, int(age) - RECENT_SECONDS), defaultdict[str, float](float)
        for amounts in (amounts for second, amounts in self._seconds if second >= first):
            for name, amount in amounts.items():
                sums[name] += amount
        return sums, age - first

    def timed(self, operation: Operation, label: str, size: int) -> Operation:
        """The same operation, counted as a transfer if it succeeds. Its time in the queue is left out."""
        seconds = 0.0

        def run() -> None:
            nonlocal seconds
            started = self._clock()
            operation.run()
            seconds = self._clock() - started

        def end(ok: bool) -> None:
            operation.end(ok)
            if ok:
                self.add({f"transfers {label}": 1, f"transfer_seconds {label}": seconds, f"moved_bytes {label}": size})

        return Operation(run, end)
