"""The swap-in is three kernels, each as wide as its work.

`look_up` spreads a batch's positions over the whole chip, since scattered reads are what one thread block is slow at.
`choose` is one block a request, and reads only its stamps, side by side. `fetch` keeps the link full from many blocks.

Every argument is a plain 64-bit integer. `Tables` describes the arrays; those of a plan are passed from its start.
"""

import triton
import triton.language as tl

from kvlift.sparse import tables
from kvlift.transfer.cuda.copying import aligned, pointer

NOTHING = tl.constexpr(tables.NOTHING)
# Until `fetch` puts it right, `found` holds PENDING - its host row for a miss.
PENDING = tl.constexpr(-2)
# A tally counts misses, hot hits and resident hits in one integer, so that one sum and one atomic serve all three.
FIELD = tl.constexpr(20)
MASK = tl.constexpr(2**20 - 1)


@triton.jit
def locate(pages, slot, position, valid, MAX_PAGES: tl.constexpr, PAGE: tl.constexpr):
    """Each position's row, and whether that is a row of the host."""
    page = tl.load(pointer(pages, tl.int32) + slot * MAX_PAGES + position // PAGE, valid, other=0)
    return tl.where(page < 0, -1 - page, page) * PAGE + position % PAGE, page < 0


@triton.jit
def look_up(
    positions, count, found, slots, lengths, pages, hints, tags, stamps, clocks, tallies, missed,
    MAX_PAGES: tl.constexpr, PAGE: tl.constexpr, HOT: tl.constexpr, FIRST_HOT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Answer the hits and stamp them, and list each missed host row once."""
    entry, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(pointer(positions, tl.int32) + entry * count + at, at < count, other=NOTHING)
    slot = tl.load(pointer(slots, tl.int32) + entry)
    valid = (position >= 0) & (position < tl.load(pointer(lengths, tl.int32) + entry))
    now = tl.load(pointer(clocks, tl.int32) + slot) + 1
    row, away = locate(pages, slot, position, valid, MAX_PAGES, PAGE)

    hot = slot * HOT + (tl.load(pointer(hints, tl.uint16) + row, away, other=0).to(tl.int32) >> 1)
    hit = away & (tl.load(pointer(tags, tl.int32) + hot, away, other=NOTHING) == row)
    miss = away & ~hit
    tl.store(pointer(stamps, tl.int32) + hot, now, hit)
    answer = tl.where(away, tl.where(hit, FIRST_HOT + hot, PENDING - row), tl.where(valid, row, NOTHING))
    tl.store(pointer(found, tl.int32) + entry * count + at, answer, at < count)

    # Of the queries that miss one row, the first to set its hint's low bit lists it. `choose` clears the bit.
    bit = 1 << (row % 2 * 16)
    first = miss & (tl.atomic_or(pointer(hints, tl.int32) + row // 2, bit, miss, sem="relaxed") & bit == 0)
    tally = first.to(tl.int64) + ((away & ~first).to(tl.int64) << FIELD) + ((valid & ~away).to(tl.int64) << 2 * FIELD)
    before = tl.atomic_add(pointer(tallies, tl.int64) + entry, tl.sum(tally), sem="relaxed") & MASK
    tl.store(pointer(missed, tl.int32) + entry * HOT + before + tl.cumsum(first.to(tl.int32)) - 1, row, first)


@triton.jit
def choose(
    slots, hints, tags, stamps, clocks, tallies, missed, victims, counts, totals, layers,
    HOT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Give each missed row one of the hot rows with the oldest stamps."""
    entry, place = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(pointer(slots, tl.int32) + entry)
    tally = tl.atomic_xchg(pointer(tallies, tl.int64) + entry, 0, sem="relaxed")
    misses = (tally & MASK).to(tl.int32)
    tl.store(pointer(counts, tl.int32) + entry, misses)
    field = tl.arange(0, 4)
    gains = tl.where(field == 3, misses * layers, tally >> (2 - tl.minimum(field, 2)) * FIELD & MASK)
    tl.atomic_add(pointer(totals, tl.int64) + field, gains, gains > 0, sem="relaxed")
    if misses == 0:
        return
    now = tl.load(pointer(clocks, tl.int32) + slot) + 1
    stamp = tl.load(pointer(stamps, tl.int32) + slot * HOT + place, place < HOT, other=now)

    # Bisect for the youngest stamp that must go. Stamps span few steps, so this takes few turns, and needs no sort.
    last, high, older = tl.min(stamp), now - 1, 0
    while last < high:
        middle = last + (high - last) // 2
        enough = tl.sum((stamp <= middle).to(tl.int32))
        last, high = tl.where(enough < misses, middle + 1, last), tl.where(enough < misses, high, middle)
        older = tl.where(enough < misses, enough, older)
    sums = tl.cumsum((stamp < last).to(tl.uint32) + ((stamp == last).to(tl.uint32) << 16))
    rank = tl.where(stamp < last, (sums & 0xFFFF).to(tl.int32), older + (sums >> 16).to(tl.int32)) - 1
    goes = (stamp <= last) & (rank < misses)

    row = tl.load(pointer(missed, tl.int32) + entry * HOT + rank, goes, other=0)
    tl.store(pointer(victims, tl.int32) + entry * HOT + rank, place, goes)
    tl.store(pointer(tags, tl.int32) + slot * HOT + place, row, goes)
    tl.store(pointer(stamps, tl.int32) + slot * HOT + place, now, goes)
    tl.store(pointer(hints, tl.uint16) + row, (place << 1).to(tl.uint16), goes)


@triton.jit
def move(source, target, exists, UNIT: tl.constexpr):
    """Copy `UNIT` bytes for each address in a column of them."""
    words = tl.arange(0, UNIT // 4)[None, :]
    tl.store(
        aligned(target, tl.uint32, UNIT) + words, tl.load(aligned(source, tl.uint32, UNIT) + words, exists), exists
    )


@triton.jit
def split(first, ROW: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr):
    """A block of units of rows that lie end to end: each one's row, and its offset in that."""
    unit = first + tl.arange(0, BLOCK)[:, None]
    return unit // (ROW // UNIT), unit % (ROW // UNIT) * UNIT


@triton.jit
def fetch(
    count, host, rows, layers, found, slots, lengths, hints, clocks, missed, victims, counts,
    HOT: tl.constexpr, FIRST_HOT: tl.constexpr, HOST_ROWS: tl.constexpr, DEVICE_ROWS: tl.constexpr,
    ROW: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy the missed rows of `layers` layers from the host, answer their positions, and move the clock on."""
    entry, first, stride = tl.program_id(1), tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    slot, misses = tl.load(pointer(slots, tl.int32) + entry), tl.load(pointer(counts, tl.int32) + entry)
    ticks = (first == 0) & (tl.load(pointer(lengths, tl.int32) + entry) > 0)
    tl.atomic_add(pointer(clocks, tl.int32) + slot, 1, ticks, sem="relaxed")
    if misses == 0:
        return
    done = first
    while done < misses * (ROW // UNIT):
        number, offset = split(done, ROW, UNIT, BLOCK)
        exists = number < misses
        source = tl.load(pointer(missed, tl.int32) + entry * HOT + number, exists, other=0).to(tl.int64)
        target = FIRST_HOT + slot * HOT + tl.load(pointer(victims, tl.int32) + entry * HOT + number, exists, other=0)
        layer = tl.zeros((), tl.int64)
        while layer < layers:
            far, near = (layer * HOST_ROWS + source) * ROW, (layer * DEVICE_ROWS + target) * ROW
            move(host + far + offset, rows + near + offset, exists, UNIT)
            layer += 1
        done += stride
    while first < count:
        at = first + tl.arange(0, BLOCK)
        answers = pointer(found, tl.int32) + entry * count + at
        row = PENDING - tl.load(answers, at < count, other=NOTHING)
        place = tl.load(pointer(hints, tl.uint16) + row, row >= 0, other=0).to(tl.int32) >> 1
        tl.store(answers, FIRST_HOT + slot * HOT + place, row >= 0)
        first += stride


@triton.jit
def append(new, count, targets, rows, ROW: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr):
    number, offset = split(tl.program_id(0).to(tl.int64) * BLOCK, ROW, UNIT, BLOCK)
    target = tl.load(pointer(targets, tl.int32) + number, number < count, other=NOTHING).to(tl.int64)
    move(new + number * ROW + offset, rows + target * ROW + offset, target != NOTHING, UNIT)


@triton.jit
def gather(
    out, count, pages, slot, host, rows,
    MAX_PAGES: tl.constexpr, PAGE: tl.constexpr, ROW: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, offset = split(tl.program_id(0).to(tl.int64) * BLOCK, ROW, UNIT, BLOCK)
    row, away = locate(pages, slot, number, number < count, MAX_PAGES, PAGE)
    move(tl.where(away, host, rows) + row * ROW + offset, out + number * ROW + offset, number < count, UNIT)


@triton.jit
def mirror(
    copies, count, host, rows,
    LAYERS: tl.constexpr, HOST_ROWS: tl.constexpr, DEVICE_ROWS: tl.constexpr, PAGE: tl.constexpr,
    ROW: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy pairs of pages, a layer of one at a time. A few programs fill the link, and leave the GPU to the model."""
    job = tl.program_id(0).to(tl.int64)
    while job < count * LAYERS:
        pair, layer = pointer(copies, tl.int32) + job // LAYERS * 2, job % LAYERS
        source = rows + (layer * DEVICE_ROWS + tl.load(pair) * PAGE) * ROW
        target = host + (layer * HOST_ROWS + tl.load(pair + 1) * PAGE) * ROW
        for done in range(0, PAGE * ROW, BLOCK * UNIT):
            at = done + UNIT * tl.arange(0, BLOCK)[:, None]
            move(source + at, target + at, at < PAGE * ROW, UNIT)
        job += tl.num_programs(0)


@triton.jit
def edit(edits, count, words, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(pointer(edits, tl.int32) + at, at < count, other=0)
    tl.store(pointer(words, tl.int32) + index, tl.load(pointer(edits, tl.int32) + count + at, at < count), at < count)


@triton.jit
def post(counter, value):
    tl.store(pointer(counter, tl.int64), value)
