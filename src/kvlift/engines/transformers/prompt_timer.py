"""Timing prefills, so that the store can tell whether a slow tier beats computing."""

import time
from typing import Any

import torch
from transformers import LogitsProcessor

from kvlift.core.prefill_rate import PrefillRate


class _Timestamp:
    """When the device reaches the work that is queued now. Taking one never waits for a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.monotonic()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: "_Timestamp") -> float | None:
        """None if the GPU has not got this far."""
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        if not earlier._event.query() or not self._event.query():
            return None
        return float(earlier._event.elapsed_time(self._event)) / 1000


class PromptTimer(LogitsProcessor):
    """Times one prefill at a time. As a logits processor, it stops at the first logits and leaves them as they are."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._rate = PrefillRate()
        self._num_tokens = 0
        self._started: _Timestamp | None = None
        self._stopped: _Timestamp | None = None

    def start(self, num_tokens: int) -> None:
        """The model is about to compute so many tokens."""
        self._take_sample()
        self._num_tokens = num_tokens
        self._started = _Timestamp(self._device)
        self._stopped = None

    def stop(self) -> None:
        if self._started and not self._stopped:
            self._stopped = _Timestamp(self._device)

    def seconds_for(self, num_tokens: int) -> float:
        """How long so many tokens have lately taken. 0 if that isn't known."""
        self._take_sample()
        return self._rate.seconds_for(num_tokens)

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        self.stop()
        return scores

    def _take_sample(self) -> None:
        if not self._started or not self._stopped:
            return
        seconds = self._stopped.seconds_since(self._started)
        if seconds is not None:
            self._rate.add(self._num_tokens, seconds)
            self._started = None
