"""KV events, which tell routers what the store holds in the terms of vLLM's own block hashes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys

from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.keys import SPACE_BYTES

ChunkId = tuple[int, bytes]
"""kvlift's id of a group, and a chunk's digest."""


class KVEventPublisher:
    """Announces the chunks that this engine saved, and takes each back once any shard of it has left the store."""

    def __init__(
        self, groups: Mapping[int, KVGroupSpec], shards: Sequence[GroupShard], block_pool: Any, saving: Set[ChunkId]
    ) -> None:
        """`groups` are by vLLM's group id. `saving` is a live view of the chunks that are on their way to the store."""
        self._vllm_group_ids = [*groups]
        self._specs = [*groups.values()]
        self._group_id_by_space = {shard.space: shard.group_id for shard in shards}
        self._tokens_per_hash: int = block_pool.hash_block_size
        self._lookahead_tokens: int = getattr(block_pool, "num_hash_lookahead_tokens", 0)
        self._saving = saving
        self._announced: dict[ChunkId, tuple[Any, ...]] = {}
        """vLLM's hashes of each announced chunk's blocks."""
        self._evicted_while_saving: set[ChunkId] = set()
        """The store's word of an eviction can overtake the last rank's word of the save."""
        self._events: list[Any] = []

    def on_saved(self, request: Any, group_id: int, chunks: Sequence[int], digests: Sequence[bytes]) -> None:
        spec = self._specs[group_id]
        num_hashed_tokens = len(request.block_hashes) * self._tokens_per_hash
        # One event can only describe consecutive blocks.
        runs: list[range] = []
        for chunk, digest in zip(chunks, digests, strict=True):
            chunk_id = (group_id, digest)
            if chunk_id in self._announced or chunk_id in self._evicted_while_saving:
                continue
            end_block = (chunk + 1) * spec.blocks_per_chunk
            if end_block * spec.block_size > num_hashed_tokens:
                continue
            blocks = range(end_block - spec.stored_blocks_per_chunk, end_block)
            self._announced[chunk_id] = tuple(self._block_hash(request, spec, block) for block in blocks)
            if runs and runs[-1].stop == blocks.start:
                runs[-1] = range(runs[-1].start, blocks.stop)
            else:
                runs.append(blocks)
        for blocks in runs:
            self._events.append(self._stored_event(request, group_id, blocks))

    def on_evicted(self, keys: Iterable[bytes]) -> None:
        evicted = []
        for key in keys:
            # A shared store also evicts the chunks of other models.
            group_id = self._group_id_by_space.get(key[:SPACE_BYTES])
            if group_id is not None:
                evicted.append((group_id, key[SPACE_BYTES:]))
        candidates = self._evicted_while_saving.union(evicted)
        self._evicted_while_saving = {chunk_id for chunk_id in candidates if chunk_id in self._saving}
        self._remove(evicted)

    def clear(self) -> None:
        """Take back all that was announced."""
        self._remove([*self._announced])

    def take_events(self) -> list[Any]:
        events = self._events
        self._events = []
        return events

    def _remove(self, chunk_ids: Iterable[ChunkId]) -> None:
        hashes_by_group: dict[int, list[Any]] = defaultdict(list)
        for chunk_id in chunk_ids:
            if chunk_id in self._announced:
                group_id, _ = chunk_id
                hashes_by_group[group_id] += self._announced.pop(chunk_id)
        for group_id, block_hashes in hashes_by_group.items():
            self._events.append(BlockRemoved(block_hashes, MEDIUM_CPU, group_idx=self._vllm_group_ids[group_id]))

    def _block_hash(self, request: Any, spec: KVGroupSpec, block: int) -> Any:
        """vLLM's hash of a request's prefix up to the end of its `block`th block."""
        end_token = (block + 1) * spec.block_size
        return maybe_convert_block_hash(request.block_hashes[end_token // self._tokens_per_hash - 1])

    def _stored_event(self, request: Any, group_id: int, blocks: range) -> Any:
        spec = self._specs[group_id]
        block_size = spec.block_size
        token_ids = request.all_token_ids
        starts = [block * block_size for block in blocks]
        extra_keys = [generate_block_hash_extra_keys(request, start, start + block_size, 0)[0] for start in starts]
        parent_block_hash = None
        if blocks.start > 0:
            parent_block_hash = self._block_hash(request, spec, blocks.start - 1)
        lora_id = None
        lora_name = None
        if request.lora_request:
            lora_id = request.lora_request.adapter_id
            lora_name = request.lora_request.name
        event = BlockStored(
            block_hashes=[self._block_hash(request, spec, block) for block in blocks],
            parent_block_hash=parent_block_hash,
            token_ids=token_ids[blocks.start * block_size : blocks.stop * block_size],
            block_size=block_size,
            lora_id=lora_id,
            medium=MEDIUM_CPU,
            lora_name=lora_name,
            extra_keys=to_event_extra_keys(extra_keys),
            group_idx=self._vllm_group_ids[group_id],
        )
        if self._lookahead_tokens:
            ends = [start + block_size for start in starts]
            event.lookahead_token_ids = [token_ids[end : end + self._lookahead_tokens] for end in ends]
        return event
