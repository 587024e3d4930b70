"""The connector's half in the scheduler: it turns vLLM's requests and blocks into calls of the `OffloadScheduler`."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from kvlift.config import Settings
from kvlift.core.groups import KVGroupSpec, ceil_div
from kvlift.core.namespaces import EngineIdentity, digest, private_epoch
from kvlift.engines.naming.listing import FileListing
from kvlift.engines.vllm import patches
from kvlift.engines.vllm.adapters import AdapterTracker
from kvlift.engines.vllm.block_pool import FreeBlockQueue, HeldBlocks
from kvlift.engines.vllm.block_tables import BlockTableReader
from kvlift.engines.vllm.config_fields import changed_lora_fields
from kvlift.engines.vllm.engine_config import engine_started_ns, run_name, shares_experts
from kvlift.engines.vllm.events import KVEventPublisher
from kvlift.engines.vllm.hosts import distinct_shards, host_info, log_capacity, workers_by_host
from kvlift.engines.vllm.identity import ENGINE, to_json_value
from kvlift.engines.vllm.messages import HandshakeMetadata, StepMetadata, WorkerMetadata
from kvlift.engines.vllm.overlap import StepReads
from kvlift.engines.vllm.prefill_timer import PrefillTimer
from kvlift.engines.vllm.request import RequestKeys, VllmRequest
from kvlift.engines.vllm.shared_experts import ExpertRanks, HeldSaves
from kvlift.engines.vllm.weight_updates import WeightTracker
from kvlift.metrics import MetricValues
from kvlift.scheduler import OffloadScheduler
from kvlift.scheduler.hosts import EngineHosts
from kvlift.scheduler.other_sizes import join_ranks

STORE_POLL_SECONDS = 1.0
"""How often a busy engine asks the store for its gauges, and tells it its own counters."""

log = logging.getLogger("kvlift")


class ConnectorScheduler:
    def __init__(
        self,
        vllm_config: Any,
        groups: Mapping[int, KVGroupSpec],
        settings: Settings,
        kv_cache_manager: Any,
        workers: Sequence[HandshakeMetadata],
    ) -> None:
        """`groups` are those that kvlift restores, by vLLM's group id. `workers` are in the order of their ranks."""
        hosts = workers_by_host(workers)
        for host_workers in hosts:
            log_capacity(host_workers, len(hosts))
        self._hosts = EngineHosts([host_info(host_workers) for host_workers in hosts])
        shards = distinct_shards(workers)
        self._vllm_config = vllm_config
        self._settings = settings
        self._chunk_tokens = shards[0].spec.chunk_tokens
        self._run = run_name(vllm_config)
        self._num_workers = len(workers)
        self._other_connectors = workers[0].other_connectors

        has_prefix_cache = vllm_config.cache_config.enable_prefix_caching
        named_by_files = all(worker.named_by_files for worker in workers)
        fingerprints = [worker.fingerprint for worker in workers]
        self.weights = WeightTracker(
            self._run,
            fingerprints,
            named_by_files,
            has_prefix_cache,
            self._other_connectors,
            shares_experts(vllm_config),
        )
        self._ranks: ExpertRanks | None = None
        self._held_saves: HeldSaves | None = None
        lora_settings = to_json_value(changed_lora_fields(vllm_config))
        has_unseen_workers = len(hosts) > 1 or shares_experts(vllm_config)
        self.adapters = AdapterTracker(self._run, engine_started_ns(vllm_config), lora_settings, has_unseen_workers)
        self._adapter_files: set[tuple[str, FileListing]] = set()
        """The path and the files of each adapter whose KV may be in the next save."""

        self._block_tables = BlockTableReader(kv_cache_manager, [*groups])
        self._held_blocks = HeldBlocks(kv_cache_manager.block_pool, lambda: self.offload.held_blocks)
        patches.wrap_prefix_cache_reset(kv_cache_manager, self._held_blocks, self._note_prefix_cache_reset)
        self._client = self._hosts.connect()
        blocks_per_step = ceil_div(vllm_config.scheduler_config.max_num_batched_tokens, shards[0].spec.block_size)
        free_blocks = None
        # Groups that kvlift doesn't restore take blocks too, and a hit needs them.
        if has_prefix_cache and len(kv_cache_manager.kv_cache_config.kv_cache_groups) == 1:
            free_blocks = FreeBlockQueue(kv_cache_manager.block_pool, blocks_per_step)
        self.offload: OffloadScheduler = OffloadScheduler(
            [*groups.values()],
            shards,
            len(workers),
            self._client,
            self._held_blocks,
            has_prefix_cache=has_prefix_cache,
            free_blocks=free_blocks,
            role=vllm_config.kv_transfer_config.kv_role.removeprefix("kv_"),
            log_requests=settings.log_requests,
            other_sizes=join_ranks([worker.rank.other_sizes for worker in workers]),
            recomputes_failed_loads=workers[0].recomputes_failed_loads,
        )
        events_config = vllm_config.kv_events_config
        self.events: KVEventPublisher | None = None
        if events_config and events_config.enable_kv_cache_events:
            self.events = KVEventPublisher(groups, shards, kv_cache_manager, self._hosts.connect())
            patches.wrap_idle_loop()

        self._requests: dict[str, VllmRequest] = {}
        self._received_requests: list[str] = []
        self._prefill_timer = PrefillTimer()
        self._max_decode_tokens: int = 1 + vllm_config.num_speculative_tokens
        """A request that has at most this many tokens in a step counts as a decode."""
        self._num_resets = 0
        self._store_polled_at = 0.0
        self._counters_reported_at = 0.0
        self._start_epoch()
        self._poll_store()

    @property
    def has_pending_work(self) -> bool:
        """Whether vLLM must keep stepping even without requests."""
        if self.events and self.events.needs_steps:
            return True
        if self.offload.has_jobs or self._hosts.needs_steps:
            return True
        # vLLM steps for waiting requests anyway, unless it is paused. Their lookups' answers can then wait too.
        return self._client.has_pending_io and not self.offload.has_waiting_requests

    def join_expert_ranks(self, core: Any) -> None:
        """Follow the weights of the other data-parallel ranks. Call it before the engine core's first step."""
        self._ranks = ExpertRanks(core)
        self.weights.join(self._ranks)
        self._held_saves = HeldSaves(core.batch_queue_size, self.offload, self._num_workers, self._read_weights_version)

    def check_weights(self, of_all_ranks: bool = False) -> None:
        """Move to new keys if the weights have changed. Call it before each forward pass."""
        version = self.weights.version
        if self.weights.refresh():
            self.adapters.note_paths_in_workers(self.weights.fingerprints[0].adapter_paths)
        if of_all_ranks:
            self.weights.follow_ranks()
        if self.weights.version != version:
            self._start_epoch()

    def add_request(self, request: Any) -> None:
        tracked = VllmRequest(
            request,
            RequestKeys(request, self._run, self.weights, self.adapters),
            self._chunk_tokens,
            self._vllm_config.num_prefill_lookahead_tokens,
            self._settings.offload_prompt_only,
            self.events,
            self._prefill_timer.rate.seconds_for(self._chunk_tokens),
        )
        self._requests[request.request_id] = tracked
        self.offload.add_request(request.request_id, tracked, tracked.max_hit_tokens, tracked.hints)

    def lookup(self, request: Any, num_local_tokens: int) -> int | None:
        """How many tokens can be loaded beyond those in vLLM's own cache. None means ask again later."""
        tracked = self._requests[request.request_id]
        self.check_weights(of_all_ranks=True)
        tracked.next_step_tokens = 0
        tracked.num_local_tokens = num_local_tokens
        # From 0.36, vLLM ignores all hits of a request whose load has failed. Our second try loads the chunks
        # before the bad one, and we make no third.
        if self.offload.is_loading(request.request_id) and getattr(request, "has_failed_kv_load", False):
            request.has_failed_kv_load = False
        if self._ranks and self._ranks.must_wait:
            return None
        if getattr(request, "has_failed_kv_load", False) or self._is_prefilled_elsewhere(request):
            max_hit_tokens = 0
        else:
            max_hit_tokens = self._block_tables.limit_to_other_groups(request, tracked.max_hit_tokens)
        return self.offload.lookup(request.request_id, num_local_tokens, max_hit_tokens)

    def schedule_load(self, request: Any, blocks: Any, num_tokens: int) -> None:
        self.weights.note_kv(has_media=False)
        block_tables = self._block_tables.convert(blocks.get_block_ids())
        tracked = self._requests[request.request_id]
        num_new_tokens = request.num_tokens - tracked.num_local_tokens - num_tokens
        prefill_seconds = self._seconds_to_hide_load(num_new_tokens)
        tracked.tokens_by_tier = self.offload.schedule_load(
            request.request_id, num_tokens, block_tables, prefill_seconds
        )
        tracked.on_hit(num_tokens)

    def note_received(self, request_ids: Iterable[str]) -> None:
        """vLLM takes these requests' loads for finished, so its next step may read their blocks."""
        self._received_requests += request_ids

    def tokens_by_tier(self, request: Any) -> dict[str, int]:
        """Of the request's latest load."""
        return self._requests[request.request_id].tokens_by_tier

    def on_step(self, scheduler_output: Any) -> StepMetadata:
        """Return the jobs that start with this step, and schedule the saves of what it computes."""
        num_scheduled_tokens = scheduler_output.num_scheduled_tokens
        if num_scheduled_tokens:
            self.check_weights()
            self.weights.note_kv(has_media=self._uses_encoder_outputs(num_scheduled_tokens))
        self._time_prefills(scheduler_output)
        jobs = self.offload.take_jobs(scheduler_output.total_num_scheduled_tokens)
        reads = StepReads(
            self._received_requests,
            has_forward=bool(scheduler_output.total_num_scheduled_tokens),
            copies_blocks=bool(scheduler_output.kv_cache_block_copies),
        )
        self._received_requests = []
        metadata = StepMetadata(jobs, [], reads)
        if jobs.save:
            metadata.adapter_files = [*self._adapter_files]
            self._adapter_files.clear()
        if self._ranks and self._held_saves:
            self._held_saves.exchange(metadata, self.weights.version)
            self._ranks.end_step()
        # We never load within a step, so this is another connector, which will say only afterwards if it failed.
        if scheduler_output.has_sync_kv_loads:
            for new_request in scheduler_output.scheduled_new_reqs:
                self._requests[new_request.req_id].note_foreign_load()
        self._schedule_saves(num_scheduled_tokens, scheduler_output.kv_connector_block_state.boundary_state_offloads)
        if num_scheduled_tokens and time.monotonic() > self._store_polled_at + STORE_POLL_SECONDS:
            self._poll_store()
        self._client.poll()
        metadata.to_hosts = self._hosts.take_messages(metadata.jobs.save)
        return metadata

    def finish_request(self, request: Any) -> None:
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None:
            return
        self._prefill_timer.on_finish(request)
        self._note_adapter_files(tracked)
        num_processed = min(request.num_computed_tokens - request.num_in_flight_tokens, tracked.max_hit_tokens)
        self.offload.finish_request(
            request.request_id,
            tracked.final_tokens(num_processed),
            partial(self._block_tables.of_request, request.request_id),
            self._block_tables.last_states(request),
        )
        # No more steps may come.
        if not self._requests:
            self._report_counters()

    def on_output(self, metadata: WorkerMetadata) -> None:
        self._hosts.accept(metadata.host_replies)
        ended_jobs = metadata.ended_jobs
        if not ended_jobs:
            return
        for job_id, succeeded in ended_jobs:
            self.offload.report_job(job_id, succeeded)
        # A worker refuses a save whose adapter has changed, and would refuse each later one.
        if not all(succeeded for _, succeeded in ended_jobs):
            self.adapters.check_files()
        self._poll_store()

    def will_free_blocks(self) -> bool:
        """vLLM is short of blocks, and asks whether to wait for our saves instead of preempting."""
        return self._held_blocks.would_free_any and self.offload.hurry_saves()

    def reset(self) -> None:
        self._num_resets += 1
        self.weights.note_connector_reset()
        log.info("kvlift: the connector was reset, so earlier KV misses, and new KV is this engine's alone")
        self._start_epoch()

    def take_readings(self) -> MetricValues:
        for gauges in self._client.take_gauges():
            self.offload.on_store_gauges(gauges)
        self.offload.record_gauges()
        return self.offload.metrics.take()

    def take_events(self) -> list[Any]:
        return self.events.take_events() if self.events else []

    def close(self) -> None:
        self._client.close()
        if self.events:
            self.events.close()

    def _time_prefills(self, scheduler_output: Any) -> None:
        new_requests = [self._requests[new.req_id].request for new in scheduler_output.scheduled_new_reqs]
        if not new_requests and not self._prefill_timer.is_timing:
            return
        token_counts = scheduler_output.num_scheduled_tokens.values()
        num_prompt_tokens = sum(count for count in token_counts if count > self._max_decode_tokens)
        self._prefill_timer.on_step(new_requests, num_prompt_tokens, is_loading=self.offload.has_load_job)

    def _seconds_to_hide_load(self, num_new_tokens: int) -> float:
        config = self._vllm_config.scheduler_config
        # So few tokens may count as a decode, whose full CUDA graph waits for all layers before it begins.
        if num_new_tokens <= self._max_decode_tokens:
            return 0.0
        # With more requests than a batch holds, this one may find it full. A step of decodes would wait for its load.
        if len(self._requests) > (config.max_num_active_seqs or config.max_num_seqs):
            return 0.0
        first_step_tokens = min(num_new_tokens, config.max_num_batched_tokens)
        return self._prefill_timer.first_step_seconds(first_step_tokens)

    def _schedule_saves(self, num_scheduled_tokens: Mapping[str, int], state_offloads: Mapping[str, Any]) -> None:
        if state_offloads:
            # A state may be offered for a request that this step does not compute.
            offered = {request_id: 0 for request_id in state_offloads if request_id in self._requests}
            num_scheduled_tokens = {**offered, **num_scheduled_tokens}
        for request_id, num_tokens in num_scheduled_tokens.items():
            tracked = self._requests[request_id]
            request = tracked.request
            end_token = request.num_computed_tokens + num_tokens
            # This loop runs for every request at every step, and for most of them ends here.
            if end_token < tracked.next_step_tokens and request_id not in state_offloads:
                continue
            if request.status != RequestStatus.RUNNING:
                continue
            self._note_adapter_files(tracked)
            tracked.next_step_tokens = self.offload.on_step(
                request_id,
                request.num_computed_tokens,
                tracked.final_tokens(end_token),
                partial(self._block_tables.of_request, request_id),
                self._block_tables.offered_states(request, state_offloads.get(request_id, ())),
            )

    def _read_weights_version(self) -> tuple[str, int] | None:
        self.check_weights(of_all_ranks=True)
        return self.weights.version if self.weights.is_cacheable else None

    def _start_epoch(self) -> None:
        """Change every key, to those of the present weights and resets."""
        epoch = self.weights.epoch
        shown_epoch = f"weights #{digest(epoch)}"
        if self._num_resets:
            # Data-parallel ranks are reset together, so counting keeps them on the same keys.
            epoch = f"{self._run} {self._num_resets} {epoch}"
            shown_epoch = private_epoch(self._run)
        self.offload.reset(epoch)
        fields = {"epoch": shown_epoch} if epoch else {}
        self._client.introduce(EngineIdentity(ENGINE, self._run, fields), role="scheduler")
        if self.events:
            self.events.announcer.forget_all()

    def _note_prefix_cache_reset(self) -> None:
        self.weights.note_prefix_cache_reset()
        self.offload.on_prefix_cache_reset()
        if self.events:
            self.events.announcer.on_router_reset()
        adapters_in_use = [tracked.keys.adapter for tracked in self._requests.values() if tracked.keys.adapter]
        self.adapters.note_prefix_cache_reset(adapters_in_use)

    def _note_adapter_files(self, tracked: VllmRequest) -> None:
        adapter = tracked.keys.adapter
        if adapter and adapter.loaded and tracked.max_save_tokens:
            self._adapter_files.add((adapter.loaded.lora_path, adapter.loaded.files.listing))

    def _uses_encoder_outputs(self, num_scheduled_tokens: Mapping[str, int]) -> bool:
        if not self._vllm_config.model_config.multimodal_config:
            return False
        return any(self._requests[request_id].keys.has_media for request_id in num_scheduled_tokens)

    def _is_prefilled_elsewhere(self, request: Any) -> bool:
        """A MultiConnector waits for every child's lookup, even when an earlier child already has all the KV."""
        params = request.kv_transfer_params
        return bool(self._other_connectors) and isinstance(params, dict) and bool(params.get("do_remote_prefill"))

    def _poll_store(self) -> None:
        self._store_polled_at = time.monotonic()
        # The end of each job comes here too, and once a second is enough for the counters.
        if self._store_polled_at > self._counters_reported_at + STORE_POLL_SECONDS:
            self._counters_reported_at = self._store_polled_at
            self._report_counters()
        self._client.request_gauges()

    def _report_counters(self) -> None:
        # What was missed for want of a store is kept for the next one.
        if self._client.is_up:
            self._client.report_counters(self.offload.metrics.take_unreported())
