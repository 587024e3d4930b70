"""The steps of coding fp8 values, for the kernels in `fp8_packing.py`. Each mirrors `transfer/fp8_codec.py` exactly.

Tensors here have one element for each strip of the tile. A tuple has one such tensor for each channel of a strip.
"""

import triton
import triton.language as tl

from kvlift.transfer import fp8_codec
from kvlift.transfer.cuda import simd

_EACH_BYTE = tl.constexpr(0x01010101)
_MAX_SPLIT = tl.constexpr(fp8_codec.MAX_SPLIT)
_SPLIT_SIXTEENTHS = tl.constexpr(fp8_codec.SPLIT_SIXTEENTHS)
_MIN_CODE_BITS = tl.constexpr(fp8_codec.MIN_CODE_BITS)
_ESCAPE_BITS = tl.constexpr(fp8_codec.ESCAPE_BITS)
_ESCAPE_SPLIT = tl.constexpr(fp8_codec.ESCAPE_SPLIT)


@triton.jit
def to_integers(patterns):
    """Return the fixed-point integers, and the steps, of the four values in each word."""
    exponents = (patterns >> 3) & (15 * _EACH_BYTE)
    is_normal = ((exponents + 15 * _EACH_BYTE) >> 4) & _EACH_BYTE
    step_bytes = exponents - is_normal
    sign_masks = ((patterns >> 7) & _EACH_BYTE) * 255
    significand_bytes = ((patterns & (7 * _EACH_BYTE)) + 8 * is_normal) ^ sign_masks
    integers = ()
    steps = ()
    for channel in tl.static_range(4):
        significand = (significand_bytes.to(tl.int32) << (24 - 8 * channel)) >> 24
        step = (step_bytes.to(tl.int32) >> (8 * channel)) & 255
        integers += (significand << step,)
        steps += (step,)
    return integers, steps


@triton.jit
def to_patterns(integers, steps):
    """The inverse of `to_integers`."""
    significand_bytes = tl.zeros(integers[0].shape, tl.uint32)
    step_bytes = tl.zeros(integers[0].shape, tl.uint32)
    for channel in tl.static_range(4):
        significand_bytes |= ((integers[channel] >> steps[channel]) & 255).to(tl.uint32) << (8 * channel)
        step_bytes += steps[channel].to(tl.uint32) << (8 * channel)
    is_negative = (significand_bytes >> 7) & _EACH_BYTE
    return (significand_bytes ^ (255 * is_negative)) + 8 * step_bytes + 128 * is_negative


@triton.jit
def predict(predictions, integers):
    """Return the next row's predictions, from this row's predictions and values."""
    moved = ()
    for channel in tl.static_range(4):
        moved += (predictions[channel] + ((integers[channel] - predictions[channel]) >> 2),)
    return moved


@triton.jit
def add_errors(errors, integers, predictions):
    """Add the absolute errors of this row's predictions to those of the rows before."""
    sums = ()
    for channel in tl.static_range(4):
        sums += (errors[channel] + tl.abs(integers[channel] - predictions[channel]),)
    return sums


@triton.jit
def choose_splits(errors, coded_rows):
    """Return a strip's four splits as nibbles, from the sums of its channels' absolute errors."""
    split_nibbles = tl.zeros_like(errors[0])
    for channel in tl.static_range(4):
        units = errors[channel] * _SPLIT_SIXTEENTHS // (16 * tl.maximum(coded_rows, 1))
        split_nibbles |= tl.minimum(simd.highest_bit(units | 1), _MAX_SPLIT) << (4 * channel)
    return split_nibbles


@triton.jit
def nibbles(word):
    return word & 15, (word >> 4) & 15, (word >> 8) & 15, (word >> 12) & 15


@triton.jit
def code_value(integer, step, prediction, split):
    """Return a value's code and remainder as one field, and that field's width in bits."""
    difference = (integer >> split) - ((prediction + ((1 << split) >> 1)) >> split)
    distance = tl.minimum(difference ^ (difference >> 31), _ESCAPE_BITS - 1)
    code_bits = tl.maximum(distance + 1, _MIN_CODE_BITS)
    is_escape = code_bits == _ESCAPE_BITS
    code = 2 * (code_bits - distance) - (tl.where(is_escape, integer, difference) >> 31)
    remainder_bits = tl.maximum(tl.where(is_escape, _ESCAPE_SPLIT, split) - step, 0)
    remainder = (integer >> step) & ((1 << remainder_bits) - 1)
    return ((code << remainder_bits) | remainder).to(tl.uint32), code_bits + remainder_bits


@triton.jit
def decode_value(next_bits, prediction, split):
    """From a stream's next 32 bits, return a value's integer and step, and how many of those bits it takes.

    Whatever the bits are, that is 32 at most.
    """
    # A long code starts with zeros, and ends one bit after its first one.
    unread_bits = tl.minimum(tl.maximum(simd.highest_bit(next_bits) - 1, 32 - _ESCAPE_BITS), 32 - _MIN_CODE_BITS)
    code_bits = 32 - unread_bits
    code = (next_bits >> unread_bits.to(tl.uint32)).to(tl.int32)
    sign = -(code & 1)
    quotient = ((prediction + ((1 << split) >> 1)) >> split) + ((code_bits - (code >> 1)) ^ sign)
    is_escape = code_bits == _ESCAPE_BITS
    quotient = tl.where(is_escape, sign, quotient)
    split = tl.where(is_escape, _ESCAPE_SPLIT, split)

    # Take as many bits as a remainder can have. The integer's size then tells how many of them are the next value's.
    integer = shift_in(quotient.to(tl.uint32), next_bits << code_bits.to(tl.uint32), split).to(tl.int32)
    step = tl.maximum(simd.highest_bit(integer) - 3, 0)
    return integer >> step << step, step, code_bits + tl.maximum(split - step, 0)


@triton.jit
def shift_in(word, next_word, num_bits):
    """Shift `word` left by fewer than 32 bits, and fill it up from the top of `next_word`."""
    both = (word.to(tl.uint64) << 32) | next_word.to(tl.uint64)
    return ((both << num_bits.to(tl.uint64)) >> 32).to(tl.uint32)


@triton.jit
def reverse_bytes(word):
    return (word << 24) | ((word & 0xFF00) << 8) | ((word >> 8) & 0xFF00) | (word >> 24)
