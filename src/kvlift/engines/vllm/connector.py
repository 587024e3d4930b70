"""The class that vLLM loads. It makes one in the scheduler and one in each worker, and this routes their hooks."""

import logging
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvlift.engines.releases import VLLM
from kvlift.engines.vllm import launch, multi, plugin
from kvlift.engines.vllm.attachment import settings_of
from kvlift.engines.vllm.checks import refuse_unservable
from kvlift.engines.vllm.groups import lanes_of
from kvlift.engines.vllm.messages import Handshake, Reports, Step
from kvlift.engines.vllm.scheduler import Scheduler
from kvlift.engines.vllm.stats import Prometheus, Stats
from kvlift.engines.vllm.worker import Worker

_SOURCES = {"host": CacheHitSource.HOST, "disk": CacheHitSource.DISK, "cluster": CacheHitSource.EXTERNAL_UNSPECIFIED}

log = logging.getLogger("kvlift")


class KVLiftConnector(KVConnectorBase_V1, SupportsHMA):
    # A save that is lost is only a later miss.
    requires_kv_delivery = False
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        # So that our lines have vLLM's level, format and destination.
        log.parent = logging.getLogger("vllm")
        plugin.require_hooks()
        refuse_unservable(vllm_config)
        self._settings = settings_of(vllm_config)
        self._lanes = lanes_of(vllm_config, kv_cache_config, self._settings.chunk_tokens)
        self._worker = Worker(vllm_config, kv_cache_config, self._lanes, self._settings)
        self.kvlift_scheduler: Scheduler | None = None
        """Set by the handshake. The wrappers in `patches` find it by this name."""
        if role == KVConnectorRole.WORKER and vllm_config.parallel_config.rank == 0:
            _warn_of_doubts(vllm_config)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: Any = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Prometheus:
        return Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        rank = self._worker.rank
        readings = self.kvlift_scheduler.take_readings() if self.kvlift_scheduler else rank and rank.metrics.take()
        return Stats(readings) if readings else None

    def shutdown(self) -> None:
        if self.kvlift_scheduler:
            self.kvlift_scheduler.close()
        rank, self._worker.rank = self._worker.rank, None
        if rank:
            rank.close()

    # In a worker, in the order of their calls. Warm-up steps come before the handshake, and so before there is a rank.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.caches = kv_caches

    def get_handshake_metadata(self) -> Handshake:
        return self._worker.handshake()

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_jobs()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Jobs take all layers at once, which is what lets them work under full CUDA graphs."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """See `wait_for_layer_load`."""

    def wait_for_save(self) -> None:
        """A step's KV is saved by a job of a later step."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        arrived, failed = self._worker.progress()
        # A failed request starts over, which is the only way to fail that hybrid models survive.
        return KVConnectorTransferResults(finished_recving=arrived, failed_recving=failed)

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports()

    def unregister_kv_caches(self) -> None:
        # The KV's addresses are the same after waking, so all that sleep needs is that no copy is under way.
        if self._worker.rank:
            self._worker.rank.drain()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Handshake]) -> None:
        # vLLM repeats the handshake on waking.
        if not self.kvlift_scheduler:
            workers = [metadata[rank] for rank in sorted(metadata)]
            self.kvlift_scheduler = Scheduler(
                self._vllm_config, self._lanes, self._settings, self._kv_cache_manager, workers
            )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return True

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.lookup(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._lanes)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.admit(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        return {_SOURCES[tier]: tokens for tier, tokens in self._scheduler.by_tier(request).items()}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if reports := connector_output.kv_connector_worker_meta:
            self._scheduler.report(reports.ended)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request)
        # The blocks that a save needs are held by reference, so vLLM need not keep the request for them.
        return False, None

    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks()

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    @property
    def _scheduler(self) -> Scheduler:
        assert self.kvlift_scheduler, "vLLM did not pass on the workers' handshake"
        return self.kvlift_scheduler


def _warn_of_doubts(config: Any) -> None:
    if warning := VLLM.untested():
        log.warning(warning)
    # Within a MultiConnector our own config is a child's, and only the parent's policy counts.
    if (get_current_vllm_config_or_none() or config).kv_transfer_config.kv_load_failure_policy != "recompute":
        log.warning(
            'a load that fails will fail its request: add "kv_load_failure_policy": "recompute" to %s', launch.FLAG
        )


multi.prepare()
