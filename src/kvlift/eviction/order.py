"""The order of eviction, and the interface of the policies that shape it.

Time is counted in requests, so a replay at any speed gives the same order.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import chain, groupby
from operator import itemgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from kvlift.eviction.reuse_classes import Overlap

Key = TypeVar("Key", bytes, int)

MAX_HALVINGS = 6

_Rank = tuple[float, int]
"""Minus the fraction of its TTL for which a key has been idle, and then that TTL. The lowest rank is evicted first."""


class PrefixTTLs(NamedTuple):
    """The TTLs that a policy gives one request's prefix."""

    now: int = 0
    default_ttl: int = 1
    """The TTL of chunks that were given none. It is how long LRU would keep every chunk."""
    ttls: Sequence[tuple[int, int]] = ()
    """The prefix from its head on, as pairs of a number of keys and their TTL."""
    use_ttls: bool = True
    """If False, the order treats all TTLs as equal, which is LRU, until a later request sets this again."""
    halvings: Sequence[int] = ()
    """For each pair of `ttls`, how often its TTL is halved, even without `use_ttls`. By default, none is.

    A halved TTL is given only to chunks that have no TTL, so it never shortens one that another request gave.
    """
    overlap: Overlap | None = None
    """None from a policy that has no history."""


class EvictionPolicy(Protocol):
    def assign_ttls(self, prefix: Sequence[bytes], capacity: int) -> PrefixTTLs:
        """Give a request's keys their TTLs, in a cache with room for `capacity` chunks.

        It is called once for each request, with all its keys, stored or not.
        """


class LRUPolicy:
    """Gives no TTLs, which leaves an `EvictionOrder` sorted by last use."""

    def assign_ttls(self, prefix: Sequence[bytes], capacity: int) -> PrefixTTLs:
        return PrefixTTLs()


class EvictionOrder(Generic[Key]):
    """Evicts first the chunk that has been idle for the largest fraction of its TTL, and of one prefix the tail.

    TTLs are only compared, so the cache is always full whatever they add up to. Where all are equal, that is LRU.
    """

    def __init__(self) -> None:
        self._now = 0
        self._default_ttl = 1
        self._uses_ttls = True
        # Each queue maps its keys to the time of their last use, and has the oldest first.
        self._default_queue: OrderedDict[Key, int] = OrderedDict()
        self._queues_by_ttl: defaultdict[int, OrderedDict[Key, int]] = defaultdict(OrderedDict)
        self._ttl_by_key: dict[Key, int] = {}
        """For the keys that are not in the default queue. Here and above, a TTL is packed with its halvings."""

    def touch(self, prefix: Sequence[Key]) -> None:
        """Mark these stored chunks, given head first, as in use. New ones are admitted. All get the default TTL."""
        default_queue = self._default_queue
        queues_by_ttl = self._queues_by_ttl
        ttl_by_key = self._ttl_by_key
        now = self._now
        if ttl_by_key:
            for key in filter(ttl_by_key.__contains__, prefix):
                del queues_by_ttl[ttl_by_key.pop(key)][key]
        for key in reversed(prefix):
            default_queue[key] = now
            default_queue.move_to_end(key)

    def apply_ttls(self, prefix: Sequence[Key], prefix_ttls: PrefixTTLs) -> None:
        """Give the keys of a request that has ended their TTLs. Keys that aren't stored are passed over."""
        now = prefix_ttls.now
        ttls = prefix_ttls.ttls
        self._now = now
        self._default_ttl = prefix_ttls.default_ttl
        self._uses_ttls = prefix_ttls.use_ttls
        default_queue = self._default_queue
        queues_by_ttl = self._queues_by_ttl
        ttl_by_key = self._ttl_by_key
        end = sum(map(itemgetter(0), ttls))
        halvings = prefix_ttls.halvings or [0] * len(ttls)
        for (num_keys, whole_ttl), num_halvings in zip(reversed(ttls), reversed(halvings), strict=True):
            ttl = _pack(whole_ttl, num_halvings)
            queue = queues_by_ttl[ttl]
            for key in reversed(prefix[end - num_keys : end]):
                if default_queue.pop(key, None) is None:
                    if num_halvings or key not in ttl_by_key:
                        continue
                    del queues_by_ttl[ttl_by_key[key]][key]
                ttl_by_key[key] = ttl
                queue[key] = now
            end -= num_keys
        # An empty queue would hold on to as much memory as it took at its longest.
        unused_ttls = [ttl for ttl, queue in queues_by_ttl.items() if not queue]
        for ttl in unused_ttls:
            del queues_by_ttl[ttl]

    def forget(self, key: Key) -> None:
        ttl = self._ttl_by_key.pop(key, None)
        if ttl is None:
            del self._default_queue[key]
        else:
            del self._queues_by_ttl[ttl][key]

    def discard(self, key: Key) -> bool:
        """Forget a key that may not be there. Return whether it was."""
        if self._default_queue.pop(key, None) is not None:
            return True
        ttl = self._ttl_by_key.pop(key, None)
        if ttl is not None:
            del self._queues_by_ttl[ttl][key]
        return ttl is not None

    def victims(self) -> Iterator[Key]:
        """Iterate over all chunks, the least valuable first. Any other call makes the iterator invalid."""
        if not self._ttl_by_key:
            return iter(self._default_queue)
        ranked_queues = [self._ranked(queue, ttl) for ttl, queue in self._queues_by_ttl.items() if queue]
        ranked_default = self._ranked(self._default_queue, _pack(self._default_ttl, 0))
        ranked_groups = merge(ranked_default, *ranked_queues, key=itemgetter(0))
        return chain.from_iterable(map(itemgetter(1), ranked_groups))

    def _ranked(self, queue: OrderedDict[Key, int], ttl: int) -> Iterator[tuple[_Rank, Iterator[Key]]]:
        """Yield the keys that were used together as one group, so that merging costs by request and not by chunk."""
        next_time = self._now + 1
        whole_ttl, num_halvings = divmod(ttl, MAX_HALVINGS + 1)
        if not self._uses_ttls:
            whole_ttl = 1
        effective_ttl = whole_ttl / 2**num_halvings
        for last_use_time, keys in groupby(queue, queue.__getitem__):
            rank = ((last_use_time - next_time) / effective_ttl, ttl)
            yield rank, keys


def _pack(ttl: int, num_halvings: int) -> int:
    """One number for both, since the garbage collector would have to walk a dict of tuples."""
    return ttl * (MAX_HALVINGS + 1) + num_halvings
