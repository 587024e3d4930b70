"""Every metric, declared once. Recording, merging, the log line, Prometheus and the manual all follow from that."""

import threading
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Kind = Literal["counter", "gauge", "histogram"]
Readings = dict[str, dict[str, Any]]
"""By name, then by label values joined with commas: a number, or a histogram's samples. Plain msgpack."""

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)


class Metric(NamedTuple):
    kind: Kind
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


METRICS: Mapping[str, Metric] = {
    "loaded_tokens": Metric("counter", "Prompt tokens restored, by the tier that served them.", ("tier",)),
    "engine_tokens": Metric("counter", "Prompt tokens that the engine's own cache, or another connector, had."),
    "missed_tokens": Metric("counter", "Prompt tokens that were computed, by the reason.", ("reason",)),
    "resumed_tokens": Metric("counter", "Tokens restored for requests that had been preempted.", ("tier",)),
    "lookups": Metric("counter", "Questions put to the store."),
    "failed_loads": Metric("counter", "Loads that ended in a recompute."),
    "saved_chunks": Metric("counter", "Chunks written to the store, raw or packed.", ("form",)),
    "dropped_chunks": Metric("counter", "Chunks that were not saved, by the reason.", ("reason",)),
    "moved_bytes": Metric("counter", "KV loaded or saved, at its size on the device.", ("direction",)),
    "transfer_seconds": Metric("histogram", "From a rank's start of a job to its end.", ("direction",), _SECONDS),
    "errors": Metric("counter", "Faults at run time. Each cost a miss or a save."),
    "reconnects": Metric("counter", "Times that a rank got a store again after losing one."),
    "capacity_bytes": Metric("gauge", "The size of the store's host memory."),
    "stored_bytes": Metric("gauge", "The part of it that is in use."),
    "kv_bytes": Metric("gauge", "The size of the stored KV on the device."),
    "chunks": Metric("gauge", "Chunks in host memory."),
    "leases": Metric("gauge", "Jobs that hold chunks in the store."),
    "disk_capacity_bytes": Metric("gauge", "The room for chunks on disk. It is 0 while no folder can be used."),
    "disk_stored_bytes": Metric("gauge", "The part of it that is in use."),
    "disk_chunks": Metric("gauge", "Chunks on disk."),
    "disk_read_bytes": Metric("counter", "Bytes that the store has read from disk."),
    "disk_written_bytes": Metric("counter", "Bytes that the store has written to disk."),
    "disk_skipped_chunks": Metric("counter", "Times that a chunk wasn't written, as the disk was behind or failing."),
    "disk_damaged_chunks": Metric("counter", "Chunks that failed their checksum, and were dropped."),
    "disk_errors": Metric("counter", "Disk operations that failed or missed their deadline."),
    "cluster_up": Metric("gauge", "1 while the store is connected to Mooncake's master."),
    "cluster_memory_chunks": Metric("counter", "Chunks that came from the pool's memory."),
    "cluster_memory_bytes": Metric("counter", "Their size."),
    "cluster_disk_chunks": Metric("counter", "Chunks that came from the pool's SSDs."),
    "cluster_disk_bytes": Metric("counter", "Their size."),
    "cluster_unknown_chunks": Metric("counter", "Chunks that came from the pool, whose master didn't say from where."),
    "cluster_unknown_bytes": Metric("counter", "Their size."),
    "cluster_failed_chunks": Metric("counter", "Chunks that the pool was asked for, and didn't deliver."),
    "cluster_failed_bytes": Metric("counter", "Their size."),
    "cluster_read_bytes": Metric("counter", "Bytes from the pool that passed their checksum."),
    "cluster_written_bytes": Metric("counter", "Bytes sent to the pool."),
    "cluster_skipped_chunks": Metric(
        "counter", "Times that a chunk wasn't sent, as the pool was behind, full or down."
    ),
    "cluster_damaged_chunks": Metric(
        "counter", "Chunks that were wrong or unreadable, and were removed from the pool."
    ),
    "cluster_erased_chunks": Metric("counter", "Chunks that `kvlift clear` removed from the pool."),
    "cluster_clears": Metric("counter", "Times that it has done so."),
    "cluster_errors": Metric("counter", "Calls to the pool that failed or missed their deadline."),
    "cluster_restarts": Metric("counter", "Times that a process of Mooncake's client was started again."),
    "prefetching_bytes": Metric("gauge", "Chunks on their way from a lower tier to host memory."),
    "open_requests": Metric("gauge", "Requests that have not finished, or whose transfers have not."),
    "held_blocks": Metric("gauge", "Device blocks kept from reuse for a transfer."),
}

SPARSE: Mapping[str, Metric] = {
    "sparse_resident_hits": Metric("counter", "Positions that resolved to a resident page."),
    "sparse_hot_hits": Metric("counter", "Positions found in a hot buffer, or fetched for another query of the call."),
    "sparse_misses": Metric("counter", "Positions fetched from the host. Layers that share an index count once."),
    "sparse_fetched_bytes": Metric("counter", "The size of those rows, in all layers."),
    "sparse_mirrored_bytes": Metric("counter", "Bytes of sealed pages that this rank has sent to the host."),
    "sparse_spilled_pages": Metric("counter", "Resident pages that a running request has given up."),
    "sparse_requests": Metric("gauge", "Open requests."),
    "sparse_host_capacity_bytes": Metric("gauge", "The size of the host pool."),
    "sparse_host_bytes": Metric("gauge", "The part of it that is set aside for open requests."),
    "sparse_device_capacity_bytes": Metric("gauge", "The size of all resident pages and hot buffers."),
    "sparse_resident_bytes": Metric("gauge", "The resident pages that open requests hold."),
}
"""Of a `SparseKV`. No engine's adapter has one, so none exports these."""


_FOR_THE_STORE = frozenset(
    {"loaded_tokens", "engine_tokens", "missed_tokens", "dropped_chunks", "moved_bytes", "transfer_seconds", "errors"}
)
"""What only a client knows, and tells its store for `kvlift top`."""


class MetricsRecorder:
    """Gathers readings from any thread."""

    def __init__(self, keeps_samples: bool = True) -> None:
        """Where nobody calls `take`, a histogram's samples must not be kept, or they would pile up."""
        self._keeps_samples = keeps_samples
        self._lock = threading.Lock()
        self._readings: Readings = {}
        self._totals: dict[str, int] = {}
        self._gauges: dict[tuple[str, ...], float] = {}
        self._news: dict[tuple[str, ...], float] = {}

    def record(self, name: str, value: float, *labels: str) -> None:
        """Add to a counter, set a gauge or give a histogram a sample. What changes nothing is left out."""
        kind = _declared(name, labels).kind
        with self._lock:
            if kind == "gauge":
                if self._gauges.get((name, *labels)) == value:
                    return
                self._gauges[name, *labels] = value
            if value or kind != "counter":
                if self._keeps_samples or kind != "histogram":
                    merge(self._readings, {name: {",".join(labels): [value] if kind == "histogram" else value}})
                if name in _FOR_THE_STORE:
                    self._note(name, value, labels)

    def take_unreported(self) -> dict[str, float]:
        """What the store has not been told, by name and label: "missed_tokens absent". Times are summed."""
        with self._lock:
            news, self._news = self._news, {}
        # An engine's numbers may be of any type, and the store hangs up on a count that makes no sense.
        return {" ".join(key): float(value) for key, value in news.items() if value > 0}

    def follow(self, report: Mapping[str, int]) -> None:
        """Record a store's report, in which counters are totals since it started."""
        for name, value in report.items():
            if name in METRICS:
                before, self._totals[name] = self._totals.get(name, 0), value
                self.record(name, value - before if METRICS[name].kind == "counter" and value >= before else value)

    def take(self) -> Readings:
        with self._lock:
            taken, self._readings = self._readings, {}
        return taken

    def total(self, name: str, *labels: str) -> int:
        """What a counter has gained since the last `take`. Without labels, under all of them."""
        with self._lock:
            found = self._readings.get(name, {})
            return int(found.get(",".join(labels), 0) if labels else sum(found.values()))

    def _note(self, name: str, value: float, labels: tuple[str, ...]) -> None:
        key = name, *labels
        self._news[key] = self._news.get(key, 0) + value
        if name == "transfer_seconds":
            self._note("transfers", 1, labels)


def merge(into: Readings, later: Readings) -> None:
    """Counters add up, samples are joined, and a gauge takes the later value."""
    for name, series in later.items():
        own = into.setdefault(name, {})
        for labels, value in series.items():
            match _declared(name, _split(labels)).kind:
                case "counter":
                    own[labels] = own.get(labels, 0) + value
                case "histogram":
                    own.setdefault(labels, []).extend(value)
                case "gauge":
                    own[labels] = value


def summary(readings: Readings) -> dict[str, float]:
    """For a log line, in the order of the declarations. A histogram shows its mean."""
    return {
        f"{name}[{labels}]" if labels else name: round(sum(value) / len(value), 4) if metric.buckets else value
        for name, metric in METRICS.items()
        for labels, value in sorted(readings.get(name, {}).items())
    }


class Exporter:
    """Feeds readings to Prometheus. `classes` are prometheus_client's, or an engine's stand-ins for them."""

    def __init__(
        self,
        prefix: str,
        classes: Mapping[str, Callable[..., Any]],
        labels: Sequence[str] = (),
        names: Container[str] = METRICS,
    ) -> None:
        self._families = {}
        for name in filter(names.__contains__, METRICS):
            kind, help, own_labels, buckets = METRICS[name]
            options: dict[Kind, Any] = {"gauge": {"multiprocess_mode": "mostrecent"}, "histogram": {"buckets": buckets}}
            self._families[name] = classes[kind](
                name=prefix + name, documentation=help, labelnames=[*labels, *own_labels], **options.get(kind, {})
            )

    def observe(self, readings: Readings, *label_values: object) -> None:
        for name, series in readings.items():
            for labels, value in series.items():
                kind, values = _declared(name, _split(labels)).kind, [*label_values, *_split(labels)]
                child = self._families[name].labels(*values) if values else self._families[name]
                for number in value if kind == "histogram" else [value]:
                    getattr(child, {"counter": "inc", "gauge": "set", "histogram": "observe"}[kind])(number)


def reference(declared: Mapping[str, Metric] = METRICS) -> str:
    """A table in `docs/metrics.md`."""
    rows = [
        f"| `{name}` | {kind} | {', '.join(f'`{label}`' for label in labels)} | {help} |"
        for name, (kind, help, labels, _) in declared.items()
    ]
    return "\n".join(["| metric | type | labels | meaning |", "|---|---|---|---|", *rows])


def _split(labels: str) -> list[str]:
    return labels.split(",") if labels else []


def _declared(name: str, labels: Sequence[str]) -> Metric:
    if name not in METRICS:
        raise KeyError(f"the metric {name!r} is not declared")
    if len(labels) != len(METRICS[name].labels):
        raise ValueError(f"the metric {name!r} has the labels {METRICS[name].labels}, but got {tuple(labels)}")
    return METRICS[name]
