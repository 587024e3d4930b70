"""Exporting recorded values through an engine's /metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvlift.metrics.declarations import METRICS, declared_metric
from kvlift.metrics.recorder import MetricValues, split_labels


class PrometheusExporter:
    """Makes a Prometheus metric for each one that is declared, and feeds recorded values to them."""

    def __init__(self, prefix: str, classes: Mapping[str, Callable[..., Any]], labels: Sequence[str] = ()) -> None:
        """`classes` has a class for each kind of metric: prometheus_client's, or an engine's stand-in for it.

        `labels` are the engine's label names, which come before those of each metric.
        """
        self._families = {}
        for name, metric in METRICS.items():
            options: dict[str, Any] = {}
            if metric.kind == "gauge":
                options["multiprocess_mode"] = "mostrecent"
            elif metric.kind == "histogram":
                options["buckets"] = metric.buckets
            self._families[name] = classes[metric.kind](
                name=prefix + name, documentation=metric.help, labelnames=[*labels, *metric.labels], **options
            )

    def observe(self, readings: MetricValues, *engine_label_values: object) -> None:
        for name, series in readings.items():
            for joined_labels, value in series.items():
                label_values = split_labels(joined_labels)
                kind = declared_metric(name, label_values).kind
                target = self._families[name]
                if engine_label_values or label_values:
                    target = target.labels(*engine_label_values, *label_values)
                match kind:
                    case "counter":
                        target.inc(value)
                    case "gauge":
                        target.set(value)
                    case "histogram":
                        for sample in value:
                            target.observe(sample)
