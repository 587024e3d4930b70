"""KV events, which tell routers what the store holds in the terms of vLLM's own block hashes."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

import msgspec
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored, KVEventBatch
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.engine import EngineCoreRequestType

from kvlift.client.multi_host import SchedulerClient
from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.residency import BELOW_RAM, IN_RAM
from kvlift.scheduler.announcer import Announcement
from kvlift.scheduler.store_watcher import POLL_SECONDS, StoreWatcher

BUSY_WAKE_SECONDS = 0.005
"""How soon an idle engine is woken while the store owes it a report, or more is to be announced."""

_MEDIA = {IN_RAM: MEDIUM_CPU, BELOW_RAM: MEDIUM_STORAGE}
_decode_event = msgspec.msgpack.Decoder(BlockStored).decode


class KVEventPublisher:
    """A request's `digests` are those of its leading chunks, as far as they have been computed."""

    def __init__(
        self,
        groups: Mapping[int, KVGroupSpec],
        shards: Sequence[GroupShard],
        kv_cache_manager: Any,
        client: SchedulerClient,
    ) -> None:
        """`groups` are by vLLM's group id. Nobody else may use the `client`."""
        self._vllm_group_ids = [*groups]
        self._specs = [*groups.values()]
        self._chunk_tokens = self._specs[0].chunk_tokens
        self._kv_cache_manager = kv_cache_manager
        self._tokens_per_hash: int = kv_cache_manager.block_pool.hash_block_size
        self._lookahead_tokens: int = getattr(kv_cache_manager.block_pool, "num_hash_lookahead_tokens", 0)
        spaces: list[list[bytes]] = [[] for _ in groups]
        for shard in shards:
            spaces[shard.group_id].append(shard.space)
        self._watcher = StoreWatcher(client, self._specs, spaces)
        self.announcer = self._watcher.announcer
        self._alarm: _Alarm | None = None
        """Only an engine core in a process of its own has a loop that can be woken."""

    @property
    def needs_steps(self) -> bool:
        return not self._alarm and self._watcher.is_busy

    def on_saved(self, request: Any, digests: Sequence[bytes], group_id: int, chunks: Sequence[int]) -> None:
        num_hashed = self._num_hashed_chunks(request)
        hashed_chunks = [chunk for chunk in chunks if chunk < num_hashed]
        self.announcer.track(group_id, hashed_chunks, digests, partial(self._describe, request))

    def on_hit(self, request: Any, digests: Sequence[bytes], num_tokens: int) -> None:
        num_chunks = min(num_tokens // self._chunk_tokens, len(digests))
        for group_id, spec in enumerate(self._specs):
            self.on_saved(request, digests, group_id, spec.needed_chunks(num_chunks))

    def on_closed(self, request: Any, digests: Sequence[bytes]) -> None:
        self.announcer.track_prefix(digests[: self._num_hashed_chunks(request)], partial(self._describe, request))

    def take_events(self) -> list[Any]:
        return [self._event(announcement) for announcement in self._watcher.take_announcements()]

    def publish_while_idle(self, core: Any) -> None:
        """vLLM publishes only after a step, but chunks leave the store at any time.

        Call this before an `EngineCoreProc` waits for input. It is woken for the next call, and runs no step for it.
        """
        # vLLM's own come first, as in a step: a reset's AllBlocksCleared would wipe what we announce again.
        events = [*self._kv_cache_manager.take_events(), *self.take_events()]
        if events:
            core.scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))
        if not self._alarm:
            self._alarm = _Alarm(partial(core.input_queue.put_nowait, (EngineCoreRequestType.WAKEUP, None)))
        self._alarm.set(BUSY_WAKE_SECONDS if self._watcher.is_busy else POLL_SECONDS)

    def close(self) -> None:
        self._watcher.close()

    def _num_hashed_chunks(self, request: Any) -> int:
        return len(request.block_hashes) * self._tokens_per_hash // self._chunk_tokens

    def _block_hash(self, request: Any, end_token: int) -> Any:
        """vLLM's hash of a request's prefix up to this token."""
        return maybe_convert_block_hash(request.block_hashes[end_token // self._tokens_per_hash - 1])

    def _describe(self, request: Any, group_id: int, chunk: int) -> bytes:
        """The event for one chunk's blocks, without the fields that all of a group's events share."""
        spec = self._specs[group_id]
        block_size = spec.block_size
        token_ids = request.all_token_ids
        end_token = (chunk + 1) * spec.chunk_tokens
        start_token = end_token - spec.stored_blocks_per_chunk * block_size
        block_ends = range(start_token + block_size, end_token + 1, block_size)
        extra_keys = [generate_block_hash_extra_keys(request, end - block_size, end, 0)[0] for end in block_ends]
        event = BlockStored(
            block_hashes=[self._block_hash(request, end) for end in block_ends],
            parent_block_hash=self._block_hash(request, start_token) if start_token else None,
            token_ids=list(token_ids[start_token:end_token]),
            block_size=block_size,
            lora_id=None,
            medium=None,
            lora_name=None,
            extra_keys=to_event_extra_keys(extra_keys),
        )
        if request.lora_request:
            event.lora_id = request.lora_request.adapter_id
            event.lora_name = request.lora_request.name
        if self._lookahead_tokens:
            event.lookahead_token_ids = [list(token_ids[end : end + self._lookahead_tokens]) for end in block_ends]
        return msgspec.msgpack.encode(event)

    def _event(self, announcement: Announcement) -> Any:
        event, *later_chunks = map(_decode_event, announcement.descriptions)
        for later in later_chunks:
            event.block_hashes += later.block_hashes
        medium = _MEDIA[announcement.medium]
        group_id = self._vllm_group_ids[announcement.group_id]
        if not announcement.is_stored:
            return BlockRemoved(event.block_hashes, medium, group_idx=group_id)
        for later in later_chunks:
            event.token_ids += later.token_ids
            event.extra_keys += later.extra_keys
            if self._lookahead_tokens:
                event.lookahead_token_ids += later.lookahead_token_ids
        event.medium = medium
        event.group_idx = group_id
        kind, sliding_window = self._kv_cache_manager.kv_cache_event_metadata[group_id]
        event.kv_cache_spec_kind = kind
        event.kv_cache_spec_sliding_window = sliding_window
        return event


class _Alarm:
    """Calls `ring` on a thread of its own, once the time of the latest `set` is up."""

    def __init__(self, ring: Callable[[], object]) -> None:
        self._ring = ring
        self._delays: SimpleQueue[float] = SimpleQueue()
        Thread(target=self._run, name="kvlift-events", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._delays.put(seconds)

    def _run(self) -> None:
        seconds = None
        while True:
            try:
                seconds = self._delays.get(timeout=seconds)
            except Empty:
                seconds = None
                self._ring()
