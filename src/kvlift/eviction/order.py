"""The order of eviction, and the interface of the policies that shape it.

Time is counted in requests, so a replay at any speed gives the same order.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import chain, groupby
from operator import itemgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

Key = TypeVar("Key", bytes, int)


class Verdict(NamedTuple):
    now: int = 0
    usual: int = 1
    """The lifetime of chunks that were given none: what LRU would give all."""
    lifetimes: Sequence[tuple[int, int]] = ()
    """For the prefix from its head on: so many keys, and how long they are worth keeping."""
    trusted: bool = True
    """If not, all lifetimes count as equal until a later verdict is."""


class Policy(Protocol):
    def judge(self, prefix: Sequence[bytes], capacity: int) -> Verdict:
        """Called once for each request, with all its keys, stored or not. There is room for `capacity` chunks."""


class LRU:
    """It has no opinion, which leaves an `Order` as it is."""

    def judge(self, prefix: Sequence[bytes], capacity: int) -> Verdict:
        return Verdict()


class Order(Generic[Key]):
    """First goes the chunk that has been idle for the largest part of its lifetime, and of one prefix the tail.

    Lifetimes are only compared, so the cache is always full whatever they add up to. Where all are equal, that is LRU.
    """

    def __init__(self) -> None:
        self._now, self._usual, self._trusted = 0, 1, True
        # Each queue has the time of each key's last use, the oldest first.
        self._plain: OrderedDict[Key, int] = OrderedDict()
        self._queues: defaultdict[int, OrderedDict[Key, int]] = defaultdict(OrderedDict)
        self._lifetimes: dict[Key, int] = {}

    def touch(self, prefix: Sequence[Key]) -> None:
        """These stored chunks, given head first, are in use. New ones are admitted. All get the usual lifetime."""
        plain, lifetimes, queues, now = self._plain, self._lifetimes, self._queues, self._now
        for key in filter(lifetimes.__contains__, prefix) if lifetimes else ():
            del queues[lifetimes.pop(key)][key]
        for key in reversed(prefix):
            plain[key] = now
            plain.move_to_end(key)

    def settle(self, prefix: Sequence[Key], verdict: Verdict) -> None:
        """A request has ended. Those of its keys that aren't stored are passed over."""
        self._now, self._usual, stretches, self._trusted = verdict
        plain, lifetimes, queues, now = self._plain, self._lifetimes, self._queues, self._now
        end = sum(keys for keys, _ in stretches)
        for keys, lifetime in reversed(stretches):
            queue = queues[lifetime]
            for key in reversed(prefix[end - keys : end]):
                if plain.pop(key, None) is None:
                    if key not in lifetimes:
                        continue
                    del queues[lifetimes[key]][key]
                lifetimes[key], queue[key] = lifetime, now
            end -= keys
        # An empty queue keeps the memory of its longest.
        for lifetime in [lifetime for lifetime, queue in queues.items() if not queue]:
            del queues[lifetime]

    def forget(self, key: Key) -> None:
        lifetime = self._lifetimes.pop(key, None)
        del (self._plain if lifetime is None else self._queues[lifetime])[key]

    def victims(self) -> Iterator[Key]:
        """All chunks, the least valuable first. Invalid after any other call."""
        if not self._lifetimes:
            return iter(self._plain)
        judged = [self._spent(lifetime, queue) for lifetime, queue in self._queues.items() if queue]
        runs = merge(self._spent(self._usual, self._plain), *judged, key=itemgetter(0))
        return chain.from_iterable(map(itemgetter(1), runs))

    def _spent(self, lifetime: int, queue: OrderedDict[Key, int]) -> Iterator[tuple[tuple[float, int], Iterator[Key]]]:
        """Keys that were used together come as one, so that merging costs by the request and not by the chunk."""
        end, scale = self._now + 1, lifetime if self._trusted else 1
        return ((((used - end) / scale, lifetime), keys) for used, keys in groupby(queue, queue.__getitem__))
