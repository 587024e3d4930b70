"""Metrics: their declarations, a recorder that gathers their values, and an exporter for Prometheus."""

from kvlift.metrics.declarations import METRICS, SPARSE, Kind, Metric, reference
from kvlift.metrics.prometheus import Exporter
from kvlift.metrics.recorder import MetricsRecorder, Readings, merge, summary

__all__ = [
    "METRICS",
    "SPARSE",
    "Exporter",
    "Kind",
    "Metric",
    "MetricsRecorder",
    "Readings",
    "merge",
    "reference",
    "summary",
]
