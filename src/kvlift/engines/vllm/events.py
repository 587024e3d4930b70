"""KV events, which tell routers what the store holds in the terms of vLLM's own block hashes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import groupby
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys

from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.keys import SPACE_BYTES

Chunk = tuple[int, bytes]
"""A lane and a digest."""


class KVEventPublisher:
    """Announces the chunks that this engine saved, and takes each back once any shard of it has left the store."""

    def __init__(
        self, lanes: Mapping[int, KVGroupSpec], shards: Sequence[GroupShard], pool: Any, saving: Set[Chunk]
    ) -> None:
        self._group_ids, self._lanes = [*lanes], [*lanes.values()]
        self._lane_of = {shard.space: shard.group_id for shard in shards}
        self._hash_tokens: int = pool.hash_block_size
        self._lookahead: int = getattr(pool, "num_hash_lookahead_tokens", 0)
        self._announced: dict[Chunk, tuple[Any, ...]] = {}
        self._saving = saving
        # Word of an eviction can overtake the last rank's word of the save.
        self._gone_early: set[Chunk] = set()
        self._events: list[Any] = []

    def stored(self, request: Any, lane: int, chunks: Sequence[int], digests: Sequence[bytes]) -> None:
        own = self._lanes[lane]
        blocks: list[int] = []
        for chunk, digest in zip(chunks, digests, strict=True):
            end = (chunk + 1) * own.blocks_per_chunk
            new = (lane, digest) not in self._announced and (lane, digest) not in self._gone_early
            if new and self._is_hashed(request, lane, end - 1):
                blocks += range(end - own.stored_blocks_per_chunk, end)
                self._announced[lane, digest] = tuple(
                    self._hash(request, lane, n) for n in blocks[-own.stored_blocks_per_chunk :]
                )
        # An event is a chain of neighbours.
        for _, run in groupby(enumerate(blocks), lambda item: item[1] - item[0]):
            self._events.append(self._chain(request, lane, [block for _, block in run]))

    def evicted(self, keys: Iterable[bytes]) -> None:
        gone = [(self._lane_of.get(key[:SPACE_BYTES], -1), key[SPACE_BYTES:]) for key in keys]
        self._gone_early = {chunk for chunk in (*self._gone_early, *gone) if chunk in self._saving}
        self._remove(gone)

    def clear(self) -> None:
        self._remove([*self._announced])

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def _remove(self, chunks: Iterable[Chunk]) -> None:
        gone: dict[int, list[Any]] = defaultdict(list)
        for chunk in chunks:
            if chunk in self._announced:
                gone[self._group_ids[chunk[0]]] += self._announced.pop(chunk)
        self._events += [BlockRemoved(hashes, MEDIUM_CPU, group_idx=group) for group, hashes in gone.items()]

    def _is_hashed(self, request: Any, lane: int, block: int) -> bool:
        return (block + 1) * self._lanes[lane].block_size <= len(request.block_hashes) * self._hash_tokens

    def _hash(self, request: Any, lane: int, block: int) -> Any:
        end = (block + 1) * self._lanes[lane].block_size
        return maybe_convert_block_hash(request.block_hashes[end // self._hash_tokens - 1])

    def _chain(self, request: Any, lane: int, blocks: list[int]) -> Any:
        size, lora = self._lanes[lane].block_size, request.lora_request
        tokens, starts = request.all_token_ids, [block * size for block in blocks]
        extras = [generate_block_hash_extra_keys(request, at, at + size, 0)[0] for at in starts]
        event = BlockStored(
            block_hashes=[self._hash(request, lane, block) for block in blocks],
            parent_block_hash=self._hash(request, lane, blocks[0] - 1) if blocks[0] else None,
            token_ids=tokens[starts[0] : starts[-1] + size],
            block_size=size,
            lora_id=lora and lora.adapter_id,
            medium=MEDIUM_CPU,
            lora_name=lora and lora.name,
            extra_keys=to_event_extra_keys(extras),
            group_idx=self._group_ids[lane],
        )
        if self._lookahead:
            event.lookahead_token_ids = [tokens[at + size : at + size + self._lookahead] for at in starts]
        return event
