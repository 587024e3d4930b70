"""When chunks of each kind come back, whether or not they were still stored.

The unit is a *run*: neighbours in a prefix that were last used together, and are of one kind. A run counts as one
observation whatever its length, since its chunks share one fate. Those still waiting count too, as time at risk.
"""

from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from kvlift.eviction.kinds import Kind

AGES = (0, *sorted({round(2 ** (n / 2)) for n in range(2, 57)}))
"""Where each band of ages starts. The last has no end."""

_Run = tuple[int, int, int, int]
"""Its last use, its id, its kind's number and its first size."""


class Evidence(NamedTuple):
    returns: list[float]
    """By band of age."""
    exposure: list[float]
    """By band of age: the runs that waited, times how long."""
    chunks: float
    """That came to be of this kind."""


class _Account:
    def __init__(self) -> None:
        self.returns, self.waiting = [0.0] * len(AGES), [0.0] * len(AGES)
        # The times of leaving a band less those of entering, so that no clock has to tick for each run.
        self.balance = [0.0] * len(AGES)
        self.chunks = 0.0


class Returns:
    def __init__(self) -> None:
        self.now = 0
        self.waiting: dict[int, int] = {}
        """By run, the chunks that have neither come back nor been forgotten."""
        self._runs: dict[int, _Run] = {}
        self._numbers: dict[Kind, int] = {}
        self._accounts: list[_Account] = []
        # Runs that have ended stay until they would move on. The last band is never left, so it keeps none.
        self._bands: list[deque[_Run]] = [*(deque() for _ in AGES[1:]), deque(maxlen=0)]

    @property
    def kinds(self) -> list[Kind]:
        return [*self._numbers]

    def tick(self) -> None:
        self.now = now = self.now + 1
        waiting, accounts = self.waiting, self._accounts
        for band, (younger, age) in enumerate(zip(self._bands, AGES[1 : bisect_right(AGES, now)], strict=False)):
            while younger and younger[0][0] + age <= now:
                _, run, number, size = entry = younger.popleft()
                if run in waiting:
                    account, runs = accounts[number], waiting[run] / size
                    account.waiting[band] -= runs
                    account.waiting[band + 1] += runs
                    account.balance[band] += runs * now
                    account.balance[band + 1] -= runs * now
                    self._bands[band + 1].append(entry)

    def start(self, run: int, kind: Kind, chunks: int) -> None:
        if (number := self._numbers.setdefault(kind, len(self._numbers))) == len(self._accounts):
            self._accounts.append(_Account())
        self._runs[run], self.waiting[run] = (self.now, run, number, chunks), chunks
        self._bands[0].append(self._runs[run])
        self._enter(account := self._accounts[number], 0, 1)
        account.chunks += chunks

    def end(self, run: int, chunks: int, returned: bool) -> None:
        """So many of a run's chunks are waited for no longer."""
        used, _, number, size = self._runs[run]
        band, account = bisect_right(AGES, self.now - used) - 1, self._accounts[number]
        self._enter(account, band, -chunks / size)
        account.returns[band] += returned * chunks / size
        self.waiting[run] -= chunks
        if not self.waiting[run]:
            del self.waiting[run], self._runs[run]

    def read(self, kind: Kind, bands: int, fade: float) -> Evidence:
        """What is known of the first `bands`. From now on it weighs only `fade` times as much."""
        account, now = self._accounts[self._numbers[kind]], self.now
        waited = [own * now for own in account.waiting[:bands]]
        exposure = [max(0.0, past + own) for past, own in zip(account.balance, waited, strict=False)]
        evidence = Evidence(account.returns[:bands], exposure, account.chunks)
        account.returns[:bands] = [fade * own for own in evidence.returns]
        account.balance[:bands] = [fade * past - own for past, own in zip(exposure, waited, strict=True)]
        account.chunks *= fade
        return evidence

    def _enter(self, account: _Account, band: int, runs: float) -> None:
        account.waiting[band] += runs
        account.balance[band] -= runs * self.now
