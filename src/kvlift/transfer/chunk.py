"""The stored form of a chunk: a header, then one *segment* for each layer. `docs/format.md` specifies it.

A chunk is *raw*, with its values as they are, or *packed* by the lossless codec. A packed segment is a directory of
offsets, and then the *tiles* that the codec has cut the layer into.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import PAGE, Place
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.transfer.codec import SPARE_BYTES, WORD_BYTES, Codec, choose_codec
from kvlift.transfer.fp8_codec import Fp8Codec
from kvlift.transfer.places import capacity
from kvlift.units import GIB, MIB, format_size

MAGIC = b"KVLC"
VERSION = 1
ALIGN = 128
"""The header and each segment are padded to a multiple of this many bytes."""
MAX_SEGMENT = 32 * MIB
MAX_CHUNK = GIB

_FORMAT_ID = struct.Struct("<4sHHI")
"""Magic, version, codec id, layers. A group's chunks have one value of these for each codec id."""
_CHUNK_FIELDS = f"I16x{KEY_BYTES}s"
"""Size, a lower tier's checksum, key."""
FRONT = struct.Struct(_FORMAT_ID.format + _CHUNK_FIELDS)
"""The start of a header."""
_FRONT_TO_CHECK = struct.Struct(f"<{_FORMAT_ID.size}s{_CHUNK_FIELDS}")
"""`FRONT` with the format id as one field, which is quicker to compare."""
ENTRY = struct.Struct("<IIIIHH20s")
"""The rest of a header, once for each layer: offset, heads, rows, width, item size, tile rows, dtype."""


class Packing(IntEnum):
    """How a chunk is stored. A save makes only the first two, so it says which with a bool."""

    RAW = 0
    PACKED = 1
    FORMER = 2
    """Packed by an earlier release, which had no `Fp8Codec`, in a group where this release uses it."""


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


@dataclass(frozen=True)
class Segment:
    """One layer's part of a chunk.

    The fields are hashed into keys in this order, and `kvlift stats` shows their names.
    """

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
    def codec(self) -> Codec | None:
        """How a chunk that is packed now stores this segment. None means that it stays raw even there."""
        if self.former_codec and self.dtype == "float8_e4m3fn":
            return Fp8Codec()
        return self.former_codec

    @cached_property
    def former_codec(self) -> Codec | None:
        """How a chunk of codec id 1 stores this segment."""
        codec = choose_codec(self.dtype, self.rows, self.channels)
        if codec is None:
            return None
        # Even the worst case must be a segment that a mover can take.
        num_tiles = codec.count_tiles(self.rows, self.channels)
        if codec.max_bytes(self.rows, self.channels) + num_tiles * WORD_BYTES >= MAX_SEGMENT - ALIGN:
            return None
        return codec

    def codec_in(self, packing: int) -> Codec | None:
        """Return how a chunk of this `Packing` stores the segment."""
        return (None, self.codec, self.former_codec)[packing]

    @property
    def num_tiles(self) -> int:
        if self.codec is None:
            return 0
        return self.codec.count_tiles(self.rows, self.channels)

    @property
    def directory_bytes(self) -> int:
        return round_up(4 * self.num_tiles, WORD_BYTES)

    @property
    def bytes_besides_tiles(self) -> int:
        """What the segment takes in a packed chunk, apart from its tiles and its padding."""
        if self.codec is None:
            return self.raw_bytes
        return self.directory_bytes + SPARE_BYTES

    def min_bytes(self, codec: Codec | None) -> int:
        """The least that the segment takes with this codec, or raw, with its padding."""
        if codec is None:
            return round_up(self.raw_bytes, ALIGN)
        return self._bytes_with(codec, codec.min_bytes(self.rows, self.channels))

    @property
    def max_bytes(self) -> int:
        """The most that the segment takes in any chunk, with its padding. Packing can make one segment larger."""
        sizes = [round_up(self.raw_bytes, ALIGN)]
        for codec in filter(None, (self.codec, self.former_codec)):
            sizes.append(self._bytes_with(codec, codec.max_bytes(self.rows, self.channels)))
        return max(sizes)

    def _bytes_with(self, codec: Codec, tile_bytes: int) -> int:
        """Return what the segment takes, with its padding, if its tiles take `tile_bytes`."""
        directory_bytes = round_up(4 * codec.count_tiles(self.rows, self.channels), WORD_BYTES)
        return round_up(directory_bytes + tile_bytes + SPARE_BYTES, ALIGN)


class StoredChunk(NamedTuple):
    """A chunk in the arena."""

    place: Place
    size: int
    packing: int
    """A `Packing`, which is false only for a raw chunk."""


class ChunkFormat:
    """What all chunks of one group have in common. It is worked out once, so that no transfer has to."""

    def __init__(self, group: Group, chunk_tokens: int) -> None:
        segments = self.segments_of(group, chunk_tokens)
        self.tokens = chunk_tokens
        self.segments = segments
        self.kv_bytes = sum(segment.raw_bytes for segment in segments)
        """What a chunk's KV takes on the device."""
        largest = max(segment.raw_bytes for segment in segments)
        if self.kv_bytes > MAX_CHUNK or largest > MAX_SEGMENT:
            raise LayoutError(
                f"a chunk would take {format_size(self.kv_bytes)}, and {format_size(largest)} for one layer; the "
                f"limits are {format_size(MAX_CHUNK)} and {format_size(MAX_SEGMENT)}: lower chunk_tokens"
            )

        self.header_bytes = round_up(FRONT.size + ENTRY.size * len(segments), ALIGN)
        raw_lengths = [segment.min_bytes(None) for segment in segments]
        *raw_offsets, self.raw_size = accumulate(raw_lengths, initial=self.header_bytes)
        self.packings: list[int] = [Packing.RAW, Packing.PACKED]
        """Those that the group's chunks can have, indexed by the codec id in their headers."""
        if any(segment.codec != segment.former_codec for segment in segments):
            self.packings = [Packing.RAW, Packing.FORMER, Packing.PACKED]
        self._packing_by_format_id = {
            _FORMAT_ID.pack(MAGIC, VERSION, codec_id, len(segments)): packing
            for codec_id, packing in enumerate(self.packings)
        }
        min_lengths = [[segment.min_bytes(segment.codec_in(packing)) for segment in segments] for packing in Packing]
        self.min_size = [self.header_bytes + sum(lengths) for lengths in min_lengths]
        """The least that a chunk takes, indexed by its `Packing`."""
        self.min_room_by_packing = [max(lengths) for lengths in min_lengths]
        """The room that holds the least of any one segment. Kernels may read that much, whatever a header says."""
        self.max_segment_bytes = [segment.max_bytes for segment in segments]

        self.raw_entries = self._pack_entries(raw_offsets, packed=False)
        """All of a raw chunk's header after `FRONT`."""
        self.packed_entries = np.frombuffer(self._pack_entries(raw_offsets, packed=True), "<u4")
        """All of a packed chunk's header after `FRONT`, as words. A save fills in the segments' offsets."""
        offset_of_entry = f"I{ENTRY.size - 4}x"
        self._offsets = struct.Struct(f"<{FRONT.size}x" + offset_of_entry * len(segments))

        self.first_tile = [0, *accumulate(segment.num_tiles for segment in segments)]
        """For each layer, the number of its first tile in the chunk. The last entry is `num_tiles`."""
        self.num_tiles = self.first_tile[-1]
        # These are arrays by layer, so that a save lays out a whole batch in a few numpy calls.
        self.bytes_besides_tiles = np.array([segment.bytes_besides_tiles for segment in segments], np.int32)
        self.directory_bytes = np.array([segment.directory_bytes for segment in segments], np.int32)
        self.tile_counts = np.diff(self.first_tile)
        self.tiled_layers = np.flatnonzero(self.tile_counts)
        self.first_tile_of_tiled_layers = np.array(self.first_tile)[self.tiled_layers]

    @staticmethod
    def segments_of(group: Group, chunk_tokens: int) -> tuple[Segment, ...]:
        num_pages = pages_per_chunk(group, chunk_tokens)
        return tuple(
            Segment(
                layer.dtype, layer.itemsize, layer.num_heads, num_pages * layer.page_rows, layer.width, layer.opaque
            )
            for layer in group._layers
        )

    def inspect(self, arena: memoryview, place: Place, key: bytes) -> StoredChunk | None:
        """Return the chunk at `place` if its header fits `key` and this format.

        Such a chunk is safe to decode, whatever else it holds.
        """
        format_id, size, stored_key = _FRONT_TO_CHECK.unpack_from(arena, PAGE * place[0])
        packing = self._packing_by_format_id.get(format_id)
        if stored_key != key or packing is None:
            return None
        if size % ALIGN or not self.min_size[packing] <= size <= self.raw_size:
            return None
        # Most places are one run.
        if size > PAGE * place[1] and size > capacity(place):
            return None
        return StoredChunk(place, size, packing)

    def has_unknown_codec(self, arena: memoryview, place: Place, key: bytes) -> bool:
        """Return whether the chunk at `place` is that of `key`, but packed in a way that only a later release reads."""
        magic, version, codec_id, _, _, stored_key = FRONT.unpack_from(arena, PAGE * place[0])
        return (magic, version, stored_key) == (MAGIC, VERSION, key) and codec_id >= len(self.packings)

    def offsets(self, header: bytes | memoryview) -> tuple[int, ...]:
        """Return where the header says that each segment starts. Readers must keep these within the chunk."""
        return self._offsets.unpack_from(header)

    def _pack_entries(self, offsets: Sequence[int], packed: bool) -> bytes:
        entries = []
        for offset, segment in zip(offsets, self.segments, strict=True):
            tile_rows = 0
            if packed and segment.codec:
                tile_rows = segment.codec.tile_rows
            dtype = segment.dtype.encode()
            entry = ENTRY.pack(offset, segment.heads, segment.rows, segment.width, segment.itemsize, tile_rows, dtype)
            entries.append(entry)
        return b"".join(entries).ljust(self.header_bytes - FRONT.size, b"\0")


def pages_per_chunk(group: Group, chunk_tokens: int) -> int:
    """A chunk of recurrent state holds only the page at its end."""
    if group.state:
        return 1
    return chunk_tokens // group.block_size
