"""SIMD within a register: arithmetic on eight small values at once, each a *lane* of one word.

The lanes are the bytes of a uint64, or the nibbles of a uint32. *Flags* are nibbles that are each 0 or 1.

The codec's kernels run beside the model, so every instruction that they save is the model's. Value by value
they would take twice as many.
"""

import triton
import triton.language as tl

# Multiplying one of these by a small number repeats that number in every lane.
EACH_BYTE = tl.constexpr(0x0101010101010101)
EACH_NIBBLE = tl.constexpr(0x11111111)
EVEN_BYTES = tl.constexpr(0x00FF00FF00FF00FF)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def shuffle(table, indices):
    """Byte `i` of the result is the byte of `table` that nibble `i` of `indices` names, from 0 to 7."""
    low = table.to(tl.uint32)
    high = (table >> 32).to(tl.uint32)
    return join_words(_permute(low, high, indices), _permute(low, high, indices >> 16))


@triton.jit
def look_up(TABLE: tl.constexpr, indices):
    """Turn each nibble of `indices` into that byte of a constant."""
    return shuffle(tl.full(indices.shape, TABLE, tl.uint64), indices)


@triton.jit
def deposit(packed, flags):
    """Spread the lowest bytes of `packed`, in order, over the flagged lanes. The other lanes hold rubbish."""
    # The product holds, in each nibble, the number of flags below it.
    return shuffle(packed, flags * (EACH_NIBBLE - 1))


@triton.jit
def extract(values, flags):
    """Move the flagged bytes, in order, to the lowest lanes, with zeros above them. This undoes `deposit`."""
    indices = tl.zeros_like(flags)
    for lane in tl.static_range(7, -1, -1):
        is_flagged = (flags & (1 << (4 * lane))) != 0
        indices = tl.where(is_flagged, indices * 16 + lane, indices)
    packed = shuffle(values, indices)
    return packed & look_up(0xFF00, lowest_flags(count_flags(flags)))


@triton.jit
def lowest_flags(num_lanes):
    """Return flags for the lowest `num_lanes` lanes."""
    return (tl.full(num_lanes.shape, EACH_NIBBLE, tl.uint64) >> (32 - 4 * num_lanes)).to(tl.uint32)


@triton.jit
def count_flags(flags):
    return ((flags * EACH_NIBBLE) >> 28).to(tl.int32)


@triton.jit
def flag_equal(nibbles, VALUE: tl.constexpr):
    """Return flags for the nibbles that equal `VALUE`. No nibble may exceed 7."""
    difference = nibbles ^ (VALUE * EACH_NIBBLE)
    # Adding 7 carries into a nibble's top bit unless the nibble is 0.
    differs = ((difference + 7 * EACH_NIBBLE) >> 3) & EACH_NIBBLE
    return differs ^ EACH_NIBBLE


@triton.jit
def bytes_above(values, LIMIT: tl.constexpr):
    """Return 1 in each byte that exceeds `LIMIT`, which must be below 128, and 0 in the others."""
    carried = (values & (127 * EACH_BYTE)) + (127 - LIMIT) * EACH_BYTE
    return ((carried | values) >> 7) & EACH_BYTE


@triton.jit
def add_bytes(values, small):
    """Add byte by byte, modulo 256. The bytes of `small` must be below 128."""
    low_sums = (values & (127 * EACH_BYTE)) + small
    return low_sums ^ (values & (128 * EACH_BYTE))


@triton.jit
def subtract_bytes(left, right):
    """Subtract byte by byte, modulo 256."""
    # With each top bit set beforehand, no byte borrows from the next. The top bits are put right afterwards.
    low_differences = (left | (128 * EACH_BYTE)) - (right & (127 * EACH_BYTE))
    top_bits_agree = (left ^ right ^ (255 * EACH_BYTE)) & (128 * EACH_BYTE)
    return low_differences ^ top_bits_agree


@triton.jit
def sum_bytes(values):
    sums_of_2 = (values & EVEN_BYTES) + ((values >> 8) & EVEN_BYTES)
    sums_of_4 = sums_of_2.to(tl.uint32) + (sums_of_2 >> 32).to(tl.uint32)
    return ((sums_of_4 * 0x10001) >> 16).to(tl.int32)


@triton.jit
def blend(mask, where_set, where_clear):
    """Take each bit from one of two words, as `mask` says."""
    return ((where_set ^ where_clear) & mask) ^ where_clear


@triton.jit
def bytes_to_fields(values, BITS: tl.constexpr):
    """Pack eight bytes into fields of `BITS` bits, up to 4. The bytes' higher bits must be zero."""
    low = values.to(tl.uint32)
    high = (values >> 32).to(tl.uint32)
    return _pack_four_bytes(low, BITS) | (_pack_four_bytes(high, BITS) << (4 * BITS))


@triton.jit
def fields_to_nibbles(fields, BITS: tl.constexpr):
    """Spread eight fields of `BITS` bits, up to 4, into nibbles. What lies above the eighth field is ignored."""
    fields = fields.to(tl.uint32)
    # Each round splits every run of fields in two, and moves the upper half to its place.
    for split in tl.static_range(3):
        lower = fields & _lower_halves(BITS, split)
        upper = (fields >> ((4 * BITS) >> split)) & _lower_halves(BITS, split)
        fields = lower | (upper << (16 >> split))
    return fields


@triton.jit
def nibbles_to_bytes(nibbles):
    """No nibble may exceed 7."""
    return look_up(0x0706050403020100, nibbles)


@triton.jit
def deinterleave(front, back):
    """Split eight 16-bit values, four in each word, into their low bytes and their high bytes."""
    front_low = front.to(tl.uint32)
    front_high = (front >> 32).to(tl.uint32)
    back_low = back.to(tl.uint32)
    back_high = (back >> 32).to(tl.uint32)
    even = tl.full(front_low.shape, 0x6420, tl.uint32)
    odd = tl.full(front_low.shape, 0x7531, tl.uint32)
    low_bytes = join_words(_permute(front_low, front_high, even), _permute(back_low, back_high, even))
    high_bytes = join_words(_permute(front_low, front_high, odd), _permute(back_low, back_high, odd))
    return low_bytes, high_bytes


@triton.jit
def interleave(low_bytes, high_bytes):
    """Make eight 16-bit values, four in each of two words, from their low bytes and their high bytes."""
    front = join_words(low_bytes.to(tl.uint32), high_bytes.to(tl.uint32))
    back = join_words((low_bytes >> 32).to(tl.uint32), (high_bytes >> 32).to(tl.uint32))
    order = tl.full(low_bytes.shape, 0x73625140, tl.uint32)
    return shuffle(front, order), shuffle(back, order)


@triton.jit
def join_words(low, high):
    return low.to(tl.uint64) | (high.to(tl.uint64) << 32)


@triton.jit
def highest_bit(words):
    """Return the position of each 32-bit word's highest one, or in a negative word its highest zero. -1 means none."""
    if _IS_INTERPRETED:
        magnitudes = tl.where(words < 0, ~words, words).to(tl.float64)
        exponents = (magnitudes.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
        positions = tl.maximum(exponents, -1)
    else:
        INSTRUCTION: tl.constexpr = "bfind.s32 $0, $1;" if words.dtype == tl.int32 else "bfind.u32 $0, $1;"
        positions = tl.inline_asm_elementwise(INSTRUCTION, "=r,r", [words], tl.int32, is_pure=True, pack=1)
    return positions


@triton.jit
def _pack_four_bytes(word, BITS: tl.constexpr):
    pairs = (word | (word >> (8 - BITS))) & (((1 << (2 * BITS)) - 1) * 0x10001)
    return (pairs | (pairs >> (16 - 2 * BITS))) & ((1 << (4 * BITS)) - 1)


@triton.constexpr_function
def _lower_halves(bits, split):
    """Return the mask of the fields that stay in place in this round of `fields_to_nibbles`."""
    half_mask = (1 << ((4 * bits) >> split)) - 1
    return sum(half_mask << first_bit for first_bit in range(0, 32, 32 >> split))


@triton.jit
def _permute(low, high, indices):
    """Return four of the eight bytes of two words, chosen by the four low nibbles of `indices`."""
    if _IS_INTERPRETED:
        # Triton's interpreter runs no assembly.
        table = join_words(low, high)
        chosen = tl.zeros_like(low)
        for lane in tl.static_range(4):
            index = (indices >> (4 * lane)) & 7
            chosen |= ((table >> (8 * index)).to(tl.uint32) & 255) << (8 * lane)
    else:
        chosen = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, indices], tl.uint32, is_pure=True, pack=1
        )
    return chosen
