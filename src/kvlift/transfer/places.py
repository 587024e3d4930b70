"""Finding a chunk's bytes in the arena, where its `Place` is a few runs of pages.

This is plain Python on purpose. A load's first copy waits for it, and for the few chunks that it takes
to get the link going, one numpy call costs more than the whole loop.
"""

from collections.abc import Iterable

from kvlift.core.places import MAX_RUNS, PAGE, Place


def capacity(place: Place) -> int:
    """Return the bytes that all runs of the place hold."""
    return PAGE * sum(place[1::2])


def byte_ranges(place: Place, begin: int, end: int) -> list[tuple[int, int]]:
    """Return the (arena offset, length) pairs that hold bytes `begin` to `end` of a chunk."""
    if begin < end <= PAGE * place[1]:
        return [(PAGE * place[0] + begin, end - begin)]
    ranges = []
    for index in range(0, len(place), 2):
        run_bytes = PAGE * place[index + 1]
        if begin < run_bytes and begin < end:
            ranges.append((PAGE * place[index] + begin, min(run_bytes, end) - begin))
        if end <= run_bytes:
            break
        begin = max(0, begin - run_bytes)
        end -= run_bytes
    return ranges


def read_start(arena: memoryview, place: Place, size: int) -> bytes | memoryview:
    """Return the first `size` bytes of a chunk. They are copied only if they span several runs."""
    if size <= PAGE * place[1]:
        return arena[PAGE * place[0] : PAGE * place[0] + size]
    return b"".join([arena[start : start + length] for start, length in byte_ranges(place, 0, size)])


def end_to_end(sizes: Iterable[int]) -> list[Place]:
    """Place chunks of these sizes one after another, in an arena that no store manages."""
    unused_runs = (0, 0) * (MAX_RUNS - 1)
    places: list[Place] = []
    first_page = 0
    for size in sizes:
        num_pages = -(-size // PAGE)
        places.append((first_page, num_pages, *unused_runs))
        first_page += num_pages
    return places
