"""Running the scheduler's jobs on one rank, and telling how they ended. This imports no vLLM."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import NO_BLOCK, GroupShard
from kvlift.core.jobs import LoadJob, OtherSizeTail, SaveJob
from kvlift.core.prefix import PrefixKeys
from kvlift.engines.vllm.load_timer import LoadTimer
from kvlift.engines.vllm.overlap import LoadOverlap
from kvlift.transfer.mover import ChunkBatch, DeviceError
from kvlift.worker import OffloadWorker
from kvlift.worker.batches import KeyedBatch, select_chunks
from kvlift.worker.loading import Loading, is_all_locked, make_stream_wait
from kvlift.worker.shards import DeviceShard

MIN_OVERLAP_SECONDS = 0.002
"""A shorter prefill hides too little to pay for the many DMAs of a load by layer."""


@dataclass(frozen=True)
class RankInfo:
    """What the scheduler must know of a rank."""

    store_path: Path
    store_capacity: int
    """0 if the store is not there yet."""
    packs: bool
    shards: list[GroupShard]
    other_sizes: Mapping[int, list[GroupShard]]
    """By tensor-parallel size: the shards of other engines that this rank can load its heads from."""


class FinishedLoads(NamedTuple):
    finished: set[str]
    """The ids of requests whose load is over, as far as the engine's next step can tell."""
    failed: set[str]
    """Those of them whose blocks can't be used."""


class _RunningLoad(NamedTuple):
    parts: list[Loading]
    """One for each tensor-parallel size whose chunks it takes."""
    overlap_seconds: float | None = None
    """None if its request must wait for its end. Only a load of one part can overlap."""

    def done(self) -> bool:
        return all(part.done() for part in self.parts)

    def result(self, timeout: float | None = None) -> bool:
        """Wait for every part, and return whether all have succeeded."""
        results = [part.result(timeout) for part in self.parts]
        return all(result.tokens for result in results)


class JobRunner:
    """For the engine's own thread. No method waits for a copy but `drain` and `close`."""

    def __init__(self, worker: OffloadWorker, overlap: LoadOverlap | None = None) -> None:
        """Given `overlap`, loads from RAM go layer by layer, and are reported before their end."""
        self.worker = worker
        self._overlap = overlap
        self._load_timer = LoadTimer()
        self._running: dict[int, _RunningLoad | Future[bool]] = {}
        self._ended: dict[int, bool] = {}
        self._awaited_loads: dict[str, _RunningLoad] = {}
        """By the ids of the requests that wait for them."""
        self._finished_loads = FinishedLoads(set(), set())

    def rank_info(self) -> RankInfo:
        shards = [shard.without_tensors() for shard in self.worker.shards]
        other_sizes = {
            tp_size: [shard.without_tensors() for shard in size_shards]
            for tp_size, size_shards in self.worker.other_sizes.items()
        }
        return RankInfo(self.worker.store_path, self.worker.store_capacity, self.worker.packs, shards, other_sizes)

    def start_load(self, job: LoadJob, fence: object) -> None:
        """It writes only after `fence`."""
        if not job.groups:
            self._ended[job.job_id] = False
            self._finished_loads.finished.add(job.request_id)
            self._finished_loads.failed.add(job.request_id)
            return
        shards = self.worker.shards
        digests = max((job.groups[shard.group_id].digests for shard in shards), key=len)
        if job.tail:
            self._start_load_in_parts(job, job.tail, digests, fence)
            return
        targets = [_to_batch(shard, job.groups[shard.group_id].block_ids, len(digests)) for shard in shards]
        layers = None
        if self._overlap and job.overlap_seconds >= MIN_OVERLAP_SECONDS:
            layers = range(self._overlap.layers.num_layers)
        started_at = time.monotonic()
        prefix = PrefixKeys(shards, digests)
        loading = self.worker.load(prefix, targets, job.context, fence, layers=layers, all_or_nothing=True)
        load = self._running[job.job_id] = _RunningLoad([loading])
        if self._overlap and is_all_locked(loading):
            self._load_timer.add(loading, _num_bytes(targets), started_at)
        # Once all chunks are locked, only a fault that ends the engine can fail the load: see `LoadOverlap`.
        if layers and is_all_locked(loading):
            # The driver has taken this load's first DMAs, so it will take later ones too. Those can then be planned
            # after their report, in the millisecond that vLLM sleeps after an empty step.
            self.worker.enqueue_layers_in_background()
            # The load is reported as soon as the request's prefill would hide the rest of it.
            self._awaited_loads[job.request_id] = load._replace(overlap_seconds=job.overlap_seconds)
        elif job.overlap_seconds == inf and self._make_device_wait(loading):
            # The engine has no other request that the wait could hold up, so the load is reported at once.
            self._finished_loads.finished.add(job.request_id)
        else:
            # The load is reported at its end.
            self._awaited_loads[job.request_id] = load

    def start_save(self, job: SaveJob, fence: object) -> None:
        """It reads only after `fence`."""
        batches = []
        for shard in self.worker.shards:
            groups = [group for group in job.groups if group.group_id == shard.group_id]
            if shard.saves and groups:
                keys = [shard.space + digest for group in groups for digest in group.digests]
                block_ids = [block_id for group in groups for block_id in group.block_ids]
                contexts = [group.context for group in groups for _ in group.digests]
                batches.append(KeyedBatch(_to_batch(shard, block_ids, len(keys)), keys, contexts))
        if batches:
            self._running[job.job_id] = self.worker.save_chunks(batches, NO_REQUEST, fence)
        else:
            self._ended[job.job_id] = True

    def take_finished_loads(self) -> FinishedLoads:
        """Each request is given once."""
        loads = self._finished_loads
        self._finished_loads = FinishedLoads(set(), set())
        for request_id, load in [*self._awaited_loads.items()]:
            if load.done():
                if not load.result(0):
                    loads.failed.add(request_id)
            elif self._overlap and self._prefill_would_hide(load):
                self._overlap.add(request_id, load.parts[0])
            else:
                continue
            del self._awaited_loads[request_id]
            loads.finished.add(request_id)
        return loads

    def take_ended_jobs(self) -> dict[int, bool]:
        """By id, each once: whether the jobs that touch the device no more have succeeded."""
        ended = self._ended
        self._ended = {}
        for job_id, job in [*self._running.items()]:
            if job.done():
                del self._running[job_id]
                ended[job_id] = job.result(0)
        return ended

    def drain(self) -> None:
        """Wait until no copy is under way."""
        for job in self._running.values():
            job.result()

    def close(self) -> None:
        self.drain()
        self.worker.close()

    def _prefill_would_hide(self, load: _RunningLoad) -> bool:
        """Whether the rest of the load should end before the request's first step needs it."""
        if load.overlap_seconds is None:
            return False
        return self._load_timer.seconds_left(load.parts[0]) <= load.overlap_seconds

    def _start_load_in_parts(self, job: LoadJob, tail: OtherSizeTail, digests: list[bytes], fence: object) -> None:
        """The chunks before the `tail`, if there are any, are this engine's own."""
        tail_start = max(0, len(digests) - tail.num_chunks)
        parts = [(self.worker.other_sizes[tail.tp_size], slice(tail_start, None))]
        if tail_start:
            parts.insert(0, (self.worker.shards, slice(tail_start)))
        load = _RunningLoad([])
        for shards, chunks in parts:
            batches = [_to_batch(shard, job.groups[shard.group_id].block_ids, len(digests)) for shard in shards]
            targets = [select_chunks(batch, chunks) for batch in batches]
            prefix = PrefixKeys(shards, digests[chunks])
            load.parts.append(self.worker.load(prefix, targets, job.context, fence, all_or_nothing=True))
        self._running[job.job_id] = load
        self._awaited_loads[job.request_id] = load

    def _make_device_wait(self, loading: Loading) -> bool:
        """Have the GPU wait for a whole load, so that an idle engine can launch its next step meanwhile."""
        if self.worker.device.type != "cuda" or not is_all_locked(loading):
            return False
        try:
            make_stream_wait(loading)
        except DeviceError:
            return False
        return True


def _num_bytes(batches: Sequence[ChunkBatch]) -> int:
    """Of the chunks that have any block, at their size on the device."""
    return sum(int((batch.blocks != NO_BLOCK).any(axis=1).sum()) * batch.format.kv_bytes for batch in batches)


def _to_batch(shard: DeviceShard, block_ids: Sequence[int], num_chunks: int) -> ChunkBatch:
    """The blocks are those of the last chunks. A window has none for the earlier ones."""
    table = np.full(num_chunks * shard.spec.stored_blocks_per_chunk, NO_BLOCK, np.int32)
    table[len(table) - len(block_ids) :] = block_ids
    # An attention kernel may cut each of the scheduler's blocks into several smaller ones.
    split = shard.spec.block_size // shard.group.block_size
    if split > 1:
        column = table[:, None]
        table = np.where(column == NO_BLOCK, NO_BLOCK, column * split + np.arange(split)).ravel()
    return shard.batch(table, num_chunks)
