"""Replays a trace through the store's own policies and order of eviction."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse, islice, takewhile

from kvlift.config import Eviction
from kvlift.eviction import POLICIES, EvictionOrder
from kvlift.tools.plan.gpu_pool import NO_GPU, GpuPool, LRUCache


def replay(
    requests: Iterable[Sequence[bytes]], capacity: int, eviction: Eviction, gpu: GpuPool = NO_GPU
) -> Iterator[int]:
    """Yield each request's hit in blocks, in the GPU's pool and the store together.

    Like a store, it saves as much of each request as fits, and evicts others for it.
    """
    policy = POLICIES[eviction]()
    order = EvictionOrder[bytes]()
    stored: set[bytes] = set()
    on_gpu = LRUCache(gpu.num_blocks)
    droppable = LRUCache(gpu.droppable_blocks)
    # These stored blocks keep their place in the order but take no room, since the GPU will save them again.
    dropped: set[bytes] = set()

    def evict_excess(leased: set[bytes]) -> None:
        num_excess = len(stored) - len(dropped) - capacity
        if num_excess <= 0:
            return
        victims = _victims(filterfalse(leased.__contains__, order.victims()), num_excess, dropped)
        for key in victims:
            order.forget(key)
        stored.difference_update(victims)
        dropped.difference_update(victims)

    for prefix in requests:
        gpu_hit = on_gpu.hit(prefix)
        store_hit = list(takewhile(stored.__contains__, prefix[gpu_hit:]))
        yield gpu_hit + len(store_hit)

        on_gpu.use(prefix)
        # A store leases the chunks that it has of a prefix, so that no save can evict them.
        leased = stored.intersection(prefix)
        # What the GPU evicts for the request is saved again first, while the request's hit still takes room.
        dropped.difference_update(droppable.use(prefix))
        evict_excess(leased)

        dropped_head = prefix[: gpu.droppable_blocks]
        dropped.update(dropped_head)
        leased.update(dropped_head)
        missing = filterfalse(leased.__contains__, prefix)
        stored.update(dropped_head, islice(missing, capacity + len(dropped_head) - len(leased)))
        evict_excess(leased)
        order.touch(list(filter(stored.__contains__, prefix)))
        order.apply_ttls(prefix, policy.assign_ttls(prefix, capacity + len(dropped)))


def _victims(candidates: Iterator[bytes], num_blocks: int, dropped: set[bytes]) -> list[bytes]:
    """The leading candidates that free so many blocks. Those that are `dropped` free none, but go in their turn."""
    victims = []
    for key in candidates:
        victims.append(key)
        if key not in dropped:
            num_blocks -= 1
        if not num_blocks:
            break
    return victims
