"""Kernels that run the codec of `transfer/codec.py` while they gather from, or scatter to, the engine's pages.

Eight neighbouring channels of one row are an *octet*. An octet lives in one thread's registers, as the lanes of a few
words (see `simd.py`). So all that threads exchange is where their symbols and literals go: a running sum for each.

A save takes two passes. `measure_tiles` finds each tile's *predictors* (its bases and shifts) and its size, so that the
host can reserve exactly the room needed. `pack_tiles` then writes every tile straight to its place. A load is one
pass, `unpack_tiles`.

`addressing.py` explains the arguments that all kernels share. `ROWS` are a tile's rows. `VECTORIZED` means that a
column is a whole octet, and not a single value.
"""

import triton
import triton.language as tl

from kvlift.transfer import codec
from kvlift.transfer.cuda import simd
from kvlift.transfer.cuda.addressing import (
    RECORD_IS_PACKED,
    TILE_INDEX_IN_CHUNK,
    TILE_INDEX_IN_LAYER,
    aligned_pointer,
    find_in_pages,
    find_segment,
    pointer,
    this_record,
    this_tile,
)
from kvlift.transfer.cuda.simd import EACH_BYTE, EACH_NIBBLE
from kvlift.transfer.cuda.tile_coding import (
    BASES_BYTES,
    SYMBOL_LITERAL,
    choose_codes,
    find_predictors,
    join_values,
    load_predictions,
    min_tile_bytes,
    plane_pointers,
    predictor_bytes,
    read_bits,
    split_values,
    write_bits,
)

PREDICTOR_BYTES = tl.constexpr(96)
"""The room for one tile in `predictors`: the most that either codec needs."""
SPARE_BYTES = tl.constexpr(codec.SPARE_BYTES)

# These are tables for `simd.look_up`. A mask is 0xFF for yes, and 0 for no.
_DROP_BY_SYMBOL = tl.constexpr(0x0706050400000000 | (8 << (8 * codec.SYMBOL_DROP_8)))
_LITERAL_MASK_BY_SYMBOL = tl.constexpr(0xFF << (8 * codec.SYMBOL_LITERAL))
_DROP_MASK_BY_SYMBOL = tl.constexpr((2**64 - 1) ^ (0xFF << (8 * codec.SYMBOL_ZERO)) ^ _LITERAL_MASK_BY_SYMBOL.value)
_DROP_MASK_BY_CODE = tl.constexpr(0xFFFFFF00)
_EIGHT_BY_FLAG = tl.constexpr(0x0800)


@triton.jit
def measure_tiles(
    tiles, columns, blocks, pages_per_chunk, tiles_per_chunk, predictors, sizes,
    EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, ROWS: tl.constexpr, VECTORIZED: tl.constexpr,
):  # fmt: skip
    """Write each tile's packed size to `sizes[chunk, tile]`, and its bases and shifts to `predictors[chunk, tile]`."""
    IS_16_BIT: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS > 8
    tile = this_tile(tiles)
    low, high, present = _gather(tile, columns, blocks, pages_per_chunk, IS_16_BIT, ROWS, VECTORIZED)
    exponents, _rest_bytes, _rest_fields = split_values(low, high, EXPONENT_BITS)
    bases, shifts = find_predictors(tl.reshape(exponents, (ROWS, 8)))
    predictions = simd.add_bytes(bases[None, :], shifts.to(tl.uint64)[:, None] * EACH_BYTE)
    _codes, _symbols, has_symbol, has_literal = choose_codes(exponents, tl.reshape(predictions, (8 * ROWS,)), present)
    # One sum counts both: the symbols in its low 16 bits, and the literals above them.
    counts = tl.sum(simd.count_flags(has_symbol) + (simd.count_flags(has_literal) << 16), 0)
    symbol_bytes = (3 * (counts & 0xFFFF) + 7) // 8
    size = min_tile_bytes(MANTISSA_BITS, ROWS) + symbol_bytes + (counts >> 16)

    tile_index = tl.program_id(1) * tiles_per_chunk.to(tl.int32) + tl.load(tile + TILE_INDEX_IN_CHUNK)
    tl.store(pointer(sizes, tl.int32) + tile_index, (size + 7) & -8)
    tile_predictors = predictors + tile_index.to(tl.int64) * PREDICTOR_BYTES
    tl.store(pointer(tile_predictors, tl.uint64) + tl.arange(0, 8), bases)
    shift_nibbles = tl.sum(tl.reshape(shifts, (ROWS // 8, 8)) << (4 * tl.arange(0, 8)[None, :]), 1)
    tl.store(pointer(tile_predictors + BASES_BYTES, tl.int32) + tl.arange(0, ROWS // 8), shift_nibbles)


@triton.jit
def pack_tiles(
    tiles, columns, blocks, pages_per_chunk, slot, records, packed, headers, header_bytes, first_layer,
    tiles_per_chunk, predictors, tile_offsets,
    EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, ROWS: tl.constexpr, VECTORIZED: tl.constexpr,
):  # fmt: skip
    """Write each measured tile at `tile_offsets[chunk, tile]` in its segment. The slot must have been zeroed."""
    IS_16_BIT: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS > 8
    MIN_TILE_BYTES: tl.constexpr = min_tile_bytes(MANTISSA_BITS, ROWS)
    REST_BITS: tl.constexpr = MANTISSA_BITS + 1
    REST_BYTE_BITS: tl.constexpr = REST_BITS & 8
    tile = this_tile(tiles)
    record = this_record(records)
    if tl.load(record + RECORD_IS_PACKED) != packed:
        return
    low, high, present = _gather(tile, columns, blocks, pages_per_chunk, IS_16_BIT, ROWS, VECTORIZED)
    exponents, rest_bytes, rest_fields = split_values(low, high, EXPONENT_BITS)
    tile_index = tl.program_id(1) * tiles_per_chunk.to(tl.int32) + tl.load(tile + TILE_INDEX_IN_CHUNK)
    tile_predictors = predictors + tile_index.to(tl.int64) * PREDICTOR_BYTES
    codes, symbols, has_symbol, has_literal = choose_codes(exponents, load_predictions(tile_predictors, ROWS), present)

    # Write the tile's entry in the segment's directory, and then its bases and shifts.
    segment, segment_room = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    offset = tl.load(pointer(tile_offsets, tl.int32) + tile_index)
    tl.store(pointer(segment, tl.int32) + tl.load(tile + TILE_INDEX_IN_LAYER), offset)
    start = segment + offset
    word = tl.arange(0, 16)
    is_used = word < predictor_bytes(ROWS) // 8
    tl.store(pointer(start, tl.uint64) + word, tl.load(pointer(tile_predictors, tl.uint64) + word, is_used), is_used)

    # Write the codes, and the planes of the rests.
    tl.store(plane_pointers(start, 0, 2, ROWS), simd.bytes_to_fields(simd.nibbles_to_bytes(codes), 2).to(tl.uint16))
    if REST_BYTE_BITS:
        tl.store(plane_pointers(start, 2, 8, ROWS), rest_bytes)
    if REST_BITS & 4:
        tl.store(plane_pointers(start, 2 + REST_BYTE_BITS, 4, ROWS), simd.bytes_to_fields(rest_fields, 4))
    if REST_BITS & 3:
        two_bit_plane = plane_pointers(start, 2 + REST_BYTE_BITS, 2, ROWS)
        tl.store(two_bit_plane, simd.bytes_to_fields(rest_fields & (3 * EACH_BYTE), 2).to(tl.uint16))
        one_bit_plane = plane_pointers(start, 4 + REST_BYTE_BITS, 1, ROWS)
        tl.store(one_bit_plane, simd.bytes_to_fields((rest_fields >> 2) & EACH_BYTE, 1).to(tl.uint8))

    # Write the symbols, and from the next whole byte the literals.
    tail = start + MIN_TILE_BYTES
    tail_room = segment_room - offset - MIN_TILE_BYTES
    packed_symbols = simd.bytes_to_fields(simd.extract(simd.nibbles_to_bytes(symbols), has_symbol), 3).to(tl.uint64)
    symbol_bits = write_bits(tail, tail_room, 0, packed_symbols, 3 * simd.count_flags(has_symbol))
    first_literal_bit = (symbol_bits + 7) & -8
    literals = simd.extract(exponents, has_literal)
    write_bits(tail, tail_room, first_literal_bit, literals, 8 * simd.count_flags(has_literal))


@triton.jit
def unpack_tiles(
    tiles, columns, blocks, pages_per_chunk, slot, records, packed, headers, header_bytes, first_layer,
    EXPONENT_BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr, ROWS: tl.constexpr, VECTORIZED: tl.constexpr,
):  # fmt: skip
    """Decode each tile from the slot into the engine's pages.

    Whatever a chunk holds, reads stay in its part of the slot, and the tables alone decide where the writes go.
    """
    IS_16_BIT: tl.constexpr = EXPONENT_BITS + MANTISSA_BITS > 8
    MIN_TILE_BYTES: tl.constexpr = min_tile_bytes(MANTISSA_BITS, ROWS)
    REST_BITS: tl.constexpr = MANTISSA_BITS + 1
    REST_BYTE_BITS: tl.constexpr = REST_BITS & 8
    tile = this_tile(tiles)
    record = this_record(records)
    if tl.load(record + RECORD_IS_PACKED) != packed:
        return
    segment, segment_room = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    offset = tl.load(pointer(segment, tl.int32) + tl.load(tile + TILE_INDEX_IN_LAYER))
    offset = tl.minimum(tl.maximum(offset, 0), segment_room - MIN_TILE_BYTES - SPARE_BYTES) & -8
    start = segment + offset

    # Read the part of the tile whose size is fixed.
    codes = simd.fields_to_nibbles(tl.load(plane_pointers(start, 0, 2, ROWS)), 2)
    predictions = load_predictions(start, ROWS)
    rest_bytes = tl.zeros_like(predictions)
    rest_fields = tl.zeros_like(predictions)
    if REST_BYTE_BITS:
        rest_bytes = tl.load(plane_pointers(start, 2, 8, ROWS))
    if REST_BITS & 4:
        nibbles = tl.load(plane_pointers(start, 2 + REST_BYTE_BITS, 4, ROWS))
        # `nibbles_to_bytes` takes only three bits, so the fourth goes by itself.
        rest_fields = simd.nibbles_to_bytes(nibbles & (7 * EACH_NIBBLE))
        rest_fields |= simd.look_up(_EIGHT_BY_FLAG, (nibbles >> 3) & EACH_NIBBLE)
    if REST_BITS & 3:
        two_bits = simd.fields_to_nibbles(tl.load(plane_pointers(start, 2 + REST_BYTE_BITS, 2, ROWS)), 2)
        one_bit = simd.fields_to_nibbles(tl.load(plane_pointers(start, 4 + REST_BYTE_BITS, 1, ROWS)), 1)
        rest_fields = simd.nibbles_to_bytes(two_bits | (one_bit << 2))

    # Read an octet's symbols and literals, and resolve them while they still lie end to end in its lowest lanes.
    # An *amount* is a drop, or else the exponent itself: a literal or zero.
    tail = start + MIN_TILE_BYTES
    tail_room = segment_room - offset - MIN_TILE_BYTES
    has_symbol = simd.flag_equal(codes, 0)
    packed_symbols, symbol_bits = read_bits(tail, tail_room, 0, 3 * simd.count_flags(has_symbol), READ_64=False)
    symbols = simd.fields_to_nibbles(packed_symbols, 3)
    has_literal = simd.flag_equal(symbols, SYMBOL_LITERAL) & simd.lowest_flags(simd.count_flags(has_symbol))
    first_literal_bit = (symbol_bits + 7) & -8
    literals, _ = read_bits(tail, tail_room, first_literal_bit, 8 * simd.count_flags(has_literal), READ_64=True)
    symbol_amounts = simd.look_up(_DROP_BY_SYMBOL, symbols)
    symbol_amounts |= simd.deposit(literals, has_literal) & simd.look_up(_LITERAL_MASK_BY_SYMBOL, symbols)

    # Only now deal them out to their values' lanes.
    code_mask = simd.look_up(_DROP_MASK_BY_CODE, codes)
    amounts = simd.blend(code_mask, simd.nibbles_to_bytes(codes), simd.deposit(symbol_amounts, has_symbol))
    drop_mask = code_mask | simd.deposit(simd.look_up(_DROP_MASK_BY_SYMBOL, symbols), has_symbol)
    exponents = simd.blend(drop_mask, simd.subtract_bytes(predictions, amounts), amounts)
    low, high = join_values(exponents, rest_bytes, rest_fields, EXPONENT_BITS)
    _scatter(tile, columns, blocks, pages_per_chunk, low, high, IS_16_BIT, ROWS, VECTORIZED)


@triton.jit
def _gather(
    tile, columns, blocks, pages_per_chunk, IS_16_BIT: tl.constexpr, ROWS: tl.constexpr, VECTORIZED: tl.constexpr
):
    """Return each octet's low bytes, its high bytes, and flags for the lanes that aren't padding.

    An 8-bit value counts as a high byte.
    """
    in_pages, exists = _find_octets(tile, columns, blocks, pages_per_chunk, IS_16_BIT, ROWS, VECTORIZED)
    loaded = tl.load(in_pages, exists, other=0).to(tl.uint64)
    if VECTORIZED:
        present = tl.where(tl.reshape(exists, (8 * ROWS,)), EACH_NIBBLE, 0)
        if IS_16_BIT:
            front, back = tl.split(loaded)
            low, high = simd.deinterleave(front, back)
        else:
            low = tl.reshape(loaded, (8 * ROWS,))
            high = low
    else:
        lane = tl.arange(0, 8)[None, :]
        present = tl.sum(exists.to(tl.int32) << (4 * lane), 1)
        low = tl.sum((loaded & 255) << (8 * lane), 1)
        high = low
        if IS_16_BIT:
            high = tl.sum((loaded >> 8) << (8 * lane), 1)
    return low, high, present.to(tl.uint32)


@triton.jit
def _scatter(
    tile, columns, blocks, pages_per_chunk, low, high,
    IS_16_BIT: tl.constexpr, ROWS: tl.constexpr, VECTORIZED: tl.constexpr,
):  # fmt: skip
    """Write each octet to the engine's pages, from its low and its high bytes."""
    in_pages, exists = _find_octets(tile, columns, blocks, pages_per_chunk, IS_16_BIT, ROWS, VECTORIZED)
    if VECTORIZED:
        if IS_16_BIT:
            front, back = simd.interleave(low, high)
            values = tl.join(front, back)
        else:
            values = high[:, None]
    else:
        lane = tl.arange(0, 8)[None, :]
        values = (high[:, None] >> (8 * lane)) & 255
        if IS_16_BIT:
            values = (values << 8) | ((low[:, None] >> (8 * lane)) & 255)
    tl.store(in_pages, values.to(in_pages.dtype.element_ty), exists)


@triton.jit
def _find_octets(
    tile, columns, blocks, pages_per_chunk, IS_16_BIT: tl.constexpr, ROWS: tl.constexpr, VECTORIZED: tl.constexpr
):
    """Return pointers to the tile in the engine's pages, and which exist.

    They are `[octet, 64-bit word]` if `VECTORIZED`, and else `[octet, value]`.
    """
    octet = tl.arange(0, 8 * ROWS)[:, None]
    column = octet & 7
    if not VECTORIZED:
        column = 8 * column + tl.arange(0, 8)[None, :]
    address, exists = find_in_pages(tile, columns, blocks, pages_per_chunk, octet >> 3, column)
    if not VECTORIZED:
        in_pages = pointer(address, tl.uint16 if IS_16_BIT else tl.uint8)
    elif IS_16_BIT:
        in_pages = aligned_pointer(address, tl.uint64, 16) + tl.arange(0, 2)[None, :]
    else:
        in_pages = pointer(address, tl.uint64)
    return in_pages, exists
