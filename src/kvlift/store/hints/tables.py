"""What the tables of hints share. They keep a prefix as one string of bytes, and count their own size."""

from collections import OrderedDict
from collections.abc import Iterable
from math import inf

from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import PAGE
from kvlift.units import KIB, MIB

ENTRY_BYTES = 512
"""About what a table's entry takes besides its keys."""
MIN_TABLE_BYTES = 256 * KIB
MAX_CUTOFFS = 1 << 16
MIN_CUTOFFS = 1 << 10
"""Between these limits there is one for each page of the arena."""


def max_table_bytes(capacity_pages: int) -> int:
    """The size of a table of prefixes, for an arena of so many pages.

    It is a thousandth of a large arena. A smaller one gets 4 MiB, as far as that is only a sixteenth of it.
    """
    arena_bytes = PAGE * capacity_pages
    return max(arena_bytes // 1024, min(4 * MIB, arena_bytes // 16), MIN_TABLE_BYTES)


def unpack_keys(packed: bytes) -> list[bytes]:
    return [packed[start : start + KEY_BYTES] for start in range(0, len(packed), KEY_BYTES)]


class Cutoffs:
    """For each recent name or key, a time. Requests that began before it have been overtaken by a hint."""

    def __init__(self, capacity_pages: int) -> None:
        self.latest = -inf
        self._max_names = min(MAX_CUTOFFS, max(MIN_CUTOFFS, capacity_pages))
        self._times: OrderedDict[bytes, float] = OrderedDict()
        self._latest_forgotten = -inf

    def __len__(self) -> int:
        return len(self._times)

    def add(self, names: Iterable[bytes], time: float) -> None:
        self.latest = max(self.latest, time)
        for name in names:
            self._times[name] = max(time, self._times.pop(name, -inf))
        while len(self._times) > self._max_names:
            _, forgotten = self._times.popitem(last=False)
            self._latest_forgotten = max(self._latest_forgotten, forgotten)

    def is_overtaken(self, name: bytes, started_at: float) -> bool:
        return started_at < self._times.get(name, -inf)

    def may_be_overtaken(self, name: bytes, started_at: float) -> bool:
        """Also true if any cutoff has been forgotten that came after the request began."""
        return started_at < self._latest_forgotten or self.is_overtaken(name, started_at)
