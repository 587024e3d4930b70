"""A trace, through the store's own policies and order of eviction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile

from kvlift.config import Eviction
from kvlift.eviction import POLICIES, Order


def replay(requests: Iterable[Sequence[bytes]], capacity: int, eviction: Eviction) -> Iterator[int]:
    """Each request's hit, in blocks. Like a store, it saves as much of each as fits, and evicts others for it."""
    policy, order, stored = POLICIES[eviction](), Order[bytes](), set[bytes]()
    for prefix in requests:
        yield len([*takewhile(stored.__contains__, prefix)])
        leased = stored.intersection(prefix)
        new = [*islice((key for key in prefix if key not in leased), capacity - len(leased))]
        if (excess := len(stored) + len(new) - capacity) > 0:
            for key in [*islice((key for key in order.victims() if key not in leased), excess)]:
                order.forget(key)
                stored.remove(key)
        stored.update(new)
        order.touch([*filter(stored.__contains__, prefix)])
        order.settle(prefix, policy.judge(prefix, capacity))
