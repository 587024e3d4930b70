"""One of an engine's workers: it runs the jobs that the scheduler's Planner orders, and says how they ended."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kvlift.cache.crew import room_for
from kvlift.cache.shares import Share, crew_for
from kvlift.config import Settings
from kvlift.namespaces import Origin
from kvlift.planner import Load, Save
from kvlift.transfer.mover import DeviceError


@dataclass(frozen=True)
class Introduction:
    """What the scheduler must know of a rank."""

    store: Path
    capacity: int
    """0 if the store is not there yet."""
    packs: bool
    spaces: dict[bytes, tuple[int, int]]
    """For each share: its lane, and the room that a chunk takes."""


class Progress(NamedTuple):
    arrived: set[str]
    """Requests whose load is over, as far as the engine's next step can tell."""
    failed: set[str]
    """Those of them whose blocks can't be used."""


@dataclass
class _Timing:
    direction: str
    size: int
    started: float
    stopped: float | None = None

    def stop(self, _: Future[Any]) -> None:
        self.stopped = time.monotonic()

    @property
    def seconds(self) -> float:
        # A future is done a moment before its callbacks run.
        return (self.stopped or time.monotonic()) - self.started


class Rank:
    """For the engine's own thread. No method waits for a copy but `drain` and `close`."""

    def __init__(
        self,
        shares: Sequence[Share],
        settings: Settings,
        engine: str,
        model: str,
        origin: Origin | None = None,
        ranks: int = 1,
    ) -> None:
        self._crew = crew_for(shares, settings, engine, model, origin, ranks)
        self._shares = shares
        self._has_streams = shares[0].device.type == "cuda"
        self._jobs: dict[int, tuple[Future[Any], _Timing]] = {}
        self._awaited: dict[str, Future[Any]] = {}
        self._early: set[str] = set()
        self._ended: dict[int, bool] = {}
        self.metrics = self._crew.metrics
        self.fence = self._crew.mover.fence

    def introduce(self) -> Introduction:
        spaces = {share.space: (share.lane, room_for(share.format)) for share in self._shares}
        return Introduction(self._crew.link.path, self._crew.link.capacity, self._crew.packs, spaces)

    def load(self, load: Load, fence: object) -> None:
        """Start a load, which writes only after `fence`."""
        started = time.monotonic()
        runs = [share.run(load.stretches) for share in self._shares]
        loading = self._crew.loader.start_runs(runs, load.tokens, fence, load.streamed, load.request)
        size = sum(len(run.keys) * run.batch.format.kv_bytes for run in runs)
        self._follow(load.id, loading, _Timing("load", size, started))
        if load.eager and loading.tokens and self._has_streams:
            # All is leased and enqueued, so only a dying device can fail it now, and that ends the engine too.
            with suppress(DeviceError):
                loading._precede_stream()
                self._early.add(load.request)
                return
        self._awaited[load.request] = loading

    def save(self, save: Save, fence: object) -> None:
        """Start a save, which reads only after `fence`."""
        runs = [run for share in self._shares if share.saves and (run := share.run(save.stretches)).keys]
        if runs:
            self._follow(save.id, self._crew.saver.start_runs(runs, fence), _Timing("save", 0, time.monotonic()))
        else:
            self._ended[save.id] = True

    def progress(self) -> Progress:
        over = {request: job for request, job in self._awaited.items() if job.done()}
        for request in over:
            del self._awaited[request]
        early, self._early = self._early, set()
        return Progress(early | over.keys(), {request for request, job in over.items() if not _succeeded(job)})

    def take_ended(self) -> dict[int, bool]:
        """The jobs that touch the device no more, each once, and whether they succeeded. `metrics` has them all."""
        ended, self._ended = self._ended, {}
        for number in [number for number, (job, _) in self._jobs.items() if job.done()]:
            job, timing = self._jobs.pop(number)
            ended[number] = _succeeded(job)
            if ended[number]:
                self.metrics.record("transfer_seconds", timing.seconds, timing.direction)
                self.metrics.record("moved_bytes", timing.size, timing.direction)
        return ended

    def drain(self) -> None:
        for job, _ in self._jobs.values():
            job.result()

    def close(self) -> None:
        self.drain()
        self._crew.close()

    def _follow(self, number: int, job: Future[Any], timing: _Timing) -> None:
        self._jobs[number] = job, timing
        job.add_done_callback(timing.stop)


def _succeeded(job: Future[Any]) -> bool:
    result = job.result(0)
    return bool(getattr(result, "tokens", result))
