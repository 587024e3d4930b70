"""Timing vLLM's prefills, from a request's first step to its first output."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvlift.core.prefill_rate import PrefillRate


class _Prefill(NamedTuple):
    request: Any
    num_tokens: int
    started_at: float


class PrefillTimer:
    def __init__(self) -> None:
        self.rate = PrefillRate()
        self._prefills: dict[str, _Prefill] = {}

    def on_step(self, new_requests: Iterable[Any]) -> None:
        """Call at every step, with the requests that it is the first to compute."""
        now = time.monotonic()
        for prefill in [*self._prefills.values()]:
            if prefill.request.num_output_tokens:
                self.on_finish(prefill.request)
        for request in new_requests:
            num_tokens = request.num_prompt_tokens - request.num_computed_tokens
            self._prefills[request.request_id] = _Prefill(request, num_tokens, now)

    def on_finish(self, request: Any) -> None:
        prefill = self._prefills.pop(request.request_id, None)
        if prefill and request.num_output_tokens:
            self.rate.add(prefill.num_tokens, time.monotonic() - prefill.started_at)
