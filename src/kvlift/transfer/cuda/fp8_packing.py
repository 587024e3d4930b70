"""Kernels that run the codec of `transfer/fp8_codec.py` while they gather from, or scatter to, the engine's pages.

A program is one warp, and handles one tile. Each thread takes a strip, and goes down its rows. So every tensor here has
one element for each strip, and what differs between a strip's four channels is a tuple of four tensors. A row of a
strip is one word, with a byte for each channel.

The passes and the arguments are those of `packing.py`. `VECTORIZED` means that a column is a whole strip, and not a
single value. A tile's *predictors* are its strips' lengths and its channels' splits.
"""

import triton
import triton.language as tl

from kvlift.transfer import fp8_codec
from kvlift.transfer.cuda import fp8_coding
from kvlift.transfer.cuda.addressing import (
    COLUMN_ADDRESS,
    COLUMN_BLOCK_STRIDE,
    COLUMN_ROW_STRIDE,
    RECORD_IS_PACKED,
    TILE_FIRST_ROW,
    TILE_INDEX_IN_CHUNK,
    TILE_INDEX_IN_LAYER,
    TILE_PAGE_ROWS,
    TILE_SEGMENT_ROWS,
    find_column,
    find_segment,
    pointer,
    this_record,
    this_tile,
    unsigned_type,
)
from kvlift.transfer.cuda.packing import PREDICTOR_BYTES, SPARE_BYTES

_TILE_ROWS = tl.constexpr(fp8_codec.TILE_ROWS)
_STRIPS = tl.constexpr(fp8_codec.STRIPS)
_SPLITS_OFFSET = tl.constexpr(fp8_codec.SPLITS_OFFSET)
_FIRST_ROW_OFFSET = tl.constexpr(fp8_codec.FIRST_ROW_OFFSET)
_STREAMS_OFFSET = tl.constexpr(fp8_codec.STREAMS_OFFSET)


@triton.jit
def measure_fp8_tiles(
    tiles, columns, blocks, pages_per_chunk, tiles_per_chunk, predictors, sizes, VECTORIZED: tl.constexpr
):
    """Write each tile's packed size to `sizes[chunk, tile]`, and its predictors to `predictors[chunk, tile]`."""
    tile = this_tile(tiles)
    pages, num_rows, exists = _find_tile(tile, columns, blocks, pages_per_chunk, VECTORIZED)
    first_row, _steps = fp8_coding.to_integers(_gather_row(pages, 0))

    # Go down the rows once to choose the splits, and again to count the bits that they lead to.
    predictions = first_row
    zeros = tl.zeros((_STRIPS,), tl.int32)
    errors = (zeros, zeros, zeros, zeros)
    for row in tl.range(1, num_rows, loop_unroll_factor=3):
        integers, _steps = fp8_coding.to_integers(_gather_row(pages, row))
        errors = fp8_coding.add_errors(errors, integers, predictions)
        predictions = fp8_coding.predict(predictions, integers)
    split_nibbles = fp8_coding.choose_splits(errors, num_rows - 1)

    splits = fp8_coding.nibbles(split_nibbles)
    predictions = first_row
    num_bits = zeros
    for row in tl.range(1, num_rows, loop_unroll_factor=3):
        integers, steps = fp8_coding.to_integers(_gather_row(pages, row))
        for channel in tl.static_range(4):
            _field, width = fp8_coding.code_value(
                integers[channel], steps[channel], predictions[channel], splits[channel]
            )
            num_bits += width
        predictions = fp8_coding.predict(predictions, integers)
    lengths = tl.where(exists, tl.minimum((num_bits + 7) >> 3, 4 * (num_rows - 1)), 0)

    tile_index = tl.program_id(1) * tiles_per_chunk.to(tl.int32) + tl.load(tile + TILE_INDEX_IN_CHUNK)
    tl.store(pointer(sizes, tl.int32) + tile_index, (tl.sum(lengths, 0) + _STREAMS_OFFSET + 7) & -8)
    _store_predictors(predictors + tile_index.to(tl.int64) * PREDICTOR_BYTES, lengths, split_nibbles)


@triton.jit
def pack_fp8_tiles(
    tiles, columns, blocks, pages_per_chunk, slot, records, packed, headers, header_bytes, first_layer,
    tiles_per_chunk, predictors, tile_offsets, VECTORIZED: tl.constexpr,
):  # fmt: skip
    """Write each measured tile at `tile_offsets[chunk, tile]` in its segment. The slot must have been zeroed."""
    tile = this_tile(tiles)
    record = this_record(records)
    if tl.load(record + RECORD_IS_PACKED) != packed:
        return
    pages, num_rows, _exists = _find_tile(tile, columns, blocks, pages_per_chunk, VECTORIZED)
    tile_index = tl.program_id(1) * tiles_per_chunk.to(tl.int32) + tl.load(tile + TILE_INDEX_IN_CHUNK)
    lengths, split_nibbles = _load_predictors(predictors + tile_index.to(tl.int64) * PREDICTOR_BYTES)

    # Write the tile's entry in the segment's directory, and then all that comes before the streams.
    segment, _segment_room = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    offset = tl.load(pointer(tile_offsets, tl.int32) + tile_index)
    tl.store(pointer(segment, tl.int32) + tl.load(tile + TILE_INDEX_IN_LAYER), offset)
    start = segment + offset
    _store_predictors(start, lengths, split_nibbles)
    first_row = _gather_row(pages, 0)
    tl.store(pointer(start + _FIRST_ROW_OFFSET, tl.uint32) + tl.arange(0, _STRIPS), first_row)

    words = pointer(start + _STREAMS_OFFSET, tl.uint32)
    end = 8 * tl.cumsum(lengths, 0)
    position = end - 8 * lengths
    # A thread stores each word that it fills up. Its last bits wait in `pending`, at the low end.
    pending = tl.zeros((_STRIPS,), tl.uint64)
    is_raw = lengths == 4 * (num_rows - 1)
    splits = fp8_coding.nibbles(split_nibbles)
    predictions, _steps = fp8_coding.to_integers(first_row)
    for row in range(1, num_rows):
        patterns = _gather_row(pages, row)
        integers, steps = fp8_coding.to_integers(patterns)
        for channel in tl.static_range(4):
            field, width = fp8_coding.code_value(
                integers[channel], steps[channel], predictions[channel], splits[channel]
            )
            field = tl.where(is_raw, (patterns >> (8 * channel)) & 255, field)
            width = tl.where(is_raw, 8, width)
            pending = (pending << width.to(tl.uint64)) | field.to(tl.uint64)
            next_position = position + width
            # The bound stops the strips beyond the layer's edge, and any whose KV has changed since it was measured.
            is_full = ((next_position ^ position) > 31) & (next_position <= end)
            full_word = (pending >> (next_position & 31).to(tl.uint64)).to(tl.uint32)
            tl.store(words + (position >> 5).to(tl.uint32), full_word, is_full)
            position = next_position
        predictions = fp8_coding.predict(predictions, integers)

    # A strip's last word is the next one's first, which that thread has stored with zeros for this one's bits.
    tl.debug_barrier()
    last_word = pending.to(tl.uint32) << (-position & 31).to(tl.uint32)
    has_last_word = ((position & 31) != 0) & (position <= end)
    tl.atomic_or(words + (position >> 5), last_word, has_last_word, sem="relaxed")


@triton.jit
def unpack_fp8_tiles(
    tiles, columns, blocks, pages_per_chunk, slot, records, packed, headers, header_bytes, first_layer,
    VECTORIZED: tl.constexpr,
):  # fmt: skip
    """Decode each tile from the slot into the engine's pages.

    Whatever a chunk holds, reads stay in its part of the slot, and the tables alone decide where the writes go.
    """
    tile = this_tile(tiles)
    record = this_record(records)
    if tl.load(record + RECORD_IS_PACKED) != packed:
        return
    pages, num_rows, _exists = _find_tile(tile, columns, blocks, pages_per_chunk, VECTORIZED)
    segment, segment_room = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    offset = tl.load(pointer(segment, tl.int32) + tl.load(tile + TILE_INDEX_IN_LAYER))
    offset = tl.minimum(tl.maximum(offset, 0), segment_room - _STREAMS_OFFSET - SPARE_BYTES) & -8
    start = segment + offset
    lengths, split_nibbles = _load_predictors(start)
    first_row = tl.load(pointer(start + _FIRST_ROW_OFFSET, tl.uint32) + tl.arange(0, _STRIPS))
    _scatter_row(pages, 0, first_row)

    # A thread holds the word that its position is in, and the next two. The third is read early, to hide the wait.
    words = pointer(start + _STREAMS_OFFSET, tl.uint32)
    last_index = ((segment_room - offset - _STREAMS_OFFSET) >> 2) - 3
    position = 8 * (tl.cumsum(lengths, 0) - lengths)
    first_words = words + tl.minimum(position >> 5, last_index)
    word = tl.load(first_words)
    second_word = tl.load(first_words + 1)
    third_word = tl.load(first_words + 2)

    is_raw = lengths == 4 * (num_rows - 1)
    splits = fp8_coding.nibbles(split_nibbles)
    predictions, _steps = fp8_coding.to_integers(first_row)
    for row in range(1, num_rows):
        raw_patterns = fp8_coding.shift_in(word, second_word, position & 31)
        integers = ()
        steps = ()
        for channel in tl.static_range(4):
            next_bits = fp8_coding.shift_in(word, second_word, position & 31)
            integer, step, width = fp8_coding.decode_value(next_bits, predictions[channel], splits[channel])
            integers += (integer,)
            steps += (step,)
            next_position = position + tl.where(is_raw, 8, width)
            is_used_up = (next_position ^ position) > 31
            position = next_position
            word = tl.where(is_used_up, second_word, word)
            second_word = tl.where(is_used_up, third_word, second_word)
            index = tl.minimum(position >> 5, last_index).to(tl.uint32)
            third_word = tl.load(words + 2 + index, is_used_up, other=third_word)
        predictions = fp8_coding.predict(predictions, integers)
        patterns = tl.where(is_raw, fp8_coding.reverse_bytes(raw_patterns), fp8_coding.to_patterns(integers, steps))
        _scatter_row(pages, row, patterns)


@triton.jit
def _load_predictors(address):
    """Return each strip's length, and its four splits as nibbles."""
    strip = tl.arange(0, _STRIPS)
    lengths = tl.load(pointer(address, tl.uint8) + strip)
    split_nibbles = tl.load(pointer(address + _SPLITS_OFFSET, tl.uint16) + strip)
    return lengths.to(tl.int32), split_nibbles.to(tl.int32)


@triton.jit
def _store_predictors(address, lengths, split_nibbles):
    strip = tl.arange(0, _STRIPS)
    tl.store(pointer(address, tl.uint8) + strip, lengths.to(tl.uint8))
    tl.store(pointer(address + _SPLITS_OFFSET, tl.uint16) + strip, split_nibbles.to(tl.uint16))


@triton.jit
def _find_tile(tile, columns, blocks, pages_per_chunk, VECTORIZED: tl.constexpr):
    """Return where the tile is in the engine's pages, how many rows it has, and which of its strips exist.

    The first is for `_gather_row` and `_scatter_row`. It holds what `find_in_pages` would read again for every row.
    """
    COLUMNS_PER_STRIP: tl.constexpr = 1 if VECTORIZED else 4
    first_columns = COLUMNS_PER_STRIP * tl.arange(0, _STRIPS)
    strip_columns = ()
    for index in tl.static_range(COLUMNS_PER_STRIP):
        fields, exists = find_column(tile, columns, first_columns + index)
        address = tl.load(fields + COLUMN_ADDRESS)
        block_stride = tl.load(fields + COLUMN_BLOCK_STRIDE)
        row_stride = tl.load(fields + COLUMN_ROW_STRIDE)
        strip_columns += ((address, block_stride, row_stride, exists),)
    chunk_blocks = pointer(blocks, tl.int32) + tl.program_id(1) * pages_per_chunk.to(tl.int32)
    first_row = tl.load(tile + TILE_FIRST_ROW)
    page_rows = tl.load(tile + TILE_PAGE_ROWS)
    num_rows = tl.minimum(tl.load(tile + TILE_SEGMENT_ROWS) - first_row, _TILE_ROWS)
    _fields, strip_exists = find_column(tile, columns, first_columns)
    return (strip_columns, chunk_blocks, first_row, page_rows), num_rows, strip_exists


@triton.jit
def _find_row(pages, row, COLUMN: tl.constexpr):
    """Return the address of a row of the tile in one of each strip's columns, and whether it exists."""
    strip_columns, chunk_blocks, first_row, page_rows = pages
    address, block_stride, row_stride, exists = strip_columns[COLUMN]
    row_in_chunk = first_row + row
    # An integer division would take a tenth of the row's time. This is exact, since a segment has under 2**20 rows.
    page = ((row_in_chunk.to(tl.float32) + 0.5) * (1.0 / page_rows.to(tl.float32))).to(tl.uint32)
    row_in_page = row_in_chunk.to(tl.uint32) - page * page_rows.to(tl.uint32)
    block = tl.load(chunk_blocks + page)
    return address + block.to(tl.uint32) * block_stride + row_in_page * row_stride, tl.where(exists, block, -1) >= 0


@triton.jit
def _gather_row(pages, row):
    """Return a row of each strip as a word, with zeros beyond the layer's edge."""
    COLUMNS_PER_STRIP: tl.constexpr = len(pages[0])
    patterns = tl.zeros((_STRIPS,), tl.uint32)
    for column in tl.static_range(COLUMNS_PER_STRIP):
        address, exists = _find_row(pages, row, column)
        loaded = tl.load(pointer(address, unsigned_type(4 // COLUMNS_PER_STRIP)), exists, other=0)
        patterns |= loaded.to(tl.uint32) << (8 * column)
    return patterns


@triton.jit
def _scatter_row(pages, row, patterns):
    COLUMNS_PER_STRIP: tl.constexpr = len(pages[0])
    COLUMN_TYPE: tl.constexpr = unsigned_type(4 // COLUMNS_PER_STRIP)
    for column in tl.static_range(COLUMNS_PER_STRIP):
        address, exists = _find_row(pages, row, column)
        tl.store(pointer(address, COLUMN_TYPE), (patterns >> (8 * column)).to(COLUMN_TYPE), exists)
