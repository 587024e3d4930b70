"""Belady's bound: the hits of a cache that knows the future, and may decline to store a block."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

_NextUses = tuple[tuple[int, int], ...]
"""For one request: pairs of a later request's index, and how many of the blocks that one is the next to use."""


def optimum(requests: Sequence[Sequence[bytes]], capacity: int) -> Iterator[int]:
    """Yield each request's hit, in blocks.

    It evicts the blocks that are needed last, and of those the tail. No block is needed sooner than those before it,
    so what is kept for a request is always its head, and a count is all there is to know of it.
    """
    blocks_kept_for = [0] * len(requests)
    # A max-heap of the requests for which blocks are kept, so their indexes are negated.
    waiting_requests: list[int] = []
    num_stored = 0
    for index, next_uses in enumerate(_find_next_uses(requests)):
        yield blocks_kept_for[index]
        num_stored -= blocks_kept_for[index]
        for next_request, num_blocks in next_uses:
            if not blocks_kept_for[next_request]:
                heappush(waiting_requests, -next_request)
            blocks_kept_for[next_request] += num_blocks
            num_stored += num_blocks
        while num_stored > capacity:
            furthest_request = -waiting_requests[0]
            num_evicted = min(blocks_kept_for[furthest_request], num_stored - capacity)
            blocks_kept_for[furthest_request] -= num_evicted
            num_stored -= num_evicted
            if not blocks_kept_for[furthest_request]:
                heappop(waiting_requests)


def _find_next_uses(requests: Sequence[Sequence[bytes]]) -> list[_NextUses]:
    next_request_by_key: dict[bytes, int] = {}
    next_uses = []
    for index in reversed(range(len(requests))):
        # A next request's index is never 0, so the filter drops only the blocks that are not used again.
        next_requests = filter(None, map(next_request_by_key.get, requests[index]))
        next_uses.append(tuple(Counter(next_requests).items()))
        next_request_by_key.update(dict.fromkeys(requests[index], index))
    next_uses.reverse()
    return next_uses
