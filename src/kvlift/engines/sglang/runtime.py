"""What the linker and the storage backend have in common: a worker with its store, and the reporting of metrics."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from kvlift import metrics
from kvlift.config import Settings
from kvlift.core.namespaces import EngineIdentity
from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang.hosts import is_first_rank_on_host, num_ranks_on_host
from kvlift.engines.sglang.loaded_model import SGLangModel
from kvlift.engines.sglang.options import option, this_run
from kvlift.worker.shards import DeviceShard
from kvlift.worker.worker import OffloadWorker, describe_capacity

PREFIX = "sglang:kvlift_"
REPORT_SECONDS = 0.5
LOG_SECONDS = 10.0
MIN_ADVISED_CHUNK_TOKENS = 16
"""Smaller chunks don't pack, and cost more in keys than in copying."""

log = logging.getLogger("kvlift")


class SGLangRuntime:
    """One scheduler's worker, and a thread that passes its readings on to SGLang's log and its /metrics."""

    def __init__(
        self, shards: Sequence[DeviceShard], settings: Settings, num_parts: Sequence[int], model: SGLangModel
    ) -> None:
        """For each shard, `num_parts` says how many different ones the host's ranks have in its place."""
        self._model = model
        self._epoch_label = model.epoch.label
        # With DP attention, SGLang resolves dp_size to 1.
        num_ranks = num_ranks_on_host() * option("dp_size")
        self.worker = OffloadWorker.for_rank(
            shards, settings, this_run(), option("model_path"), self._identity(), num_ranks
        )
        # The store's own figures are the same for all ranks on its host, so only one reports them.
        self._reports_store = is_first_rank_on_host()
        try:
            if self._reports_store:
                self._log_start(shards, num_parts)
        except BaseException:
            self.worker.close()
            raise
        self._exporter = _make_exporter()
        self._served_model_name = option("served_model_name")
        self._closed = threading.Event()
        self._report_thread = threading.Thread(target=self._report_until_closed, name="kvlift-metrics", daemon=True)
        self._report_thread.start()

    def close(self) -> None:
        self._closed.set()
        self._report_thread.join()
        self.worker.close()

    def _identity(self) -> EngineIdentity:
        name_parts = dict(self._model.name.parts)
        if self._epoch_label:
            name_parts["epoch"] = self._epoch_label
        return EngineIdentity("SGLang", this_run(), name_parts, aliases=[option("served_model_name")])

    def _log_start(self, shards: Sequence[DeviceShard], num_parts: Sequence[int]) -> None:
        """Raises `ConfigError` if the store can't hold even one chunk."""
        warning = SGLANG.untested_warning()
        if warning:
            log.warning("%s", warning)
        if not self.worker.store_capacity:
            return
        chunk_tokens = shards[0].format.tokens
        chunk_bytes = _chunk_bytes_of_all_ranks(shards, num_parts)
        capacity = describe_capacity(self.worker.store_capacity, chunk_bytes, chunk_tokens, self.worker.packs)
        advice = ""
        if chunk_tokens < MIN_ADVISED_CHUNK_TOKENS:
            advice = (
                f" Chunks of {chunk_tokens} tokens are slow and stay raw: "
                f"use --page-size {MIN_ADVISED_CHUNK_TOKENS} or more."
            )
        log.info("kvlift: %s. That is for the whole host.%s", capacity, advice)

    def _report_until_closed(self) -> None:
        unlogged_readings: metrics.MetricValues = {}
        last_log_time = time.monotonic()
        while not self._closed.wait(REPORT_SECONDS):
            self._report_new_epoch()
            if self._reports_store:
                self.worker.metrics.record_store_report(self.worker.store_gauges())
            readings = self.worker.metrics.take()
            if self._exporter:
                self._exporter.observe(readings, self._served_model_name)
            metrics.merge(unlogged_readings, readings)
            if unlogged_readings and time.monotonic() > last_log_time + LOG_SECONDS:
                summary = metrics.summary(unlogged_readings)
                log.info("kvlift: %s", ", ".join(f"{name}={value}" for name, value in summary.items()))
                unlogged_readings = {}
                last_log_time = time.monotonic()

    def _report_new_epoch(self) -> None:
        """Tell the store if the epoch has changed, so that `kvlift stats` shows it."""
        epoch_label = self._model.epoch.label
        if epoch_label != self._epoch_label:
            self._epoch_label = epoch_label
            self.worker.set_identity(self._identity())


def _make_exporter() -> metrics.PrometheusExporter | None:
    if not option("enable_metrics"):
        return None
    # SGLang's processes share their metrics through files, so no registry needs to know of these.
    metric_classes: dict[str, Callable[..., object]] = {
        "counter": partial(Counter, registry=None),
        "gauge": partial(Gauge, registry=None),
        "histogram": partial(Histogram, registry=None),
    }
    return metrics.PrometheusExporter(PREFIX, metric_classes, ["model_name"])


def _chunk_bytes_of_all_ranks(shards: Sequence[DeviceShard], num_parts: Sequence[int]) -> int:
    """The room in the store that one chunk of a prefix takes."""
    attention_bytes = 0
    for shard, shard_parts in zip(shards, num_parts, strict=True):
        # A state is saved once a prompt, so it has no size in tokens.
        if not shard.group.state:
            attention_bytes += shard.max_chunk_bytes * shard_parts
    if attention_bytes:
        return attention_bytes
    return sum(shard.max_chunk_bytes for shard in shards)
