"""Timing vLLM's prefills, from a request's first step to its first output."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from typing import Any

from kvlift.core.prefill_rate import MIN_TOKENS, NUM_SAMPLES, PrefillRate

MAX_UNTIMED_PREFILLS = 128
"""After so many in a row that overlapped their loads, the earlier times count as outdated."""


@dataclass
class _Prefill:
    request: Any
    started_at: float
    num_own_tokens: int
    num_step_tokens: int = 0
    """The prompt tokens that its steps have computed, for this request and for the others in the batch."""


class PrefillTimer:
    def __init__(self) -> None:
        self.rate = PrefillRate()
        self._prefills: dict[str, _Prefill] = {}
        self._short_seconds: deque[float] = deque(maxlen=NUM_SAMPLES)
        """The times of the latest prefills with so few tokens that they show the fixed cost."""
        self._long_samples: deque[tuple[int, float]] = deque(maxlen=NUM_SAMPLES)
        """For each of the latest others, the prompt tokens of its steps, and its time."""
        self._last_sample_started_at = -inf
        """When the prefill began that gave the latest of the long samples."""
        self._num_untimed = 0

    @property
    def is_timing(self) -> bool:
        """Whether some prefill has begun and is still waiting to be timed by its first output."""
        return bool(self._prefills)

    def first_step_seconds(self, num_tokens: int) -> float:
        """The time from scheduling a prefill of one step to its output. With async scheduling, that spans two steps.

        It is 0 if no prefill has been timed lately. The next one then waits for its whole load, and so is timed.
        """
        if self._num_untimed >= MAX_UNTIMED_PREFILLS:
            return 0.0
        # Until a short prefill has been timed, the fixed cost is part of the cost of each token.
        fixed_seconds = 0.0
        if self._short_seconds:
            # A short prefill takes long if it shares its step with a long one, or follows one.
            fixed_seconds = min([*self._short_seconds, *(seconds for _, seconds in self._long_samples)])
        seconds_per_token = [max(0.0, seconds - fixed_seconds) / tokens for tokens, seconds in self._long_samples]
        return fixed_seconds + num_tokens * statistics.median_low(seconds_per_token or [0.0])

    def on_step(self, new_requests: Iterable[Any], num_prompt_tokens: int, is_loading: Callable[[str], bool]) -> None:
        """Call at each step that has `new_requests`, and at every step while `is_timing`.

        `num_prompt_tokens` is the step's total over all requests. `is_loading` takes a request's id.
        """
        now = time.monotonic()
        for prefill in [*self._prefills.values()]:
            if prefill.request.num_output_tokens:
                self.on_finish(prefill.request)
        for request in new_requests:
            # It resumes after a preemption, so its first output is not this step's.
            if request.num_output_tokens:
                continue
            # Its wait for the load would make prefills seem slower, and so let later ones wait longer.
            if is_loading(request.request_id):
                self._num_untimed += 1
                continue
            num_tokens = request.num_prompt_tokens - request.num_computed_tokens
            self._prefills[request.request_id] = _Prefill(request, now, num_tokens)
        for prefill in self._prefills.values():
            # With async scheduling, vLLM schedules one more step before a finished prefill's output arrives.
            if prefill.request.num_computed_tokens < prefill.request.num_prompt_tokens:
                prefill.num_step_tokens += num_prompt_tokens

    def on_finish(self, request: Any) -> None:
        prefill = self._prefills.pop(request.request_id, None)
        if not prefill or not request.num_output_tokens:
            return
        seconds = time.monotonic() - prefill.started_at
        self._num_untimed = 0
        if prefill.num_own_tokens < MIN_TOKENS:
            self._short_seconds.append(seconds)
            self.rate.add(prefill.num_own_tokens, seconds)
            return
        # Prefills that began together give one sample, or a single slow step could decide the median.
        if prefill.started_at == self._last_sample_started_at:
            return
        self._last_sample_started_at = prefill.started_at
        # A chunk as small as a decode is missing from the steps' count.
        num_tokens = max(prefill.num_own_tokens, prefill.num_step_tokens)
        self._long_samples.append((num_tokens, seconds))
        self.rate.add(num_tokens, seconds)
