"""The steps of coding a tile, for the kernels in `packing.py`. Each mirrors a step of `transfer/codec.py` exactly.

Tensors here have one word for each octet of the tile, with a lane for each of its eight values.
"""

import triton
import triton.language as tl

from kvlift.transfer import codec
from kvlift.transfer.cuda import simd
from kvlift.transfer.cuda.addressing import pointer, unsigned_type
from kvlift.transfer.cuda.simd import EACH_BYTE, EACH_NIBBLE, EVEN_BYTES

SYMBOL_DROP_8 = tl.constexpr(codec.SYMBOL_DROP_8)
SYMBOL_ZERO = tl.constexpr(codec.SYMBOL_ZERO)
SYMBOL_LITERAL = tl.constexpr(codec.SYMBOL_LITERAL)
BASES_BYTES = tl.constexpr(codec.TILE_CHANNELS)


@triton.constexpr_function
def predictor_bytes(rows):
    """A tile starts with a byte for each of its 64 channels' bases, and a nibble for each row's shift."""
    return 64 + rows // 2


@triton.constexpr_function
def min_tile_bytes(mantissa_bits, rows):
    """After the predictors, each value has a code of 2 bits, a sign and a mantissa."""
    return predictor_bytes(rows) + rows * 64 * (2 + 1 + mantissa_bits) // 8


@triton.jit
def plane_pointers(tile_start, BITS_BEFORE: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr):
    """Point to each octet's word in the array of `BITS` bits a value, which follows arrays of `BITS_BEFORE` in all."""
    plane_start = tile_start + predictor_bytes(ROWS) + 8 * ROWS * BITS_BEFORE
    # Eight values of BITS bits are BITS bytes.
    return pointer(plane_start, unsigned_type(BITS)) + tl.arange(0, 8 * ROWS)


@triton.jit
def split_values(low, high, EXPONENT_BITS: tl.constexpr):
    """Return the exponents, and the rests (sign and mantissa) in two parts: a whole byte, and a smaller field.

    bfloat16's rests have only the byte, the 8-bit types' only the field, and float16's both.
    """
    if EXPONENT_BITS == 8:
        exponents = simd.blend(EACH_BYTE, low >> 7, high << 1)
        rest_bytes = simd.blend(128 * EACH_BYTE, high, low)
        rest_fields = tl.zeros_like(low)
    else:
        FIELD_SIGN: tl.constexpr = 128 >> EXPONENT_BITS
        exponents = (high >> (7 - EXPONENT_BITS)) & (((1 << EXPONENT_BITS) - 1) * EACH_BYTE)
        signs = (high >> EXPONENT_BITS) & (FIELD_SIGN * EACH_BYTE)
        rest_bytes = low
        rest_fields = signs | (high & ((FIELD_SIGN - 1) * EACH_BYTE))
    return exponents, rest_bytes, rest_fields


@triton.jit
def join_values(exponents, rest_bytes, rest_fields, EXPONENT_BITS: tl.constexpr):
    """Return the values' low bytes and high bytes. This undoes `split_values`."""
    if EXPONENT_BITS == 8:
        low = simd.blend(128 * EACH_BYTE, exponents << 7, rest_bytes)
        high = simd.blend(128 * EACH_BYTE, rest_bytes, exponents >> 1)
    else:
        FIELD_SIGN: tl.constexpr = 128 >> EXPONENT_BITS
        low = rest_bytes
        high = (exponents & (((1 << EXPONENT_BITS) - 1) * EACH_BYTE)) << (7 - EXPONENT_BITS)
        signs = (rest_fields & (FIELD_SIGN * EACH_BYTE)) << EXPONENT_BITS
        high |= signs | (rest_fields & ((FIELD_SIGN - 1) * EACH_BYTE))
    return low, high


@triton.jit
def find_predictors(exponents):
    """For `exponents[row, octet]`, return the bases as eight words, and each row's shift. See `codec._predict`."""
    is_nonzero = simd.bytes_above(exponents, 0)
    channel_counts = tl.sum(is_nonzero, 0)
    # A channel's sum needs 16 bits, so the even and the odd lanes are summed apart.
    even_sums = tl.sum(exponents & EVEN_BYTES, 0)
    odd_sums = tl.sum((exponents >> 8) & EVEN_BYTES, 0)
    bases = tl.zeros_like(channel_counts)
    for lane in tl.static_range(8):
        sums = odd_sums if lane % 2 else even_sums
        channel_sum = (sums >> (lane // 2 * 16)).to(tl.int32) & 0xFFFF
        channel_count = (channel_counts >> (8 * lane)).to(tl.int32) & 255
        bases |= _biased_mean(channel_sum, channel_count, 19 + 4, 255).to(tl.uint64) << (8 * lane)

    excess = simd.sum_bytes(exponents) - simd.sum_bytes(bases[None, :] & (is_nonzero * 255))
    # One sum gives both: a row's count in its low byte, and its excess above that.
    row_sums = tl.sum(excess * 256 + simd.sum_bytes(is_nonzero), 1)
    stored_bases = simd.subtract_bytes(bases, tl.full((8,), 8 * EACH_BYTE, tl.uint64))
    shifts = _biased_mean(row_sums >> 8, row_sums & 255, 19 + 4 + 64, 15)
    return stored_bases, shifts


@triton.jit
def _biased_mean(total, count, BIAS_EIGHTHS: tl.constexpr, MAX: tl.constexpr):
    """Return floor(total / count + BIAS_EIGHTHS / 8), within 0 and `MAX`."""
    # The odd sixteenth keeps the quotient off whole numbers, so that the division's rounding can't matter.
    sixteenths = tl.maximum(16 * total + 2 * BIAS_EIGHTHS * count + 1, 0).to(tl.float32)
    mean = sixteenths / tl.maximum(16 * count, 16).to(tl.float32)
    return tl.minimum(mean.to(tl.int32), MAX)


@triton.jit
def load_predictions(predictors, ROWS: tl.constexpr):
    """Return each value's predicted exponent, from the bases and shifts at this address."""
    octet = tl.arange(0, 8 * ROWS)
    # A row is 8 octets, and a byte holds the shifts of two rows.
    shift_pairs = tl.load(pointer(predictors + BASES_BYTES, tl.uint8) + (octet >> 4)).to(tl.int32)
    shifts = (shift_pairs >> ((octet >> 1) & 4)) & 15
    bases = tl.load(pointer(predictors, tl.uint64) + (octet & 7))
    return simd.add_bytes(bases, shifts.to(tl.uint64) * EACH_BYTE)


@triton.jit
def choose_codes(exponents, predictions, present):
    """Return, as nibbles: codes, symbols (good where the code is 0), and flags for having a symbol and a literal."""
    drop_bytes = simd.subtract_bytes(predictions, exponents)
    two_flags = simd.bytes_to_fields(simd.bytes_above(drop_bytes, 8) | (simd.bytes_above(exponents, 0) << 1), 4)
    is_far = two_flags & EACH_NIBBLE
    is_zero = ((two_flags >> 1) & EACH_NIBBLE) ^ EACH_NIBBLE
    drops = simd.bytes_to_fields(drop_bytes & (15 * EACH_BYTE), 4)

    # A drop is 1, 2 or 3 if it has one of its two low bits set, and no higher one.
    has_low_bit = drops | (drops >> 1)
    is_below_4 = (((drops >> 2) | (drops >> 3) | is_far) & EACH_NIBBLE) ^ EACH_NIBBLE
    has_code = has_low_bit & is_below_4 & present

    symbols = (drops & (7 * EACH_NIBBLE)) | (((drops >> 3) & EACH_NIBBLE) * SYMBOL_DROP_8)
    zero_mask = 7 * is_zero
    zero_symbols = SYMBOL_ZERO * is_zero
    symbols = simd.blend(7 * is_far, SYMBOL_LITERAL * is_far, symbols)
    symbols = simd.blend(zero_mask, zero_symbols, symbols)
    # Padding takes code 1.
    codes = (drops & (3 * has_code)) | (present ^ EACH_NIBBLE)
    has_symbol = present ^ has_code
    has_literal = is_far & (is_zero ^ EACH_NIBBLE)
    return codes, symbols, has_symbol, has_literal


@triton.jit
def write_bits(address, room, first_bit, fields, widths):
    """OR each octet's `widths` bits of `fields` into zeroed memory, end to end. Return how many bits they are."""
    position, total_bits = _bit_positions(first_bit, widths)
    word = position >> 6
    bit = position & 63
    # The bound on `room` bytes only matters if the caller let the KV change after it was measured.
    should_write = (widths > 0) & (word < (room >> 3) - 1)
    words = pointer(address, tl.uint64) + word
    tl.atomic_or(words, fields << bit, should_write, sem="relaxed")
    tl.atomic_or(words + 1, fields >> (-bit & 63), should_write & (bit + widths > 64), sem="relaxed")
    return total_bits


@triton.jit
def read_bits(address, room, first_bit, widths, READ_64: tl.constexpr):
    """Read what `write_bits` wrote, from within `room` bytes. Return each octet's bits, and how many they are in all.

    An octet gets 32 bits, or 64 if `READ_64`. Above its own `widths` bits lies rubbish.
    """
    position, total_bits = _bit_positions(first_bit, widths)
    words = pointer(address, tl.uint32) + tl.minimum(position >> 5, (room >> 2) - 3).to(tl.uint32)
    first_word = tl.load(words)
    second_word = tl.load(words + 1)
    fields = (simd.join_words(first_word, second_word) >> (position & 31)).to(tl.uint32)
    if READ_64:
        upper_fields = (simd.join_words(second_word, tl.load(words + 2)) >> (position & 31)).to(tl.uint32)
        fields = simd.join_words(fields, upper_fields)
    return fields, total_bits


@triton.jit
def _bit_positions(first_bit, widths):
    """Return the bit at which each octet's `widths` bits start, and how many bits they are in all."""
    # A thread has four octets, a quarter of the tile apart. As 16-bit lanes of one word, they share one running sum.
    quarter_shift = 16 * tl.arange(0, 4)[:, None]
    thread_widths = tl.sum(tl.reshape(widths, (4, widths.shape[0] // 4)).to(tl.uint64) << quarter_shift, 0)
    quarter_totals = tl.sum(thread_widths, 0)
    before_in_quarter = tl.cumsum(thread_widths, 0) - thread_widths
    # The product holds, in each lane, the sum of the lanes below it.
    before_in_tile = before_in_quarter + quarter_totals * 0x0001000100010000
    position = tl.reshape((before_in_tile[None, :] >> quarter_shift).to(tl.int32) & 0xFFFF, widths.shape)
    return first_bit + position, ((quarter_totals * 0x0001000100010001) >> 48).to(tl.int32)
