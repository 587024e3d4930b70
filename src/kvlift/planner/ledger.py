"""The jobs under way. Each holds its blocks from when it is planned until every rank has reported its end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from kvlift.planner.jobs import NOT_HELD, Load, Orders, Save, Stretch
from kvlift.planner.ports import Pool
from kvlift.planner.request import Request

# A decoding batch completes a chunk or two at most steps, which is too little for a job of its own.
GATHER_CHUNKS, GATHER_SECONDS = 16, 0.5
# Both, because an idle engine's steps take a millisecond and a busy one's can take seconds.
LATE_SECONDS, LATE_STEPS = 0.5, 4


class Entry(NamedTuple):
    request: Request
    chunks: list[int] | range
    stretch: Stretch


@dataclass(eq=False)
class Job:
    saves: bool
    entries: list[Entry] = field(default_factory=list)
    """Emptied by a reset, after which only the blocks matter."""
    blocks: list[int] = field(default_factory=list)
    reports: int = 0
    ok: bool = True
    step: int = 0
    time: float = 0.0


class Ledger:
    def __init__(self, ranks: int, pool: Pool, clock: Callable[[], float]) -> None:
        self._ranks, self._pool, self._clock = ranks, pool, clock
        self._ids = count()
        self._step = 0
        self._jobs: dict[int, Job] = {}
        self._loads: list[Load] = []
        self._gathering: Job | None = None
        self.saving: set[tuple[int, bytes]] = set()
        self.held_blocks = 0
        self.hurry = False
        """Set to send the gathered saves with the next step."""

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._gathering)

    @property
    def late(self) -> bool:
        """Whether saves are falling behind, so that more of them would only tie up blocks."""
        oldest = next((job for job in self._jobs.values() if job.saves), None)
        return bool(oldest and self._step - oldest.step >= LATE_STEPS and self._clock() - oldest.time > LATE_SECONDS)

    def is_loading(self, digest: bytes, chunk: int) -> bool:
        return any(
            chunk in entry.chunks and entry.stretch.digests[chunk - entry.chunks[0]] == digest
            for job in self._jobs.values()
            if not job.saves
            for entry in job.entries
        )

    def load(self, request: Request, tokens: int, entries: list[Entry], streamed: bool, eager: bool) -> None:
        number, job = next(self._ids), Job(saves=False)
        self._jobs[number] = job
        for entry in entries:
            self._add(job, entry)
        self._loads.append(Load(number, request.id, tokens, [entry.stretch for entry in entries], streamed, eager))

    def save(self, entry: Entry) -> None:
        self._gathering = self._gathering or Job(saves=True, time=self._clock())
        self._add(self._gathering, entry)
        self.saving.update(_names(entry))

    def orders(self, idle: bool) -> Orders:
        self._step += 1
        save, job = None, self._gathering
        if job and (self.hurry or idle or self._is_due(job)):
            save = Save(next(self._ids), [entry.stretch for entry in job.entries])
            job.step, job.time = self._step, self._clock()
            self._jobs[save.id], self._gathering = job, None
        loads, self._loads, self.hurry = self._loads, [], False
        return Orders(loads, save)

    def report(self, number: int, ok: bool) -> Job | None:
        """The job, if this was the last of its ranks."""
        job = self._jobs[number]
        job.reports, job.ok = job.reports + 1, job.ok and ok
        if job.reports < self._ranks:
            return None
        del self._jobs[number]
        self._release(job)
        self._disown(job)
        return job

    def reset(self) -> int:
        """Part every job from its requests, and drop the saves not yet sent. Returns how many chunks those had."""
        unsent, self._gathering = self._gathering or Job(saves=True), None
        dropped = sum(len(entry.chunks) for entry in unsent.entries)
        self._release(unsent)
        for job in (unsent, *self._jobs.values()):
            self._disown(job)
            job.entries = []
        return dropped

    def _is_due(self, job: Job) -> bool:
        chunks = sum(len(entry.chunks) for entry in job.entries)
        return chunks >= GATHER_CHUNKS or self._clock() > job.time + GATHER_SECONDS

    def _add(self, job: Job, entry: Entry) -> None:
        blocks = [block for block in entry.stretch.blocks if block != NOT_HELD]
        self._pool.hold(blocks)
        self.held_blocks += len(blocks)
        job.blocks += blocks
        job.entries.append(entry)
        entry.request.jobs += 1

    def _release(self, job: Job) -> None:
        # Tail first, which is the order in which the engine should evict them.
        self._pool.release(job.blocks[::-1])
        self.held_blocks -= len(job.blocks)

    def _disown(self, job: Job) -> None:
        for entry in job.entries:
            entry.request.jobs -= 1
            if job.saves:
                self.saving.difference_update(_names(entry))


def _names(entry: Entry) -> Iterator[tuple[int, bytes]]:
    return ((entry.stretch.lane, digest) for digest in entry.stretch.digests)
