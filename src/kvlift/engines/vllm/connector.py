"""The class that vLLM loads. vLLM makes one in the scheduler and one in each worker, and this routes their hooks."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvlift.engines.releases import VLLM
from kvlift.engines.vllm import launch, patches, plugin
from kvlift.engines.vllm.checks import refuse_unservable
from kvlift.engines.vllm.engine_config import settings_of
from kvlift.engines.vllm.groups import groups_of
from kvlift.engines.vllm.messages import HandshakeMetadata, StepMetadata, WorkerMetadata
from kvlift.engines.vllm.scheduler import ConnectorScheduler
from kvlift.engines.vllm.stats import ConnectorPromMetrics, ConnectorStats
from kvlift.engines.vllm.worker import ConnectorWorker

_SOURCES = {"host": CacheHitSource.HOST, "disk": CacheHitSource.DISK}
"""vLLM has no name for a tier that hosts share."""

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
        self._groups = groups_of(vllm_config, kv_cache_config, self._settings.chunk_tokens)
        self._worker = ConnectorWorker(vllm_config, kv_cache_config, self._groups, self._settings)
        self.kvlift_scheduler: ConnectorScheduler | None = None
        """Set by the handshake. The wrappers in `patches` find it by this name."""
        # Within a MultiConnector our own config is a child's, and only the parent's policy counts.
        outer_config = get_current_vllm_config_or_none() or vllm_config
        self._recomputes_failed_loads = outer_config.kv_transfer_config.kv_load_failure_policy == "recompute"
        if role == KVConnectorRole.WORKER and vllm_config.parallel_config.rank == 0:
            _log_warnings(self._recomputes_failed_loads)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: Any = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> ConnectorPromMetrics:
        return ConnectorPromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        readings = None
        if self.kvlift_scheduler:
            readings = self.kvlift_scheduler.take_readings()
        elif self._worker.runner:
            readings = self._worker.runner.worker.metrics.take()
        return ConnectorStats(readings) if readings else None

    def shutdown(self) -> None:
        if self.kvlift_scheduler:
            self.kvlift_scheduler.close()
        self._worker.close()

    # In a worker, in the order of their calls.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker.kv_caches = kv_caches

    def get_handshake_metadata(self) -> HandshakeMetadata:
        return replace(self._worker.handshake(), recomputes_failed_loads=self._recomputes_failed_loads)

    def handle_preemptions(self, kv_connector_metadata: StepMetadata) -> None:
        if self._worker.overlap:
            self._worker.overlap.begin_step(kv_connector_metadata.reads)

    def bind_connector_metadata(self, connector_metadata: StepMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.begin_step(connector_metadata)

    def wait_for_layer_load(self, layer_name: str) -> None:
        if self._worker.overlap:
            self._worker.overlap.begin_layer(layer_name)

    def finish_forward(self) -> None:
        if self._worker.overlap:
            self._worker.overlap.end_forward()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_jobs()

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """A save takes all layers at once, in a later step."""

    def wait_for_save(self) -> None:
        """A step's KV is saved by a job of a later step."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.take_finished_loads()
        # A failed request starts over, which is the only way to fail that hybrid models survive.
        return KVConnectorTransferResults(finished_recving=loads.finished, failed_recving=loads.failed)

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.take_metadata()

    def unregister_kv_caches(self) -> None:
        # The KV's addresses are the same after waking, so all that sleep needs is that no copy is under way.
        if self._worker.runner:
            self._worker.runner.drain()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, HandshakeMetadata]) -> None:
        # vLLM repeats the handshake on waking.
        if not self.kvlift_scheduler:
            workers = [metadata[rank] for rank in sorted(metadata)]
            self.kvlift_scheduler = ConnectorScheduler(
                self._vllm_config, self._groups, self._settings, self._kv_cache_manager, workers
            )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add_request(request)

    def may_load_async(self, request: Any) -> bool:
        return True

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.lookup(request, num_computed_tokens)
        is_async_load = bool(num_tokens)
        return num_tokens, is_async_load

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._groups)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.schedule_load(request, blocks, num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        tokens_by_source = Counter[Any]()
        for tier, tokens in self._scheduler.tokens_by_tier(request).items():
            tokens_by_source[_SOURCES.get(tier, CacheHitSource.EXTERNAL_UNSPECIFIED)] += tokens
        return dict(tokens_by_source)

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        return self._scheduler.on_step(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.note_received(connector_output.finished_recving or ())
        metadata = connector_output.kv_connector_worker_meta
        if metadata:
            self._scheduler.on_output(metadata)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish_request(request)
        # The blocks that a save needs are held by reference, so vLLM need not keep the request for them.
        return False, None

    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_pending_work

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks()

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    @property
    def _scheduler(self) -> ConnectorScheduler:
        assert self.kvlift_scheduler, "vLLM did not pass on the workers' handshake"
        return self.kvlift_scheduler


def _log_warnings(recomputes_failed_loads: bool) -> None:
    untested_release = VLLM.untested_warning()
    if untested_release:
        log.warning(untested_release)
    if not recomputes_failed_loads:
        log.warning(
            'a load that fails will fail its request: add "kv_load_failure_policy": "recompute" to %s', launch.FLAG
        )


# A MultiConnector finds its children's stats classes by name alone. vLLM refuses a name that it already has.
with suppress(ValueError):
    KVConnectorFactory.register_connector(launch.CONNECTOR_NAME, launch.CONNECTOR_MODULE, launch.CONNECTOR_NAME)
patches.replace_multi_connector_handshake()
