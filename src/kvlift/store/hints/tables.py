"""What the tables of hints share. They keep a prefix as one string of bytes, and count their own size."""

from collections import OrderedDict
from collections.abc import Iterable
from math import inf

from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import PAGE
from kvlift.units import MIB

ENTRY_BYTES = 512
"""About what a table's entry takes besides its keys."""
MAX_CUTOFFS = 1 << 16


def max_table_bytes(capacity_pages: int) -> int:
    """The size of a table of prefixes, for an arena of so many pages."""
    return max(4 * MIB, PAGE * capacity_pages // 1024)


def unpack_keys(packed: bytes) -> list[bytes]:
    return [packed[start : start + KEY_BYTES] for start in range(0, len(packed), KEY_BYTES)]


class Cutoffs:
    """For each recent name or key, a time. Requests that began before it have been overtaken by a hint."""

    def __init__(self) -> None:
        self.latest = -inf
        self._times: OrderedDict[bytes, float] = OrderedDict()
        self._latest_forgotten = -inf

    def __len__(self) -> int:
        return len(self._times)

    def add(self, names: Iterable[bytes], time: float) -> None:
        self.latest = max(self.latest, time)
        for name in names:
            self._times[name] = max(time, self._times.pop(name, -inf))
        while len(self._times) > MAX_CUTOFFS:
            _, forgotten = self._times.popitem(last=False)
            self._latest_forgotten = max(self._latest_forgotten, forgotten)

    def is_overtaken(self, name: bytes, started_at: float) -> bool:
        return started_at < self._times.get(name, -inf)

    def may_be_overtaken(self, name: bytes, started_at: float) -> bool:
        """Also true if any cutoff has been forgotten that came after the request began."""
        return started_at < self._latest_forgotten or self.is_overtaken(name, started_at)
