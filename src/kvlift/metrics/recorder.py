"""Gathering the values of metrics, and merging those of several processes."""

import threading
from collections.abc import Mapping
from typing import Any

from kvlift.metrics.declarations import METRICS, declared_metric

MetricValues = dict[str, dict[str, Any]]
"""By a metric's name, then by its label values joined with commas: a number, or a histogram's list of samples.

It is plain msgpack, so that it can be sent between an engine's processes.
"""

_REPORTED_TO_STORE = frozenset(
    {"loaded_tokens", "engine_tokens", "missed_tokens", "dropped_chunks", "moved_bytes", "transfer_seconds", "errors"}
)
"""What only a client knows, and tells its store for `kvlift top`."""

_SeriesKey = tuple[str, ...]
"""A metric's name, followed by its label values."""


class MetricsRecorder:
    """Safe to use from several threads."""

    def __init__(self, keeps_samples: bool = True) -> None:
        """Where nobody calls `take`, a histogram's samples must not be kept, or they would pile up."""
        self._keeps_samples = keeps_samples
        self._lock = threading.Lock()
        self._untaken: MetricValues = {}
        self._unreported: dict[_SeriesKey, float] = {}
        self._last_gauges: dict[_SeriesKey, float] = {}
        self._last_store_report: dict[str, int] = {}

    def record(self, name: str, value: float, *labels: str) -> None:
        """Add to a counter, set a gauge or give a histogram a sample. A value that changes nothing is left out."""
        kind = declared_metric(name, labels).kind
        if kind == "counter" and not value:
            return
        key = (name, *labels)
        with self._lock:
            if kind == "gauge":
                if self._last_gauges.get(key) == value:
                    return
                self._last_gauges[key] = value
            if kind != "histogram":
                _merge_value(self._untaken.setdefault(name, {}), kind, ",".join(labels), value)
            elif self._keeps_samples:
                _merge_value(self._untaken.setdefault(name, {}), kind, ",".join(labels), [value])
            if name in _REPORTED_TO_STORE:
                self._add_unreported(key, value)
            if name == "transfer_seconds":
                # The store gets no samples, so it needs their number for a mean.
                self._add_unreported(("transfers", *labels), 1)

    def record_store_report(self, report: Mapping[str, int]) -> None:
        """Record a store's report, in which counters are totals since that store started."""
        for name, value in report.items():
            if name not in METRICS:
                continue
            previous = self._last_store_report.get(name, 0)
            self._last_store_report[name] = value
            # A counter that has fallen belongs to a new store, so all of it is new.
            if METRICS[name].kind == "counter" and value >= previous:
                self.record(name, value - previous)
            else:
                self.record(name, value)

    def take(self) -> MetricValues:
        """Return all that has been recorded since the last call."""
        with self._lock:
            taken = self._untaken
            self._untaken = {}
        return taken

    def take_unreported(self) -> dict[str, float]:
        """Return the sums that the store has not been told, by name and label, as in "missed_tokens absent"."""
        with self._lock:
            unreported = self._unreported
            self._unreported = {}
        # An engine's numbers may be of any type, and the store hangs up on a count that makes no sense.
        return {" ".join(key): float(value) for key, value in unreported.items() if value > 0}

    def total(self, name: str, *labels: str) -> int:
        """What a counter has gained since the last `take`. Without labels, the sum over all its labels."""
        with self._lock:
            series = self._untaken.get(name, {})
            if labels:
                return int(series.get(",".join(labels), 0))
            return int(sum(series.values()))

    def _add_unreported(self, key: _SeriesKey, value: float) -> None:
        self._unreported[key] = self._unreported.get(key, 0) + value


def merge(into: MetricValues, later: MetricValues) -> None:
    """Add `later` to `into`. Counters add up, samples are joined, and a gauge takes the later value."""
    for name, later_series in later.items():
        series = into.setdefault(name, {})
        for labels, value in later_series.items():
            _merge_value(series, declared_metric(name, split_labels(labels)).kind, labels, value)


def _merge_value(series: dict[str, Any], kind: str, labels: str, value: Any) -> None:
    match kind:
        case "counter":
            series[labels] = series.get(labels, 0) + value
        case "histogram":
            series.setdefault(labels, []).extend(value)
        case "gauge":
            series[labels] = value


def summary(readings: MetricValues) -> dict[str, float]:
    """The figures for a log line, in the order of the declarations. A histogram shows its mean."""
    figures = {}
    for name, metric in METRICS.items():
        for labels, value in sorted(readings.get(name, {}).items()):
            key = f"{name}[{labels}]" if labels else name
            if metric.kind == "histogram":
                figures[key] = round(sum(value) / len(value), 4)
            else:
                figures[key] = value
    return figures


def split_labels(joined: str) -> list[str]:
    """The label values in a key of `MetricValues`."""
    return joined.split(",") if joined else []
