"""The lossless codec for fp8 e4m3 KV, and its CPU implementation. `docs/format.md` specifies it.

Four bits of exponent leave `codec.py` little to save. But a channel's values lie around a mean that moves slowly from
token to token, and that tells something about their signs and mantissas too. So this codec takes each value as a
fixed-point integer, predicts it by a moving average down its channel, and splits it at the channel's *split*:

    quotient    the bits from the split up    a prefix code of 3 to 14 bits, for its distance from the prediction's
    remainder   the bits below the split      as they are, but only those that the float has

Such codes can only be read one after the other. So a tile is cut into 32 *strips* of four channels, each with a bit
stream of its own, and a GPU thread takes one strip.

The kernels in `cuda/fp8_packing.py` write the same bytes, so all arithmetic here is exact.
"""

from dataclasses import dataclass

import numpy as np

from kvlift.core.groups import ceil_div
from kvlift.transfer.bitfields import pack_fields, unpack_fields
from kvlift.transfer.codec import WORD_BYTES, Array, cut_into_tiles, join_tiles, leading_mask, read_rows

TILE_ROWS = 64
STRIPS = 32
STRIP_CHANNELS = 4
TILE_CHANNELS = STRIPS * STRIP_CHANNELS

# A tile starts with a byte for each strip's length, a nibble for each channel's split, and its first row as it is.
SPLITS_OFFSET = STRIPS
FIRST_ROW_OFFSET = SPLITS_OFFSET + TILE_CHANNELS // 2
STREAMS_OFFSET = FIRST_ROW_OFFSET + TILE_CHANNELS

MAX_SPLIT = 15
SPLIT_SIXTEENTHS = 11
"""Codes are shortest if 2 ** split is at most this many sixteenths of a channel's mean error, and over half of that."""
MIN_CODE_BITS = 3
ESCAPE_BITS = 14
"""A code of this length is an *escape*: the value is far from its prediction, and is split at `ESCAPE_SPLIT`."""
ESCAPE_SPLIT = 18
"""Only the sign lies above this bit."""


def _fixed_point_tables() -> tuple[Array, Array]:
    """For each of the 256 bit patterns, return its integer, and its *step*: how many low bits are always zero."""
    patterns = np.arange(256, dtype=np.int32)
    magnitudes = patterns & 127
    steps = np.maximum((magnitudes >> 3) - 1, 0)
    significands = magnitudes - 8 * steps
    # One's complement keeps the two zeros apart.
    return np.where(patterns > 127, ~significands, significands) << steps, steps


_INTEGER_BY_PATTERN, _STEP_BY_PATTERN = _fixed_point_tables()


@dataclass(frozen=True)
class Fp8Codec:
    """A `Codec` for `float8_e4m3fn`. Values are given as uint8."""

    tile_rows = TILE_ROWS
    tile_channels = TILE_CHANNELS
    min_tile_bytes = STREAMS_OFFSET

    def count_tiles(self, rows: int, channels: int) -> int:
        return ceil_div(rows, TILE_ROWS) * ceil_div(channels, TILE_CHANNELS)

    def min_bytes(self, rows: int, channels: int) -> int:
        coded_values = (rows - ceil_div(rows, TILE_ROWS)) * channels
        return self.count_tiles(rows, channels) * STREAMS_OFFSET + coded_values * MIN_CODE_BITS // 8

    def max_bytes(self, rows: int, channels: int) -> int:
        # A strip that coding wouldn't shrink is stored raw.
        raw_bytes = rows * ceil_div(channels, TILE_CHANNELS) * TILE_CHANNELS
        return self.count_tiles(rows, channels) * FIRST_ROW_OFFSET + raw_bytes

    def encode(self, values: Array) -> tuple[Array, Array]:
        tiles = cut_into_tiles(values, TILE_ROWS, TILE_CHANNELS)
        num_tiles = len(tiles)
        coded_rows = _count_coded_rows(*values.shape)
        # From here on, arrays are [row, strip, channel in the strip], with the strips of all tiles side by side.
        patterns = tiles[:, : coded_rows.max() + 1].swapaxes(0, 1).reshape(-1, num_tiles * STRIPS, STRIP_CHANNELS)
        is_coded = np.arange(len(patterns) - 1)[:, None, None] < coded_rows[:, None]
        integers = _INTEGER_BY_PATTERN[patterns]
        predictions = _predict(integers)
        splits = _choose_splits(np.abs(integers[1:] - predictions) * is_coded, coded_rows)
        fields, widths = _code_values(integers[1:], _STEP_BY_PATTERN[patterns[1:]], predictions, splits)

        raw_lengths = STRIP_CHANNELS * coded_rows
        lengths = np.minimum(((widths * is_coded).sum(0).sum(1) + 7) // 8, raw_lengths)
        is_raw = lengths == raw_lengths
        fields[:, is_raw] = patterns[1:, is_raw]
        widths[:, is_raw] = 8

        lengths = lengths.reshape(num_tiles, STRIPS)
        sizes = STREAMS_OFFSET + -(-lengths.sum(1) // WORD_BYTES) * WORD_BYTES
        # Each tile is built as one row of a table that is wide enough for any of them, and then cut to its size.
        streams = _write_streams(fields * is_coded, widths * is_coded, lengths, sizes.max() - STREAMS_OFFSET)
        split_nibbles = pack_fields(splits.reshape(num_tiles, TILE_CHANNELS), 4)
        table = np.hstack([lengths.astype(np.uint8), split_nibbles, tiles[:, 0], streams])
        return table[leading_mask(sizes, table.shape[1])], sizes.reshape(len(values), -1)

    def decode(self, data: Array, tile_starts: Array, rows: int, channels: int) -> Array:
        starts = tile_starts.reshape(-1)
        fronts = read_rows(data, starts, STREAMS_OFFSET)
        lengths, split_nibbles, first_rows = np.hsplit(fronts, [SPLITS_OFFSET, FIRST_ROW_OFFSET])
        lengths = lengths.astype(np.int64)
        windows, positions = _read_streams(data, starts + STREAMS_OFFSET, lengths)
        coded_rows = _count_coded_rows(len(tile_starts), rows, channels)
        is_raw = lengths.reshape(-1) == STRIP_CHANNELS * coded_rows

        # These are [channel in the strip, strip], with the strips of all tiles side by side.
        splits = unpack_fields(split_nibbles, 4).reshape(-1, STRIP_CHANNELS).T.astype(np.int64)
        predictions = _INTEGER_BY_PATTERN[first_rows].reshape(-1, STRIP_CHANNELS).T.astype(np.int64)
        patterns = np.zeros((TILE_ROWS, len(positions), STRIP_CHANNELS), np.uint8)
        patterns[0] = first_rows.reshape(-1, STRIP_CHANNELS)
        for row in range(1, min(rows, TILE_ROWS)):
            for channel in range(STRIP_CHANNELS):
                next_bits = (windows.take(positions >> 5, mode="clip") >> (32 - (positions & 31))) & 0xFFFFFFFF
                pattern, width = _decode_value(next_bits, predictions[channel], splits[channel])
                patterns[row, :, channel] = np.where(is_raw, next_bits >> 24, pattern)
                positions += np.where(is_raw, 8, width)
            predictions += (_INTEGER_BY_PATTERN[patterns[row].T] - predictions) >> 2
        tiles = patterns.reshape(TILE_ROWS, -1, TILE_CHANNELS).swapaxes(0, 1)
        return join_tiles(tiles, len(tile_starts), rows, channels)


def _count_coded_rows(num_chunks: int, rows: int, channels: int) -> Array:
    """Return how many rows are in each strip's stream: all of the tile's but its first, or none beyond the edge."""
    tile_heights = np.minimum(rows - np.arange(0, rows, TILE_ROWS), TILE_ROWS)
    first_channels = np.arange(0, ceil_div(channels, TILE_CHANNELS) * TILE_CHANNELS, STRIP_CHANNELS)
    return np.tile(np.outer(tile_heights - 1, first_channels < channels).reshape(-1), num_chunks)


def _predict(integers: Array) -> Array:
    """Return the predictions for all rows but the first. Each moves a quarter of the way to the row before it."""
    predictions = integers[:-1].copy()
    for row in range(1, len(predictions)):
        predictions[row] = predictions[row - 1] + ((integers[row] - predictions[row - 1]) >> 2)
    return predictions


def _choose_splits(errors: Array, coded_rows: Array) -> Array:
    """Return `splits[strip, channel]` from the absolute `errors[row, strip, channel]` of the predictions."""
    units = SPLIT_SIXTEENTHS * errors.sum(0) // (16 * np.maximum(coded_rows, 1)[:, None])
    splits: Array = np.minimum(_highest_bit(units | 1), MAX_SPLIT)
    return splits


def _code_values(integers: Array, steps: Array, predictions: Array, splits: Array) -> tuple[Array, Array]:
    """Return each value's code and remainder as one field, and that field's width in bits."""
    differences = (integers >> splits) - _predicted_quotients(predictions, splits)
    distances = np.minimum(differences ^ (differences >> 31), ESCAPE_BITS - 1)
    code_bits = np.maximum(distances + 1, MIN_CODE_BITS)
    is_escape = code_bits == ESCAPE_BITS
    codes = 2 * (code_bits - distances) + (np.where(is_escape, integers, differences) < 0)
    remainder_bits = np.maximum(np.where(is_escape, ESCAPE_SPLIT, splits) - steps, 0)
    remainders = (integers >> steps) & ((1 << remainder_bits) - 1)
    return (codes << remainder_bits) | remainders, code_bits + remainder_bits


def _decode_value(next_bits: Array, predictions: Array, splits: Array) -> tuple[Array, Array]:
    """From the next 32 bits of each stream, return a value's bit pattern, and how many of those bits it takes."""
    code_bits = np.clip(33 - _highest_bit(next_bits), MIN_CODE_BITS, ESCAPE_BITS)
    codes = next_bits >> (32 - code_bits)
    signs = -(codes & 1)
    quotients = _predicted_quotients(predictions, splits) + ((code_bits - (codes >> 1)) ^ signs)
    is_escape = code_bits == ESCAPE_BITS
    quotients = np.where(is_escape, signs, quotients)
    splits = np.where(is_escape, ESCAPE_SPLIT, splits)

    # Take as many bits as a remainder can have. The integer's size then tells how many of them are the next value's.
    integers = (quotients << splits) | ((next_bits >> (32 - code_bits - splits)) & ((1 << splits) - 1))
    is_negative = integers < 0
    magnitudes = np.where(is_negative, ~integers, integers)
    steps = _highest_bit(magnitudes | 8) - 3
    patterns = (magnitudes >> steps) + 8 * steps + 128 * is_negative
    return patterns, code_bits + np.maximum(splits - steps, 0)


def _predicted_quotients(predictions: Array, splits: Array) -> Array:
    """Divide by 2 ** split, and round to the nearest."""
    quotients: Array = (predictions + ((1 << splits) >> 1)) >> splits
    return quotients


def _highest_bit(numbers: Array) -> Array:
    """Return the position of each number's highest set bit, or -1 for zero."""
    bit_lengths: Array = np.frexp(numbers)[1]
    return bit_lengths - 1


def _write_streams(fields: Array, widths: Array, lengths: Array, tile_bytes: int) -> Array:
    """Return `streams[tile, byte]`, in which each strip's `fields[row, strip, channel]` take `lengths[tile, strip]`."""
    num_tiles = len(lengths)
    num_words = num_tiles * tile_bytes // 4
    fields = fields.swapaxes(0, 1).reshape(lengths.size, -1).astype(np.uint64)
    widths = widths.swapaxes(0, 1).reshape(lengths.size, -1)
    ends = _first_bits(lengths, tile_bytes)[:, None] + widths.cumsum(1)
    # A field reaches into two words at most. No two fields share a bit, so adding them up joins them.
    word_pairs = (fields << (-ends & 31).astype(np.uint64)).reshape(-1)
    last_words = ((ends + 31) >> 5).reshape(-1)
    words = np.bincount(last_words, word_pairs & 0xFFFFFFFF, num_words + 1)[1:]
    words[:-1] += np.bincount(last_words, word_pairs >> 32, num_words + 1)[2:]
    return words.astype("<u4").view(np.uint8).reshape(num_tiles, tile_bytes)


def _read_streams(data: Array, starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Return the 64 bits from each word of the tiles' streams on, and the bit at which each strip's stream starts."""
    tile_bytes = 4 * (lengths.sum(1).max() // 4 + 2)
    words = read_rows(data, starts, tile_bytes).view("<u4").reshape(-1).astype(np.int64)
    return (words[:-1] << 32) | words[1:], _first_bits(lengths, tile_bytes)


def _first_bits(lengths: Array, tile_bytes: int) -> Array:
    """Return the bit at which each strip's stream starts, if the tiles' streams start `tile_bytes` apart."""
    first_bytes: Array = tile_bytes * np.arange(len(lengths))[:, None] + lengths.cumsum(1) - lengths
    return 8 * first_bytes.reshape(-1)
