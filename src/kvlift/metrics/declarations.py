"""Every metric, declared once. Recording, merging, the log line, Prometheus and the manual all follow from this."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Kind = Literal["counter", "gauge", "histogram"]

_SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)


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
    "failed_optimistic_loads": Metric("counter", "Loads that began before all hosts had answered, and failed."),
    "saved_chunks": Metric("counter", "Chunks written to the store, raw or packed.", ("form",)),
    "dropped_chunks": Metric("counter", "Chunks that were not saved, by the reason.", ("reason",)),
    "moved_bytes": Metric("counter", "KV loaded or saved, at its size on the device.", ("direction",)),
    "transfer_seconds": Metric(
        "histogram", "From a rank's start of a job to its end.", ("direction",), _SECONDS_BUCKETS
    ),
    "hints": Metric("counter", "Actions in requests' hints, accepted or ignored.", ("action", "outcome")),
    "errors": Metric("counter", "Faults at run time. Each cost a miss or a save."),
    "reconnects": Metric("counter", "Times that a rank got a store again after losing one."),
    "capacity_bytes": Metric("gauge", "The size of the store's host memory."),
    "stored_bytes": Metric("gauge", "The part of it that is in use."),
    "kv_bytes": Metric("gauge", "The size of the stored KV on the device."),
    "chunks": Metric("gauge", "Chunks in host memory."),
    "leases": Metric("gauge", "Jobs that hold chunks in the store."),
    "retained_bytes": Metric("gauge", "The part of host memory that hints keep from eviction."),
    "retain_refused_chunks": Metric("counter", "Chunks that were not retained, as the room for that was used up."),
    "open_prefetches": Metric("gauge", "Prefixes that hints have asked for, and that are still to come up to RAM."),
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
    "object_up": Metric("gauge", "1 while the object tier can be used."),
    "object_capacity_bytes": Metric("gauge", "Its quota, over all hosts."),
    "object_stored_bytes": Metric("gauge", "An estimate of what all hosts have in it."),
    "object_keeps_versions": Metric("gauge", "1 if the bucket keeps what is deleted, so that no quota or clear holds."),
    "object_read_bytes": Metric("counter", "Bytes from it that passed their checksum."),
    "object_written_bytes": Metric("counter", "Bytes that this host has sent to it."),
    "object_skipped_chunks": Metric("counter", "Times that a chunk wasn't sent, as the tier was behind or down."),
    "object_skipped_lookups": Metric("counter", "Lookups that left it out, since the engine would compute sooner."),
    "object_damaged_chunks": Metric("counter", "Objects that were wrong or cut short, and were deleted."),
    "object_evicted_chunks": Metric("counter", "Objects that this host has deleted for the quota or `max_age`."),
    "object_erased_chunks": Metric("counter", "Objects that `kvlift clear` has deleted."),
    "object_clears": Metric("counter", "Times that it has done so."),
    "object_errors": Metric("counter", "Calls to it that failed or missed their deadline."),
    "prefetching_bytes": Metric("gauge", "Chunks on their way from a lower tier to host memory."),
    "open_requests": Metric("gauge", "Requests that have not finished, or whose transfers have not."),
    "exclusive_caching": Metric("gauge", "1 while host memory drops what the engine's own KV cache holds."),
    "held_blocks": Metric("gauge", "Device blocks kept from reuse for a transfer."),
}

SPARSE_METRICS: Mapping[str, Metric] = {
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
"""The metrics of a `SparseKV`. No engine's adapter has one, so none exports these."""


def declared_metric(name: str, label_values: Sequence[str]) -> Metric:
    """Look a metric up in `METRICS`, and check that it has as many labels as there are values."""
    if name not in METRICS:
        raise KeyError(f"the metric {name!r} is not declared")
    metric = METRICS[name]
    if len(label_values) != len(metric.labels):
        raise ValueError(f"the metric {name!r} has the labels {metric.labels}, but got {tuple(label_values)}")
    return metric


def markdown_table(declared: Mapping[str, Metric] = METRICS) -> str:
    """These metrics as a Markdown table, as `docs/metrics.md` has it."""
    lines = ["| metric | type | labels | meaning |", "|---|---|---|---|"]
    for name, metric in declared.items():
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        lines.append(f"| `{name}` | {metric.kind} | {labels} | {metric.help} |")
    return "\n".join(lines)
