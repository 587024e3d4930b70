"""The lossless codec for floating-point KV, and its CPU implementation. `docs/format.md` specifies it.

fp8 e4m3 has a denser one in `fp8_codec.py`, and needs this one only to read what earlier releases have stored.

A layer is a matrix of rows (tokens) by channels, and is cut into *tiles* of 64 channels that are coded apart.
A value's sign and mantissa, together its *rest*, are noise and are kept as they are. Exponents are not: within a tile,
one is well predicted by a base for its channel plus a shift for its row. What is stored is the *drop* from that
prediction, in up to three fields:

    code      2 bits   every value       a drop of 1, 2 or 3, or else 0: the value is *escaped* to a symbol
    symbol    3 bits   about 1 in 4      a rarer drop, a zero exponent, or "see the literal"
    literal   8 bits   about 1 in 100    the exponent itself

The kernels in `cuda/packing.py` write the same bytes, so all arithmetic here is exact.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvlift.core.groups import ceil_div
from kvlift.transfer.bitfields import pack_fields, unpack_fields

TILE_CHANNELS = 64
TILE_ROWS = (64, 32, 16)
WORD_BYTES = 8
"""Tiles start on a word."""
SPARE_BYTES = 16
"""Zeros after a segment's last tile, so that a reader may take its symbols and literals several words at a time."""

# Symbols 0 and 4 to 7 are drops of that size. The drops 1 to 3 have codes, which frees their numbers for these.
SYMBOL_DROP_8 = 1
SYMBOL_ZERO = 2
SYMBOL_LITERAL = 3

Array = NDArray[Any]


class FloatFormat(NamedTuple):
    """The widths of a dtype's fields, below one sign bit."""

    exponent_bits: int
    mantissa_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits


FLOATS = {
    "bfloat16": FloatFormat(8, 7),
    "float16": FloatFormat(5, 10),
    "float8_e4m3fn": FloatFormat(4, 3),
    "float8_e5m2": FloatFormat(5, 2),
}


class Codec(Protocol):
    """Codes a layer as tiles, numbered across and then down. Values are given as unsigned integers of the same bits."""

    @property
    def tile_rows(self) -> int: ...

    @property
    def tile_channels(self) -> int: ...

    @property
    def min_tile_bytes(self) -> int:
        """The leading part of a tile, whose size is fixed."""

    def count_tiles(self, rows: int, channels: int) -> int: ...

    def min_bytes(self, rows: int, channels: int) -> int:
        """Return a lower bound on what the tiles of a layer of this shape take."""

    def max_bytes(self, rows: int, channels: int) -> int:
        """Return an upper bound on what the tiles of a layer of this shape take."""

    def encode(self, values: Array) -> tuple[Array, Array]:
        """Return the tiles of `values[chunk, row, channel]` end to end, and their `sizes[chunk, tile]` in bytes."""

    def decode(self, data: Array, tile_starts: Array, rows: int, channels: int) -> Array:
        """Return `values[chunk, row, channel]` from the tiles at `tile_starts[chunk, tile]` in `data`.

        Any bytes decode to something, and nothing outside `data` is read.
        """


@dataclass(frozen=True)
class TileCodec:
    """The `Codec` that codes exponents, for tiles of `tile_rows` rows of one dtype."""

    float_format: FloatFormat
    tile_rows: int
    tile_channels = TILE_CHANNELS

    @property
    def tile_values(self) -> int:
        return self.tile_rows * TILE_CHANNELS

    @property
    def min_tile_bytes(self) -> int:
        """The part of a tile whose size is fixed: bases, shifts, codes and rests. Symbols and literals follow it."""
        bits_per_value = 2 + 1 + self.float_format.mantissa_bits
        return TILE_CHANNELS + self.tile_rows // 2 + self.tile_values * bits_per_value // 8

    def count_tiles(self, rows: int, channels: int) -> int:
        return ceil_div(rows, self.tile_rows) * ceil_div(channels, TILE_CHANNELS)

    def min_bytes(self, rows: int, channels: int) -> int:
        return self.count_tiles(rows, channels) * self.min_tile_bytes

    def max_bytes(self, rows: int, channels: int) -> int:
        # Every value may have a symbol and a literal.
        return self.count_tiles(rows, channels) * (self.min_tile_bytes + self.tile_values * (3 + 8) // 8)

    def encode(self, values: Array) -> tuple[Array, Array]:
        tiles = cut_into_tiles(values, self.tile_rows, TILE_CHANNELS)
        num_tiles = len(tiles)
        exponents, rests = self._split_values(tiles)
        bases, shifts = _predict(exponents)
        drops = bases[:, None, :] + shifts[:, :, None] - exponents
        if tiles.size > values.size:
            is_padding = ~cut_into_tiles(np.ones(values.shape, bool), self.tile_rows, TILE_CHANNELS)
            drops[is_padding] = 1  # The cheapest drop to code.

        has_code = (drops >= 1) & (drops <= 3)
        escaped = np.flatnonzero(~has_code)
        escaped_exponents = exponents.take(escaped)
        symbols = _choose_symbols(drops.take(escaped), escaped_exponents)
        literal_symbols = np.flatnonzero(symbols == SYMBOL_LITERAL)

        symbol_counts = self._count_by_tile(escaped, num_tiles)
        literal_counts = np.bincount(escaped[literal_symbols] // self.tile_values, minlength=num_tiles)
        literal_offsets = self._literal_offsets(symbol_counts)
        sizes = -(-(literal_offsets + literal_counts) // WORD_BYTES) * WORD_BYTES

        # Each tile is built as one row of a table that is wide enough for any of them, and then cut to its size.
        padded_symbols = np.zeros((num_tiles, 8 * ceil_div(symbol_counts.max(), 8)), np.uint8)
        padded_symbols[leading_mask(symbol_counts, padded_symbols.shape[1])] = symbols
        codes = (drops * has_code).reshape(num_tiles, self.tile_values)
        rests = rests.reshape(num_tiles, self.tile_values)
        fields = [bases, pack_fields(shifts, 4), pack_fields(codes, 2)]
        fields += [pack_fields(rests >> first_bit, bits) for first_bit, bits in self._rest_planes()]
        fields.append(pack_fields(padded_symbols, 3))
        fields.append(np.zeros((num_tiles, literal_counts.max() + WORD_BYTES), np.uint8))
        table = np.hstack(fields)
        table[_ragged_indices(literal_offsets, literal_counts)] = escaped_exponents[literal_symbols]
        return table[leading_mask(sizes, table.shape[1])], sizes.reshape(len(values), -1)

    def decode(self, data: Array, tile_starts: Array, rows: int, channels: int) -> Array:
        starts = tile_starts.reshape(-1)
        num_tiles = len(starts)
        field_bytes = [TILE_CHANNELS, self.tile_rows // 2, self.tile_values // 4]
        field_bytes += [self.tile_values * bits // 8 for _, bits in self._rest_planes()]
        fixed_parts = read_rows(data, starts, self.min_tile_bytes)
        bases, shifts, codes, *rest_planes = np.hsplit(fixed_parts, np.cumsum(field_bytes[:-1]))

        drops = unpack_fields(codes, 2)
        escaped = np.flatnonzero(drops == 0)
        symbol_counts = self._count_by_tile(escaped, num_tiles)
        max_symbol_bytes = 3 * ceil_div(symbol_counts.max(), 8)
        padded_symbols = unpack_fields(read_rows(data, starts + self.min_tile_bytes, max_symbol_bytes), 3)
        symbols = padded_symbols[leading_mask(symbol_counts, padded_symbols.shape[1])]
        drops.put(escaped, np.where(symbols == SYMBOL_DROP_8, 8, symbols))

        predictions = bases[:, None, :] + unpack_fields(shifts, 4)[:, :, None]
        exponents = predictions - drops.reshape(-1, self.tile_rows, TILE_CHANNELS)
        exponents.put(escaped[symbols == SYMBOL_ZERO], 0)
        literal_values = escaped[symbols == SYMBOL_LITERAL]
        literal_counts = np.bincount(literal_values // self.tile_values, minlength=num_tiles)
        _, literal_positions = _ragged_indices(starts + self._literal_offsets(symbol_counts), literal_counts)
        exponents.put(literal_values, data.take(literal_positions, mode="clip"))

        rests = np.zeros((num_tiles, self.tile_values), f"u{self.float_format.bits // 8}")
        for plane, (first_bit, bits) in zip(rest_planes, self._rest_planes(), strict=True):
            rests |= unpack_fields(plane, bits).astype(rests.dtype) << first_bit
        tiles = self._join_values(exponents.reshape(rests.shape), rests)
        return join_tiles(tiles.reshape(exponents.shape), len(tile_starts), rows, channels)

    def _split_values(self, values: Array) -> tuple[Array, Array]:
        """Return the exponents, and the rests: each mantissa with its sign on top."""
        exponent_bits, mantissa_bits = self.float_format
        rest_sign = 1 << mantissa_bits
        exponents = ((values >> mantissa_bits) & ((1 << exponent_bits) - 1)).astype(np.uint8)
        rests = ((values >> exponent_bits) & rest_sign) | (values & (rest_sign - 1))
        return exponents, rests

    def _join_values(self, exponents: Array, rests: Array) -> Array:
        """The inverse of `_split_values`."""
        exponent_bits, mantissa_bits = self.float_format
        rest_sign = 1 << mantissa_bits
        values: Array = (exponents & ((1 << exponent_bits) - 1)).astype(rests.dtype) << mantissa_bits
        values |= ((rests & rest_sign) << exponent_bits) | (rests & (rest_sign - 1))
        return values

    def _rest_planes(self) -> list[tuple[int, int]]:
        """Split a rest into widths that divide a byte, each stored as an array. Return (first bit, bits) for each."""
        rest_bits = 1 + self.float_format.mantissa_bits
        planes = []
        first_bit = 0
        for bits in (8, 4, 2, 1):
            if rest_bits & bits:
                planes.append((first_bit, bits))
                first_bit += bits
        return planes

    def _count_by_tile(self, value_indices: Array, num_tiles: int) -> Array:
        """Count how many of these ascending flat indices fall in each tile."""
        return np.diff(value_indices.searchsorted(np.arange(num_tiles + 1) * self.tile_values))

    def _literal_offsets(self, symbol_counts: Array) -> Array:
        """Return where each tile's literals start: at the first whole byte after its symbols."""
        symbol_bytes: Array = (3 * symbol_counts + 7) // 8
        return self.min_tile_bytes + symbol_bytes


def choose_codec(dtype: str, rows: int, channels: int) -> TileCodec | None:
    """Return the codec that suits a layer of this shape, if any would save room on ordinary KV."""
    if dtype not in FLOATS:
        return None
    codecs = [TileCodec(FLOATS[dtype], tile_rows) for tile_rows in TILE_ROWS]
    best = min(codecs, key=lambda codec: codec.min_bytes(rows, channels))
    # Symbols and literals add just under a bit a value. Past that, padding has eaten the gain.
    if 8 * best.min_bytes(rows, channels) >= rows * channels * (best.float_format.bits - 1):
        return None
    return best


def cut_into_tiles(values: Array, tile_rows: int, tile_channels: int) -> Array:
    """Turn `[chunk, row, channel]` into `[tile, row, channel]`, padding the edges with zeros."""
    num_chunks, rows, channels = values.shape
    if rows % tile_rows or channels % tile_channels:
        values = np.pad(values, ((0, 0), (0, -rows % tile_rows), (0, -channels % tile_channels)))
    tiles_across = values.shape[2] // tile_channels
    grid: Array = values.reshape(num_chunks, -1, tile_rows, tiles_across, tile_channels)
    return grid.swapaxes(2, 3).reshape(-1, tile_rows, tile_channels)


def join_tiles(tiles: Array, num_chunks: int, rows: int, channels: int) -> Array:
    """The inverse of `cut_into_tiles`."""
    _, tile_rows, tile_channels = tiles.shape
    tiles_down = ceil_div(rows, tile_rows)
    tiles_across = ceil_div(channels, tile_channels)
    grid: Array = tiles.reshape(num_chunks, tiles_down, tiles_across, tile_rows, tile_channels)
    padded = grid.swapaxes(2, 3).reshape(num_chunks, tiles_down * tile_rows, tiles_across * tile_channels)
    return padded[:, :rows, :channels]


def _predict(exponents: Array) -> tuple[Array, Array]:
    """Return `bases[tile, channel]` and `shifts[tile, row]`, whose sum modulo 256 predicts an exponent.

    They come from means, not maxima, so that one outlier doesn't move the prediction off the other values. Zero
    exponents are left out. The three commonest exponents of a bell curve lie 1 to 3 below its mean exponent plus 19/8,
    and a further 4/8 rounds to the nearest.
    """
    is_nonzero = exponents > 0
    channel_counts = is_nonzero.sum(1, dtype=np.int32)
    channel_sums = exponents.sum(1, dtype=np.int32)
    bases = (8 * channel_sums + (19 + 4) * channel_counts) // np.maximum(8 * channel_counts, 1)
    bases = np.minimum(bases, 255).astype(np.int16)

    row_counts = is_nonzero.sum(2, dtype=np.int32)
    row_excess = ((exponents - bases[:, None, :]) * is_nonzero).sum(2, dtype=np.int32)
    # Shifts are stored from 0 to 15, so they gain 64/8 here, and the bases lose as much.
    shifts = (8 * row_excess + (19 + 4 + 64) * row_counts) // np.maximum(8 * row_counts, 1)
    return (bases - 8).astype(np.uint8), shifts.clip(0, 15).astype(np.uint8)


def _choose_symbols(drops: Array, exponents: Array) -> Array:
    """Return the symbol for each escaped value."""
    drop_symbols = np.where(drops == 8, SYMBOL_DROP_8, drops)
    symbols = np.where(drops <= 8, drop_symbols, SYMBOL_LITERAL).astype(np.uint8)
    symbols[exponents == 0] = SYMBOL_ZERO
    return symbols


def leading_mask(counts: Array, width: int) -> Array:
    """Return a mask of `width` columns that selects the first `counts[row]` of each row."""
    return np.arange(width, dtype=np.int32) < counts.astype(np.int32)[:, None]


def _ragged_indices(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Return (rows, positions) that index `counts[row]` consecutive positions from `starts[row]`, for each row."""
    rows = np.repeat(np.arange(len(counts)), counts)
    counts_before = np.cumsum(counts) - counts
    return rows, np.arange(len(rows)) + (starts - counts_before)[rows]


def read_rows(data: Array, starts: Array, width: int) -> Array:
    """Return `width` bytes from each start, with zeros for those past the end of `data`.

    Intact data needs those too: a short tile is read as far as the longest.
    """
    starts = starts.clip(0, len(data))
    if starts.max() + width > len(data):
        data = np.concatenate([data, np.zeros(width, np.uint8)])
    return np.asarray(np.lib.stride_tricks.sliding_window_view(data, width)[starts])
