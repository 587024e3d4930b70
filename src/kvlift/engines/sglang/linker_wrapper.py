"""What stands between SGLang's radix tree and the linker. `patches.py` puts it in the place of SGLang's own class."""

from dataclasses import replace
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper
from sglang.srt.mem_cache.utils import get_storage_hash_str

from kvlift.engines.sglang.hash_cache import ChunkHashCache
from kvlift.engines.sglang.hosts import spans_hosts
from kvlift.engines.sglang.linker_requests import LinkerRequests
from kvlift.engines.sglang.options import option
from kvlift.engines.sglang.page_hashes import hashes_from_root
from kvlift.transfer.chunk import round_up

_HAS_STEP_HOOK = hasattr(UnifiedCacheLinkerWrapper, "check_prefetch_events")
"""From 1.0 on, SGLang calls that method at the start of each step."""


class PrefixLinkerWrapper(UnifiedCacheLinkerWrapper):
    """Tells the linker where in a prefix its pages are, and which request they are for.

    SGLang's own wrapper names only the pages of one tree node, and a node may start at any page. But chunks of
    several pages have to start at the same places for all requests, or they would not be found again.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.requests = LinkerRequests(self.cache, self.cache_linker, option("node_rank"), option("nnodes"))
        self._spans_hosts = spans_hosts()
        self._hash_cache = ChunkHashCache(get_storage_hash_str, self.cache.page_size, self.cache_linker.chunk_tokens)
        self._unstarted_requests: dict[str, Any] = {}
        """By id: those that were matched since the last forward pass, and had never been in one."""
        self._num_queued_saves = 0
        self._events = None
        if self.cache.tree_core.kv_events.enabled:
            self._events = self.cache_linker.start_events(self.cache)

    def match(self, key: Any, req: Any, result: Any) -> Any:
        has_started = req.already_computed or req.retracted_stain
        if not has_started:
            self._unstarted_requests[req.rid] = req
        self.cache_linker.expect_lookup(result.device_prefix_len, self.requests.context_of(req))
        return super().match(key, req, result)

    def finish_loads(self, *args: object) -> Any:
        # This follows each forward pass. A request that was left out of it is matched again before the next.
        started_reqs = [req for req in self._unstarted_requests.values() if req.already_computed]
        if self._spans_hosts:
            self.cache_linker.gather_miss_reasons([req.rid for req in started_reqs], self._reduce_min)
        for req in started_reqs:
            self.cache_linker.count_prompt(
                req.rid, len(req.origin_input_ids), req.cached_tokens, req.host_loaded_length
            )
        self._unstarted_requests.clear()
        self.cache_linker.forget_prompts()
        return super().finish_loads(*args)

    def check_prefetch_events(self) -> None:
        self.cache_linker.begin_step()
        super().check_prefetch_events()

    def num_completed_offloads(self) -> Any:
        if not _HAS_STEP_HOOK:
            # SGLang 0.5.23 asks this at the start of each step, and tells of steps in no other way.
            self.cache_linker.begin_step()
        return super().num_completed_offloads()

    def on_insert(self, key: Any, last_node: object) -> None:
        if self._events:
            self._events.on_insert(key, last_node, self._num_queued_saves)

    def take_events(self) -> list[Any]:
        if not self._events:
            return []
        return list(self._events.take_events(self._num_queued_saves - len(self.pending_offloads)))

    def reset(self) -> None:
        super().reset()
        if self._events:
            self._events.on_flush()

    def close(self) -> None:
        super().close()
        if self._events:
            self._events.close()
            self._events = None

    def _reduce_min(self, tensor: torch.Tensor) -> None:
        self.cache._all_reduce_attn_groups(tensor, torch.distributed.ReduceOp.MIN)

    def _tail_hashes(self, key: Any, result: Any, device_hit_len: int) -> Any:
        """The hashes of the pages that the device lacks. SGLang only counts them, and hands them to the linker."""
        head_end = round_up(device_hit_len + 1, self._hash_cache.span_tokens)
        if len(key) <= head_end or not self._hash_cache.serves(key):
            return super()._tail_hashes(key, result, device_hit_len)
        # SGLang starts the chain, from the device's last page or from the request's salt and adapter.
        head_hashes = super()._tail_hashes(key[:head_end], result, device_hit_len)
        if not head_hashes:
            return []
        return head_hashes + self._hash_cache.page_hashes(key[head_end:], head_hashes[-1])

    def _lease_agreed_prefix(self, *, restorable: list[int], pages: int, **_: object) -> bool:
        # The ranks may have agreed on a shorter hit than this one's. Its lookup holds every length that it reported.
        return pages in restorable

    def _offload_node(self, node_id: int, transfers: list[Any]) -> None:
        if not self.requests.begin_save():
            return
        super()._offload_node(node_id, [self._with_ancestors(node_id, transfer) for transfer in transfers])
        self._num_queued_saves += 1

    def _with_ancestors(self, node_id: int, transfer: Any) -> Any:
        """Extend a node's transfer of full attention back to the root. A window or a state stays as it is."""
        if transfer.name != PoolName.KV:
            return transfer
        # A node's lock covers its ancestors. The store skips those that it has, and evicts them after the node.
        page_hashes = hashes_from_root(self.cache, node_id)
        return replace(transfer, keys=page_hashes, device_indices=self.cache.path_device_indices(node_id))
