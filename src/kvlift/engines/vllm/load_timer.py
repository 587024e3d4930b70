"""Timing a rank's loads from RAM, to predict how long one will still take. This imports no vLLM."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from math import inf

from kvlift.worker.loading import Loaded, Loading, fraction_done

NUM_SAMPLES = 16


class LoadTimer:
    """For the engine's own thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._bytes_by_load: dict[Loading, int] = {}
        """The loads that were under way at the last `add`, in the order in which they cross the link."""
        self._seconds_per_byte: deque[float] = deque(maxlen=NUM_SAMPLES)
        """The thread that ends a load appends to it."""

    def add(self, loading: Loading, num_bytes: int, started_at: float) -> None:
        """Time a load that `is_all_locked`. `started_at` is the clock's reading just before the load began."""

        def on_end(ended: Future[Loaded]) -> None:
            if ended.result(0).tokens:
                self._seconds_per_byte.append((self._clock() - started_at) / num_bytes)

        self._bytes_by_load = {load: size for load, size in self._bytes_by_load.items() if not load.done()}
        self._bytes_by_load[loading] = num_bytes
        loading.add_done_callback(on_end)

    def seconds_left(self, loading: Loading) -> float:
        """For a load under way. Infinite until some load has been timed, and while an earlier one is under way too.

        No layer of this load arrives before the earlier ones have ended, so a prefill could hide nothing of those.
        """
        first_under_way = next((load for load in self._bytes_by_load if not load.done()), None)
        if loading is not first_under_way or not self._seconds_per_byte:
            return inf
        bytes_left = self._bytes_by_load[loading] * (1 - fraction_done(loading))
        # A load first waits for the model's step and for earlier loads, so the fastest one shows the link's speed.
        return bytes_left * min(self._seconds_per_byte.copy())
