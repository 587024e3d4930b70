"""How a kernel finds its data, in the engine's pages and in a slot of the ring.

No kernel knows a layout. A layer is a list of *columns*: each is a few bytes of every row, with its own address and
strides. A program handles one *tile*, which is some columns of some rows of one chunk. The grid's first axis picks the
tile, and its second the chunk.

Every argument is a plain 64-bit integer. The kernels share these:

    tiles, columns    the group's two tables, which `tables.py` builds once
    blocks            the engine's block ids, as int32 [chunk, page]
    pages_per_chunk   the length of a row of `blocks`
    slot              the slot that the step's chunks are in
    records           a record for each of those chunks
    packed            the `Packing` of the chunks to handle; the others are skipped
    headers           the chunks' headers, `header_bytes` each; or 0 if they are in the slot
    first_layer       the layer with which each chunk's part of the slot starts
"""

import triton
import triton.language as tl

from kvlift.transfer import chunk

# A row of `tiles`, in int32.
TILE_LAYER = tl.constexpr(0)
TILE_MIN_SEGMENT_BYTES = tl.constexpr(1)
TILE_FIRST_COLUMN = tl.constexpr(2)  # As a row of `columns`.
TILE_COLUMNS_LEFT = tl.constexpr(3)  # From the tile's first column to the layer's last.
TILE_FIRST_ROW = tl.constexpr(4)
TILE_SEGMENT_ROWS = tl.constexpr(5)
TILE_PAGE_ROWS = tl.constexpr(6)
TILE_ROW_BYTES = tl.constexpr(7)  # Of one head, in a raw segment.
TILE_INDEX_IN_LAYER = tl.constexpr(8)
TILE_INDEX_IN_CHUNK = tl.constexpr(9)
TILE_FIELDS = tl.constexpr(10)

# A row of `columns`, in int64.
COLUMN_ADDRESS = tl.constexpr(0)  # In row 0 of the engine's block 0.
COLUMN_BLOCK_STRIDE = tl.constexpr(1)
COLUMN_ROW_STRIDE = tl.constexpr(2)
COLUMN_RAW_OFFSET = tl.constexpr(3)  # In row 0 of a raw segment.
COLUMN_FIELDS = tl.constexpr(4)

# A row of `records`, in int32. The first two fields are the chunk's part of the slot.
RECORD_SLOT_OFFSET = tl.constexpr(0)
RECORD_SLOT_LENGTH = tl.constexpr(1)
RECORD_CHUNK_SIZE = tl.constexpr(2)
RECORD_IS_PACKED = tl.constexpr(3)
RECORD_FIELDS = tl.constexpr(4)

ALIGN = tl.constexpr(chunk.ALIGN)
_FRONT_BYTES = tl.constexpr(chunk.FRONT.size)
_ENTRY_BYTES = tl.constexpr(chunk.ENTRY.size)


@triton.jit
def pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def aligned_pointer(address, dtype: tl.constexpr, ALIGNMENT: tl.constexpr):
    """Cast a 2-D tensor of addresses that are multiples of `ALIGNMENT`. Knowing that, Triton can use wide accesses."""
    # The hint sticks to the cast itself, and would be lost on the result of a call to `pointer`.
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), (ALIGNMENT, ALIGNMENT))


@triton.constexpr_function
def unsigned_type(num_bytes):
    return getattr(tl, f"uint{8 * num_bytes}")


@triton.jit
def this_tile(tiles):
    return pointer(tiles, tl.int32) + tl.program_id(0) * TILE_FIELDS


@triton.jit
def this_record(records):
    return pointer(records, tl.int32) + tl.program_id(1) * RECORD_FIELDS


@triton.jit
def find_segment(tile, record, slot, headers, header_bytes, first_layer):
    """Return the address of the tile's segment, and the bytes from there to the end of the chunk's part of the slot.

    Whatever a damaged header says, the least that the segment can take lies within that part.
    """
    part_start = slot + tl.load(record + RECORD_SLOT_OFFSET)
    part_length = tl.load(record + RECORD_SLOT_LENGTH)
    header = tl.where(headers == 0, part_start, headers + tl.program_id(1) * header_bytes)
    offset = segment_offset(header, tl.load(tile + TILE_LAYER)) - step_offset(header, first_layer)
    offset = tl.maximum(offset, 0)
    offset = tl.minimum(offset, part_length - tl.load(tile + TILE_MIN_SEGMENT_BYTES)) & -ALIGN
    return part_start + offset, part_length - offset


@triton.jit
def segment_offset(header, layer):
    """Read from a chunk's header where a layer's segment starts."""
    return tl.load(pointer(header + _FRONT_BYTES + _ENTRY_BYTES * layer, tl.int32))


@triton.jit
def step_offset(header, first_layer):
    """Return where in a chunk a step's bytes start. The header goes with layer 0."""
    return tl.where(first_layer == 0, 0, segment_offset(header, first_layer))


@triton.jit
def find_in_pages(tile, columns, blocks, pages_per_chunk, row, column):
    """Return the addresses in the engine's pages of these rows and columns of the tile, and which of them exist."""
    row += tl.load(tile + TILE_FIRST_ROW)
    page_rows = tl.load(tile + TILE_PAGE_ROWS)
    page = (row.to(tl.uint32) // page_rows.to(tl.uint32)).to(tl.int32)
    chunk_blocks = pointer(blocks, tl.int32) + tl.program_id(1) * pages_per_chunk.to(tl.int32)
    block = tl.load(chunk_blocks + page.to(tl.uint32), row < tl.load(tile + TILE_SEGMENT_ROWS), other=-1)
    fields, column_exists = find_column(tile, columns, column)
    address = tl.load(fields + COLUMN_ADDRESS) + block.to(tl.uint32) * tl.load(fields + COLUMN_BLOCK_STRIDE)
    address += (row - page * page_rows).to(tl.uint32) * tl.load(fields + COLUMN_ROW_STRIDE)
    return address, (block >= 0) & column_exists


@triton.jit
def find_column(tile, columns, column):
    """Return the rows of `columns` for these columns of the tile, and which exist. The others get its first row."""
    exists = column < tl.load(tile + TILE_COLUMNS_LEFT)
    index = tl.load(tile + TILE_FIRST_COLUMN) + tl.where(exists, column, 0)
    return pointer(columns, tl.int64) + index * COLUMN_FIELDS, exists
