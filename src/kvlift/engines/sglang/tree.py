"""What stands between SGLang's radix tree and the linker."""

from dataclasses import replace
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper


class FromTheRoot(UnifiedCacheLinkerWrapper):
    """Tells the linker where in a prefix its pages are. SGLang's own names only a tree node's, cut at any page.

    Chunks of several pages have to start at the same places for all requests, or they would not be found again.
    """

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        self._unstarted: dict[str, Any] = {}

    def match(self, key: Any, req: Any, result: Any) -> Any:
        if not (req.already_computed or req.retracted_stain):
            self._unstarted[req.rid] = req
        self.cache_linker.expect_lookup(result.device_prefix_len)
        return super().match(key, req, result)

    def finish_loads(self, *arguments: object) -> Any:
        # This follows each forward pass. A request that was left out of it is matched again before the next.
        for req in self._unstarted.values():
            if req.already_computed:
                self.cache_linker.count_prompt(
                    req.rid, len(req.origin_input_ids), req.cached_tokens, req.host_loaded_length
                )
        self._unstarted.clear()
        self.cache_linker.forget_prompts()
        return super().finish_loads(*arguments)

    def _lease_agreed_prefix(self, *, restorable: list[int], pages: int, **_: object) -> bool:
        # The ranks have agreed on a shorter hit than this one's. Its lookup holds every length that it reported.
        return pages in restorable

    def _offload_node(self, node_id: int, transfers: list[Any]) -> None:
        # A node's lock covers its ancestors. The store skips those that it has, and keeps them ahead of the node.
        def whole(own: Any) -> Any:
            keys = [*self.cache.get_prefix_hash_values(node_id), *self.cache.tree_core.get_hash_values(node_id)]
            return replace(own, keys=keys, device_indices=self.cache.path_device_indices(node_id))

        super()._offload_node(node_id, [whole(own) if own.name == PoolName.KV else own for own in transfers])
