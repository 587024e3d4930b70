"""How fast an engine computes prompts, by which the store tells whether a slow tier is worth waiting for."""

from collections import deque

MIN_TOKENS = 256
"""A shorter prefill shows the cost of a step rather than that of its tokens."""
NUM_SAMPLES = 16


class PrefillRate:
    def __init__(self) -> None:
        self._seconds_per_token: deque[float] = deque(maxlen=NUM_SAMPLES)
        self._short_seconds_per_token: deque[float] = deque(maxlen=NUM_SAMPLES)
        """These are too high, so they err towards asking a tier. They serve an engine that has had no long prompt."""

    def add(self, num_tokens: int, seconds: float) -> None:
        """Record that the engine took `seconds` to compute `num_tokens` prompt tokens."""
        if num_tokens >= MIN_TOKENS:
            self._seconds_per_token.append(seconds / num_tokens)
        elif num_tokens > 0:
            self._short_seconds_per_token.append(seconds / num_tokens)

    def seconds_for(self, num_tokens: int) -> float:
        """By the median of the latest prefills. 0 if there has been none."""
        samples = sorted(self._seconds_per_token or self._short_seconds_per_token)
        if not samples:
            return 0.0
        return num_tokens * samples[len(samples) // 2]
