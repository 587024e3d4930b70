"""What a cache has done, and what its store holds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A cache's counters, and the figures of its store."""

    # What this cache has done since it was made.
    lookups: int = 0
    loaded_tokens: int = 0
    saved_chunks: int = 0
    raw_chunks: int = 0
    """Of the saved chunks, those stored unpacked."""
    dropped_chunks: int = 0
    """Chunks that a save found no room, or no store, for."""
    errors: int = 0
    """Faults at run time. Each cost a miss or a save."""
    reconnects: int = 0

    # From here on, the store's figures. They are zero while it is down.
    capacity_bytes: int = 0
    chunks: int = 0
    kv_bytes: int = 0
    """The size of the held KV on the device."""
    stored_bytes: int = 0
    """The room that it takes in the store."""
    promised_bytes: int = 0
    """The room of the chunks that are kept from eviction, because a lookup has found them."""
    leases: int = 0
    retained_bytes: int = 0
    retain_refused_chunks: int = 0
    open_prefetches: int = 0

    disk_capacity_bytes: int = 0
    disk_stored_bytes: int = 0
    disk_chunks: int = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0
    disk_skipped_chunks: int = 0
    disk_damaged_chunks: int = 0
    disk_errors: int = 0
    prefetching_bytes: int = 0

    cluster_up: int = 0
    cluster_memory_chunks: int = 0
    cluster_memory_bytes: int = 0
    cluster_disk_chunks: int = 0
    cluster_disk_bytes: int = 0
    cluster_unknown_chunks: int = 0
    cluster_unknown_bytes: int = 0
    cluster_failed_chunks: int = 0
    cluster_failed_bytes: int = 0
    cluster_read_bytes: int = 0
    cluster_written_bytes: int = 0
    cluster_skipped_chunks: int = 0
    cluster_damaged_chunks: int = 0
    cluster_erased_chunks: int = 0
    cluster_clears: int = 0
    cluster_errors: int = 0
    cluster_restarts: int = 0

    object_up: int = 0
    object_capacity_bytes: int = 0
    object_stored_bytes: int = 0
    object_keeps_versions: int = 0
    object_read_bytes: int = 0
    object_written_bytes: int = 0
    object_skipped_chunks: int = 0
    object_skipped_lookups: int = 0
    object_damaged_chunks: int = 0
    object_evicted_chunks: int = 0
    object_erased_chunks: int = 0
    object_clears: int = 0
    object_errors: int = 0
