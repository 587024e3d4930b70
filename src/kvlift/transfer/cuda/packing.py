"""The codec of `transfer/codec.py`, fused with the gather and the scatter.

Eight neighbouring channels of one row are a *group*. A group lives in one thread's registers as the
lanes of a few words, so all that threads exchange is one running sum for each of the two streams.

A save takes two passes. `measure_tiles` finds the predictors and each tile's size, so that the host can
reserve exactly the room needed, and `pack_tiles` then writes every tile straight to its place.
"""

import triton
import triton.language as tl

from kvlift.transfer import codec
from kvlift.transfer.cuda import lanes
from kvlift.transfer.cuda.copying import (
    IN_CHUNK,
    IN_LAYER,
    PACKED,
    aligned,
    find_in_pages,
    find_segment,
    pointer,
    this_record,
    this_tile,
)
from kvlift.transfer.cuda.lanes import BYTES, NIBBLES

EIGHT, ZERO, LITERAL = map(tl.constexpr, (codec.EIGHT, codec.ZERO, codec.LITERAL))
SPARE = tl.constexpr(codec.SPARE)
PREDICTOR_BYTES = tl.constexpr(96)
"""The most that a tile's bases and shifts take."""

# Tables for `lanes.look_up`, by symbol.
DROPS = tl.constexpr(0x0706050400000000 | 8 << 8 * codec.EIGHT)
IS_DROP = tl.constexpr(0xFFFFFFFFFFFFFFFF ^ 0xFF << 8 * codec.ZERO ^ 0xFF << 8 * codec.LITERAL)
IS_LITERAL = tl.constexpr(0xFF << 8 * codec.LITERAL)


@triton.jit
def measure_tiles(
    tiles, columns, blocks, pages, chunk_tiles, predictors, sizes,
    EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    tile = this_tile(tiles)
    low, high, present = _gather(tile, columns, blocks, pages, EXPONENT + MANTISSA > 8, ROWS, VECTOR)
    exponents, _, _small = _take_apart(low, high, EXPONENT)
    bases, shifts = _predict(tl.reshape(exponents, (ROWS, 8)))
    predicted = tl.reshape(lanes.add(bases[None, :], shifts.to(tl.uint64)[:, None] * BYTES), (8 * ROWS,))
    _codes, _symbols, escaped, literal = _classify(exponents, predicted, present)
    counts = tl.sum(lanes.count(escaped) + (lanes.count(literal) << 16), 0)
    size = _fixed_bytes(MANTISSA, ROWS) + (3 * (counts & 0xFFFF) + 7) // 8 + (counts >> 16)

    number = tl.program_id(1) * chunk_tiles.to(tl.int32) + tl.load(tile + IN_CHUNK)
    tl.store(pointer(sizes, tl.int32) + number, size + 7 & -8)
    kept = predictors + number.to(tl.int64) * PREDICTOR_BYTES
    tl.store(pointer(kept, tl.uint64) + tl.arange(0, 8), bases)
    nibbles = tl.sum(tl.reshape(shifts, (ROWS // 8, 8)) << 4 * tl.arange(0, 8)[None, :], 1)
    tl.store(pointer(kept + 64, tl.int32) + tl.arange(0, ROWS // 8), nibbles)


@triton.jit
def pack_tiles(
    tiles, columns, blocks, pages, slot, records, packed, headers, header_bytes, first_layer,
    chunk_tiles, predictors, starts,
    EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Write into a zeroed slot."""
    tile, record = this_tile(tiles), this_record(records)
    if tl.load(record + PACKED) != packed:
        return
    low, high, present = _gather(tile, columns, blocks, pages, EXPONENT + MANTISSA > 8, ROWS, VECTOR)
    exponents, whole, small = _take_apart(low, high, EXPONENT)
    number = tl.program_id(1) * chunk_tiles.to(tl.int32) + tl.load(tile + IN_CHUNK)
    kept = predictors + number.to(tl.int64) * PREDICTOR_BYTES
    codes, symbols, escaped, literal = _classify(exponents, _prediction(kept, ROWS), present)

    segment, length = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    start = tl.load(pointer(starts, tl.int32) + number)
    tl.store(pointer(segment, tl.int32) + tl.load(tile + IN_LAYER), start)
    at = segment + start
    word = tl.arange(0, 16)
    used = word < _planes_at(ROWS) // 8
    tl.store(pointer(at, tl.uint64) + word, tl.load(pointer(kept, tl.uint64) + word, used), used)
    tl.store(_plane(at, 0, 2, ROWS), lanes.narrow(lanes.to_bytes(codes), 2).to(tl.uint16))
    WHOLE: tl.constexpr = (MANTISSA + 1) & 8
    if WHOLE:
        tl.store(_plane(at, 2, 8, ROWS), whole)
    if (MANTISSA + 1) & 4:
        tl.store(_plane(at, 2 + WHOLE, 4, ROWS), lanes.narrow(small, 4))
    if (MANTISSA + 1) & 3:
        tl.store(_plane(at, 2 + WHOLE, 2, ROWS), lanes.narrow(small & 3 * BYTES, 2).to(tl.uint16))
        tl.store(_plane(at, 4 + WHOLE, 1, ROWS), lanes.narrow(small >> 2 & BYTES, 1).to(tl.uint8))

    streams, length = at + _fixed_bytes(MANTISSA, ROWS), length - start - _fixed_bytes(MANTISSA, ROWS)
    window = lanes.narrow(lanes.extract(lanes.to_bytes(symbols), escaped), 3).to(tl.uint64)
    bits = _append(streams, length, 0, window, 3 * lanes.count(escaped))
    _append(streams, length, bits + 7 & -8, lanes.extract(exponents, literal), 8 * lanes.count(literal))


@triton.jit
def unpack_tiles(
    tiles, columns, blocks, pages, slot, records, packed, headers, header_bytes, first_layer,
    EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Whatever a chunk holds, reads stay in its part of the slot, and where we write depends on the tables alone."""
    tile, record = this_tile(tiles), this_record(records)
    if tl.load(record + PACKED) != packed:
        return
    segment, length = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    start = tl.load(pointer(segment, tl.int32) + tl.load(tile + IN_LAYER))
    start = tl.minimum(tl.maximum(start, 0), length - _fixed_bytes(MANTISSA, ROWS) - SPARE) & -8
    at = segment + start
    codes = lanes.widen(tl.load(_plane(at, 0, 2, ROWS)), 2)
    predicted = _prediction(at, ROWS)
    WHOLE: tl.constexpr = (MANTISSA + 1) & 8
    whole = tl.load(_plane(at, 2, 8, ROWS)) if WHOLE else tl.zeros_like(predicted)
    small = tl.zeros_like(predicted)
    if (MANTISSA + 1) & 4:
        nibbles = tl.load(_plane(at, 2 + WHOLE, 4, ROWS))
        small = lanes.to_bytes(nibbles & 7 * NIBBLES) | lanes.look_up(8 << 8, nibbles >> 3 & NIBBLES)
    if (MANTISSA + 1) & 3:
        nibbles = lanes.widen(tl.load(_plane(at, 2 + WHOLE, 2, ROWS)), 2)
        small = lanes.to_bytes(nibbles | lanes.widen(tl.load(_plane(at, 4 + WHOLE, 1, ROWS)), 1) << 2)

    # Symbols are resolved while they still lie end to end, and only then dealt out to their lanes.
    streams, length = at + _fixed_bytes(MANTISSA, ROWS), length - start - _fixed_bytes(MANTISSA, ROWS)
    escaped = lanes.equal(codes, 0)
    window, bits = _take(streams, length, 0, 3 * lanes.count(escaped), False)
    symbols = lanes.widen(window, 3)
    literal = lanes.equal(symbols, LITERAL) & lanes.first(lanes.count(escaped))
    window, _ = _take(streams, length, bits + 7 & -8, 8 * lanes.count(literal), True)
    amounts = lanes.look_up(DROPS, symbols) | lanes.deposit(window, literal) & lanes.look_up(IS_LITERAL, symbols)

    coded = lanes.look_up(0xFFFFFF00, codes)
    amounts = _blend(coded, lanes.to_bytes(codes), lanes.deposit(amounts, escaped))
    is_drop = coded | lanes.deposit(lanes.look_up(IS_DROP, symbols), escaped)
    exponents = _blend(is_drop, lanes.subtract(predicted, amounts), amounts)
    low, high = _put_together(exponents, whole, small, EXPONENT)
    _scatter(tile, columns, blocks, pages, low, high, EXPONENT + MANTISSA > 8, ROWS, VECTOR)


@triton.jit
def _gather(tile, columns, blocks, pages, WIDE: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr):
    """Each group's low and high bytes, and flags for the lanes that aren't padding. 8-bit values are all high."""
    paged, exists = _find_groups(tile, columns, blocks, pages, WIDE, ROWS, VECTOR)
    loaded = tl.load(paged, exists, other=0).to(tl.uint64)
    if VECTOR:
        present = tl.where(tl.reshape(exists, (8 * ROWS,)), NIBBLES, 0)
        if WIDE:
            front, back = tl.split(loaded)
            low, high = lanes.unzip(front, back)
        else:
            low = tl.reshape(loaded, (8 * ROWS,))
            high = low
    else:
        lane = tl.arange(0, 8)[None, :]
        present = tl.sum(exists.to(tl.int32) << 4 * lane, 1)
        low = tl.sum((loaded & 255) << 8 * lane, 1)
        high = tl.sum(loaded >> 8 << 8 * lane, 1) if WIDE else low
    return low, high, present.to(tl.uint32)


@triton.jit
def _scatter(tile, columns, blocks, pages, low, high, WIDE: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr):
    paged, exists = _find_groups(tile, columns, blocks, pages, WIDE, ROWS, VECTOR)
    if VECTOR:
        if WIDE:
            front, back = lanes.interleave(low, high)
            values = tl.join(front, back)
        else:
            values = high[:, None]
    else:
        lane = tl.arange(0, 8)[None, :]
        values = high[:, None] >> 8 * lane & 255
        if WIDE:
            values = values << 8 | low[:, None] >> 8 * lane & 255
    tl.store(paged, values.to(paged.dtype.element_ty), exists)


@triton.jit
def _find_groups(tile, columns, blocks, pages, WIDE: tl.constexpr, ROWS: tl.constexpr, VECTOR: tl.constexpr):
    """Pointers to the tile in the pages: [group, word] where a column is a whole group, else [group, lane]."""
    group = tl.arange(0, 8 * ROWS)[:, None]
    column = group & 7 if VECTOR else 8 * (group & 7) + tl.arange(0, 8)[None, :]
    address, exists = find_in_pages(tile, columns, blocks, pages, group >> 3, column)
    if VECTOR:
        paged = aligned(address, tl.uint64, 16) + tl.arange(0, 2)[None, :] if WIDE else pointer(address, tl.uint64)
    else:
        paged = pointer(address, tl.uint16 if WIDE else tl.uint8)
    return paged, exists


@triton.jit
def _take_apart(low, high, EXPONENT: tl.constexpr):
    """Exponents, and the sign and mantissa as a whole byte, a small field or both."""
    if EXPONENT == 8:
        exponents = _blend(BYTES, low >> 7, high << 1)
        whole, small = _blend(128 * BYTES, high, low), tl.zeros_like(low)
    else:
        SIGN: tl.constexpr = 128 >> EXPONENT
        exponents = high >> 7 - EXPONENT & ((1 << EXPONENT) - 1) * BYTES
        whole, small = low, high >> EXPONENT & SIGN * BYTES | high & (SIGN - 1) * BYTES
    return exponents, whole, small


@triton.jit
def _put_together(exponents, whole, small, EXPONENT: tl.constexpr):
    if EXPONENT == 8:
        low, high = _blend(128 * BYTES, exponents << 7, whole), _blend(128 * BYTES, whole, exponents >> 1)
    else:
        SIGN: tl.constexpr = 128 >> EXPONENT
        low, high = whole, (exponents & ((1 << EXPONENT) - 1) * BYTES) << 7 - EXPONENT
        high |= (small & SIGN * BYTES) << EXPONENT | small & (SIGN - 1) * BYTES
    return low, high


@triton.jit
def _blend(mask, ones, zeros):
    return (ones ^ zeros) & mask ^ zeros


@triton.jit
def _predict(exponents):
    """`codec._predict`, for `exponents[row, group]`: the bases of each group, and the shift of each row."""
    counted = lanes.above(exponents, 0)
    counts = tl.sum(counted, 0)
    even, odd = tl.sum(exponents & 0x00FF00FF00FF00FF, 0), tl.sum(exponents >> 8 & 0x00FF00FF00FF00FF, 0)
    bases = tl.zeros_like(counts)
    for lane in tl.static_range(8):
        sums = ((odd if lane % 2 else even) >> lane // 2 * 16).to(tl.int32) & 0xFFFF
        bases |= _mean(sums, (counts >> 8 * lane).to(tl.int32) & 255, 19 + 4, 255).to(tl.uint64) << 8 * lane
    excess = lanes.total(exponents) - lanes.total(bases[None, :] & counted * 255)
    both = tl.sum(excess * 256 + lanes.total(counted), 1)
    return lanes.subtract(bases, tl.full((8,), 8 * BYTES, tl.uint64)), _mean(both >> 8, both & 255, 19 + 4 + 64, 15)


@triton.jit
def _mean(total, count, EIGHTHS: tl.constexpr, MOST: tl.constexpr):
    """floor(total / count + EIGHTHS / 8) within 0 and `MOST`. The odd sixteenth keeps rounding from mattering."""
    sixteenths = tl.maximum(16 * total + 2 * EIGHTHS * count + 1, 0).to(tl.float32)
    return tl.minimum((sixteenths / tl.maximum(16 * count, 16).to(tl.float32)).to(tl.int32), MOST)


@triton.jit
def _prediction(at, ROWS: tl.constexpr):
    group = tl.arange(0, 8 * ROWS)
    shifts = tl.load(pointer(at + 64, tl.uint8) + (group >> 4)).to(tl.int32) >> (group >> 1 & 4) & 15
    return lanes.add(tl.load(pointer(at, tl.uint64) + (group & 7)), shifts.to(tl.uint64) * BYTES)


@triton.jit
def _classify(exponents, predicted, present):
    """As nibbles: codes, symbols (good where the code is 0), and flags for having a symbol and a literal."""
    drops = lanes.subtract(predicted, exponents)
    flags = lanes.narrow(lanes.above(drops, 8) | lanes.above(exponents, 0) << 1, 4)
    far, zero = flags & NIBBLES, flags >> 1 & NIBBLES ^ NIBBLES
    drops = lanes.narrow(drops & 15 * BYTES, 4)
    coded = (drops | drops >> 1) & ((drops >> 2 | drops >> 3 | far) & NIBBLES ^ NIBBLES) & present
    symbols = drops & 7 * NIBBLES | (drops >> 3 & NIBBLES) * EIGHT
    symbols = _blend(7 * zero, ZERO * zero, _blend(7 * far, LITERAL * far, symbols))
    codes = drops & 3 * coded | present ^ NIBBLES
    return codes, symbols, present ^ coded, far & (zero ^ NIBBLES)


@triton.constexpr_function
def _planes_at(rows):
    return 64 + rows // 2


@triton.constexpr_function
def _fixed_bytes(mantissa, rows):
    return 64 + rows // 2 + rows * 8 * (3 + mantissa)


@triton.jit
def _plane(at, BEFORE: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr):
    """The plane of `BITS` bits a value that follows `BEFORE` bits a value. A group's part is one word."""
    word: tl.constexpr = tl.uint64 if BITS == 8 else tl.uint32 if BITS == 4 else tl.uint16 if BITS == 2 else tl.uint8
    return pointer(at + _planes_at(ROWS) + 8 * ROWS * BEFORE, word) + tl.arange(0, 8 * ROWS)


@triton.jit
def _positions(first_bit, widths):
    """The bit at which each group's `widths` bits start, and how many bits they are in all."""
    # A thread has four groups, a quarter of the tile apart. As the lanes of one word, they share one running sum.
    quarter = 16 * tl.arange(0, 4)[:, None]
    own = tl.sum(tl.reshape(widths, (4, widths.shape[0] // 4)).to(tl.uint64) << quarter, 0)
    totals = tl.sum(own, 0)
    before = tl.cumsum(own, 0) - own + totals * 0x0001000100010000
    position = tl.reshape((before[None, :] >> quarter).to(tl.int32) & 0xFFFF, widths.shape)
    return first_bit + position, (totals * 0x0001000100010001 >> 48).to(tl.int32)


@triton.jit
def _append(streams, length, first_bit, window, widths):
    """Write each group's `widths` bits end to end, and return how many they are in all."""
    position, total = _positions(first_bit, widths)
    word, bit = position >> 6, position & 63
    # The bound only matters if the caller let the KV change after it was measured.
    wanted = (widths > 0) & (word < (length >> 3) - 1)
    words = pointer(streams, tl.uint64) + word
    tl.atomic_or(words, window << bit, wanted, sem="relaxed")
    tl.atomic_or(words + 1, window >> (-bit & 63), wanted & (bit + widths > 64), sem="relaxed")
    return total


@triton.jit
def _take(streams, length, first_bit, widths, WIDE: tl.constexpr):
    """The inverse of `_append`: 64 bits a group if `WIDE`, else 32. Above its own bits lies rubbish."""
    position, total = _positions(first_bit, widths)
    words = pointer(streams, tl.uint32) + tl.minimum(position >> 5, (length >> 2) - 3).to(tl.uint32)
    first, second = tl.load(words), tl.load(words + 1)
    window = (lanes.join(first, second) >> (position & 31)).to(tl.uint32)
    if WIDE:
        window = lanes.join(window, (lanes.join(second, tl.load(words + 2)) >> (position & 31)).to(tl.uint32))
    return window, total
