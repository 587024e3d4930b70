"""Which thread enqueues a load, and how others wait for it.

The caller's thread enqueues a load of whole chunks. A long load by layer has thousands of DMAs, which would hold up an
engine. So the caller enqueues at most the first of them, and a thread of ours the rest. Loads keep their order.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvlift.transfer.cuda.driver import CudaDriver
from kvlift.transfer.cuda.ring import StagingRing, TransferEnd
from kvlift.transfer.cuda.streams import CudaEvent
from kvlift.transfer.mover import DeviceError

CALLER_DMAS = 256
"""The caller's thread stops once it has enqueued so many batched DMAs."""
BURST_STEPS = 8
"""Our thread stays at most two such bursts ahead of the GPU. Any further, it would only take the engine's time."""


class EnqueuedStep(NamedTuple):
    num_batched_dmas: int
    completed_layers: Sequence[int]
    """The ids of the layers that have arrived once this step has run."""
    fraction_done: float
    """Of the load, once this step has run."""


class CudaLoad:
    """A load on the GPU. Only what has been enqueued has an event, so a wait may first block until that is so."""

    def __init__(self, driver: CudaDriver, steps: Iterator[EnqueuedStep]) -> None:
        """Taking an item from `steps` enqueues it."""
        self.steps = steps
        self.arrivals: dict[int, CudaEvent] = {}
        """For a load by layer: the event at which each layer id has arrived."""
        self._driver = driver
        self._changed = threading.Condition()
        self._outcome: TransferEnd | DeviceError | None = None
        self._has_outcome = threading.Event()
        """Whoever waits for the end sleeps on this. Woken for each layer, they would take the GIL from the engine."""
        self._unseen_progress: deque[tuple[CudaEvent, float]] = deque()
        self._fraction_done = 0.0

    def wait(self, spin: bool = False) -> None:
        self._end().wait(spin)

    def wait_layer(self, layer_id: int) -> None:
        arrival = self.arrivals.get(layer_id) or self._await_enqueuing(layer_id)
        if not arrival.done():
            with self._driver:
                self._driver.current_stream().wait(arrival)

    def fraction_done(self) -> float:
        while self._unseen_progress:
            arrival, fraction_done = self._unseen_progress[0]
            if not arrival.done():
                break
            self._unseen_progress.popleft()
            self._fraction_done = fraction_done
        return self._fraction_done

    def add_arrival(self, step: EnqueuedStep, arrival: CudaEvent) -> None:
        self._unseen_progress.append((arrival, step.fraction_done))
        with self._changed:
            self.arrivals |= dict.fromkeys(step.completed_layers, arrival)
            self._changed.notify_all()

    def set_outcome(self, outcome: TransferEnd | DeviceError) -> None:
        """All steps are enqueued, or else one has failed and no copy is under way."""
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()
        self._has_outcome.set()

    def _await_enqueuing(self, layer_id: int) -> CudaEvent:
        with self._changed:
            while layer_id not in self.arrivals and self._outcome is None:
                self._changed.wait()
        return self.arrivals.get(layer_id) or self._end().spinning

    def _end(self) -> TransferEnd:
        self._has_outcome.wait()
        assert self._outcome
        if isinstance(self._outcome, DeviceError):
            raise self._outcome
        return self._outcome


class LoadQueue:
    """Owns the ring that loads pass through. `add` may be called from any thread."""

    def __init__(self, driver: CudaDriver, ring: StagingRing) -> None:
        self._driver = driver
        self._ring = ring
        self._changed = threading.Condition()
        self._backlog: deque[CudaLoad | None] = deque()
        """The loads that our thread has yet to finish enqueuing. While there are any, only it uses the ring."""
        self._thread = threading.Thread(target=self._enqueue_backlog, name="kvlift-enqueue", daemon=True)
        self._thread.start()

    def add(self, load: CudaLoad, in_background: bool) -> None:
        """`in_background` leaves even the first steps to our thread. If this raises, no copy of it is under way."""
        with self._changed:
            if not in_background and not self._backlog and self._enqueue_first_steps(load):
                return
            self._backlog.append(load)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._backlog.append(None)
            self._changed.notify()
        self._thread.join()

    def _enqueue_first_steps(self, load: CudaLoad) -> bool:
        """Return whether they were all of its steps."""
        num_dmas = 0
        with self._driver, self._ring.synchronizing_on_error():
            for step in load.steps:
                self._record_arrival(load, step)
                num_dmas += step.num_batched_dmas
                if num_dmas >= CALLER_DMAS and step.fraction_done < 1:
                    return False
            load.set_outcome(self._ring.record_end())
        return True

    def _enqueue_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                load = self._backlog[0]
            if load is None:
                return
            outcome: TransferEnd | DeviceError
            try:
                outcome = self._enqueue_remaining_steps(load)
            except Exception as error:  # noqa: BLE001 - whatever failed, those who wait must hear of it
                outcome = DeviceError(str(error))
            with self._changed:
                self._backlog.popleft()
            load.set_outcome(outcome)

    def _enqueue_remaining_steps(self, load: CudaLoad) -> TransferEnd:
        last_burst_end: CudaEvent | None = None
        with self._driver, self._ring.synchronizing_on_error():
            for num_steps, step in enumerate(load.steps, start=1):
                self._record_arrival(load, step)
                if num_steps % BURST_STEPS or step.fraction_done == 1:
                    continue
                burst_end = self._ring.drain_stream.record(self._driver.new_event(sleeping=True))
                if last_burst_end:
                    last_burst_end.synchronize()
                last_burst_end = burst_end
            return self._ring.record_end()

    def _record_arrival(self, load: CudaLoad, step: EnqueuedStep) -> None:
        if step.completed_layers:
            load.add_arrival(step, self._ring.drain_stream.record())
