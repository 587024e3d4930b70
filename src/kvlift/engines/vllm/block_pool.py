"""Holding vLLM's blocks by reference, which is what keeps them from preemption, aborts and sliding windows."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any


class HeldBlocks:
    def __init__(self, manager: Any, on_reset: Callable[[], None]) -> None:
        self._pool = manager.block_pool
        self._held: Counter[int] = Counter()
        reset = manager.reset_prefix_cache

        # vLLM refuses to empty its cache while any block is in use, and asks no connector first. A save that
        # happens to be under way must not make that fail, for the caller may be about to serve new weights.
        def reset_despite_holds() -> bool:
            held = [self._pool.blocks[block] for block in self._held.elements()]
            self._pool.free_blocks(held)
            try:
                done: bool = reset()
            finally:
                self._pool.touch(held)
            if done:
                on_reset()
            return done

        manager.reset_prefix_cache = reset_despite_holds

    def hold(self, blocks: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[block] for block in blocks])
        self._held.update(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[block] for block in blocks])
        for block in blocks:
            self._held[block] -= 1
            if not self._held[block]:
                del self._held[block]

    @property
    def would_free_any(self) -> bool:
        return any(self._pool.blocks[block].ref_cnt == holds for block, holds in self._held.items())
