"""Timing vLLM's prefills, from a request's first step to its first output."""

import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvlift.core.prefill_rate import MIN_TOKENS, NUM_SAMPLES, PrefillRate


class _Prefill(NamedTuple):
    request: Any
    num_tokens: int
    started_at: float


class PrefillTimer:
    def __init__(self) -> None:
        self.rate = PrefillRate()
        self._prefills: dict[str, _Prefill] = {}
        self._short_seconds: deque[float] = deque(maxlen=NUM_SAMPLES)
        """The times of the latest prefills with so few tokens that they show the fixed cost."""
        self._long_samples: deque[tuple[int, float]] = deque(maxlen=NUM_SAMPLES)
        """The tokens and the time of each of the latest others."""

    def first_step_seconds(self, num_tokens: int) -> float:
        """The time from scheduling a prefill of one step to its output. 0 if none has been timed.

        With async scheduling, that includes the step that is already on the GPU.
        """
        fixed_seconds = 0.0
        if self._short_seconds:
            # A short prefill takes long if it shares its step with a long one.
            fixed_seconds = min([*self._short_seconds, *(seconds for _, seconds in self._long_samples)])
        seconds_per_token = [max(0.0, seconds - fixed_seconds) / tokens for tokens, seconds in self._long_samples]
        return fixed_seconds + num_tokens * statistics.median_low(seconds_per_token or [0.0])

    def on_step(self, new_requests: Iterable[Any]) -> None:
        """Call at every step, with the requests that it is the first to compute and whose loads have ended."""
        now = time.monotonic()
        for prefill in [*self._prefills.values()]:
            if prefill.request.num_output_tokens:
                self.on_finish(prefill.request)
        for request in new_requests:
            num_tokens = request.num_prompt_tokens - request.num_computed_tokens
            self._prefills[request.request_id] = _Prefill(request, num_tokens, now)

    def on_finish(self, request: Any) -> None:
        prefill = self._prefills.pop(request.request_id, None)
        if not prefill or not request.num_output_tokens:
            return
        seconds = time.monotonic() - prefill.started_at
        self.rate.add(prefill.num_tokens, seconds)
        if prefill.num_tokens < MIN_TOKENS:
            self._short_seconds.append(seconds)
        else:
            self._long_samples.append((prefill.num_tokens, seconds))
