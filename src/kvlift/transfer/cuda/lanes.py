"""Arithmetic on eight values at once, each a *lane* of one word: the bytes of a uint64, or the nibbles of a uint32.

The codec's kernels run beside the model, so every instruction they save is the model's. Lane by lane
they would take twice as many.
"""

import triton
import triton.language as tl

BYTES = tl.constexpr(0x0101010101010101)
NIBBLES = tl.constexpr(0x11111111)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def select(table, indices):
    """Byte `i` of the result is the byte of `table` that nibble `i` of `indices` names, from 0 to 7."""
    low, high = table.to(tl.uint32), (table >> 32).to(tl.uint32)
    return join(_permute(low, high, indices), _permute(low, high, indices >> 16))


@triton.jit
def look_up(TABLE: tl.constexpr, indices):
    return select(tl.full(indices.shape, TABLE, tl.uint64), indices)


@triton.jit
def deposit(packed, flags):
    """The bytes of `packed`, in order, in the lanes whose nibble of `flags` is 1. Others hold rubbish."""
    return select(packed, flags * (NIBBLES - 1))


@triton.jit
def extract(values, flags):
    """The inverse of `deposit`, with zeros above the bytes that were flagged."""
    indices = tl.zeros_like(flags)
    for lane in tl.static_range(7, -1, -1):
        indices = tl.where(flags & (1 << 4 * lane) != 0, indices * 16 + lane, indices)
    return select(values, indices) & look_up(0xFF00, first(count(flags)))


@triton.jit
def first(lanes):
    """Flags for the lowest `lanes` lanes."""
    return (tl.full(lanes.shape, NIBBLES, tl.uint64) >> 32 - 4 * lanes).to(tl.uint32)


@triton.jit
def count(flags):
    return (flags * NIBBLES >> 28).to(tl.int32)


@triton.jit
def equal(nibbles, VALUE: tl.constexpr):
    """Flags for the nibbles that equal `VALUE`. None may exceed 7."""
    return ((nibbles ^ VALUE * NIBBLES) + 7 * NIBBLES >> 3 & NIBBLES) ^ NIBBLES


@triton.jit
def above(values, LIMIT: tl.constexpr):
    """1 in each byte that exceeds `LIMIT`, which is below 128."""
    return ((values & 127 * BYTES) + (127 - LIMIT) * BYTES | values) >> 7 & BYTES


@triton.jit
def add(values, small):
    """Bytewise, modulo 256. The bytes of `small` are below 128."""
    return (values & 127 * BYTES) + small ^ values & 128 * BYTES


@triton.jit
def subtract(left, right):
    """Bytewise, modulo 256."""
    return (left | 128 * BYTES) - (right & 127 * BYTES) ^ (left ^ right ^ 255 * BYTES) & 128 * BYTES


@triton.jit
def total(values):
    """The sum of the bytes."""
    pairs = (values & 0x00FF00FF00FF00FF) + (values >> 8 & 0x00FF00FF00FF00FF)
    return ((pairs.to(tl.uint32) + (pairs >> 32).to(tl.uint32)) * 0x10001 >> 16).to(tl.int32)


@triton.jit
def narrow(values, BITS: tl.constexpr):
    """Bytes as fields of `BITS` bits, up to 4. The bytes' higher bits must be zero."""
    low, high = values.to(tl.uint32), (values >> 32).to(tl.uint32)
    return _narrow_half(low, BITS) | _narrow_half(high, BITS) << 4 * BITS


@triton.jit
def widen(fields, BITS: tl.constexpr):
    """Fields of `BITS` bits, up to 4, as nibbles. What lies above the eighth field is ignored."""
    fields = fields.to(tl.uint32)
    for step in tl.static_range(3):
        low = fields & _low_halves(BITS, step)
        fields = low | (fields >> (4 * BITS >> step) & _low_halves(BITS, step)) << (16 >> step)
    return fields


@triton.jit
def to_bytes(nibbles):
    """Nibbles of at most 7, as bytes."""
    return look_up(0x0706050403020100, nibbles)


@triton.jit
def unzip(front, back):
    """The even and the odd bytes of 16: the low and the high bytes of eight 16-bit values."""
    a, b, c, d = front.to(tl.uint32), (front >> 32).to(tl.uint32), back.to(tl.uint32), (back >> 32).to(tl.uint32)
    even, odd = tl.full(a.shape, 0x6420, tl.uint32), tl.full(a.shape, 0x7531, tl.uint32)
    return join(_permute(a, b, even), _permute(c, d, even)), join(_permute(a, b, odd), _permute(c, d, odd))


@triton.jit
def interleave(low, high):
    """The inverse of `unzip`."""
    front = join(low.to(tl.uint32), high.to(tl.uint32))
    back = join((low >> 32).to(tl.uint32), (high >> 32).to(tl.uint32))
    order = tl.full(low.shape, 0x73625140, tl.uint32)
    return select(front, order), select(back, order)


@triton.jit
def join(low, high):
    return low.to(tl.uint64) | high.to(tl.uint64) << 32


@triton.jit
def _narrow_half(half, BITS: tl.constexpr):
    half = (half | half >> 8 - BITS) & ((1 << 2 * BITS) - 1) * 0x10001
    return (half | half >> 16 - 2 * BITS) & (1 << 4 * BITS) - 1


@triton.constexpr_function
def _low_halves(bits, step):
    return sum((1 << (4 * bits >> step)) - 1 << at for at in range(0, 32, 32 >> step))


@triton.jit
def _permute(low, high, indices):
    """Four of the eight bytes of two words, chosen by the four low nibbles of `indices`."""
    if _INTERPRETED:
        table = join(low, high)
        chosen = tl.zeros_like(low)
        for lane in tl.static_range(4):
            chosen |= ((table >> 8 * (indices >> 4 * lane & 7)).to(tl.uint32) & 255) << 8 * lane
    else:
        chosen = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, indices], tl.uint32, True, 1
        )
    return chosen
