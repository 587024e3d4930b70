"""Which request a call to the storage backend is for. This imports no SGLang.

SGLang's lookups and loads name their request, but its saves name only pages, and may come long after the request has
ended. So each page is noted with its request when it enters the radix tree.
"""

from collections.abc import Callable
from typing import Any

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.engines.sglang.page_hashes import hashes_from_root
from kvlift.engines.sglang.requests import SGLangRequest, SGLangRequests


class StorageContexts:
    """The scheduler's thread calls the `note_` methods, and the backend's threads the others."""

    def __init__(self, page_size: int, on_arrival: Callable[[SGLangRequest], object]) -> None:
        self._page_size = page_size
        self._requests = SGLangRequests(page_size, on_arrival)
        # Both are by page hash. Dropping the older one whole bounds their size without a loop over pages.
        self._recent_pages: dict[str, RequestContext] = {}
        self._older_pages: dict[str, RequestContext] = {}

    def note_match(self, req: Any) -> None:
        self._requests.of(req)

    def note_insert(self, cache: Any, req: Any) -> None:
        """The request's KV has just entered `cache`, SGLang's radix tree."""
        self._requests.time_prefill(req)
        # A page is saved by the time that it leaves the device. The factor leaves room for the queue of saves.
        max_pages = 2 * cache.token_to_kv_pool_allocator.size // self._page_size
        if len(self._recent_pages) > max_pages:
            self._older_pages = self._recent_pages
            self._recent_pages = {}
        page_hashes = hashes_from_root(cache, req.last_node)
        self._recent_pages.update(dict.fromkeys(page_hashes, self._requests.of(req).context))

    def for_read(self, extra_info: Any) -> RequestContext:
        """`extra_info` is the `HiCacheStorageExtraInfo` of a lookup or a load."""
        fields = getattr(extra_info, "extra_info", None) or {}
        return self._requests.context_by_id(fields.get("request_id", ""))

    def for_save(self, page_hash: str) -> RequestContext:
        """That of the latest request that had this page. `NO_REQUEST` if that is too long ago."""
        return self._recent_pages.get(page_hash) or self._older_pages.get(page_hash, NO_REQUEST)
