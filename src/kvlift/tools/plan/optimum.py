"""Belady's bound: the hits of a cache that knows the future, and may decline to store a block."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush


def optimum(requests: Sequence[Sequence[bytes]], capacity: int) -> Iterator[int]:
    """Each request's hit, in blocks.

    It evicts what is needed last, and of that the tail. No block is needed sooner than those before it, so what is
    kept for a request is always its head, and a count is all there is to know of it.
    """
    next_use: dict[bytes, int] = {}
    heirs = []
    for number in reversed(range(len(requests))):
        heirs.append(tuple(Counter(filter(None, map(next_use.get, requests[number]))).items()))
        next_use.update(dict.fromkeys(requests[number], number))
    kept, latest, stored = [0] * len(requests), list[int](), 0
    for number, own in enumerate(reversed(heirs)):
        yield kept[number]
        stored -= kept[number]
        for heir, blocks in own:
            if not kept[heir]:
                heappush(latest, -heir)
            kept[heir] += blocks
            stored += blocks
        while stored > capacity:
            heir = -latest[0]
            evicted = min(kept[heir], stored - capacity)
            kept[heir], stored = kept[heir] - evicted, stored - evicted
            if not kept[heir]:
                heappop(latest)
