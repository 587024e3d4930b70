"""What kvlift knows of each of SGLang's requests. This imports no SGLang. `req` is always SGLang's `Req`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec.structs import replace

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.hints import RequestHints, parse_hints
from kvlift.core.prefill_rate import PrefillRate
from kvlift.core.tenants import session_of, tenant_of
from kvlift.engines.sglang.hints import hints_envelope_of


@dataclass
class SGLangRequest:
    context: RequestContext
    hints: RequestHints
    is_timed: bool = False
    has_saved: bool = False


@dataclass
class _PrefillBatch:
    """The requests whose prefills began in one step. They share the GPU, so they are timed together."""

    started_at: float
    ended_at: float = 0.0
    num_tokens: int = 0


class SGLangRequests:
    """Keeps each request for as long as SGLang keeps its `Req`. Only `context_by_id` is for other threads."""

    def __init__(self, chunk_tokens: int, on_arrival: Callable[[SGLangRequest], object]) -> None:
        """`on_arrival` is called once for each request, when it is first seen."""
        self._chunk_tokens = chunk_tokens
        self._on_arrival = on_arrival
        self._prefill_rate = PrefillRate()
        self._batch = _PrefillBatch(started_at=0.0)
        """Not in the rate until a request of a later batch ends, since a chunked request may still add to it."""
        self._by_req: WeakKeyDictionary[Any, SGLangRequest] = WeakKeyDictionary()
        self._by_id: WeakValueDictionary[str, SGLangRequest] = WeakValueDictionary()

    def of(self, req: Any) -> SGLangRequest:
        request = self._by_req.get(req)
        if request is None:
            context = self._new_context(req)
            request = SGLangRequest(context, parse_hints(hints_envelope_of(req), context))
            self._by_req[req] = request
            self._by_id[req.rid] = request
            self._on_arrival(request)
        return request

    def context_by_id(self, request_id: str) -> RequestContext:
        """`NO_REQUEST` if the request has gone, or was never seen."""
        request = self._by_id.get(request_id)
        return request.context if request else NO_REQUEST

    def time_prefill(self, req: Any) -> None:
        """Call whenever a request has computed something. Its prefill is counted once, by SGLang's own timestamps."""
        request = self.of(req)
        times = req.time_stats
        if request.is_timed or not times.prefill_finished_time:
            return
        request.is_timed = True
        # A retracted request has spent some of that time in the queue.
        if not times.forward_entry_time or req.retracted_stain:
            return
        if self._batch.started_at != times.forward_entry_time:
            self._prefill_rate.add(self._batch.num_tokens, self._batch.ended_at - self._batch.started_at)
            self._batch = _PrefillBatch(times.forward_entry_time)
        self._batch.ended_at = times.prefill_finished_time
        self._batch.num_tokens += len(req.origin_input_ids) - req.cached_tokens

    def _new_context(self, req: Any) -> RequestContext:
        # From 1.0 on, SGLang mixes a request's media into `cache_salt`, and keeps the client's salt beside it.
        # An adapter's id goes into `extra_key`, which separates prefixes but names no tenant.
        tenant = tenant_of(getattr(req, "_user_cache_salt", req.cache_salt))
        # `sglang.Engine` doesn't check its arguments' types.
        session = session_of(tenant, str(req.session_id or ""))
        chunk_seconds = self._prefill_rate.seconds_for(self._chunk_tokens)
        context = RequestContext.for_request(req.rid, tenant, session, chunk_seconds)
        seconds_queued = time.perf_counter() - req.time_stats.scheduler_recv_time
        return replace(context, started_at=time.monotonic() - seconds_queued)
