"""Kernels that move bytes unchanged, and the addressing that they share with `packing`.

No kernel knows a layout. A layer is a list of *columns*, each a few bytes of every row with its own
address and strides, and a program handles one *tile*: some columns of some rows of one chunk. Both
lists are tables that `tables.py` builds once. Every argument is a plain 64-bit integer.
"""

import triton
import triton.language as tl

TILE_FIELDS = tl.constexpr(9)
LAYER, FIRST_COLUMN, COLUMNS, FIRST_ROW, ROWS, PAGE_ROWS, ROW_BYTES, IN_LAYER, IN_CHUNK = map(
    tl.constexpr, range(TILE_FIELDS.value)
)
COLUMN_FIELDS = tl.constexpr(4)
ADDRESS, BLOCK_STRIDE, ROW_STRIDE, RAW_OFFSET = map(tl.constexpr, range(COLUMN_FIELDS.value))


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
def find_segment(tile, slot, segments, layers):
    """The address and length of this tile's segment in the ring."""
    entry = pointer(segments, tl.int32) + 2 * (tl.program_id(1) * layers.to(tl.int32) + tl.load(tile + LAYER))
    return slot + tl.load(entry).to(tl.int64), tl.load(entry + 1)


@triton.jit
def find_in_pages(tile, columns, blocks, pages, row, column):
    """The addresses of the tile's `row`s and `column`s in the engine's pages, and which of them exist."""
    row += tl.load(tile + FIRST_ROW)
    page_rows = tl.load(tile + PAGE_ROWS)
    page = (row.to(tl.uint32) // page_rows.to(tl.uint32)).to(tl.int32)
    table = pointer(blocks, tl.int32) + tl.program_id(1) * pages.to(tl.int32)
    block = tl.load(table + page, row < tl.load(tile + ROWS), other=-1)
    entry, exists = _column(tile, columns, column)
    address = tl.load(entry + ADDRESS) + block * tl.load(entry + BLOCK_STRIDE)
    address += (row - page * page_rows) * tl.load(entry + ROW_STRIDE)
    return address, (block >= 0) & exists


@triton.jit
def _column(tile, columns, column):
    exists = column < tl.load(tile + COLUMNS)
    number = tl.load(tile + FIRST_COLUMN) + tl.where(exists, column, 0)
    return pointer(columns, tl.int64) + number * COLUMN_FIELDS, exists


@triton.jit
def copy_tiles(
    tiles, columns, blocks, pages, slot, segments, layers,
    SAVE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """Gather pages into raw segments, or scatter those back. A column is `UNIT` bytes."""
    tile = this_tile(tiles)
    unit = tl.arange(0, TILE_ROWS * TILE_COLUMNS)[:, None]
    row, column = unit // TILE_COLUMNS, unit % TILE_COLUMNS
    paged, exists = find_in_pages(tile, columns, blocks, pages, row, column)
    segment, _ = find_segment(tile, slot, segments, layers)
    entry, _exists = _column(tile, columns, column)
    flat = segment + tl.load(entry + RAW_OFFSET) + (row + tl.load(tile + FIRST_ROW)) * tl.load(tile + ROW_BYTES)

    word: tl.constexpr = tl.uint8 if UNIT == 1 else tl.uint16 if UNIT == 2 else tl.uint32
    words = tl.arange(0, (UNIT + 3) // 4)[None, :]
    source = aligned(paged if SAVE else flat, word, UNIT) + words
    target = aligned(flat if SAVE else paged, word, UNIT) + words
    tl.store(target, tl.load(source, exists), exists)


@triton.jit
def copy_pieces(pieces, count, arena, slot, SAVE: tl.constexpr, WORDS: tl.constexpr):
    """Copy between the pinned arena and the ring, where pieces are too small for DMA to keep the link busy.

    A piece is (arena offset, ring offset, bytes). A few programs suffice, and leave the GPU to the model.
    """
    words = tl.arange(0, WORDS)
    piece = tl.program_id(0)
    while piece < count:
        entry = pointer(pieces, tl.int64) + 3 * piece
        host = tl.multiple_of((arena + tl.load(entry)).to(tl.pointer_type(tl.uint64)), 16) + words
        ring = tl.multiple_of((slot + tl.load(entry + 1)).to(tl.pointer_type(tl.uint64)), 16) + words
        inside = words < (tl.load(entry + 2) >> 4).to(tl.int32) * 2
        tl.store(host if SAVE else ring, tl.load(ring if SAVE else host, inside), inside)
        piece += tl.num_programs(0)
