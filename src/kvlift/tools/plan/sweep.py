"""Hit ratios at several capacities, by several policies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvlift.eviction import POLICIES
from kvlift.tools.plan.optimum import optimum
from kvlift.tools.plan.replay import replay
from kvlift.tools.plan.trace import Trace

REPLAYS: dict[str, Callable[[Sequence[Sequence[bytes]], int], Iterator[int]]] = {
    **{name: partial(replay, eviction=name) for name in POLICIES},
    "optimum": optimum,
}
POINTS = 7


@dataclass
class Row:
    capacity_blocks: int
    """Without packing."""
    capacity_bytes: int | None
    hit_ratios: dict[str, float] = field(default_factory=dict)
    """By policy."""
    packed_hit_ratios: dict[str, float] = field(default_factory=dict)


def doublings(trace: Trace, block_bytes: int | None) -> list[Row]:
    """Powers of two, in bytes if a block's are known, up to the last that has no room for the whole trace."""
    unit = block_bytes or 1
    most = max(1, trace.unique_blocks * unit - 1).bit_length()
    sizes = [1 << power for power in range(max(0, most - POINTS), most) if 1 << power >= unit] or [unit]
    return [Row(size // unit, block_bytes and size) for size in sizes]


def measure(
    trace: Trace,
    rows: Sequence[Row],
    policies: Sequence[str],
    packing: float | None,
    on_progress: Callable[[float], object],
) -> None:
    """Fill in the rows, also for chunks that pack by so much. Progress is given as a fraction."""
    runs = [(row.hit_ratios, row.capacity_blocks) for row in rows]
    runs += [(row.packed_hit_ratios, int(row.capacity_blocks * packing)) for row in rows] if packing else []
    done, total = 0, len(runs) * len(policies) * len(trace.requests)
    for ratios, capacity in runs:
        for policy in policies:
            hits = 0
            for hit in REPLAYS[policy](trace.requests, capacity):
                hits, done = hits + hit, done + 1
                if not done % 256:
                    on_progress(done / total)
            ratios[policy] = hits / trace.blocks
