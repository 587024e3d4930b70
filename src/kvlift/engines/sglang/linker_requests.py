"""Tells the linker which request a save is for, and applies requests' hints. This imports no SGLang."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.engines.sglang.linker_methods import LinkerMethods
from kvlift.engines.sglang.page_hashes import hashes_from_root
from kvlift.engines.sglang.requests import SGLangRequest, SGLangRequests


class LinkerRequests:
    """`cache` is SGLang's radix tree, and `req` its `Req`. All ranks make the same calls in the same order."""

    def __init__(self, cache: Any, linker: LinkerMethods, host_index: int, num_hosts: int) -> None:
        self._cache = cache
        self._linker = linker
        self._host_index = host_index
        self._num_hosts = num_hosts
        self._requests = SGLangRequests(linker.chunk_tokens, self._on_arrival)
        self._inserting: SGLangRequest | None = None

    def context_of(self, req: Any) -> RequestContext:
        return self._requests.of(req).context

    @contextmanager
    def inserting(self, req: Any) -> Iterator[None]:
        """Put this around the insertion of a request's KV into the tree. All that is saved meanwhile is its prefix."""
        self._requests.time_prefill(req)
        request = self._requests.of(req)
        # An insertion may make another for the same request.
        outer_request = self._inserting
        self._inserting = request
        try:
            yield
        finally:
            self._inserting = outer_request
        if req.finished() and outer_request is None:
            self._on_finish(request, req.last_node)

    def begin_save(self) -> bool:
        """The tree wants a node saved. Return whether it may be."""
        request = self._inserting
        if request is None:
            self._linker.save_context = NO_REQUEST
            return True
        if request.hints.forbids_saves:
            return False
        request.has_saved = True
        self._linker.save_context = request.context
        return True

    def _on_arrival(self, request: SGLangRequest) -> None:
        if request.hints.on_arrival:
            # A release or an invalidation overrules the requests that began before its own. So the ranks must agree
            # on when that began, or it would overrule itself on some of them. Each host has a clock of its own.
            started_at = torch.full([self._num_hosts], torch.inf, dtype=torch.float64)
            started_at[self._host_index] = request.context.started_at or 0.0
            self._cache._all_reduce_attn_groups(started_at, torch.distributed.ReduceOp.MIN)
            request.context = replace(request.context, started_at=started_at[self._host_index].item())
        if request.hints.outcomes:
            self._linker.begin_request(request.hints, request.context)

    def _on_finish(self, request: SGLangRequest, last_node: object) -> None:
        # Each save touches its prefix. Without one, the store would not hear that this request has used the chunks.
        needs_touch = not request.has_saved
        if needs_touch or request.hints.outcomes:
            page_hashes = hashes_from_root(self._cache, last_node)
            self._linker.end_request(page_hashes, request.hints, request.context, needs_touch)
