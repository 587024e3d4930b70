"""The stored form of a chunk: a header, then one segment a layer. `docs/format.md` specifies it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from kvlift.errors import LayoutError
from kvlift.keys import KEY_BYTES
from kvlift.layout import Group
from kvlift.store.protocol import PAGE
from kvlift.transfer import codec
from kvlift.transfer.codec import WORD, Array, Code
from kvlift.transfer.places import Places
from kvlift.units import GIB, MIB, format_size

MAGIC = b"KVLC"
VERSION = 1
ALIGN = 128
MAX_SEGMENT = 32 * MIB
MAX_CHUNK = GIB

_ENTRY = np.dtype(
    [
        ("offset", "<u4"),
        ("heads", "<u4"),
        ("rows", "<u4"),
        ("width", "<u4"),
        ("itemsize", "<u2"),
        ("tile_rows", "<u2"),
        ("dtype", "S20"),
    ]
)


def _header(layers: int) -> np.dtype[np.void]:
    return np.dtype(
        [
            ("magic", "S4"),
            ("version", "<u2"),
            ("codec", "<u2"),
            ("layers", "<u4"),
            ("size", "<u4"),
            ("checksum", "u1", 16),
            ("key", "u1", KEY_BYTES),
            ("entries", _ENTRY, (layers,)),
        ]
    )


def round_up(size: Array, step: int) -> Array:
    return np.asarray((size + (step - 1)) & -step)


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
        return codec.choose(self.dtype, self.rows, self.channels)

    @property
    def tiles(self) -> int:
        return self.code.tiles(self.rows, self.channels) if self.code else 0

    @property
    def directory_bytes(self) -> int:
        return -(-self.tiles // 2) * WORD


@dataclass(frozen=True)
class Extents:
    """Whether each chunk is packed, and `offsets[chunk]`: where its segments start, then where it ends."""

    packed: Array
    offsets: Array

    def __getitem__(self, chunks: slice | Array) -> "Extents":
        return Extents(self.packed[chunks], self.offsets[chunks])

    @property
    def sizes(self) -> Array:
        return self.offsets[:, -1]


class ChunkFormat:
    """What all chunks of one group have in common."""

    def __init__(self, group: Group, chunk_tokens: int) -> None:
        self.pages = 1 if group.state else chunk_tokens // group.block_size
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

        # Indexed by "is packed": the header less what varies, and the least that each segment can take.
        self._headers = np.zeros(2, _header(len(segments)))
        for packed, header in enumerate(self._headers):
            header["magic"], header["version"], header["codec"] = MAGIC, VERSION, packed
            header["layers"] = len(segments)
            header["entries"] = [
                (0, s.heads, s.rows, s.width, s.itemsize, s.code.rows if s.code and packed else 0, s.dtype)
                for s in segments
            ]
        self._overhead = np.array([s.directory_bytes + WORD if s.code else s.raw_bytes for s in segments])
        least = self._overhead + [s.tiles * s.code.fixed_bytes if s.code else 0 for s in segments]
        self._least = np.array([[segment.raw_bytes for segment in segments], least])
        self._raw_offsets = self._offsets(self._least[:1])[0]
        self.raw_size = int(self._raw_offsets[-1])

    @staticmethod
    def segments_of(group: Group, chunk_tokens: int) -> tuple[Segment, ...]:
        pages = 1 if group.state else chunk_tokens // group.block_size
        return tuple(Segment(x.dtype, x.itemsize, x.heads, pages * x.rows, x.width, x.opaque) for x in group._layers)

    def raw(self, chunks: int) -> Extents:
        return Extents(np.zeros(chunks, bool), np.tile(self._raw_offsets, (chunks, 1)))

    def arrange(self, tile_sizes: Array) -> tuple[Extents, Array]:
        """Lay out chunks whose tiles code to `tile_sizes[chunk, tile]`. Those that gain nothing are raw.

        Also returns `starts[chunk, tile]`: each tile's offset within its segment.
        """
        before = np.zeros((len(tile_sizes), self.tiles + 1), np.int32)
        np.cumsum(tile_sizes, axis=1, dtype=np.int32, out=before[:, 1:])
        edges = before[:, self.first_tile]
        lengths = np.diff(edges) + self._overhead
        offsets = self._offsets(lengths)
        packed = (offsets[:, -1] < self.raw_size) & (lengths.max(1) <= MAX_SEGMENT)
        offsets[~packed] = self._raw_offsets
        directories = np.array([segment.directory_bytes for segment in self.segments], np.int32)
        starts = before[:, :-1] + np.repeat(directories - edges[:, :-1], np.diff(self.first_tile), axis=1)
        return Extents(packed, offsets), starts

    def write_headers(self, arena: Array, places: Places, extents: Extents, keys: Sequence[bytes]) -> None:
        rows = self._header_bytes(extents, keys)
        for at in range(0, rows.shape[1], PAGE):
            part = rows[:, at : at + PAGE]
            arena.reshape(-1, PAGE)[places.page(at // PAGE), : part.shape[1]] = part

    def read_headers(self, arena: Array, places: Places, keys: Sequence[bytes]) -> tuple[Extents, Array]:
        """The chunks' extents, and which chunks are sound. A sound one is safe to decode, whatever it holds."""
        size, room = self._headers.itemsize, places.room
        if (room < size).any():
            return self.raw(len(keys)), room >= size
        pages = arena.reshape(-1, PAGE)
        rows = np.hstack([pages[places.page(at // PAGE), : size - at] for at in range(0, size, PAGE)])
        headers = rows.view(self._headers.dtype)[:, 0]
        offsets = np.column_stack([headers["entries"]["offset"], headers["size"]]).astype(np.int64)
        extents = Extents(headers["codec"] == 1, offsets)
        lengths = np.diff(offsets)
        headers["checksum"] = 0
        sound = (rows.view("u8") == self._header_bytes(extents, keys).view("u8")).all(1)
        sound &= (offsets[:, 0] == self._raw_offsets[0]) & (extents.sizes <= room)
        fitting = (lengths >= self._least[extents.packed.view("u1")]) & (lengths <= MAX_SEGMENT)
        sound &= (fitting & (lengths & (ALIGN - 1) == 0)).all(1)
        return extents, sound

    def _header_bytes(self, extents: Extents, keys: Sequence[bytes]) -> Array:
        rows: Array = self._headers.view(np.uint8).reshape(2, -1)[extents.packed.view("u1")]
        headers = rows.view(self._headers.dtype)[:, 0]
        headers["size"] = extents.sizes
        headers["key"] = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)
        headers["entries"]["offset"] = extents.offsets[:, :-1]
        return rows

    def _offsets(self, lengths: Array) -> Array:
        header = np.full((len(lengths), 1), self._headers.itemsize)
        return round_up(np.hstack([header, lengths]), ALIGN).cumsum(1)
