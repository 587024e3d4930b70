"""What the linker and the storage backend share: a place in a store, and the metrics."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from kvlift import metrics
from kvlift.config import Settings
from kvlift.core.namespaces import EngineIdentity
from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang.loaded import LoadedModel, is_first_rank
from kvlift.engines.sglang.options import option, this_run
from kvlift.worker.shards import DeviceShard
from kvlift.worker.worker import OffloadWorker, describe_capacity

PREFIX = "sglang:kvlift_"
REPORT_SECONDS, LOG_SECONDS = 0.5, 10.0
LEAST_CHUNK = 16
"""In tokens. Smaller chunks don't pack, and cost more in keys than in copying."""

log = logging.getLogger("kvlift")


class SGLangRuntime:
    """One scheduler's worker, and a thread that passes its readings on to SGLang's log and its /metrics."""

    def __init__(
        self, shards: Sequence[DeviceShard], settings: Settings, copies: Sequence[int], model: LoadedModel
    ) -> None:
        """For each share, `copies` is how many different ones the ranks have."""
        self._model, self._epoch_label = model, model.epoch.label
        # With DP attention, SGLang resolves dp_size to 1.
        ranks = option("tp_size") * option("pp_size") * option("dp_size")
        self.worker = OffloadWorker.for_rank(shards, settings, this_run(), option("model_path"), self._origin(), ranks)
        # The store's own figures are the same for all ranks.
        self._is_first = is_first_rank()
        try:
            if self._is_first:
                self._announce(shards, copies)
        except BaseException:
            self.worker.close()
            raise
        # SGLang's processes share their metrics through files, so no registry needs to know of these.
        kinds = {"counter": Counter, "gauge": Gauge, "histogram": Histogram}
        classes = {kind: partial(own, registry=None) for kind, own in kinds.items()}
        self._exporter = metrics.Exporter(PREFIX, classes, ["model_name"]) if option("enable_metrics") else None
        self._label = option("served_model_name")
        self._closed = threading.Event()
        self._reporter = threading.Thread(target=self._report, name="kvlift-metrics", daemon=True)
        self._reporter.start()

    def close(self) -> None:
        self._closed.set()
        self._reporter.join()
        self.worker.close()

    def _origin(self) -> EngineIdentity:
        epoch = {"epoch": self._epoch_label} if self._epoch_label else {}
        return EngineIdentity(
            "SGLang", this_run(), self._model.name.parts | epoch, aliases=[option("served_model_name")]
        )

    def _announce(self, shards: Sequence[DeviceShard], copies: Sequence[int]) -> None:
        if warning := SGLANG.untested():
            log.warning("%s", warning)
        if self.worker.store_capacity:
            # A state is saved once a prompt, so it has no size in tokens.
            rooms = [own.max_chunk_bytes * n for own, n in zip(shards, copies, strict=True) if not own.group.state]
            tokens = shards[0].format.tokens
            what = describe_capacity(
                self.worker.store_capacity,
                sum(rooms) or sum(shard.max_chunk_bytes for shard in shards),
                tokens,
                self.worker.packs,
            )
            advice = f" Chunks of {tokens} tokens are slow and stay raw: use --page-size {LEAST_CHUNK} or more."
            log.info("kvlift: %s. That is for the whole host.%s", what, advice * (tokens < LEAST_CHUNK))

    def _report(self) -> None:
        unlogged: metrics.Readings = {}
        logged = time.monotonic()
        while not self._closed.wait(REPORT_SECONDS):
            if (label := self._model.epoch.label) != self._epoch_label:
                self._epoch_label = label
                self.worker.set_identity(self._origin())
            if self._is_first:
                self.worker.metrics.follow(self.worker.store_gauges())
            readings = self.worker.metrics.take()
            if self._exporter:
                self._exporter.observe(readings, self._label)
            metrics.merge(unlogged, readings)
            if unlogged and time.monotonic() > logged + LOG_SECONDS:
                log.info("kvlift: %s", ", ".join(f"{key}={value}" for key, value in metrics.summary(unlogged).items()))
                unlogged, logged = {}, time.monotonic()
