"""Packing rows of small numbers into a few bits each, lowest bit first, with whole-array numpy operations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class _MergeRound(NamedTuple):
    """One of the three rounds that merge the eight fields of a 64-bit word, by pairs, into one."""

    low_mask: np.uint64
    """Selects the lower field of each pair, which stays where it is."""
    gap_bits: int
    """How far the upper field moves to meet it."""


def pack_fields(fields: NDArray[Any], bits: int) -> NDArray[Any]:
    """Return `bytes[row, byte]` with the low `bits` bits of each of `fields[row, field]`, in multiples of 8 fields."""
    words = np.ascontiguousarray(fields.astype(np.uint8) & ((1 << bits) - 1))
    if bits == 8:
        return words
    words = words.view("<u8")
    for low_mask, gap_bits in _merge_rounds(bits):
        words = (words & low_mask) | ((words & ~low_mask) >> gap_bits)
    word_bytes = words.view(np.uint8).reshape(len(fields), -1, 8)
    return word_bytes[:, :, :bits].reshape(len(fields), -1)


def unpack_fields(packed: NDArray[Any], bits: int) -> NDArray[Any]:
    """The inverse of `pack_fields`: return a uint8 for each field."""
    if bits == 8:
        return packed
    num_rows = len(packed)
    num_words = packed.shape[1] // bits
    word_bytes = np.zeros((num_rows, num_words, 8), np.uint8)
    word_bytes[:, :, :bits] = packed.reshape(num_rows, num_words, bits)
    words = word_bytes.view("<u8")
    for low_mask, gap_bits in reversed(_merge_rounds(bits)):
        words = (words & low_mask) | ((words & ~low_mask) << gap_bits)
    return words.view(np.uint8).reshape(num_rows, num_words * 8)


def _merge_rounds(bits: int) -> list[_MergeRound]:
    rounds = []
    for number in range(3):
        field_stride = 8 << number
        field_bits = bits << number
        field_mask = (1 << field_bits) - 1
        low_mask = sum(field_mask << first_bit for first_bit in range(0, 64, 2 * field_stride))
        rounds.append(_MergeRound(np.uint64(low_mask), field_stride - field_bits))
    return rounds
