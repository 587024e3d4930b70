"""The declared metrics on their way to vLLM's log line and its /metrics."""

from typing import Any, Self

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvlift import metrics

# vLLM lists, and clears between engines in one process, only the metrics that bear its name.
PREFIX = "vllm:kvlift_"


class ConnectorStats(KVConnectorStats):
    data: metrics.Readings

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        # Into a new one: vLLM gives the same readings to its log and to Prometheus.
        merged: metrics.Readings = {}
        for readings in (self.data, other.data):
            metrics.merge(merged, readings)
        self.data = merged
        return self

    def reduce(self) -> dict[str, float]:
        return metrics.summary(self.data)

    def is_empty(self) -> bool:
        return not self.data


class ConnectorPromMetrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, classes: dict[Any, Any], labels: list[str], values: dict[int, list[object]]
    ) -> None:
        super().__init__(config, classes, labels, values)
        self._exporter = metrics.Exporter(
            PREFIX, {"counter": classes[Counter], "gauge": classes[Gauge], "histogram": classes[Histogram]}, labels
        )

    def observe(self, transfer_stats_data: metrics.Readings, engine_idx: int = 0) -> None:
        self._exporter.observe(transfer_stats_data, *self.per_engine_labelvalues[engine_idx])
