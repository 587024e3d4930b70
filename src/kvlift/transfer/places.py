"""Reading and writing chunks where they lie in the arena.

This is plain Python on purpose. A load's first copy waits for it, and for the few chunks that it takes
to get the link going, one numpy call costs more than the whole loop.
"""

from collections.abc import Iterable

from kvlift.core.places import MAX_RUNS, PAGE, Place


def room(place: Place) -> int:
    return PAGE * sum(place[1::2])


def stretches(place: Place, begin: int, end: int) -> list[tuple[int, int]]:
    """(arena offset, length) of the parts that hold bytes `begin` to `end` of a chunk."""
    if begin < end <= PAGE * place[1]:
        return [(PAGE * place[0] + begin, end - begin)]
    found = []
    for run in range(0, len(place), 2):
        length = PAGE * place[run + 1]
        if begin < length and begin < end:
            found.append((PAGE * place[run] + begin, min(length, end) - begin))
        if end <= length:
            break
        begin, end = max(0, begin - length), end - length
    return found


def read(arena: memoryview, place: Place, size: int) -> bytes | memoryview:
    if size <= PAGE * place[1]:
        return arena[PAGE * place[0] : PAGE * place[0] + size]
    return b"".join([arena[start : start + length] for start, length in stretches(place, 0, size)])


def end_to_end(sizes: Iterable[int]) -> list[Place]:
    """Chunks of these sizes one after another, for an arena that no store manages."""
    places: list[Place] = []
    for size in sizes:
        places.append((sum(places[-1]) if places else 0, -(-size // PAGE), *[0, 0] * (MAX_RUNS - 1)))
    return places
