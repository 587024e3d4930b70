"""Holding vLLM's blocks by reference, which is what keeps them from preemption, aborts and sliding windows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

MARGIN_STEPS = 4
"""A save is reported a step after it was sent, and the scheduler runs two steps ahead."""
MAX_MARGIN_SHARE = 1 / 8
"""Of the pool. The margin is in the store too, and so adds nothing to it."""


class HeldBlocks:
    """Implements `BlockPool` on vLLM's own, whose `touch` adds a reference and whose `free_blocks` drops one."""

    def __init__(self, block_pool: Any, get_held_ids: Callable[[], Sequence[int]]) -> None:
        """`get_held_ids` names each block as often as it is held."""
        self._pool = block_pool
        self._get_held_ids = get_held_ids

    @property
    def would_free_any(self) -> bool:
        """Whether some block has no references but our holds."""
        blocks = self._pool.blocks
        holds_by_id = Counter(self._get_held_ids())
        return any(blocks[block_id].ref_cnt == num_holds for block_id, num_holds in holds_by_id.items())

    def hold(self, block_ids: Sequence[int]) -> None:
        self._pool.touch(self._blocks(block_ids))

    def release(self, block_ids: Sequence[int]) -> None:
        self._pool.free_blocks(self._blocks(block_ids))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Hide all holds from vLLM for a moment. It must allocate no block meanwhile."""
        blocks = self._blocks(self._get_held_ids())
        self._pool.free_blocks(blocks)
        try:
            yield
        finally:
            self._pool.touch(blocks)

    def _blocks(self, block_ids: Sequence[int]) -> list[Any]:
        blocks = self._pool.blocks
        return [blocks[block_id] for block_id in block_ids]


class FreeBlockQueue:
    """Implements `FreeBlocks` on vLLM's pool."""

    def __init__(self, block_pool: Any, blocks_per_step: int) -> None:
        self.margin_blocks = min(MARGIN_STEPS * blocks_per_step, int(MAX_MARGIN_SHARE * block_pool.num_gpu_blocks))
        self._blocks = block_pool.blocks
        self._queue = block_pool.free_block_queue

    @property
    def num_free_blocks(self) -> int:
        return int(self._queue.num_free_blocks)

    def eviction_order(self) -> Iterator[int]:
        return map(attrgetter("block_id"), self._queue.iter_blocks_after(None))

    def stamp(self, block_ids: Sequence[int]) -> object:
        hashes = self._hashes(block_ids)
        return None if None in hashes else hashes

    def has_stamp(self, block_ids: Sequence[int], stamp: Any) -> bool:
        # An equal hash won't do: the same tokens may have been computed again, with another adapter of the same name.
        # vLLM makes a new object each time that it caches a block.
        return all(map(is_, self._hashes(block_ids), stamp))

    def evict_first(self, block_ids: Sequence[int]) -> None:
        blocks = [self._blocks[block_id] for block_id in dict.fromkeys(block_ids)]
        free_blocks = [block for block in blocks if not block.ref_cnt]
        for block in free_blocks:
            self._queue.remove(block)
        self._queue.prepend_n(free_blocks)

    def _hashes(self, block_ids: Sequence[int]) -> tuple[bytes | None, ...]:
        return tuple(self._blocks[block_id].block_hash for block_id in block_ids)
