"""Reading a request's blocks and recurrent states out of vLLM's `KVCacheManager`."""

from collections.abc import Sequence
from typing import Any

from kvlift.core.groups import NO_BLOCK
from kvlift.scheduler import StateBlock


class BlockTableReader:
    """kvlift numbers only the groups that it restores: its group id is an index into `vllm_group_ids`."""

    def __init__(self, kv_cache_manager: Any, vllm_group_ids: list[int]) -> None:
        self._manager = kv_cache_manager
        self._vllm_group_ids = vllm_group_ids
        cacheable = kv_cache_manager.kv_cache_config.prefix_cacheable_group_ids
        self._other_group_ids = [group_id for group_id in cacheable if group_id not in vllm_group_ids]

    def of_request(self, request_id: str) -> list[list[int]]:
        return self.convert(self._manager.get_block_ids(request_id))

    def convert(self, vllm_block_ids: Sequence[list[int]]) -> list[list[int]]:
        """The block table of each of our groups, with `NO_BLOCK` for vLLM's null block."""
        null_id = self._manager.block_pool.null_block.block_id
        tables = []
        for group_id in self._vllm_group_ids:
            table = vllm_block_ids[group_id]
            if null_id in table:
                table = [NO_BLOCK if block_id == null_id else block_id for block_id in table]
            tables.append(table)
        return tables

    def limit_to_other_groups(self, request: Any, max_hit_tokens: int) -> int:
        """A hit claims every group, so it can't be longer than what vLLM has of those that we don't restore."""
        if not self._other_group_ids or not max_hit_tokens:
            return max_hit_tokens
        _, hit_tokens = self._manager.coordinator.find_longest_cache_hit_per_group(request.block_hashes, max_hit_tokens)
        return int(min(hit_tokens[group_id] for group_id in self._other_group_ids))

    def offered_states(self, request: Any, offloads: Sequence[tuple[int, int, int]]) -> list[StateBlock]:
        """Those of a step's `boundary_state_offloads` that can still be saved."""
        return [
            StateBlock(self._vllm_group_ids.index(group_id), block_id, num_tokens)
            for group_id, block_id, num_tokens in offloads
            if group_id in self._vllm_group_ids and self._still_holds_state(block_id, request, num_tokens)
        ]

    def last_states(self, request: Any) -> list[StateBlock]:
        """From 0.35, vLLM keeps the last state of an answer for its own cache, but offers it to no connector."""
        states = []
        num_processed = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
        for group_id, vllm_group_id in enumerate(self._vllm_group_ids):
            manager = self._manager.coordinator.single_type_managers[vllm_group_id]
            if not getattr(manager, "keep_decode_resume_state", False):
                continue
            if not hasattr(manager, "_decode_resume_block_idx"):
                continue
            index = manager._decode_resume_block_idx(request.request_id, num_processed, request.num_prompt_tokens)
            block_ids = self.of_request(request.request_id)[group_id]
            if index is not None and index < len(block_ids) and block_ids[index] != NO_BLOCK:
                states.append(StateBlock(group_id, block_ids[index], (index + 1) * manager.block_size))
        return states

    def _still_holds_state(self, block_id: int, request: Any, num_tokens: int) -> bool:
        """A state that was offered after its step may have been freed, and its block taken, since."""
        pool = self._manager.block_pool
        block_hash = pool.blocks[block_id].block_hash
        return bool(block_hash and block_hash.startswith(request.block_hashes[num_tokens // pool.hash_block_size - 1]))
