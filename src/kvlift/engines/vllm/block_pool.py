"""Holding vLLM's blocks by reference, which is what keeps them from preemption, aborts and sliding windows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class HeldBlocks:
    """Implements `BlockPool` on vLLM's own, whose `touch` adds a reference and whose `free_blocks` drops one."""

    def __init__(self, block_pool: Any) -> None:
        self._pool = block_pool
        self._num_holds: Counter[int] = Counter()

    @property
    def would_free_any(self) -> bool:
        """Whether some block has no references but our holds."""
        blocks = self._pool.blocks
        return any(blocks[block_id].ref_cnt == num_holds for block_id, num_holds in self._num_holds.items())

    def hold(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])
        self._num_holds.update(block_ids)

    def release(self, block_ids: Sequence[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[block_id] for block_id in block_ids])
        for block_id in block_ids:
            self._num_holds[block_id] -= 1
            if not self._num_holds[block_id]:
                del self._num_holds[block_id]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Hide all holds from vLLM for a moment. It must allocate no block meanwhile."""
        blocks = [self._pool.blocks[block_id] for block_id in self._num_holds.elements()]
        self._pool.free_blocks(blocks)
        try:
            yield
        finally:
            self._pool.touch(blocks)
