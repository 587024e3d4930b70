"""The index's entries, and the two kinds of hold on them: a client's lease and the store's own pin."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvlift.core.places import PAGE, PLACE
from kvlift.tiers.arena import Run
from kvlift.tiers.tier import Chunk

# An entry is plain bytes, which the garbage collector doesn't track: the place, then a `Chunk`.
RUN, TOTALS = struct.Struct("<II"), struct.Struct("<IQd")


@dataclass(eq=False)
class Hold:
    """The store's side of a lease."""

    keys: list[bytes] = field(default_factory=list)
    entries: list[bytes] = field(default_factory=list)
    reserved: list[tuple[bytes, bytes]] = field(default_factory=list)
    after_pages: int = 0
    """Of the prefix, before `keys`."""
    _committed_pages: int = 0
    _untended: int = 0
    sizes: list[int] = field(default_factory=list)
    """In bytes, of the chunks that are `reserved`."""
    prefetched_keys: list[bytes] = field(default_factory=list)
    """Those that were leased while they still counted for the lower tier that they came from."""

    def slack(self) -> Iterator[range]:
        """The arena's bytes between the end of each reserved chunk and that of its last page."""
        for (_, entry), size in zip(self.reserved, self.sizes, strict=True):
            end = PAGE * sum(runs_of(entry)[-1])
            yield range(end - -size % PAGE, end)

    def take_part(self) -> "Hold":
        """For a commit that goes on. It names the whole prefix only now and then, or a long save would be quadratic."""
        self._untended += len(self.reserved)
        if self.entries or 16 * self._untended >= len(self.keys):
            part, self._untended = Hold(self.keys, self.entries, self.reserved), 0
        else:
            part = Hold([key for key, _ in self.reserved], [], self.reserved, self._committed_pages)
        self._committed_pages += sum(pages_of(entry) for _, entry in self.reserved)
        self.entries, self.reserved, self.sizes = [], [], []
        return part


@dataclass(eq=False)
class Pin:
    key: bytes
    entry: bytes

    def __post_init__(self) -> None:
        self.chunk, self.runs = chunk_of(self.entry), runs_of(self.entry)


def runs_of(entry: bytes) -> list[Run]:
    return [run for run in RUN.iter_unpack(entry[: PLACE.size]) if run[1]]


def pages_of(entry: bytes) -> int:
    return int(TOTALS.unpack_from(entry, PLACE.size)[0])


def chunk_of(entry: bytes) -> Chunk:
    return Chunk(*TOTALS.unpack_from(entry, PLACE.size))
