"""Metrics: their declarations, a recorder that gathers their values, and an exporter for Prometheus."""

from kvlift.metrics.declarations import METRICS, SPARSE_METRICS, Kind, Metric, markdown_table
from kvlift.metrics.prometheus import PrometheusExporter
from kvlift.metrics.recorder import MetricsRecorder, MetricValues, merge, summary

__all__ = [
    "METRICS",
    "SPARSE_METRICS",
    "Kind",
    "Metric",
    "MetricValues",
    "MetricsRecorder",
    "PrometheusExporter",
    "markdown_table",
    "merge",
    "summary",
]
