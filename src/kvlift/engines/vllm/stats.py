"""Passing kvlift's metrics on to vLLM's log line and to its /metrics."""

from typing import Any, Self

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvlift import metrics

# vLLM lists, and clears between engines in one process, only the metrics that bear its name.
PREFIX = "vllm:kvlift_"


class ConnectorStats(KVConnectorStats):
    data: metrics.MetricValues

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        # The sum is a new dict, because vLLM gives the same readings to its log and to Prometheus.
        merged: metrics.MetricValues = {}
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
        self,
        vllm_config: Any,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        metric_classes = {
            "counter": metric_types[Counter],
            "gauge": metric_types[Gauge],
            "histogram": metric_types[Histogram],
        }
        self._exporter = metrics.PrometheusExporter(PREFIX, metric_classes, labelnames)

    def observe(self, transfer_stats_data: metrics.MetricValues, engine_idx: int = 0) -> None:
        self._exporter.observe(transfer_stats_data, *self.per_engine_labelvalues[engine_idx])
