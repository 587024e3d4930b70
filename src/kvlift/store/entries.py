"""The index's entries, and the two ways to hold them: a client's lease and the store's own pin.

An entry is plain bytes, which the garbage collector doesn't track: the chunk's packed `Place`, then its `ChunkInfo`.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvlift.core.places import PAGE, PLACE
from kvlift.core.tenants import TENANT_BYTES
from kvlift.tiers.allocator import Run
from kvlift.tiers.tier import ChunkInfo

RUN = struct.Struct("<II")
CHUNK_INFO = struct.Struct(f"<IQd{TENANT_BYTES}s")
_NUM_PAGES = struct.Struct("<I")
_NO_FURTHER_RUNS = bytes(PLACE.size - RUN.size)
WHOLE_PREFIX_RATIO = 16
"""A save in parts commits its whole prefix again each time that a sixteenth of its keys are new.

That keeps its head from eviction, at about 17 visits a chunk however long the prefix gets.
"""

IsErased = Callable[[bytes, bytes], bool]
"""Whether an erasure covers the chunk with this key and tenant."""


@dataclass(eq=False)
class StoreLease:
    """The store's side of a lease."""

    keys: list[bytes] = field(default_factory=list)
    """All that the client has named, stored or not, in the order of the prefix."""
    entries: list[bytes] = field(default_factory=list)
    """Those of the stored chunks that it holds."""
    reserved: list[tuple[bytes, bytes]] = field(default_factory=list)
    """The key and the entry of each chunk that the client is writing."""
    reserved_sizes: list[int] = field(default_factory=list)
    """In bytes."""
    cancelled: set[bytes] = field(default_factory=set)
    """The entries of those reserved chunks that have been erased before their commit."""
    second_saves: set[bytes] = field(default_factory=set)
    """The keys of those reserved chunks that an engine saves again before it evicts them."""
    pages_before: int = 0
    """The pages of the prefix that come before `keys`."""
    prefetched_keys: list[bytes] = field(default_factory=list)
    """Those that were leased while they still counted for the lower tier that they came from."""
    _committed_pages: int = 0
    _chunks_since_whole_prefix: int = 0

    def forget_keys_from(self, index: int) -> None:
        """Act as if the client had never named these. Their chunks stay held until the lease ends."""
        del self.keys[index:]
        named_keys = set(self.keys)
        self.prefetched_keys = [key for key in self.prefetched_keys if key in named_keys]

    def padding(self) -> Iterator[slice]:
        """The arena's bytes between the end of each reserved chunk and that of its last page."""
        for (_, entry), size in zip(self.reserved, self.reserved_sizes, strict=True):
            first_page, num_pages = runs_of(entry)[-1]
            end = PAGE * (first_page + num_pages)
            num_bytes = -size % PAGE
            yield slice(end - num_bytes, end)

    def take_part(self) -> "StoreLease":
        """Move all that this lease holds to a new one, for a commit after which the save goes on.

        The part names the whole prefix only now and then, or a long save would take quadratic time.
        """
        self._chunks_since_whole_prefix += len(self.reserved)
        if self.entries or WHOLE_PREFIX_RATIO * self._chunks_since_whole_prefix >= len(self.keys):
            part = StoreLease(self.keys, self.entries, self.reserved)
            self._chunks_since_whole_prefix = 0
        else:
            new_keys = [key for key, _ in self.reserved]
            part = StoreLease(new_keys, [], self.reserved, pages_before=self._committed_pages)
        part.cancelled = self.cancelled
        self._committed_pages += sum(pages_of(entry) for _, entry in self.reserved)
        self.entries = []
        self.reserved = []
        self.reserved_sizes = []
        self.cancelled = set()
        return part


class ChunkPin:
    """Keeps a chunk's pages from reuse while a lower tier reads or writes them."""

    def __init__(self, key: bytes, entry: bytes) -> None:
        self.key = key
        self.entry = entry
        self.chunk = chunk_of(entry)
        self.runs = runs_of(entry)


def entry_of(runs: list[Run], chunk: ChunkInfo) -> bytes:
    place = b"".join([RUN.pack(*run) for run in runs]).ljust(PLACE.size, b"\0")
    return place + CHUNK_INFO.pack(*chunk)


def split_runs(runs: list[Run], num_pages: int) -> tuple[list[Run], list[Run]]:
    """The first so many pages, and the rest."""
    front = []
    rest = []
    for start, size in runs:
        front_pages = min(size, num_pages)
        num_pages -= front_pages
        if front_pages:
            front.append((start, front_pages))
        if front_pages < size:
            rest.append((start + front_pages, size - front_pages))
    return front, rest


def runs_of(entry: bytes) -> list[Run]:
    # A place is padded with runs of no pages. Most have one run.
    if entry.startswith(_NO_FURTHER_RUNS, RUN.size):
        return [RUN.unpack_from(entry)]
    return [run for run in RUN.iter_unpack(entry[: PLACE.size]) if run[1]]


def pages_of(entry: bytes) -> int:
    num_pages: int = _NUM_PAGES.unpack_from(entry, PLACE.size)[0]
    return num_pages


def chunk_of(entry: bytes) -> ChunkInfo:
    return ChunkInfo(*CHUNK_INFO.unpack_from(entry, PLACE.size))
