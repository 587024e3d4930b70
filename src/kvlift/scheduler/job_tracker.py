"""The loads and saves under way. Each holds its blocks from when it is scheduled until every rank has ended it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

from kvlift.core.groups import NO_BLOCK
from kvlift.core.jobs import GroupChunks, LoadJob, OtherSizeTail, SaveJob, StepJobs
from kvlift.scheduler.interfaces import BlockPool
from kvlift.scheduler.request import RequestState

# A decoding batch completes a chunk or two at most steps, which is too little for a job of its own.
GATHER_CHUNKS = 16
GATHER_SECONDS = 0.5
GATHER_SECONDS_BEFORE_PREFILL = 2.0
"""How long saves are gathered while requests are queued, since a long step is then likely to come."""
LONG_STEP_TOKENS = 1024
"""Saves wait for a step of this many tokens: the engine then mostly waits for the GPU, so the GIL is free."""
# A save is late once it is older than both, since an idle engine's steps take a millisecond and a busy one's seconds.
LATE_SECONDS = 0.5
LATE_STEPS = 4


class RequestChunks(NamedTuple):
    """One request's part of a job, in one group."""

    request: RequestState
    chunks: list[int] | range
    """Their indices in the request's prefix."""
    group: GroupChunks


@dataclass(eq=False)
class TrackedJob:
    is_save: bool
    parts: list[RequestChunks] = field(default_factory=list)
    """Emptied by a reset, after which only the blocks matter."""
    second_saves: list[GroupChunks] = field(default_factory=list)
    """Chunks of the engine's own cache, which are no request's. A reset empties this too."""
    waiting_requests: list[RequestState] = field(default_factory=list)
    """Those that need the `second_saves` before they close."""
    held_blocks: list[int] = field(default_factory=list)
    has_finished_request: bool = False
    """If so, it doesn't wait for a long step, since it may be all that keeps that request's blocks from being freed."""
    num_reports: int = 0
    succeeded: bool = True
    start_step: int = 0
    start_time: float = 0.0

    @property
    def num_chunks(self) -> int:
        return sum(len(group.digests) for group in self.groups)

    @property
    def groups(self) -> list[GroupChunks]:
        return [part.group for part in self.parts] + self.second_saves

    @property
    def requests(self) -> list[RequestState]:
        """Each as often as it counts this job among its own."""
        return [part.request for part in self.parts] + self.waiting_requests


class JobTracker:
    def __init__(self, num_ranks: int, block_pool: BlockPool, clock: Callable[[], float]) -> None:
        self.saving: set[tuple[int, bytes]] = set()
        """The group id and digest of each chunk on its way to the store."""
        self.num_held_blocks = 0
        self._num_ranks = num_ranks
        self._block_pool = block_pool
        self._clock = clock
        self._job_ids = count()
        self._step = 0
        self._jobs: dict[int, TrackedJob] = {}
        self._unsent_loads: list[LoadJob] = []
        self._unsent_save: TrackedJob | None = None
        self._must_send_save = False

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs or self._unsent_save)

    @property
    def held_blocks(self) -> list[int]:
        jobs = [*self._jobs.values(), self._unsent_save]
        return [*chain.from_iterable(job.held_blocks for job in jobs if job)]

    @property
    def saves_are_late(self) -> bool:
        """Whether saves are falling behind, so that more of them would only tie up blocks."""
        oldest = next((job for job in self._jobs.values() if job.is_save), None)
        if oldest is None:
            return False
        return self._step - oldest.start_step >= LATE_STEPS and self._clock() - oldest.start_time > LATE_SECONDS

    def is_loading(self, chunk: int, digest: bytes) -> bool:
        """Whether a load for any request has this chunk."""
        return any(
            chunk in part.chunks and part.group.digests[chunk - part.chunks[0]] == digest
            for job in self._jobs.values()
            if not job.is_save
            for part in job.parts
        )

    def has_load_for(self, request: RequestState) -> bool:
        return any(request in job.requests for job in self._jobs.values() if not job.is_save)

    def add_load(
        self,
        request: RequestState,
        parts: list[RequestChunks],
        overlap_seconds: float,
        tail: OtherSizeTail | None = None,
    ) -> None:
        job_id = next(self._job_ids)
        job = self._jobs[job_id] = TrackedJob(is_save=False)
        for part in parts:
            self._add_part(job, part)
        groups = [part.group for part in parts]
        self._unsent_loads.append(LoadJob(job_id, request.request_id, request.context, groups, overlap_seconds, tail))

    def add_save(self, part: RequestChunks) -> None:
        """Saves are gathered into one job, until the engine has time for it or it is too old."""
        self._add_part(self._next_save(), part)
        self.saving.update(_chunk_names(part.group))

    def add_second_save(self, groups: list[GroupChunks], waiting_request: RequestState | None = None) -> TrackedJob:
        """Return the job that has them, which is sent with the next step."""
        job = self._next_save()
        for group in groups:
            self._hold_blocks(job, group)
            self.saving.update(_chunk_names(group))
        job.second_saves += groups
        if waiting_request:
            job.waiting_requests.append(waiting_request)
            waiting_request.num_jobs += 1
        self.hurry_saves()
        return job

    def hurry_saves(self) -> None:
        """Send the gathered saves with the next step."""
        self._must_send_save = True

    def on_finish(self, request: RequestState) -> None:
        """Call it when a request finishes, so that the unsent save doesn't hold its blocks for long."""
        if self._unsent_save and request.num_jobs:
            self._unsent_save.has_finished_request = True

    def take_jobs(self, step_tokens: int, expects_prefill: bool) -> StepJobs:
        """Call it once for each step of the engine. An engine with queued requests `expects_prefill`."""
        self._step += 1
        save = None
        if self._unsent_save and self._is_due(self._unsent_save, step_tokens, expects_prefill):
            save = self._send_save(self._unsent_save)
        jobs = StepJobs(self._unsent_loads, save)
        self._unsent_loads = []
        self._must_send_save = False
        return jobs

    def report(self, job_id: int, succeeded: bool) -> TrackedJob | None:
        """One rank has ended its part of a job. Return the job if that was the last rank."""
        job = self._jobs[job_id]
        job.num_reports += 1
        job.succeeded &= succeeded
        if job.num_reports < self._num_ranks:
            return None
        del self._jobs[job_id]
        self._release_blocks(job)
        self._detach_requests(job)
        return job

    def reset(self) -> int:
        """Part every job from its requests, and drop the saves not yet sent. Return how many chunks those had."""
        num_dropped = 0
        if self._unsent_save:
            num_dropped = self._unsent_save.num_chunks
            self._release_blocks(self._unsent_save)
            self._detach_requests(self._unsent_save)
            self._unsent_save = None
        for job in self._jobs.values():
            self._detach_requests(job)
            job.parts = []
            job.second_saves = []
            job.waiting_requests = []
        return num_dropped

    def _next_save(self) -> TrackedJob:
        if self._unsent_save is None:
            self._unsent_save = TrackedJob(is_save=True, start_time=self._clock())
        return self._unsent_save

    def _is_due(self, job: TrackedJob, step_tokens: int, expects_prefill: bool) -> bool:
        max_seconds = GATHER_SECONDS_BEFORE_PREFILL if expects_prefill else GATHER_SECONDS
        if self._must_send_save or not step_tokens or self._clock() > job.start_time + max_seconds:
            return True
        if step_tokens < LONG_STEP_TOKENS and not job.has_finished_request:
            return False
        return job.num_chunks >= GATHER_CHUNKS

    def _send_save(self, job: TrackedJob) -> SaveJob:
        job_id = next(self._job_ids)
        job.start_step = self._step
        job.start_time = self._clock()
        self._jobs[job_id] = job
        self._unsent_save = None
        return SaveJob(job_id, job.groups)

    def _add_part(self, job: TrackedJob, part: RequestChunks) -> None:
        self._hold_blocks(job, part.group)
        job.parts.append(part)
        part.request.num_jobs += 1

    def _hold_blocks(self, job: TrackedJob, group: GroupChunks) -> None:
        block_ids = group.block_ids
        if NO_BLOCK in block_ids:
            block_ids = [block_id for block_id in block_ids if block_id != NO_BLOCK]
        self._block_pool.hold(block_ids)
        self.num_held_blocks += len(block_ids)
        job.held_blocks += block_ids

    def _release_blocks(self, job: TrackedJob) -> None:
        # Tail first, which is the order in which the engine should evict them.
        self._block_pool.release(job.held_blocks[::-1])
        self.num_held_blocks -= len(job.held_blocks)

    def _detach_requests(self, job: TrackedJob) -> None:
        for request in job.requests:
            request.num_jobs -= 1
        if job.is_save:
            for group in job.groups:
                self.saving.difference_update(_chunk_names(group))


def _chunk_names(group: GroupChunks) -> Iterator[tuple[int, bytes]]:
    return ((group.group_id, digest) for digest in group.digests)
