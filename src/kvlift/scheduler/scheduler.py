"""`OffloadScheduler`: a state machine that an engine's scheduler drives, and that makes jobs for the ranks.

    add_request ─▶ WAITING ── schedule_load ─▶ LOADING ── on_step ─▶ RUNNING ── finish_request ─▶ closed,
                      ▲ └───────────────────────── │ ──── on_step ────▶ │       (from any phase)    once its
                      └────────── lookup ──────────┴────────────────────┘                           jobs end

An engine looks up only requests that have no KV. So a lookup of a loading request means that its load
failed, and one of a running request that it was preempted. The scheduler needs no other word of either.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Literal

from kvlift.client.hints import count_hints, send_hints_on_arrival, send_hints_on_finish
from kvlift.client.multi_host import SchedulerClient
from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.hints import RequestHints
from kvlift.core.jobs import GroupChunks, StepJobs
from kvlift.core.keys import MAX_KEYS
from kvlift.metrics import MetricsRecorder
from kvlift.metrics.requests import RequestCounter
from kvlift.scheduler.block_tables import chunks_to_load
from kvlift.scheduler.interfaces import BlockPool, EngineRequest, FreeBlocks
from kvlift.scheduler.job_tracker import LONG_STEP_TOKENS, JobTracker, RequestChunks
from kvlift.scheduler.lookups import LookupManager
from kvlift.scheduler.other_sizes import ShardsBySize, take_tail
from kvlift.scheduler.request import RequestPhase, RequestState, StateBlock
from kvlift.scheduler.save_policy import SavePolicy
from kvlift.scheduler.second_saves import SecondSaves

MAX_FAILED_LOADS = 2
"""After one failed load, a second takes what is left of the hit."""
TOUCH_GROWTH = 17 / 16
"""A touch names the whole prefix. One for each step of a long prompt would take quadratic time, so it must grow."""

Role = Literal["both", "producer", "consumer"]
"""A producer computes prompts, and a consumer on another host decodes them."""

BlockTables = Sequence[Sequence[int]]
"""For each group, the request's block ids from its first token on."""


class OffloadScheduler:
    def __init__(
        self,
        groups: Sequence[KVGroupSpec],
        shards: Sequence[GroupShard],
        num_ranks: int,
        client: SchedulerClient,
        block_pool: BlockPool,
        *,
        has_prefix_cache: bool = True,
        free_blocks: FreeBlocks | None = None,
        role: Role = "both",
        log_requests: bool = False,
        other_sizes: ShardsBySize | None = None,
        recomputes_failed_loads: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`shards` are those of all ranks, each once. A shard's `group_id` is its index in `groups`.

        Given the engine's `free_blocks`, the store need not keep what the engine's own prefix cache holds.
        """
        self.metrics = MetricsRecorder()
        self._groups = groups
        self._shards = sorted(shards, key=lambda shard: shard.group_id)
        self._client = client
        self._has_prefix_cache = has_prefix_cache
        self._role = role
        self._chunk_tokens = groups[0].chunk_tokens
        self._max_chunks = MAX_KEYS // len(shards)
        self._request_counter = RequestCounter(self.metrics, log_requests)
        awaits_prefill = role == "consumer"
        self._requests: dict[str, RequestState] = {}
        self._lookups = LookupManager(client, self.metrics, clock, awaits_prefill, other_sizes, recomputes_failed_loads)
        self._jobs = JobTracker(num_ranks, block_pool, clock)
        self._save_policy = SavePolicy(groups, self._jobs, self._max_chunks)
        self._second_saves: SecondSaves | None = None
        # Windows and states leave the engine's cache at other times than the rest. Consumers need a producer's KV.
        if free_blocks and role == "both" and [group.lookback_tokens for group in groups] == [None]:
            self._second_saves = SecondSaves(self._shards, free_blocks, self._jobs, client, self._may_save)
        self._finished: set[RequestState] = set()
        """Requests that the engine is done with, but that still have jobs."""
        self._epoch = ""
        self._last_step_tokens = 0

    @property
    def has_jobs(self) -> bool:
        """Whether the engine must keep stepping, requests or none, so that jobs are sent and reported."""
        return self._jobs.has_jobs

    @property
    def has_waiting_requests(self) -> bool:
        return any(request.phase is RequestPhase.WAITING for request in self._requests.values())

    @property
    def held_blocks(self) -> list[int]:
        """The ids of the blocks that loads and saves hold, each as often as it is held."""
        return self._jobs.held_blocks

    def add_request(
        self, request_id: str, engine_request: EngineRequest, max_hit_tokens: int, hints: RequestHints | None = None
    ) -> None:
        request = self._requests[request_id] = RequestState(request_id, engine_request, self._shards, self._epoch)
        if hints and hints.outcomes:
            request.hints = hints
            count_hints(self.metrics, hints)
            send_hints_on_arrival(self._client, hints, request.context)
        max_chunks = self._max_hit_chunks(max_hit_tokens)
        if engine_request.may_load and max_chunks > 0:
            self._lookups.enqueue(request, max_chunks)

    def lookup(self, request_id: str, num_local_tokens: int, max_hit_tokens: int) -> int | None:
        """How many tokens can be loaded beyond those in the engine's own cache. None means ask again later."""
        request = self._requests[request_id]
        if request.phase is not RequestPhase.WAITING:
            self._start_over(request)
        request.num_local_tokens = num_local_tokens
        if not self._second_saves:
            return self._find_hit(request, max_hit_tokens)
        # Requests that went past one that waits would use up the blocks that it waits for.
        if self._second_saves.has_waiting_request:
            return None
        num_tokens = self._find_hit(request, max_hit_tokens)
        if num_tokens is None or not self._second_saves.make_way(request, max_hit_tokens):
            return None
        return num_tokens

    def is_loading(self, request_id: str) -> bool:
        """Whether the request's load was scheduled, and it has neither run nor been looked up since."""
        return self._requests[request_id].phase is RequestPhase.LOADING

    def has_load_job(self, request_id: str) -> bool:
        """Whether some rank has yet to report the end of the request's load. The request may be running already."""
        return self._jobs.has_load_for(self._requests[request_id])

    def schedule_load(
        self, request_id: str, num_tokens: int, block_tables: BlockTables, prefill_seconds: float = 0.0
    ) -> dict[str, int]:
        """The engine has blocks for `num_tokens` of what `lookup` offered, and waits for them. Return them by tier.

        The request's first step is expected to end `prefill_seconds` after it is scheduled.
        """
        request = self._requests[request_id]
        start_token = request.num_local_tokens
        end_token = start_token + num_tokens
        request.phase = RequestPhase.LOADING
        self._lookups.dequeue(request)
        if request.match:
            request.loaded_by_tier = request.match.tokens_by_tier(start_token, end_token)
        else:
            # A reset has come between the lookup and now, so the load will find nothing.
            request.loaded_by_tier = {"host": num_tokens}
        if self._second_saves:
            self._second_saves.on_load(request)
        parts: list[RequestChunks] = []
        for group_id, (spec, block_table) in enumerate(zip(self._groups, block_tables, strict=True)):
            to_load = chunks_to_load(spec, block_table, start_token, end_token)
            if to_load is None:
                # A job without chunks fails, and the engine then computes the tokens.
                parts = []
                break
            digests = request.prefix.digests(to_load.chunks.stop, to_load.chunks.start)
            parts.append(RequestChunks(request, to_load.chunks, GroupChunks(group_id, digests, to_load.block_ids)))
        is_alone = len(self._requests) == 1
        tail = take_tail(request, end_token)
        self._jobs.add_load(request, parts, overlap_seconds=inf if is_alone else prefill_seconds, tail=tail)
        return request.loaded_by_tier

    def take_jobs(self, step_tokens: int) -> StepJobs:
        """The jobs that run beside a step of so many tokens. Take them before that step's calls of `on_step`."""
        if self._second_saves:
            self._second_saves.on_step()
        # With async scheduling the GPU is still computing the previous step, so a long one hides these lookups.
        if self._last_step_tokens >= LONG_STEP_TOKENS:
            self._lookups.look_ahead()
        self._last_step_tokens = step_tokens
        return self._jobs.take_jobs(step_tokens, expects_prefill=self._lookups.has_queue)

    def on_step(
        self,
        request_id: str,
        start_token: int,
        final_tokens: int,
        get_block_tables: Callable[[], BlockTables],
        states: Sequence[StateBlock] = (),
    ) -> int:
        """A step computes the request from `start_token` on. Afterwards, the KV of `final_tokens` won't change.

        Return the `final_tokens` below which further calls can be spared, until there are states or another lookup.
        """
        request = self._requests[request_id]
        is_first_step = request.phase is not RequestPhase.RUNNING
        if is_first_step:
            self._lookups.dequeue(request)
            self._lookups.poll(request)
            self._count_hit(request, start_token)
            request.phase = RequestPhase.RUNNING
            request.num_failed_loads = 0
        hit_lengths = self._save_policy.hit_lengths(request, final_tokens, states)
        has_new_kv = hit_lengths and (states or hit_lengths[-1] > request.saved_chunks)
        if has_new_kv and not self._reason_not_to_save():
            for part in self._take_new_chunks(request, hit_lengths, get_block_tables(), states):
                self._jobs.add_save(part)
            is_prefill = start_token < request.engine_request.num_prompt_tokens
            if is_prefill and request.saved_chunks >= TOUCH_GROWTH * request.touched_chunks:
                # Otherwise a prompt that takes many steps would lose its head to make room for its tail.
                self._touch(request, finished=False)
        if is_first_step and self._second_saves and self._second_saves.is_on:
            self._second_saves.on_start(request, start_token, get_block_tables()[0])
        return (request.saved_chunks + 1) * self._chunk_tokens

    def finish_request(
        self,
        request_id: str,
        final_tokens: int,
        get_block_tables: Callable[[], BlockTables],
        states: Sequence[StateBlock] = (),
    ) -> None:
        """The engine is done with the request, and may free its blocks as soon as this returns."""
        request = self._requests.pop(request_id)
        self._lookups.dequeue(request)
        hit_lengths: Sequence[int] = ()
        if request.phase is RequestPhase.RUNNING:
            self._lookups.poll(request)
            hit_lengths = self._save_policy.hit_lengths(request, final_tokens, states)
        if hit_lengths and (states or hit_lengths[-1] > request.saved_chunks or request.must_recheck_saves):
            drop_reason = self._reason_not_to_save()
            for part in self._take_new_chunks(request, hit_lengths, get_block_tables(), states):
                if drop_reason:
                    self.metrics.record("dropped_chunks", len(part.chunks), drop_reason)
                else:
                    self._jobs.add_save(part)
        self._jobs.on_finish(request)
        if self._role == "producer":
            self._jobs.hurry_saves()
        if self._second_saves:
            self._second_saves.on_finish(request)
        self._finished.add(request)
        self._close_if_done(request)

    def report_job(self, job_id: int, succeeded: bool) -> None:
        """One rank has ended its part of a job."""
        job = self._jobs.report(job_id, succeeded)
        if job is None:
            return
        for request, chunks, group in job.parts:
            if job.is_save and job.succeeded:
                request.engine_request.on_saved(group.group_id, chunks, group.digests)
            elif job.is_save:
                # They are saved again with the next chunk, from whatever blocks the request has by then.
                request.must_recheck_saves = True
                is_saved = request.is_saved(group.group_id)
                for chunk in chunks:
                    is_saved[chunk] = False
        if job.second_saves:
            self._lookups.expire_hits()
        if self._second_saves:
            self._second_saves.on_job_end(job)
        for request in job.requests:
            self._close_if_done(request)

    def on_store_gauges(self, gauges: Mapping[str, int]) -> None:
        self.metrics.record_store_report(gauges)
        if self._second_saves:
            self._second_saves.is_on = bool(gauges.get("wants_device_chunks"))
            self.metrics.record("exclusive_caching", int(self._second_saves.is_on))

    def on_prefix_cache_reset(self) -> None:
        """The engine has emptied its own cache."""
        if self._second_saves:
            self._second_saves.forget_all()

    def hurry_saves(self) -> bool:
        """The engine is short of blocks. Return whether those that jobs hold will be back soon."""
        self._jobs.hurry_saves()
        return not self._jobs.saves_are_late

    def reset(self, epoch: str) -> None:
        """Forget all that is stored, by changing every key. Copies under way keep their blocks until they end."""
        self._epoch = epoch
        self.on_prefix_cache_reset()
        self.metrics.record("dropped_chunks", self._jobs.reset(), "reset")
        for request in [*self._requests.values(), *self._finished]:
            request.is_outdated = request.phase is not RequestPhase.WAITING
            request.start_epoch(epoch)
            self._close_if_done(request)

    def record_gauges(self) -> None:
        self.metrics.record("open_requests", len(self._requests) + len(self._finished))
        self.metrics.record("held_blocks", self._jobs.num_held_blocks)

    def _find_hit(self, request: RequestState, max_hit_tokens: int) -> int | None:
        self._lookups.on_turn(request)
        num_local_tokens = request.num_local_tokens
        start_chunk = num_local_tokens // self._chunk_tokens
        max_chunks = self._max_hit_chunks(max_hit_tokens)
        may_load = request.engine_request.may_load and request.num_failed_loads < MAX_FAILED_LOADS
        if not may_load or start_chunk >= max_chunks:
            request.miss_reason = "load_failed" if request.num_failed_loads else "skipped"
            return 0
        match = self._lookups.match(request, start_chunk, max_chunks)
        if match is None:
            return None
        request.match = match
        request.miss_reason = "load_failed" if request.num_failed_loads else match.miss_reason
        if match.num_chunks <= start_chunk:
            return 0
        (first_digest,) = request.prefix.digests(start_chunk + 1, start_chunk)
        if self._has_prefix_cache and self._jobs.is_loading(start_chunk, first_digest):
            # The same chunk is on its way for another request, and will be in the engine's cache in a moment.
            return None
        return match.num_tokens - num_local_tokens

    def _max_hit_chunks(self, max_hit_tokens: int) -> int:
        return min(max_hit_tokens // self._chunk_tokens, self._max_chunks)

    def _start_over(self, request: RequestState) -> None:
        """The request has lost its KV: its load has failed, or it was preempted."""
        self._lookups.start_over(request)
        request.phase = RequestPhase.WAITING
        request.loaded_by_tier = {}
        request.is_outdated = False

    def _may_save(self) -> bool:
        return not self._reason_not_to_save()

    def _reason_not_to_save(self) -> str | None:
        """A label of the metric `dropped_chunks`, or None if saves are welcome."""
        if not self._client.is_up:
            return "store_down"
        if self._jobs.saves_are_late:
            return "busy"
        return None

    def _take_new_chunks(
        self, request: RequestState, hit_lengths: Sequence[int], block_tables: BlockTables, states: Sequence[StateBlock]
    ) -> list[RequestChunks]:
        # Even a late answer tells what need not be saved.
        self._lookups.poll(request)
        if self._second_saves:
            self._second_saves.check_dropped_chunks(request)
        return self._save_policy.take_new_chunks(request, hit_lengths, block_tables, states)

    def _touch(self, request: RequestState, finished: bool) -> None:
        """Tell the store of one use of the request's prefix. It then evicts the tail before the head."""
        request.touched_chunks = request.saved_chunks
        if request.saved_chunks:
            self._client.touch(request.prefix.needed_keys(request.saved_chunks), request.context, finished)

    def _send_final_hints(self, request: RequestState) -> None:
        if not request.hints:
            return
        # A request that may save nothing can still retain its hit.
        hit_chunks = request.match.num_chunks if request.match else 0
        keys = request.prefix.needed_keys(max(request.saved_chunks, hit_chunks))
        send_hints_on_finish(self._client, request.hints, keys, request.context)

    def _count_hit(self, request: RequestState, cached_tokens: int) -> None:
        """Called as a request starts to compute, so that only loads that worked are counted."""
        for tier, num_tokens in request.loaded_by_tier.items():
            self.metrics.record("resumed_tokens" if request.is_counted else "loaded_tokens", num_tokens, tier)
        if request.is_counted:
            return
        request.is_counted = True
        num_tokens = request.engine_request.num_prompt_tokens
        self._request_counter.count(
            request.request_id,
            num_tokens=num_tokens,
            max_hit_tokens=(num_tokens - 1) // self._chunk_tokens * self._chunk_tokens,
            cached_tokens=cached_tokens,
            tokens_by_tier=request.loaded_by_tier,
            miss_reason=request.miss_reason,
        )

    def _close_if_done(self, request: RequestState) -> None:
        if request in self._finished and not request.num_jobs:
            self._finished.remove(request)
            if request.other_size_keys:
                # With the request's session, a later prefetch would read these beside the engine's own.
                self._client.touch(request.other_size_keys, NO_REQUEST, finished=True)
            self._touch(request, finished=True)
            self._send_final_hints(request)
            request.engine_request.on_closed()
