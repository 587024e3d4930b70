"""The linker's lookups, loads and saves, in kvlift's terms. This imports no SGLang.

Each of SGLang's ranks schedules for itself, needs each answer at once, and can't recompute a failed load.
So a lookup locks the chunks that it reports.
"""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import NamedTuple

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.hints import RequestHints
from kvlift.core.keys import MAX_KEYS
from kvlift.core.match import valid_hit_lengths
from kvlift.core.prefix import PrefixKeys
from kvlift.transfer.codec import Array
from kvlift.worker import OffloadWorker
from kvlift.worker.batches import KeyedBatch
from kvlift.worker.jobs import Job, JobThread
from kvlift.worker.loader import LockedHit
from kvlift.worker.loading import Loading
from kvlift.worker.worker import AcquiredPrefix

WAIT_SECONDS = 1.0
"""How long one step of the engine may wait for lower tiers, over all of its lookups."""
MAX_WAITED_REQUESTS = 1024
MAX_SAVES = 1024
MAX_ENDING_REQUESTS = 1024

log = logging.getLogger("kvlift")


class ChunksToSave(NamedTuple):
    """One group's part of a save."""

    digests: Sequence[bytes]
    block_ids: Array


AwaitChunks = Callable[[], Mapping[int, ChunksToSave] | None]
"""Called on another thread. It waits until a save's KV is written, and returns its chunks by group id.

None drops the save: the weights have changed.
"""


class LinkerLookup(NamedTuple):
    hit_lengths: list[int]
    """In chunks and ascending: each hit that this rank can restore for certain."""
    miss_reason: str
    """Why there is no longer one."""


class _LatestLookup(NamedTuple):
    request_key: tuple[str, bytes]
    acquired: AcquiredPrefix
    digests: Sequence[bytes]
    hit_lengths: list[int]


class LinkerScheduler:
    """For the engine's own thread.

    A locked prefix is released at the next lookup or step. A timeout could expire on one rank and not on another,
    but lookups and steps come in the same order on all, so the ranks agree on whether a hit can still be accepted.
    """

    def __init__(self, worker: OffloadWorker, num_ranks: int) -> None:
        """`num_ranks` counts the ranks that hold different parts of each request."""
        self._worker = worker
        self._num_ranks = num_ranks
        self._latest: _LatestLookup | None = None
        self._seconds_left = WAIT_SECONDS
        self._stored_chunks: OrderedDict[tuple[str, bytes], int] = OrderedDict()
        """For each request that has waited for the lower tiers, the hit that they had. By id and last digest."""
        self._saves: deque[Job[bool]] = deque()
        self._request_ends: deque[Job[None]] = deque()
        self._save_thread = JobThread("kvlift-offload")

    def begin_step(self) -> None:
        self._release_latest()
        self._seconds_left = WAIT_SECONDS

    def lookup(self, request_id: str, digests: Sequence[bytes], context: RequestContext = NO_REQUEST) -> LinkerLookup:
        """Lock what the store has of these chunks, until the next lookup or step, or until `accept`."""
        self._release_latest()
        if not digests:
            return LinkerLookup([], "tail")
        started = time.monotonic()
        request_key = (request_id, digests[-1])
        # A request that stays in the queue is looked up at every step, but waits for the lower tiers only once.
        may_wait = request_key not in self._stored_chunks and self._seconds_left > 0
        deadline = started + self._seconds_left if may_wait else None
        prefix = PrefixKeys(self._worker.shards, digests)
        num_chunks = min(len(digests), MAX_KEYS // len(prefix.shards))
        acquired = self._worker.acquire(prefix, num_chunks, context, deadline, self._num_ranks)
        self._seconds_left -= time.monotonic() - started
        if may_wait:
            self._stored_chunks[request_key] = acquired.stored_chunks
            if len(self._stored_chunks) > MAX_WAITED_REQUESTS:
                self._stored_chunks.popitem(last=False)
        hit_lengths = valid_hit_lengths(prefix, acquired.match.tier_flags)
        self._latest = _LatestLookup(request_key, acquired, digests, hit_lengths)
        miss_reason = acquired.match.miss_reason
        if miss_reason != "store_down" and self._stored_chunks.get(request_key, 0) > acquired.match.num_chunks:
            miss_reason = "late"
        return LinkerLookup(hit_lengths, miss_reason)

    def accept(self, last_digest: bytes, num_tokens: int) -> LockedHit | None:
        """Take the latest lookup's hit that ends with this chunk, of which the device lacks the last `num_tokens`.

        The caller must load it, or close its `locked`. None if the lookup gave no such hit, or has been released.
        """
        latest = self._latest
        if latest is None or latest.acquired.locked is None:
            return None
        hit_chunks = next((n for n in reversed(latest.hit_lengths) if latest.digests[n - 1] == last_digest), 0)
        if not hit_chunks:
            return None
        self._latest = None
        self._stored_chunks.pop(latest.request_key, None)
        match = latest.acquired.match._replace(num_chunks=hit_chunks)
        return LockedHit(latest.acquired.locked, hit_chunks, match.tokens_by_tier(match.num_tokens - num_tokens))

    def load(self, hits: Sequence[LockedHit], block_ids: Sequence[Mapping[int, Array]], fence: object) -> Loading:
        """Start to load each hit into its blocks, which are by group id. It writes only after `fence`."""
        shards = self._worker.shards
        targets = [
            [shard.batch(blocks[shard.group_id], len(shard.spec.needed_chunks(hit.num_chunks))) for shard in shards]
            for hit, blocks in zip(hits, block_ids, strict=True)
        ]
        num_layers = max(shard.layer_ids[-1] for shard in shards) + 1
        return self._worker.load_locked(hits, targets, fence, range(num_layers))

    def save(self, await_chunks: AwaitChunks, num_chunks: int, context: RequestContext = NO_REQUEST) -> None:
        """Queue a save. `num_chunks` is what to count if it is dropped."""
        if len(self._saves) < MAX_SAVES:
            job = Job(partial(self._save, await_chunks, num_chunks, context, self._worker.fence()), False)
        else:
            self._worker.metrics.record("dropped_chunks", num_chunks, "busy")
            job = Job(lambda _: False, False)
        self._saves.append(job)
        self._save_thread.add(job)

    def end_request(
        self, make_digests: Callable[[], list[bytes]], hints: RequestHints, context: RequestContext, needs_touch: bool
    ) -> None:
        """Queue a request's last hints behind its saves. `make_digests` gives its prefix, on another thread."""
        while self._request_ends and self._request_ends[0].done():
            self._request_ends.popleft()
        # A rank that saves nothing has only chunks that another one names.
        saves_any_shard = any(shard.saves for shard in self._worker.shards)
        if not saves_any_shard or len(self._request_ends) >= MAX_ENDING_REQUESTS:
            return

        def run(_is_awaited: bool) -> None:
            keys = self._needed_keys(make_digests())
            if needs_touch and keys:
                self._worker.touch(keys, context)
            self._worker.hints_on_finish(hints, keys, context)

        job = Job(run, None)
        self._request_ends.append(job)
        self._save_thread.add(job)

    def num_ended_saves(self) -> int:
        """How many of the oldest saves have ended."""
        return next((index for index, job in enumerate(self._saves) if not job.done()), len(self._saves))

    def pop_save(self) -> bool:
        """Wait for the oldest save, and return whether all of it is stored."""
        return self._saves.popleft().result()

    def reset(self) -> None:
        """Let the saves and the hints behind them end, and forget all requests."""
        self.begin_step()
        self._stored_chunks.clear()
        # Waiting for one job at a time could run it here, beside the one before it on the thread.
        futures.wait(self._saves)
        futures.wait(self._request_ends)
        self._saves.clear()

    def close(self) -> None:
        self.reset()
        self._save_thread.close()

    def _release_latest(self) -> None:
        if self._latest and self._latest.acquired.locked:
            self._latest.acquired.locked.close()
        self._latest = None

    def _save(
        self, await_chunks: AwaitChunks, num_chunks: int, context: RequestContext, fence: object, is_awaited: bool
    ) -> bool:
        metrics = self._worker.metrics
        try:
            groups = await_chunks()
            if groups is None:
                metrics.record("dropped_chunks", num_chunks, "reset")
                return False
            batches = self._batches_to_save(groups)
        except Exception as error:  # noqa: BLE001 - whatever failed, the engine must get its blocks back
            metrics.record("errors", 1)
            metrics.record("dropped_chunks", num_chunks, "error")
            log.warning("kvlift dropped a save: %s", error)
            return False
        if not batches:
            return True
        is_stored = self._worker.save_chunks(batches, context, fence, blocking=True).result()
        # The store can't tell that a save starts at the root of the radix tree, and eviction learns only from those.
        # Only full attention starts there. A window or a state has just the pages of the tree's last node.
        digests = max((chunks.digests for chunks in groups.values()), key=len)
        self._worker.touch(self._needed_keys(digests), context)
        return is_stored

    def _needed_keys(self, digests: Sequence[bytes]) -> list[bytes]:
        """What a hit on this whole prefix needs of the shards that this rank saves."""
        shards = [shard for shard in self._worker.shards if shard.saves]
        return PrefixKeys(shards, digests).needed_keys(len(digests))[:MAX_KEYS]

    def _batches_to_save(self, groups: Mapping[int, ChunksToSave]) -> list[KeyedBatch]:
        batches = []
        for shard in self._worker.shards:
            chunks = groups.get(shard.group_id)
            if shard.saves and chunks and chunks.digests:
                keys = [shard.space + digest for digest in chunks.digests]
                batches.append(KeyedBatch(shard.batch(chunks.block_ids, len(keys)), keys))
        return batches
