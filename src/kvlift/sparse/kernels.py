"""The kernels of sparse decode. A resolve is three of them, each as wide as its work.

`look_up` spreads a batch's positions over the whole chip, since scattered reads are what one thread block is slow at.
`choose_victims` is one block a request, and reads only its stamps, side by side. `fetch` keeps the link full from many
blocks.

Every argument is a plain 64-bit integer. `DeviceTables` describes the arrays, and those that each index group has are
passed from that group's start. `host` and `device` are the addresses of a layer's rows. The three kernels hand on:

    tallies[entry]         the misses and hits that `look_up` has counted
    missed[entry, n]       each missed host row, once
    victims[entry, n]      the hot row that it is to replace
    miss_counts[entry]     how many those are
"""

import triton
import triton.language as tl

from kvlift.sparse import tables
from kvlift.transfer.cuda.addressing import aligned_pointer, pointer

NOTHING = tl.constexpr(tables.NOTHING)
PENDING = tl.constexpr(-2)
"""For a miss, `resolved` holds PENDING minus the host row, until `fetch` puts it right."""
TALLY_BITS = tl.constexpr(20)
"""A tally holds misses, hot hits and resident hits in this many bits each, so that one sum and one atomic serve all."""
TALLY_MASK = tl.constexpr(2**TALLY_BITS.value - 1)


@triton.jit
def look_up(
    positions, num_positions, resolved, slots, lengths, page_table, hints, tags, stamps, clocks, tallies, missed,
    MAX_PAGES: tl.constexpr, PAGE_TOKENS: tl.constexpr, HOT_ROWS: tl.constexpr, RESIDENT_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Answer the hits and stamp them, and list each missed host row once."""
    entry = tl.program_id(1)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position_pointers = pointer(positions, tl.int32) + entry * num_positions + index
    position = tl.load(position_pointers, index < num_positions, other=NOTHING)
    slot = tl.load(pointer(slots, tl.int32) + entry)
    is_valid = (position >= 0) & (position < tl.load(pointer(lengths, tl.int32) + entry))
    now = tl.load(pointer(clocks, tl.int32) + slot) + 1
    row, is_on_host = _locate(page_table, slot, position, is_valid, MAX_PAGES, PAGE_TOKENS)

    buffer_start = slot * HOT_ROWS
    hint = tl.load(pointer(hints, tl.uint16) + row, is_on_host, other=0).to(tl.int32)
    hot_row = buffer_start + (hint >> 1)
    is_hit = is_on_host & (tl.load(pointer(tags, tl.int32) + hot_row, is_on_host, other=NOTHING) == row)
    is_miss = is_on_host & ~is_hit
    tl.store(pointer(stamps, tl.int32) + hot_row, now, is_hit)
    answer_if_on_host = tl.where(is_hit, RESIDENT_ROWS + hot_row, PENDING - row)
    answer = tl.where(is_on_host, answer_if_on_host, tl.where(is_valid, row, NOTHING))
    tl.store(pointer(resolved, tl.int32) + entry * num_positions + index, answer, index < num_positions)

    # Of the queries that miss one row, the first to set its hint's low bit lists it. `choose_victims` clears the bit.
    low_bit = 1 << (row % 2 * 16)
    old_hints = tl.atomic_or(pointer(hints, tl.int32) + row // 2, low_bit, is_miss, sem="relaxed")
    is_first_miss = is_miss & ((old_hints & low_bit) == 0)
    tally = is_first_miss.to(tl.int64)
    tally += (is_on_host & ~is_first_miss).to(tl.int64) << TALLY_BITS
    tally += (is_valid & ~is_on_host).to(tl.int64) << (2 * TALLY_BITS)
    earlier_misses = tl.atomic_add(pointer(tallies, tl.int64) + entry, tl.sum(tally), sem="relaxed") & TALLY_MASK
    list_end = pointer(missed, tl.int32) + entry * HOT_ROWS + earlier_misses
    tl.store(list_end + tl.cumsum(is_first_miss.to(tl.int32)) - 1, row, is_first_miss)


@triton.jit
def choose_victims(
    slots, hints, tags, stamps, clocks, tallies, missed, victims, miss_counts, totals, num_layers,
    HOT_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Give each missed row one of the hot rows with the oldest stamps. Also move the tally into the totals."""
    entry = tl.program_id(0)
    hot_row = tl.arange(0, BLOCK)
    slot = tl.load(pointer(slots, tl.int32) + entry)
    tally = tl.atomic_xchg(pointer(tallies, tl.int64) + entry, 0, sem="relaxed")
    num_misses = (tally & TALLY_MASK).to(tl.int32)
    tl.store(pointer(miss_counts, tl.int32) + entry, num_misses)
    # The totals have the tally's three counts from the highest down, and then the rows fetched.
    total_index = tl.arange(0, 4)
    is_last_total = total_index == 3
    num_fetched = num_misses * num_layers
    counts = (tally >> ((2 - tl.minimum(total_index, 2)) * TALLY_BITS)) & TALLY_MASK
    increments = tl.where(is_last_total, num_fetched, counts)
    tl.atomic_add(pointer(totals, tl.int64) + total_index, increments, increments > 0, sem="relaxed")
    if num_misses == 0:
        return
    now = tl.load(pointer(clocks, tl.int32) + slot) + 1
    stamp = tl.load(pointer(stamps, tl.int32) + slot * HOT_ROWS + hot_row, hot_row < HOT_ROWS, other=now)

    # Bisect for the cutoff: the youngest stamp that must go. Stamps span few steps, so this takes few rounds, and
    # needs no sort.
    cutoff = tl.min(stamp)
    high = now - 1
    num_older = 0
    while cutoff < high:
        middle = cutoff + (high - cutoff) // 2
        num_up_to_middle = tl.sum((stamp <= middle).to(tl.int32))
        too_few = num_up_to_middle < num_misses
        cutoff = tl.where(too_few, middle + 1, cutoff)
        high = tl.where(too_few, high, middle)
        num_older = tl.where(too_few, num_up_to_middle, num_older)
    # The older rows all go, and then as many at the cutoff as are needed. One running sum ranks both kinds.
    is_older = stamp < cutoff
    running_sums = tl.cumsum(is_older.to(tl.uint32) + ((stamp == cutoff).to(tl.uint32) << 16))
    rank_if_older = (running_sums & 0xFFFF).to(tl.int32)
    rank_if_at_cutoff = num_older + (running_sums >> 16).to(tl.int32)
    rank = tl.where(is_older, rank_if_older, rank_if_at_cutoff) - 1
    is_victim = (stamp <= cutoff) & (rank < num_misses)

    host_row = tl.load(pointer(missed, tl.int32) + entry * HOT_ROWS + rank, is_victim, other=0)
    tl.store(pointer(victims, tl.int32) + entry * HOT_ROWS + rank, hot_row, is_victim)
    tl.store(pointer(tags, tl.int32) + slot * HOT_ROWS + hot_row, host_row, is_victim)
    tl.store(pointer(stamps, tl.int32) + slot * HOT_ROWS + hot_row, now, is_victim)
    tl.store(pointer(hints, tl.uint16) + host_row, (hot_row << 1).to(tl.uint16), is_victim)


@triton.jit
def fetch(
    num_positions, host, device, num_layers, resolved, slots, lengths, hints, clocks, missed, victims, miss_counts,
    HOT_ROWS: tl.constexpr, RESIDENT_ROWS: tl.constexpr, HOST_ROWS: tl.constexpr, DEVICE_ROWS: tl.constexpr,
    ROW_BYTES: tl.constexpr, UNIT_BYTES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Move the clock on, copy the missed rows of `num_layers` layers from the host, and answer their positions."""
    entry = tl.program_id(1)
    block_start = tl.program_id(0) * BLOCK
    stride = tl.num_programs(0) * BLOCK
    slot = tl.load(pointer(slots, tl.int32) + entry)
    num_misses = tl.load(pointer(miss_counts, tl.int32) + entry)
    moves_clock = (block_start == 0) & (tl.load(pointer(lengths, tl.int32) + entry) > 0)
    tl.atomic_add(pointer(clocks, tl.int32) + slot, 1, moves_clock, sem="relaxed")
    if num_misses == 0:
        return

    first_unit = block_start
    while first_unit < num_misses * (ROW_BYTES // UNIT_BYTES):
        miss, offset = _units_from(first_unit, ROW_BYTES, UNIT_BYTES, BLOCK)
        exists = miss < num_misses
        source_row = tl.load(pointer(missed, tl.int32) + entry * HOT_ROWS + miss, exists, other=0).to(tl.int64)
        target_row = RESIDENT_ROWS + slot * HOT_ROWS
        target_row += tl.load(pointer(victims, tl.int32) + entry * HOT_ROWS + miss, exists, other=0)
        layer = tl.zeros((), tl.int64)
        while layer < num_layers:
            source_offset = (layer * HOST_ROWS + source_row) * ROW_BYTES
            target_offset = (layer * DEVICE_ROWS + target_row) * ROW_BYTES
            _copy_units(host + source_offset + offset, device + target_offset + offset, exists, UNIT_BYTES)
            layer += 1
        first_unit += stride

    while block_start < num_positions:
        index = block_start + tl.arange(0, BLOCK)
        answers = pointer(resolved, tl.int32) + entry * num_positions + index
        host_row = PENDING - tl.load(answers, index < num_positions, other=NOTHING)
        hint_pointers = pointer(hints, tl.uint16) + host_row
        is_pending = host_row >= 0
        hot_row = tl.load(hint_pointers, is_pending, other=0).to(tl.int32) >> 1
        tl.store(answers, RESIDENT_ROWS + slot * HOT_ROWS + hot_row, is_pending)
        block_start += stride


@triton.jit
def append(new_rows, num_rows, targets, device, ROW_BYTES: tl.constexpr, UNIT_BYTES: tl.constexpr, BLOCK: tl.constexpr):
    """Copy each of a step's new rows to its target, if it has one."""
    row, offset = _units_from(tl.program_id(0).to(tl.int64) * BLOCK, ROW_BYTES, UNIT_BYTES, BLOCK)
    target_row = tl.load(pointer(targets, tl.int32) + row, row < num_rows, other=NOTHING).to(tl.int64)
    source = new_rows + row * ROW_BYTES + offset
    target = device + target_row * ROW_BYTES + offset
    _copy_units(source, target, target_row != NOTHING, UNIT_BYTES)


@triton.jit
def gather(
    out, num_rows, page_table, slot, host, device,
    MAX_PAGES: tl.constexpr, PAGE_TOKENS: tl.constexpr, ROW_BYTES: tl.constexpr, UNIT_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy a request's first rows to `out`, each from its resident page or else from the host."""
    position, offset = _units_from(tl.program_id(0).to(tl.int64) * BLOCK, ROW_BYTES, UNIT_BYTES, BLOCK)
    exists = position < num_rows
    row, is_on_host = _locate(page_table, slot, position, exists, MAX_PAGES, PAGE_TOKENS)
    source = tl.where(is_on_host, host, device) + row * ROW_BYTES + offset
    target = out + position * ROW_BYTES + offset
    _copy_units(source, target, exists, UNIT_BYTES)


@triton.jit
def mirror(
    copies, num_copies, host, device,
    NUM_LAYERS: tl.constexpr, HOST_ROWS: tl.constexpr, DEVICE_ROWS: tl.constexpr, PAGE_TOKENS: tl.constexpr,
    ROW_BYTES: tl.constexpr, UNIT_BYTES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each (resident page, host page) pair in `copies`, copy the page to the host.

    A task is one layer of one page. A few programs fill the link, and leave the GPU to the model.
    """
    task = tl.program_id(0).to(tl.int64)
    while task < num_copies * NUM_LAYERS:
        pair = pointer(copies, tl.int32) + task // NUM_LAYERS * 2
        layer = task % NUM_LAYERS
        source = device + (layer * DEVICE_ROWS + tl.load(pair) * PAGE_TOKENS) * ROW_BYTES
        target = host + (layer * HOST_ROWS + tl.load(pair + 1) * PAGE_TOKENS) * ROW_BYTES
        for block_start in range(0, PAGE_TOKENS * ROW_BYTES, BLOCK * UNIT_BYTES):
            offset = block_start + UNIT_BYTES * tl.arange(0, BLOCK)[:, None]
            _copy_units(source + offset, target + offset, offset < PAGE_TOKENS * ROW_BYTES, UNIT_BYTES)
        task += tl.num_programs(0)


@triton.jit
def apply_edits(edits, num_edits, step_inputs, BLOCK: tl.constexpr):
    """Scatter into `step_inputs`. `edits` holds all the indices, and then all the values."""
    edit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(pointer(edits, tl.int32) + edit, edit < num_edits, other=0)
    target = pointer(step_inputs, tl.int32) + index
    value = tl.load(pointer(edits, tl.int32) + num_edits + edit, edit < num_edits)
    tl.store(target, value, edit < num_edits)


@triton.jit
def set_counter(counter, value):
    tl.store(pointer(counter, tl.int64), value)


@triton.jit
def _locate(page_table, slot, position, is_valid, MAX_PAGES: tl.constexpr, PAGE_TOKENS: tl.constexpr):
    """Return each position's row, and whether that is a row of the host rather than a resident one."""
    table_entry = tl.load(pointer(page_table, tl.int32) + slot * MAX_PAGES + position // PAGE_TOKENS, is_valid, other=0)
    is_on_host = table_entry < 0
    page = tl.where(is_on_host, -1 - table_entry, table_entry)
    return page * PAGE_TOKENS + position % PAGE_TOKENS, is_on_host


@triton.jit
def _units_from(first_unit, ROW_BYTES: tl.constexpr, UNIT_BYTES: tl.constexpr, BLOCK: tl.constexpr):
    """Of rows that lie end to end, take the next `BLOCK` units. Return each unit's row, and its offset in that row."""
    UNITS_PER_ROW: tl.constexpr = ROW_BYTES // UNIT_BYTES
    unit = first_unit + tl.arange(0, BLOCK)[:, None]
    return unit // UNITS_PER_ROW, unit % UNITS_PER_ROW * UNIT_BYTES


@triton.jit
def _copy_units(source, target, mask, UNIT_BYTES: tl.constexpr):
    """Copy `UNIT_BYTES` bytes for each address in a column of them."""
    word = tl.arange(0, UNIT_BYTES // 4)[None, :]
    target_words = aligned_pointer(target, tl.uint32, UNIT_BYTES) + word
    source_words = aligned_pointer(source, tl.uint32, UNIT_BYTES) + word
    tl.store(target_words, tl.load(source_words, mask), mask)
