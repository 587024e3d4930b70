"""The lossless code for floating-point KV, and its CPU implementation. `docs/format.md` specifies it.

Signs and mantissas are noise and are kept as they are. Exponents are not: within a tile of 64 channels,
one is well predicted by a base for its channel plus a shift for its row. What is stored is the *drop*
from that prediction, in three levels:

    code      2 bits   every value       a drop of 1, 2 or 3, or else 0 for "see the symbol"
    symbol    3 bits   about 1 in 4      a rarer drop, a zero exponent, or "see the literal"
    literal   8 bits   about 1 in 100    the exponent itself

The kernels in `cuda/packing.py` write the same bytes, so all arithmetic here is exact.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHANNELS = 64
TILE_ROWS = (64, 32, 16)
WORD = 8
"""Tiles start on a word."""
SPARE = 16
"""Zeros after a segment's last tile, so that a reader may take its streams several words at a time."""

# Symbols 0 and 4 to 7 are drops of that size. The drops 1 to 3 have codes, which frees their numbers:
EIGHT, ZERO, LITERAL = 1, 2, 3

Array = NDArray[Any]


class Float(NamedTuple):
    """The widths of a dtype's fields, below one sign bit."""

    exponent: int
    mantissa: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa


FLOATS = {
    "bfloat16": Float(8, 7),
    "float16": Float(5, 10),
    "float8_e4m3fn": Float(4, 3),
    "float8_e5m2": Float(5, 2),
}


@dataclass(frozen=True)
class Code:
    """The code for tiles of `rows` rows of one dtype."""

    float: Float
    rows: int

    @property
    def fixed_bytes(self) -> int:
        """The part of a tile that doesn't depend on its values: predictors, codes, signs and mantissas."""
        return CHANNELS + self.rows // 2 + self.rows * CHANNELS * (3 + self.float.mantissa) // 8

    @property
    def most_bytes(self) -> int:
        """A tile in which every value has a symbol and a literal."""
        return self.fixed_bytes + self.rows * CHANNELS * (3 + 8) // 8

    def tiles(self, rows: int, channels: int) -> int:
        return -(-rows // self.rows) * -(-channels // CHANNELS)

    def encode(self, values: Array) -> tuple[Array, Array]:
        """The tiles of `values[chunk, row, channel]` end to end, and their `sizes[chunk, tile]` in bytes."""
        exponent_bits, mantissa_bits = self.float
        tiles = self._tiled(values)
        exponent = ((tiles >> mantissa_bits) & ((1 << exponent_bits) - 1)).astype(np.uint8)
        rest = (tiles >> exponent_bits) & (1 << mantissa_bits) | tiles & ((1 << mantissa_bits) - 1)
        base, shift = _predict(exponent)
        drop = base[:, None, :] + shift[:, :, None] - exponent
        if tiles.size > values.size:
            drop[~self._tiled(np.ones(values.shape, bool))] = 1  # padding takes the cheapest code

        coded = (drop >= 1) & (drop <= 3)
        escaped = np.flatnonzero(~coded)
        far, exponents = drop.take(escaped), exponent.take(escaped)
        symbols = np.where(far <= 8, np.where(far == 8, EIGHT, far), LITERAL).astype(np.uint8)
        symbols[exponents == 0] = ZERO
        literal = np.flatnonzero(symbols == LITERAL)

        count, size = len(tiles), self.rows * CHANNELS
        symbol_counts = np.diff(escaped.searchsorted(np.arange(count + 1) * size))
        literal_counts = np.bincount(escaped[literal] // size, minlength=count)
        literals_at = self.fixed_bytes + -(-3 * symbol_counts // 8)
        sizes = -(-(literals_at + literal_counts) // WORD) * WORD

        padded = np.zeros((count, -(-symbol_counts.max() // 8) * 8), np.uint8)
        padded[_leading(symbol_counts, padded.shape[1])] = symbols
        fields = [base, _pack(shift, 4), _pack((drop * coded).reshape(count, size), 2)]
        fields += [_pack(rest.reshape(count, size) >> low, bits) for low, bits in planes(mantissa_bits + 1)]
        fields += [_pack(padded, 3), np.zeros((count, literal_counts.max() + WORD), np.uint8)]
        table = np.hstack(fields)
        table[_ragged(literals_at, literal_counts)] = exponents[literal]
        return table[_leading(sizes, table.shape[1])], sizes.reshape(len(values), -1)

    def decode(self, data: Array, starts: Array, rows: int, channels: int) -> Array:
        """`values[chunk, row, channel]` from the tiles at `starts[chunk, tile]` in `data`.

        Any bytes decode to something, and nothing outside `data` is read.
        """
        exponent_bits, mantissa_bits = self.float
        at, size = starts.reshape(-1), self.rows * CHANNELS
        fixed = _rows_at(data, at, self.fixed_bytes)
        widths = [CHANNELS, self.rows // 2, size // 4, *(size * bits // 8 for _, bits in planes(mantissa_bits + 1))]
        base, shift, codes, *rests = np.hsplit(fixed, np.cumsum(widths[:-1]))

        drop = _unpack(codes, 2)
        escaped = np.flatnonzero(drop == 0)
        symbol_counts = np.diff(escaped.searchsorted(np.arange(len(at) + 1) * size))
        padded = _unpack(_rows_at(data, at + self.fixed_bytes, -(-symbol_counts.max() // 8) * 3), 3)
        symbols = padded[_leading(symbol_counts, padded.shape[1])]
        drop.put(escaped, np.where(symbols == EIGHT, 8, symbols))
        exponent = base[:, None, :] + _unpack(shift, 4)[:, :, None] - drop.reshape(-1, self.rows, CHANNELS)
        exponent.put(escaped[symbols == ZERO], 0)
        literal = escaped[symbols == LITERAL]
        literals_at = at + self.fixed_bytes + -(-3 * symbol_counts // 8)
        _, sources = _ragged(literals_at, np.bincount(literal // size, minlength=len(at)))
        exponent.put(literal, data.take(sources, mode="clip"))

        kind = np.dtype(f"u{self.float.bits // 8}")
        rest = np.zeros((len(at), size), kind)
        for plane, (low, bits) in zip(rests, planes(mantissa_bits + 1), strict=True):
            rest |= _unpack(plane, bits).astype(kind) << low
        tiles = (exponent.reshape(-1, size) & ((1 << exponent_bits) - 1)).astype(kind) << mantissa_bits
        tiles |= (rest & (1 << mantissa_bits)) << exponent_bits | rest & ((1 << mantissa_bits) - 1)
        down, across = -(-rows // self.rows), -(-channels // CHANNELS)
        grid: Array = tiles.reshape(len(starts), down, across, self.rows, CHANNELS).swapaxes(2, 3)
        return grid.reshape(len(starts), down * self.rows, across * CHANNELS)[:, :rows, :channels]

    def _tiled(self, values: Array) -> Array:
        chunks, rows, channels = values.shape
        if rows % self.rows or channels % CHANNELS:
            values = np.pad(values, ((0, 0), (0, -rows % self.rows), (0, -channels % CHANNELS)))
        grid: Array = values.reshape(chunks, -1, self.rows, values.shape[2] // CHANNELS, CHANNELS)
        return grid.swapaxes(2, 3).reshape(-1, self.rows, CHANNELS)


def choose(dtype: str, rows: int, channels: int) -> Code | None:
    """The code that suits a layer of this shape, if any would save room on ordinary KV."""
    if dtype not in FLOATS:
        return None
    codes = (Code(FLOATS[dtype], tile_rows) for tile_rows in TILE_ROWS)
    best = min(codes, key=lambda code: code.tiles(rows, channels) * code.fixed_bytes)
    # Symbols and literals add just under a bit a value. Past that, padding has eaten the gain.
    fits = best.tiles(rows, channels) * best.fixed_bytes * 8 < rows * channels * (best.float.bits - 1)
    return best if fits else None


def planes(bits: int) -> list[tuple[int, int]]:
    """A field split into widths that divide a byte, lowest bits first, as (first bit, bits)."""
    return [(bits & -2 * width, width) for width in (8, 4, 2, 1) if bits & width]


def _predict(exponent: Array) -> tuple[Array, Array]:
    """Each channel's base and each row's shift, whose sum modulo 256 is the prediction.

    Means, not maxima, so that one outlier doesn't move the window off the rest; zeros have no say. The
    three commonest exponents of a bell curve lie 1 to 3 below its mean exponent plus 19/8.
    """
    counted = exponent > 0
    count = counted.sum(1, dtype=np.int32)
    base = np.minimum((8 * exponent.sum(1, dtype=np.int32) + (19 + 4) * count) // np.maximum(8 * count, 1), 255)
    base = base.astype(np.int16)
    count = counted.sum(2, dtype=np.int32)
    excess = ((exponent - base[:, None, :]) * counted).sum(2, dtype=np.int32)
    shift = (8 * excess + (19 + 4 + 64) * count) // np.maximum(8 * count, 1)
    # Shifts are stored from 0 to 15, so the bases give up the 8 that they gained.
    return (base - 8).astype(np.uint8), shift.clip(0, 15).astype(np.uint8)


def _pack(fields: Array, bits: int) -> Array:
    """Each row's fields, `bits` bits each, lowest bit first."""
    words = np.ascontiguousarray(fields.astype(np.uint8) & ((1 << bits) - 1))
    if bits == 8:
        return words
    # Eight fields share a word, and close ranks by halves.
    words = words.view("<u8")
    for gap, width, low in _halves(bits):
        words = words & low | (words & ~low) >> (gap - width)
    return words.view(np.uint8).reshape(len(fields), -1, 8)[:, :, :bits].reshape(len(fields), -1)


def _unpack(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed
    count = packed.shape[1] // bits
    spread = np.zeros((len(packed), count, 8), np.uint8)
    spread[:, :, :bits] = packed.reshape(len(packed), count, bits)
    words = spread.view("<u8")
    for gap, width, low in reversed(_halves(bits)):
        words = words & low | (words & ~low) << (gap - width)
    return words.view(np.uint8).reshape(len(packed), count * 8)


def _halves(bits: int) -> list[tuple[int, int, np.uint64]]:
    """For fields `gap` bits apart and `width` bits wide, the mask of every other one."""
    steps = [(8 << step, bits << step) for step in range(3)]
    return [
        (gap, width, np.uint64(sum((1 << width) - 1 << at for at in range(0, 64, 2 * gap)))) for gap, width in steps
    ]


def _leading(counts: Array, width: int) -> Array:
    return np.arange(width, dtype=np.int32) < counts.astype(np.int32)[:, None]


def _ragged(starts: Array, counts: Array) -> tuple[Array, Array]:
    """(row, position) for `counts[row]` consecutive positions from `starts[row]`."""
    row = np.repeat(np.arange(len(counts)), counts)
    return row, np.arange(len(row)) + (starts - (np.cumsum(counts) - counts))[row]


def _rows_at(data: Array, starts: Array, width: int) -> Array:
    """`width` bytes from each start. A short stream at the very end is read along with longer ones."""
    starts = starts.clip(0, len(data))
    if starts.max() + width > len(data):
        data = np.concatenate([data, np.zeros(width, np.uint8)])
    return np.asarray(np.lib.stride_tricks.sliding_window_view(data, width)[starts])
