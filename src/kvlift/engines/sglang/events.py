"""KV events, which tell routers what the store holds in the terms of SGLang's own page hashes.

SGLang's events have no groups, and only one rank publishes. So they follow that rank's full attention.
"""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from sglang.srt.disaggregation.kv_events import BlockRemoved, BlockStored, StorageMedium
from sglang.srt.mem_cache.events import KVCacheEventRecorder
from sglang.srt.mem_cache.utils import compute_node_event_hash_values

from kvlift.client import NonBlockingClient
from kvlift.core.residency import BELOW_RAM, IN_RAM
from kvlift.engines.sglang.epoch import KeyEpoch
from kvlift.engines.sglang.page_hashes import digests_of, hashes_from_root
from kvlift.engines.sglang.pools import FULL
from kvlift.scheduler.store_watcher import StoreWatcher
from kvlift.worker import OffloadWorker

MAX_WAITING_PREFIXES = 1024

_MEDIA = {IN_RAM: StorageMedium.CPU, BELOW_RAM: StorageMedium.DISK}


@dataclass
class _DetachedNode:
    """What SGLang's recorder reads of a radix tree's node. The tree's own nodes may be in Rust, or evicted by now."""

    key: Any = None
    parent: "_DetachedNode | None" = None
    hash_value: list[str] | None = None
    event_hash_value: list[str] | None = None


class _InsertedPrefix:
    def __init__(self, key: Any, page_hashes: list[str], chunk_tokens: int, recorder: Any) -> None:
        """`key` is SGLang's `RadixKey`, which has the tokens, the salt and the adapter."""
        self._key = key
        self._page_hashes = page_hashes
        self._chunk_tokens = chunk_tokens
        self._pages_per_chunk = chunk_tokens // recorder.page_size
        self._recorder = recorder

    def digests(self, salt: str) -> list[bytes]:
        return digests_of(self._page_hashes[self._pages_per_chunk - 1 :: self._pages_per_chunk], salt)

    def describe(self, _group_id: int, chunk: int) -> bytes:
        """The fields of the event that SGLang itself would make for the chunk's pages."""
        first_page = chunk * self._pages_per_chunk
        node = self._node_of(slice(first_page, first_page + self._pages_per_chunk))
        node.key = self._key[chunk * self._chunk_tokens : (chunk + 1) * self._chunk_tokens]
        if chunk:
            node.parent = self._node_of(slice(first_page - 1, first_page))
            node.parent.parent = _DetachedNode()
        self._recorder.record_store(node)
        (event,) = self._recorder.take()
        fields = msgspec.structs.asdict(event)
        return msgspec.msgpack.encode({name: value for name, value in fields.items() if value is not msgspec.UNSET})

    def _node_of(self, pages: slice) -> _DetachedNode:
        return _DetachedNode(hash_value=self._page_hashes[pages], event_hash_value=self._event_hashes[pages])

    @cached_property
    def _event_hashes(self) -> list[str]:
        """With a salt or an adapter, events have other hashes than storage has."""
        if self._key.extra_key is None and self._key.cache_salt is None:
            return self._page_hashes
        return list(compute_node_event_hash_values(_DetachedNode(self._key), self._recorder.page_size))


class _WaitingPrefix(NamedTuple):
    num_saves: int
    """It is in the store once so many saves have ended."""
    prefix: _InsertedPrefix


class LinkerEvents:
    """Whatever is saved or loaded is also inserted into the radix tree, so that is where prefixes are picked up."""

    def __init__(self, cache: Any, params: Any, worker: OffloadWorker, epoch: KeyEpoch) -> None:
        """`cache` is SGLang's radix cache, and `params` its `CacheInitParams`."""
        self._cache = cache
        self._epoch = epoch
        self._salt = epoch.save_salt()
        shards = [shard for shard in worker.shards if shard.group_id == FULL]
        self._chunk_tokens = shards[0].spec.chunk_tokens
        self._watcher = StoreWatcher(
            NonBlockingClient(worker.store_path), [shards[0].spec], [[shard.space for shard in shards]]
        )
        self._recorder = KVCacheEventRecorder(
            enabled=True,
            page_size=cache.page_size,
            dynamo_format=params.dynamo_kv_event_format,
            lora_names=params.kv_event_lora_names,
        )
        self._waiting: deque[_WaitingPrefix] = deque(maxlen=MAX_WAITING_PREFIXES)

    def on_insert(self, key: Any, last_node: object, num_queued_saves: int) -> None:
        """The tree has taken in a prefix, and has queued the saves of its new nodes."""
        if self._follow_epoch() is None:
            return
        page_size = self._cache.page_size
        key, _ = key.maybe_to_bigram_view(self._cache.tree_core.is_eagle)
        page_hashes = hashes_from_root(self._cache, last_node)[: len(key) // page_size]
        prefix = _InsertedPrefix(key[: len(page_hashes) * page_size], page_hashes, self._chunk_tokens, self._recorder)
        self._waiting.append(_WaitingPrefix(num_queued_saves, prefix))

    def on_flush(self) -> None:
        """The tree is about to send AllBlocksCleared."""
        self._watcher.announcer.on_router_reset()

    def take_events(self, num_ended_saves: int) -> list[Any]:
        salt = self._follow_epoch()
        while salt is not None and self._waiting and self._waiting[0].num_saves <= num_ended_saves:
            prefix = self._waiting.popleft().prefix
            self._watcher.announcer.track_prefix(prefix.digests(salt), prefix.describe)
        for announcement in self._watcher.take_announcements():
            medium = _MEDIA[announcement.medium]
            for description in announcement.descriptions:
                fields = msgspec.msgpack.decode(description)
                # The recorder joins consecutive events.
                if announcement.is_stored:
                    self._recorder.enqueue(BlockStored(**fields | {"medium": medium}))
                else:
                    self._recorder.enqueue(BlockRemoved(block_hashes=fields["block_hashes"], medium=medium))
        return list(self._recorder.take())

    def close(self) -> None:
        """The linker can be detached while the engine runs on, so the tree is left to publish the removals."""
        self._waiting.clear()
        self._watcher.announcer.forget_all()
        tree_recorder = self._cache.tree_core.kv_events
        # Before SGLang 1.0, a tree in Rust takes no events from outside.
        if hasattr(tree_recorder, "enqueue"):
            for event in self.take_events(num_ended_saves=0):
                tree_recorder.enqueue(event)
        self._watcher.close()

    def _follow_epoch(self) -> str | None:
        """Take back all if the keys have changed. Return the salt, which is None while the weights are in doubt."""
        salt = self._epoch.save_salt()
        if salt != self._salt:
            self._salt = salt
            self._waiting.clear()
            self._watcher.announcer.forget_all()
        return salt
