"""The time by which chunks age. It follows the system's clock forwards, and never backwards."""

import math
import time

LEAST_STEP_SECONDS = 1.0


class Clock:
    """For the store's thread."""

    def __init__(self) -> None:
        self.lead = 0.0
        """How far it is ahead of the system's clock: the sum of that one's steps back. A folder keeps it."""
        self._boot_time = -math.inf

    def now(self) -> float:
        # Two readings, since the process may be stopped between any two calls.
        before, system, after = _uptime(), time.time(), _uptime()
        self._boot_time = max(self._boot_time, system + self.lead - after)
        if (step := self._boot_time - (system + self.lead - before)) > LEAST_STEP_SECONDS:
            self.lead += step
        return self._boot_time + after


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


clock = Clock()
