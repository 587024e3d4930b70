"""One of an engine's workers: it runs the jobs that the scheduler's Planner orders, and says how they ended."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvlift import keys
from kvlift.cache.crew import Crew, room_for
from kvlift.cache.runs import Run
from kvlift.config import Settings
from kvlift.layout import Group
from kvlift.namespaces import Origin
from kvlift.planner import NOT_HELD, Lane, Load, Save, Stretch
from kvlift.store.launch import EngineStore, NamedStore
from kvlift.store.protocol import Name
from kvlift.transfer.chunk import VERSION, ChunkFormat
from kvlift.transfer.mover import Batch, DeviceError


class Share:
    """Layers of one lane that this rank holds, and that are stored as one chunk.

    `shard` is any JSON value that says which part of the model they are; a named tuple's names are shown to
    operators, and are not in the key. Ranks with the same data give the same shard, and only one of them `saves`.
    The group's blocks may be equal parts of the lane's.
    """

    def __init__(self, number: int, lane: Lane, group: Group, model: str, shard: object, saves: bool) -> None:
        self.lane, self.group, self.saves = number, group, saves
        self.format = ChunkFormat(group, lane.span * lane.rule.block_size)
        self._split = lane.rule.block_size // group.block_size
        layers = [astuple(segment) for segment in self.format.segments]
        layout = {"shard": shard, "chunk_tokens": lane.rule.chunk_tokens, "reach": lane.rule.reach, "state": lane.state}
        self.space = keys.space([VERSION, model, *layout.values(), layers])
        self.layout = layout | {"format": VERSION, "layers": [*self.format.segments]}

    def run(self, stretches: Sequence[Stretch]) -> Run:
        own = [stretch for stretch in stretches if stretch.lane == self.lane]
        names = [self.space + digest for stretch in own for digest in stretch.digests]
        blocks = np.array([block for stretch in own for block in stretch.blocks], np.int32)[:, None]
        if self._split > 1:
            blocks = np.where(blocks == NOT_HELD, NOT_HELD, blocks * self._split + np.arange(self._split, dtype="i4"))
        pages = self.format.tokens // self.group.block_size
        return Run(Batch(self.group, self.format, blocks.reshape(-1, pages)), names)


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
        """The `ranks` that give the same `engine` share a store. `model` is the name that its operator sees."""
        device = shares[0].group._tensors[0][0].device
        launcher = NamedStore(settings.store) if settings.store else EngineStore(engine, settings, ranks)
        name = Name([share.space for share in shares], model)
        groups, layouts = [(share.group, share.format) for share in shares], [share.layout for share in shares]
        self._crew = Crew(device, groups, settings, launcher, name, origin, layouts, for_engine=True)
        self._shares = shares
        self._has_streams = device.type == "cuda"
        self._jobs: dict[int, Future[Any]] = {}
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
        self._follow(load.id, loading, "load", started, size)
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
            self._follow(save.id, self._crew.saver.start_runs(runs, fence), "save", time.monotonic(), 0)
        else:
            self._ended[save.id] = True

    def progress(self) -> Progress:
        over = {request: job for request, job in self._awaited.items() if job.done()}
        for request in over:
            del self._awaited[request]
        early, self._early = self._early, set()
        return Progress(early | over.keys(), {request for request, job in over.items() if not _succeeded(job)})

    def take_ended(self) -> dict[int, bool]:
        """The jobs that touch the device no more, each once, and whether they succeeded."""
        ended, self._ended = self._ended, {}
        for number in [number for number, job in self._jobs.items() if job.done()]:
            ended[number] = _succeeded(self._jobs.pop(number))
        return ended

    def drain(self) -> None:
        for job in self._jobs.values():
            job.result()

    def close(self) -> None:
        self.drain()
        self._crew.close()

    def _follow(self, number: int, job: Future[Any], direction: str, started: float, size: int) -> None:
        self._jobs[number] = job
        job.add_done_callback(partial(self._measure, direction, started, size))

    def _measure(self, direction: str, started: float, size: int, job: Future[Any]) -> None:
        if _succeeded(job):
            self.metrics.record("transfer_seconds", time.monotonic() - started, direction)
            self.metrics.record("moved_bytes", size, direction)


def _succeeded(job: Future[Any]) -> bool:
    result = job.result(0)
    return bool(getattr(result, "tokens", result))
