"""Replays a trace through the store's own policies and order of eviction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse, islice, takewhile

from kvlift.config import Eviction
from kvlift.eviction import POLICIES, EvictionOrder


def replay(requests: Iterable[Sequence[bytes]], capacity: int, eviction: Eviction) -> Iterator[int]:
    """Yield each request's hit, in blocks. Like a store, it saves as much of each as fits, and evicts others for it."""
    policy = POLICIES[eviction]()
    order = EvictionOrder[bytes]()
    stored: set[bytes] = set()
    for prefix in requests:
        hit = list(takewhile(stored.__contains__, prefix))
        yield len(hit)

        # A store leases the chunks that it has of a prefix, so that saving the rest can't evict them.
        leased = stored.intersection(prefix)
        missing = filterfalse(leased.__contains__, prefix)
        admitted = list(islice(missing, capacity - len(leased)))
        num_excess = len(stored) + len(admitted) - capacity
        if num_excess > 0:
            evictable = filterfalse(leased.__contains__, order.victims())
            for key in list(islice(evictable, num_excess)):
                order.forget(key)
                stored.remove(key)
        stored.update(admitted)
        order.touch(list(filter(stored.__contains__, prefix)))
        order.apply_ttls(prefix, policy.assign_ttls(prefix, capacity))
