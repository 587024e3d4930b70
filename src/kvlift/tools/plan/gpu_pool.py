"""vLLM's own KV cache, which serves a hit before the store does."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from kvlift.engines.vllm.block_pool import MAX_MARGIN_SHARE


class GpuPool(NamedTuple):
    num_blocks: int
    is_exclusive: bool = True
    """Whether the store drops what the pool holds. RAM does, and a disk doesn't."""

    @property
    def droppable_blocks(self) -> int:
        if not self.is_exclusive:
            return 0
        # The rest has been saved again ahead of its eviction, and so is in RAM too.
        return self.num_blocks - int(MAX_MARGIN_SHARE * self.num_blocks)


NO_GPU = GpuPool(0)


class LRUCache:
    """Evicts as vLLM does: the request that was used longest ago, from its tail."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def hit(self, prefix: Sequence[bytes]) -> int:
        return len(list(takewhile(self._keys.__contains__, prefix)))

    def use(self, prefix: Sequence[bytes]) -> list[bytes]:
        """Admit as much of the prefix as fits, and return what was evicted for it."""
        keys = self._keys
        for key in reversed(prefix[: self._capacity]):
            keys[key] = None
            keys.move_to_end(key)
        num_excess = len(keys) - self._capacity
        return [keys.popitem(last=False)[0] for _ in range(num_excess)]


def gpu_hits(requests: Iterable[Sequence[bytes]], num_blocks: int) -> list[int]:
    """Each request's hit in a pool of so many blocks. No store changes that."""
    cache = LRUCache(num_blocks)
    hits = []
    for prefix in requests:
        hits.append(cache.hit(prefix))
        cache.use(prefix)
    return hits
