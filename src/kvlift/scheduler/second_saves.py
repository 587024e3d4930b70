"""The engine's side of exclusive caching: which chunks its own cache holds, and saving those before it evicts them.

A chunk is *marked* while the store may drop it. Only blocks that a job has just loaded or saved are followed, so a
second save writes the very bytes that the store had.
"""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from kvlift.client.base import StoreClient
from kvlift.core.context import RequestContext
from kvlift.core.groups import GroupShard, ceil_div
from kvlift.core.jobs import GroupChunks
from kvlift.core.keys import MAX_KEYS
from kvlift.core.tiers import DeviceState
from kvlift.scheduler.block_tables import blocks_of
from kvlift.scheduler.interfaces import FreeBlocks
from kvlift.scheduler.job_tracker import JobTracker, TrackedJob
from kvlift.scheduler.request import RequestPhase, RequestState

CHECKS_PER_MARGIN = 8
"""How often the next blocks to be evicted are looked at, in the time that the engine takes to use up the margin."""
MAX_SWAP_MARGINS = 2
"""Second saves need room before the loads that they make way for have freed any. Only so much may be under way."""
MAX_WAIT_SECONDS = 2.0
"""A request waits so long for a second save. One that makes way for a long prompt can be late without any fault."""


@dataclass(eq=False, slots=True)
class _DeviceChunk:
    digest: bytes
    block_ids: list[int]
    stamp: object
    context: RequestContext
    is_marked: bool = False


class SecondSaves:
    """For a model with one group, of full attention. Its tables have at most an entry for each block of the pool."""

    def __init__(
        self,
        shards: Sequence[GroupShard],
        free_blocks: FreeBlocks,
        jobs: JobTracker,
        client: StoreClient,
        may_save: Callable[[], bool],
    ) -> None:
        self.is_on = False
        """Whether the store wants chunks marked. Those that are marked are saved again either way."""
        self.has_waiting_request = False
        """Whether `make_way` has held back a request from the step that is being scheduled."""
        self._num_marked = 0
        self._may_save = may_save
        self._spec = shards[0].spec
        self._spaces = [shard.space for shard in shards]
        self._free_blocks = free_blocks
        self._jobs = jobs
        self._client = client
        self._by_digest: dict[bytes, _DeviceChunk] = {}
        self._by_block: dict[int, _DeviceChunk] = {}
        self._leaving: dict[TrackedJob, list[_DeviceChunk]] = {}
        """The chunks that each job saves again, in the engine's order of eviction."""
        self._last_save_time = 0.0
        self._loading: set[RequestState] = set()
        self._free_blocks_without_check = range(0)
        """While the engine's number of free blocks stays in this range, little has changed since the last check."""

    def on_load(self, request: RequestState) -> None:
        """The request has become `LOADING`."""
        self._loading = {other for other in self._loading if other.phase is RequestPhase.LOADING} | {request}

    def on_start(self, request: RequestState, start_token: int, block_table: Sequence[int]) -> None:
        """The request has begun to compute, after what it has hit in the engine's cache and what was loaded."""
        hit_chunks = min(start_token // self._spec.chunk_tokens, request.saved_chunks)
        digests = request.prefix.digests(hit_chunks)
        if request.loaded_by_tier:
            loaded = range(ceil_div(request.num_local_tokens, self._spec.chunk_tokens), hit_chunks)
            self._follow(request, digests[loaded.start :], blocks_of(self._spec, block_table, loaded))
        self._mark(request, digests)

    def on_job_end(self, job: TrackedJob) -> None:
        if self.is_on and job.is_save and job.succeeded:
            for request, _, group in job.parts:
                self._follow(request, group.digests, group.block_ids)
                self._mark(request, group.digests)
        chunks = self._leaving.pop(job, None)
        if chunks:
            self._free_blocks.evict_first([block_id for chunk in chunks for block_id in reversed(chunk.block_ids)])
            if not job.succeeded:
                self._tell_store("gone", chunks)

    def on_finish(self, request: RequestState) -> None:
        """Only what the store has can be retained, so a request with that hint first gets its marked chunks back."""
        self._loading.discard(request)
        self._free_blocks_without_check = range(0)
        if self._num_marked and _retains(request) and self._may_save():
            known_chunks = filter(None, map(self._by_digest.get, request.prefix.digests(request.saved_chunks)))
            chunks = [chunk for chunk in known_chunks if chunk.is_marked and self._is_intact(chunk)]
            if chunks:
                self._jobs.add_second_save(self._unmark(chunks), waiting_request=request)

    def check_dropped_chunks(self, request: RequestState) -> None:
        """Have the request save those that the store wrongly takes the engine's cache to hold."""
        for chunk_index in request.dropped_chunks:
            (digest,) = request.prefix.digests(chunk_index + 1, chunk_index)
            chunk = self._by_digest.get(digest)
            if not chunk or not chunk.is_marked or not self._is_intact(chunk):
                request.is_saved(0)[chunk_index] = False
        request.dropped_chunks.clear()

    def on_step(self) -> None:
        """Keep the next blocks to be evicted free of marked chunks."""
        self.has_waiting_request = False
        if not self._num_marked or self._free_blocks.num_free_blocks in self._free_blocks_without_check:
            return
        if not self._may_save():
            return
        self._clear_way(0, self._free_blocks.margin_blocks, ())
        num_free = self._free_blocks.num_free_blocks
        slack = min(num_free, self._free_blocks.margin_blocks) // CHECKS_PER_MARGIN
        self._free_blocks_without_check = range(num_free - slack, num_free + 1)

    def make_way(self, request: RequestState, max_hit_tokens: int) -> bool:
        """Save what admitting this request would evict. Return False if it should wait for that."""
        if not self._num_marked:
            return True
        may_save = self._may_save()
        is_worth_waiting = self._leaving and time.monotonic() < self._last_save_time + MAX_WAIT_SECONDS
        if not may_save and not is_worth_waiting:
            return True
        self._free_blocks_without_check = range(0)
        local_chunks = min(request.num_local_tokens, max_hit_tokens) // self._spec.chunk_tokens
        new_tokens = max(request.engine_request.num_prompt_tokens, max_hit_tokens) - request.num_local_tokens
        num_blocks = ceil_div(new_tokens, self._spec.block_size)
        own_digests = set(request.prefix.digests(local_chunks))
        blocks_to_save = num_blocks + self._free_blocks.margin_blocks
        loading_blocks = self._count_loading_blocks()
        is_swap_full = (
            loading_blocks and loading_blocks + num_blocks > MAX_SWAP_MARGINS * self._free_blocks.margin_blocks
        )
        if is_swap_full or not may_save:
            blocks_to_save = 0
        self.has_waiting_request = not self._clear_way(num_blocks, blocks_to_save, own_digests)
        return not self.has_waiting_request

    def forget_all(self) -> None:
        """The engine's cache has been emptied, or its keys have changed."""
        if self._by_digest or self._leaving:
            self._client.report_device_chunks("gone", [])
        self._by_digest.clear()
        self._by_block.clear()
        self._leaving.clear()
        self._num_marked = 0

    def _count_loading_blocks(self) -> int:
        """Only from host memory. A load from a lower tier may take long, and frees no room that it has not taken."""
        loading = [request for request in self._loading if request.phase is RequestPhase.LOADING]
        return sum(request.loaded_by_tier.get("host", 0) for request in loading) // self._spec.block_size

    def _clear_way(self, num_blocks: int, blocks_to_save: int, own_digests: Collection[bytes]) -> bool:
        """Save the marked chunks in the next `blocks_to_save`. Return whether `num_blocks` can now be evicted safely.

        The chunks with `own_digests` are about to be used, and so won't be evicted.
        """
        # Blocks that are being saved will return to the front.
        num_leaving = sum(map(len, self._leaving.values())) * self._spec.blocks_per_chunk
        blocks_to_check = blocks_to_save - num_leaving
        num_safe = 0
        is_clear = True
        leaving: dict[_DeviceChunk, None] = {}
        for block_id in self._free_blocks.eviction_order():
            if blocks_to_check <= 0 and num_safe >= num_blocks:
                break
            chunk = self._by_block.get(block_id)
            if chunk and chunk.digest in own_digests:
                continue
            if not chunk or not chunk.is_marked:
                num_safe += 1
            elif chunk not in leaving:
                if blocks_to_check <= 0:
                    is_clear = False
                    break
                leaving[chunk] = None
            blocks_to_check -= 1
        self._save_again([*leaving])
        return is_clear

    def _save_again(self, chunks: list[_DeviceChunk]) -> None:
        self._forget([chunk for chunk in chunks if not self._is_intact(chunk)])
        chunks = [chunk for chunk in chunks if chunk.is_marked]
        if chunks:
            # The engine evicts tails first, and a store that is short of room takes a job's first chunks.
            job = self._jobs.add_second_save(self._unmark(chunks[::-1]))
            self._leaving.setdefault(job, []).extend(chunks)
            self._last_save_time = time.monotonic()

    def _follow(self, request: RequestState, digests: Sequence[bytes], block_ids: list[int]) -> None:
        """These blocks hold the same bytes as the store."""
        # The store's own table says which chunks may come back, whoever has used them and when.
        context = replace(request.context, started_at=None, is_second_save=True)
        num_blocks = self._spec.blocks_per_chunk
        for index, digest in enumerate(digests):
            own_blocks = block_ids[index * num_blocks : (index + 1) * num_blocks]
            stamp = self._free_blocks.stamp(own_blocks)
            if stamp is None:
                continue
            replaced = {self._by_digest.get(digest), *map(self._by_block.get, own_blocks)}
            self._forget([chunk for chunk in replaced if chunk])
            chunk = _DeviceChunk(digest, own_blocks, stamp, context)
            self._by_digest[digest] = chunk
            self._by_block.update(dict.fromkeys(own_blocks, chunk))

    def _mark(self, request: RequestState, digests: Iterable[bytes]) -> None:
        if _retains(request):
            return
        chunks = []
        for chunk in filter(None, map(self._by_digest.get, digests)):
            if not chunk.is_marked and (0, chunk.digest) not in self._jobs.saving and self._is_intact(chunk):
                chunk.is_marked = True
                self._num_marked += 1
            if chunk.is_marked:
                chunks.append(chunk)
        self._tell_store("held", chunks)
        self._free_blocks_without_check = range(0)

    def _unmark(self, chunks: Sequence[_DeviceChunk]) -> list[GroupChunks]:
        """Have the store drop them no more, and return them as parts of a save."""
        self._tell_store("leaving", chunks)
        self._num_marked -= len(chunks)
        for chunk in chunks:
            chunk.is_marked = False
        # If a request is saving one anew, the store may have forgotten it, and would then refuse both saves.
        unsaved = [chunk for chunk in chunks if (0, chunk.digest) not in self._jobs.saving]
        groups = []
        for context, members in groupby(unsaved, attrgetter("context")):
            group = GroupChunks(0, [], [], context)
            for chunk in members:
                group.digests.append(chunk.digest)
                group.block_ids.extend(chunk.block_ids)
            groups.append(group)
        return groups

    def _forget(self, chunks: Sequence[_DeviceChunk]) -> None:
        marked = [chunk for chunk in chunks if chunk.is_marked]
        self._tell_store("gone", marked)
        self._num_marked -= len(marked)
        for chunk in chunks:
            chunk.is_marked = False
            del self._by_digest[chunk.digest]
            for block_id in chunk.block_ids:
                del self._by_block[block_id]

    def _is_intact(self, chunk: _DeviceChunk) -> bool:
        return self._free_blocks.has_stamp(chunk.block_ids, chunk.stamp)

    def _tell_store(self, state: DeviceState, chunks: Sequence[_DeviceChunk]) -> None:
        keys = [space + chunk.digest for chunk in chunks for space in self._spaces]
        for start in range(0, len(keys), MAX_KEYS):
            self._client.report_device_chunks(state, keys[start : start + MAX_KEYS])


def _retains(request: RequestState) -> bool:
    return bool(request.hints and request.hints.retain_seconds)
