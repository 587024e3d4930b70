"""Kernels that move bytes unchanged, and the addressing that they share with `packing`.

No kernel knows a layout. A layer is a list of *columns*, each a few bytes of every row with its own
address and strides, and a program handles one *tile*: some columns of some rows of one chunk. Both
lists are tables that `tables.py` builds once. Every argument is a plain 64-bit integer.
"""

import triton
import triton.language as tl

from kvlift.core import places
from kvlift.transfer import chunk

TILE_FIELDS = tl.constexpr(10)
LAYER, LEAST, FIRST_COLUMN, COLUMNS, FIRST_ROW, ROWS, PAGE_ROWS, ROW_BYTES, IN_LAYER, IN_CHUNK = map(
    tl.constexpr, range(TILE_FIELDS.value)
)
COLUMN_FIELDS = tl.constexpr(4)
ADDRESS, BLOCK_STRIDE, ROW_STRIDE, RAW_OFFSET = map(tl.constexpr, range(COLUMN_FIELDS.value))
# For each chunk of a job: its part of the slot, its size, and whether it is packed.
RECORD_FIELDS = tl.constexpr(4)
POSITION, SPAN, SIZE, PACKED = map(tl.constexpr, range(RECORD_FIELDS.value))

_FRONT, _ENTRY, _ALIGN = map(tl.constexpr, (chunk.FRONT.size, chunk.ENTRY.size, chunk.ALIGN))
_PAGE, _RUNS = map(tl.constexpr, (places.PAGE, places.MAX_RUNS))


@triton.jit
def pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def aligned(address, dtype: tl.constexpr, BYTES: tl.constexpr):
    """`pointer`, for a 2-D tensor of multiples of `BYTES`. Knowing that, Triton can use wide accesses."""
    # The hint sticks to the cast itself, and would be lost on the result of a call.
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), (BYTES, BYTES))


@triton.jit
def this_tile(tiles):
    return pointer(tiles, tl.int32) + tl.program_id(0) * TILE_FIELDS


@triton.jit
def this_record(records):
    return pointer(records, tl.int32) + tl.program_id(1) * RECORD_FIELDS


@triton.jit
def find_segment(tile, record, slot, headers, header_bytes, first_layer):
    """The address of this tile's segment, and the bytes from there to the end of the chunk's part of the slot.

    That part holds the chunk from `first_layer` on. Without a table of `headers`, it holds the header too.
    Whatever the header says, the least that the segment can take lies within that part.
    """
    start, span = slot + tl.load(record + POSITION), tl.load(record + SPAN)
    header = tl.where(headers == 0, start, headers + tl.program_id(1) * header_bytes)
    offset = _offset(header, tl.load(tile + LAYER)) - _band_start(header, first_layer)
    offset = tl.minimum(tl.maximum(offset, 0), span - tl.load(tile + LEAST)) & -_ALIGN
    return start + offset, span - offset


@triton.jit
def _offset(header, layer):
    return tl.load(pointer(header + _FRONT + _ENTRY * layer, tl.int32))


@triton.jit
def _band_start(header, layer):
    return tl.where(layer == 0, 0, _offset(header, layer))


@triton.jit
def find_in_pages(tile, columns, blocks, pages, row, column):
    """The addresses of the tile's `row`s and `column`s in the engine's pages, and which of them exist."""
    row += tl.load(tile + FIRST_ROW)
    page_rows = tl.load(tile + PAGE_ROWS)
    page = (row.to(tl.uint32) // page_rows.to(tl.uint32)).to(tl.int32)
    table = pointer(blocks, tl.int32) + tl.program_id(1) * pages.to(tl.int32)
    block = tl.load(table + page.to(tl.uint32), row < tl.load(tile + ROWS), other=-1)
    entry, exists = _column(tile, columns, column)
    address = tl.load(entry + ADDRESS) + block.to(tl.uint32) * tl.load(entry + BLOCK_STRIDE)
    address += (row - page * page_rows).to(tl.uint32) * tl.load(entry + ROW_STRIDE)
    return address, (block >= 0) & exists


@triton.jit
def _column(tile, columns, column):
    exists = column < tl.load(tile + COLUMNS)
    number = tl.load(tile + FIRST_COLUMN) + tl.where(exists, column, 0)
    return pointer(columns, tl.int64) + number * COLUMN_FIELDS, exists


@triton.jit
def copy_tiles(
    tiles, columns, blocks, pages, slot, records, packed, headers, header_bytes, first_layer,
    SAVE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """Gather pages into raw segments, or scatter those back. A column is `UNIT` bytes."""
    tile, record = this_tile(tiles), this_record(records)
    if tl.load(record + PACKED) != packed:
        return
    unit = tl.arange(0, TILE_ROWS * TILE_COLUMNS)[:, None]
    row, column = unit // TILE_COLUMNS, unit % TILE_COLUMNS
    paged, exists = find_in_pages(tile, columns, blocks, pages, row, column)
    segment, _ = find_segment(tile, record, slot, headers, header_bytes, first_layer)
    entry, _exists = _column(tile, columns, column)
    flat = segment + tl.load(entry + RAW_OFFSET) + (row + tl.load(tile + FIRST_ROW)) * tl.load(tile + ROW_BYTES)

    word: tl.constexpr = tl.uint8 if UNIT == 1 else tl.uint16 if UNIT == 2 else tl.uint32
    words = tl.arange(0, (UNIT + 3) // 4)[None, :]
    source = aligned(paged if SAVE else flat, word, UNIT) + words
    target = aligned(flat if SAVE else paged, word, UNIT) + words
    tl.store(target, tl.load(source, exists), exists)


@triton.jit
def place_headers(slot, records, headers, header_bytes):
    """Put each chunk's header in front of its segments. One program copies `_ALIGN` bytes."""
    word = tl.program_id(0) * (_ALIGN // 4) + tl.arange(0, _ALIGN // 4)
    header = pointer(headers + tl.program_id(1) * header_bytes, tl.int32)
    tl.store(pointer(slot + tl.load(this_record(records) + POSITION), tl.int32) + word, tl.load(header + word))


@triton.jit
def cross_link(
    arena, places, chunks, slot, records, headers, header_bytes, first_layer, end_layer,
    SAVE: tl.constexpr, BYTES: tl.constexpr,
):  # fmt: skip
    """Copy a band of each chunk between the pinned arena and the slot, where DMA would be slow on such pieces.

    An `end_layer` of 0 means the chunk's end. A few programs fill the link, and leave the GPU to the model.
    """
    number = tl.program_id(1)
    while number < chunks:
        record = pointer(records, tl.int32) + number * RECORD_FIELDS
        place = pointer(places, tl.uint32) + number * 2 * _RUNS
        begin, end = 0, tl.load(record + SIZE)
        if headers != 0:
            header = headers + number * header_bytes
            begin = tl.minimum(tl.maximum(_band_start(header, first_layer), 0), end) & -_ALIGN
            end = tl.where(end_layer == 0, end, tl.minimum(tl.maximum(_offset(header, end_layer), begin), end))
        length = tl.minimum(end - begin, tl.load(record + SPAN))
        done = tl.program_id(0) * BYTES
        while done < length:
            at = done + 16 * tl.arange(0, BYTES // 16)[:, None]
            inside, half = at < length, tl.arange(0, 2)[None, :]
            host = aligned(arena + _in_arena(place, begin + at), tl.uint64, 16) + half
            ring = aligned(slot + tl.load(record + POSITION) + at.to(tl.int64), tl.uint64, 16) + half
            tl.store(host if SAVE else ring, tl.load(ring if SAVE else host, inside), inside)
            done += tl.num_programs(0) * BYTES
        number += tl.num_programs(1)


@triton.jit
def _in_arena(place, offset):
    """`places.stretches`, a byte at a time."""
    page, before = tl.zeros_like(offset), 0
    for run in tl.static_range(_RUNS):
        page = tl.where(offset // _PAGE >= before, tl.load(place + 2 * run).to(tl.int32) - before, page)
        before += tl.load(place + 2 * run + 1).to(tl.int32)
    return page.to(tl.int64) * _PAGE + offset
