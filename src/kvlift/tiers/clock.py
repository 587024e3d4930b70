"""The time by which chunks age. It follows the system's clock forwards, and never backwards.

If the clock is set back while no store has a folder open, the next store erases the chunks that seem to come from
the future, and keeps the others longer by that step.
"""

import math
import time

MIN_STEP_SECONDS = 1.0
"""A smaller step back of the system's clock is not added to `AgeClock.lead`."""


class AgeClock:
    """Only the store's thread may use it."""

    def __init__(self) -> None:
        self.lead = 0.0
        """How far it is ahead of the system's clock: the sum of that one's steps back. A disk folder keeps it."""
        self._boot_time = -math.inf

    def now(self) -> float:
        # The uptime is read twice, since the process may be stopped between any two calls.
        uptime_before = _uptime()
        wall_time = time.time() + self.lead
        uptime_after = _uptime()
        self._boot_time = max(self._boot_time, wall_time - uptime_after)
        step_back = self._boot_time - (wall_time - uptime_before)
        if step_back > MIN_STEP_SECONDS:
            self.lead += step_back
        return self._boot_time + uptime_after


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


clock = AgeClock()
