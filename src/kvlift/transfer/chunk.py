"""The stored form of a chunk: a header, then one segment a layer. `docs/format.md` specifies it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import PAGE, Place
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.transfer import codec
from kvlift.transfer.codec import SPARE, WORD, Code
from kvlift.transfer.places import room
from kvlift.units import GIB, MIB, format_size

MAGIC = b"KVLC"
VERSION = 1
ALIGN = 128
MAX_SEGMENT = 32 * MIB
MAX_CHUNK = GIB

FRONT = struct.Struct(f"<4sHHII16x{KEY_BYTES}s")
"""Magic, version, codec, layers, size, room for a lower tier's checksum, key."""
ENTRY = struct.Struct("<IIIIHH20s")
"""For each layer: offset, heads, rows, width, item size, tile rows, dtype."""


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Segment:
    """One layer's part of a chunk."""

    dtype: str
    itemsize: int
    heads: int
    rows: int
    width: int
    opaque: str

    @property
    def channels(self) -> int:
        return self.heads * self.width

    @property
    def raw_bytes(self) -> int:
        return self.rows * self.channels * self.itemsize

    @cached_property
    def code(self) -> Code | None:
        """How a packed chunk stores it; None for raw even there."""
        code = codec.choose(self.dtype, self.rows, self.channels)
        # Even the worst case must be a segment that a mover can take.
        fits = code and code.tiles(self.rows, self.channels) * (code.most_bytes + WORD) < MAX_SEGMENT - ALIGN
        return code if fits else None

    @property
    def tiles(self) -> int:
        return self.code.tiles(self.rows, self.channels) if self.code else 0

    @property
    def directory_bytes(self) -> int:
        return round_up(4 * self.tiles, WORD)

    def length(self, packed: bool, tile_bytes: int) -> int:
        """With tiles of `tile_bytes` in all."""
        return self.directory_bytes + tile_bytes + SPARE if packed and self.code else self.raw_bytes

    def least(self, packed: bool) -> int:
        return round_up(self.length(packed, self.tiles * self.code.fixed_bytes if self.code else 0), ALIGN)

    def most(self, packed: bool) -> int:
        return round_up(self.length(packed, self.tiles * self.code.most_bytes if self.code else 0), ALIGN)


class StoredChunk(NamedTuple):
    place: Place
    size: int
    packed: bool


class ChunkFormat:
    """What all chunks of one group have in common."""

    def __init__(self, group: Group, chunk_tokens: int) -> None:
        self.tokens = chunk_tokens
        self.segments = segments = self.segments_of(group, chunk_tokens)
        self.kv_bytes = sum(segment.raw_bytes for segment in segments)
        largest = max(segment.raw_bytes for segment in segments)
        if self.kv_bytes > MAX_CHUNK or largest > MAX_SEGMENT:
            raise LayoutError(
                f"a chunk would take {format_size(self.kv_bytes)}, and {format_size(largest)} for one layer; the "
                f"limits are {format_size(MAX_CHUNK)} and {format_size(MAX_SEGMENT)}: lower chunk_tokens"
            )
        self.first_tile = [0, *accumulate(segment.tiles for segment in segments)]
        self.tiles = self.first_tile[-1]
        self.header_bytes = round_up(FRONT.size + ENTRY.size * len(segments), ALIGN)
        self.longest = [max(segment.most(False), segment.most(True)) for segment in segments]
        """The most that each segment can take."""

        *raw_offsets, self.raw_size = accumulate((s.least(False) for s in segments), initial=self.header_bytes)
        self.least_size = self.raw_size, self.header_bytes + sum(segment.least(True) for segment in segments)
        self.raw_entries = self._entries(raw_offsets, packed=False)
        self.packed_entries = np.frombuffer(self._entries(raw_offsets, packed=True), "<u4")
        self._offsets = struct.Struct(f"<{FRONT.size}x" + f"I{ENTRY.size - 4}x" * len(segments))
        self.overheads = np.array([segment.length(True, 0) for segment in segments], np.int32)
        self.directories = np.array([segment.directory_bytes for segment in segments], np.int32)
        self.tile_counts = np.diff(self.first_tile)
        self.coded = np.flatnonzero(self.tile_counts)
        self.first_coded_tiles = np.array(self.first_tile)[self.coded]

    @staticmethod
    def segments_of(group: Group, chunk_tokens: int) -> tuple[Segment, ...]:
        pages = 1 if group.state else chunk_tokens // group.block_size
        return tuple(Segment(x.dtype, x.itemsize, x.heads, pages * x.rows, x.width, x.opaque) for x in group._layers)

    def inspect(self, arena: memoryview, place: Place, key: bytes) -> StoredChunk | None:
        """The chunk at `place`, if it is the one named. It is then safe to decode, whatever else it holds."""
        magic, version, kind, layers, size, found = FRONT.unpack_from(arena, PAGE * place[0])
        if (found, magic, version, layers) != (key, MAGIC, VERSION, len(self.segments)) or kind > 1 or size % ALIGN:
            return None
        fits = self.least_size[kind] <= size <= self.raw_size and size <= room(place)
        return StoredChunk(place, size, kind == 1) if fits else None

    def offsets(self, header: bytes | memoryview) -> tuple[int, ...]:
        """Where the header says that each segment starts. Readers keep these within the chunk."""
        return self._offsets.unpack_from(header)

    def _entries(self, offsets: Sequence[int], packed: bool) -> bytes:
        entries = (
            ENTRY.pack(
                at, s.heads, s.rows, s.width, s.itemsize, s.code.rows if packed and s.code else 0, s.dtype.encode()
            )
            for at, s in zip(offsets, self.segments, strict=True)
        )
        return b"".join(entries).ljust(self.header_bytes - FRONT.size, b"\0")
