"""The threads that loads run on, and what a failed load costs.

The calling thread leases and enqueues what host memory has, so that it is on its way when the call returns.
"""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kvlift.client import StoreDown
from kvlift.core.groups import GroupShard
from kvlift.core.match import MatchResult
from kvlift.metrics import MetricsRecorder
from kvlift.transfer.chunk import StoredChunk
from kvlift.transfer.mover import ChunkBatch
from kvlift.worker.batches import select_chunks
from kvlift.worker.copies import DeviceCopies
from kvlift.worker.jobs import Job, JobThread
from kvlift.worker.loading import Loaded, Loading
from kvlift.worker.locked_prefix import LockedPrefix
from kvlift.worker.prefix_load import PrefixLoad, head_of_load_by_layer

log = logging.getLogger("kvlift")


class LockedHit(NamedTuple):
    """A hit whose chunks are all locked, so that only a failing device can keep it from loading."""

    locked: LockedPrefix
    num_chunks: int
    tokens_by_tier: dict[str, int]


class Loader:
    def __init__(self, metrics: MetricsRecorder, counts_tokens: bool) -> None:
        """An engine's adapter counts the loaded tokens itself, once for all its ranks."""
        self._counts_tokens = counts_tokens
        self._metrics = metrics
        self._finish_thread = JobThread("kvlift-load")
        # One streaming load at a time, since each fills the disk's queue by itself.
        self._stream_thread = JobThread("kvlift-stream")

    def load(self, load: PrefixLoad) -> Loading:
        started = time.monotonic()
        try:
            with load.copies.finishing_on_error():
                expected_tokens = load.start()
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            return self._miss(load.copies, error)
        if not load.needs_streaming:
            return self._finish_in_background(load.copies, _loaded(load.result()), started)
        # The head is unlocked as soon as it has arrived, even if the rest must queue behind another load.
        head = Job(partial(self._wait, load.copies), False)
        self._finish_thread.add(head)
        loading = Loading(partial(self._stream, load, head, started), expected_tokens, [], load.copies.layers)
        self._stream_thread.add(loading)
        return loading

    def load_locked(
        self, hits: Sequence[LockedHit], targets: Sequence[Sequence[ChunkBatch]], copies: DeviceCopies
    ) -> Loading:
        """Load several hits together. Each has a target for each shard, with the chunks that the hit needs."""
        started = time.monotonic()
        by_tier = Counter[str]()
        for hit in hits:
            copies.hold(hit.locked)
            by_tier.update(hit.tokens_by_tier)
        shards = hits[0].locked.prefix.shards
        try:
            with copies.finishing_on_error():
                joined_targets = [_concatenate(shard_targets) for shard_targets in zip(*targets, strict=True)]
                chunks = [_needed_chunks(hits, index) for index in range(len(shards))]
                _start_head_and_rest(copies, shards, joined_targets, chunks)
        except Exception as error:  # noqa: BLE001 - whatever failed, it must cost these requests and not the engine
            return self._miss(copies, error)
        return self._finish_in_background(copies, Loaded(by_tier.total(), dict(by_tier)), started)

    def close(self) -> None:
        self._finish_thread.close()
        self._stream_thread.close()

    def _finish_in_background(self, copies: DeviceCopies, loaded: Loaded, started: float) -> Loading:
        """All copies are enqueued. `loaded` is the result if they succeed."""

        def finish(is_awaited: bool) -> Loaded:
            if not self._wait(copies, is_awaited):
                return Loaded()
            return self._record(copies, loaded, started)

        loading = Loading(finish, loaded.tokens, copies.transfers if loaded.tokens else [], copies.layers)
        if copies.transfers:
            self._finish_thread.add(loading)
        else:
            loading.result()
        return loading

    def _stream(self, load: PrefixLoad, head: Job[bool], started: float, is_awaited: bool) -> Loaded:
        if not head.result():
            return Loaded()
        try:
            with load.copies.finishing_on_error():
                load.stream()
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            return self._miss(load.copies, error).result()
        return self._record(load.copies, _loaded(load.result()), started)

    def _wait(self, copies: DeviceCopies, is_awaited: bool) -> bool:
        """Return whether the copies succeeded. They read our own mapping, so a store that has died doesn't matter."""
        try:
            copies.finish(spin=is_awaited)
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            self._count_error(error)
            return False
        return True

    def _miss(self, copies: DeviceCopies, error: Exception) -> Loading:
        """A finished load of no tokens, in place of one that has failed."""
        # The session counts and logs the loss of a store.
        if not isinstance(error, StoreDown):
            self._count_error(error)
        loading = Loading(lambda _: Loaded(), 0, [], copies.layers)
        loading.result()
        return loading

    def _record(self, copies: DeviceCopies, loaded: Loaded, started: float) -> Loaded:
        if loaded.tokens:
            self._metrics.record("transfer_seconds", time.monotonic() - started, "load")
            self._metrics.record("moved_bytes", copies.num_bytes, "load")
        if self._counts_tokens:
            for tier, num_tokens in loaded.by_tier.items():
                self._metrics.record("loaded_tokens", num_tokens, tier)
        return loaded

    def _count_error(self, error: Exception) -> None:
        self._metrics.record("errors", 1)
        log.warning("kvlift could not load a prefix whole: %s", str(error))


def _loaded(match: MatchResult) -> Loaded:
    return Loaded(match.num_tokens, match.tokens_by_tier())


def _start_head_and_rest(
    copies: DeviceCopies,
    shards: Sequence[GroupShard],
    targets: Sequence[ChunkBatch],
    chunks: Sequence[Sequence[StoredChunk]],
) -> None:
    """A head keeps the link busy while the rest is planned, and while the thread that enqueues it waits for the GIL."""

    def start(parts: Sequence[slice], is_head: bool) -> None:
        part_targets = [select_chunks(target, part) for target, part in zip(targets, parts, strict=True)]
        part_chunks = [shard_chunks[part] for shard_chunks, part in zip(chunks, parts, strict=True)]
        copies.start(shards, part_targets, part_chunks, is_head)

    head_lengths = [head_of_load_by_layer(len(target.blocks), target.format.kv_bytes) for target in targets]
    if any(head_lengths):
        start([slice(length) for length in head_lengths], is_head=True)
    start([slice(length, None) for length in head_lengths], is_head=False)


def _concatenate(batches: Sequence[ChunkBatch]) -> ChunkBatch:
    return batches[0]._replace(blocks=np.concatenate([batch.blocks for batch in batches]))


def _needed_chunks(hits: Sequence[LockedHit], shard_index: int) -> list[StoredChunk]:
    """One shard's chunks of all these hits."""
    chunks: list[StoredChunk] = []
    for hit in hits:
        shards = hit.locked.prefix.shards
        needed = shards[shard_index].spec.needed_chunks(hit.num_chunks)
        chunks += [hit.locked.chunks[chunk * len(shards) + shard_index] for chunk in needed]
    return chunks
