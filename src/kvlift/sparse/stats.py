"""What a `SparseKV` has done, and what it holds."""

from dataclasses import dataclass

from kvlift.sparse.core import SparseCore


@dataclass(frozen=True, kw_only=True)
class SparseStats:
    """Each field is the declared metric `sparse_<field>`."""

    resident_hits: int
    hot_hits: int
    misses: int
    fetched_bytes: int
    mirrored_bytes: int
    spilled_pages: int
    requests: int
    host_bytes: int
    host_capacity_bytes: int
    resident_bytes: int
    device_capacity_bytes: int


def collect_stats(core: SparseCore) -> SparseStats:
    shape = core.shape
    allocator = core.allocator
    resident_hits, hot_hits, misses, fetched_rows = core.tables.totals.tolist()
    mirrored_pages = allocator.num_mirrored_pages if core.pool.is_writer else 0
    return SparseStats(
        resident_hits=resident_hits,
        hot_hits=hot_hits,
        misses=misses,
        fetched_bytes=fetched_rows * shape.row_bytes,
        mirrored_bytes=mirrored_pages * shape.page_bytes,
        spilled_pages=allocator.num_spilled_pages,
        requests=len(allocator.requests),
        host_bytes=allocator.num_used_host_pages * shape.page_bytes,
        host_capacity_bytes=shape.host_pages * shape.page_bytes,
        resident_bytes=allocator.num_used_resident_pages * shape.page_bytes,
        device_capacity_bytes=core.rows.nbytes,
    )
