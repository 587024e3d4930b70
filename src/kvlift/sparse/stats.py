"""What a `SparseKV` has done, and what it holds."""

from dataclasses import dataclass

from kvlift.sparse.core import Core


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


def stats_of(core: Core) -> SparseStats:
    shape, pages = core.shape, core.pages
    resident_hits, hot_hits, misses, fetched = core.tables.totals.tolist()
    return SparseStats(
        resident_hits=resident_hits,
        hot_hits=hot_hits,
        misses=misses,
        fetched_bytes=fetched * shape.row_bytes,
        mirrored_bytes=pages.mirrored * shape.page_bytes * core.pool.writes,
        spilled_pages=pages.spilled,
        requests=len(pages.tenants),
        host_bytes=pages.host_used * shape.page_bytes,
        host_capacity_bytes=shape.host_pages * shape.page_bytes,
        resident_bytes=pages.resident_used * shape.page_bytes,
        device_capacity_bytes=core.rows.nbytes,
    )
