"""Another host's `time.monotonic`, which counts from that host's boot and drifts against ours.

A store compares the time at which a request began with those of its clears and hints, so it needs it by its own clock.
"""

import time
from bisect import bisect_right
from collections import deque
from math import inf

from msgspec.structs import replace

from kvlift.core.context import RequestContext

TOLERANCE_SECONDS = 0.01
MAX_ADJUSTMENTS = 1024


class HostClock:
    """An adjustment applies only to later times, so that all calls of one request carry the very same time."""

    def __init__(self, host_time: float) -> None:
        """`host_time` was read there a while ago. That errs towards early times, at which no erased KV is saved."""
        self._valid_from = deque([-inf], MAX_ADJUSTMENTS)
        self._offsets = deque([host_time - time.monotonic()], MAX_ADJUSTMENTS)

    def translate(self, our_time: float) -> float:
        index = max(0, bisect_right(self._valid_from, our_time) - 1)
        return our_time + self._offsets[index]

    def translate_context(self, context: RequestContext) -> RequestContext:
        if context.started_at is None:
            return context
        return replace(context, started_at=self.translate(context.started_at))

    def adjust(self, sent_at: float, host_time: float, now: float) -> None:
        """The other host has read `host_time` between our `sent_at` and `now`."""
        offset = self._offsets[-1]
        nearest_possible = min(max(offset, host_time - now), host_time - sent_at)
        if abs(nearest_possible - offset) > TOLERANCE_SECONDS:
            self._valid_from.append(now)
            self._offsets.append(nearest_possible)
