"""Hit ratios at several capacities, by several policies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvlift.eviction import POLICIES
from kvlift.tools.plan.optimum import optimum
from kvlift.tools.plan.replay import replay
from kvlift.tools.plan.trace import Trace

Replay = Callable[[Sequence[Sequence[bytes]], int], Iterator[int]]
"""Takes the requests and a capacity, and yields each request's hit. Both are in blocks."""

REPLAYS: dict[str, Replay] = {name: partial(replay, eviction=name) for name in POLICIES}
REPLAYS["optimum"] = optimum

MAX_SWEEP_POINTS = 7
REQUESTS_PER_PROGRESS_CALL = 256


@dataclass
class CapacityResult:
    """The results for one capacity. The fields are keys of the output of `kvlift plan --json`."""

    capacity_blocks: int
    """Without packing."""
    capacity_bytes: int | None
    hit_ratios: dict[str, float] = field(default_factory=dict)
    """By policy."""
    packed_hit_ratios: dict[str, float] = field(default_factory=dict)


def default_capacities(trace: Trace, block_bytes: int | None) -> list[CapacityResult]:
    """Return capacities that are powers of two, up to the last that has no room for the whole trace.

    They are powers of two in bytes if a block's size is known, and otherwise in blocks.
    """
    block_size = block_bytes or 1
    trace_size = trace.unique_blocks * block_size
    end_power = max(1, trace_size - 1).bit_length()
    first_power = max(0, end_power - MAX_SWEEP_POINTS)
    sizes = [1 << power for power in range(first_power, end_power) if 1 << power >= block_size]
    if not sizes:
        sizes = [block_size]
    if not block_bytes:
        return [CapacityResult(num_blocks, capacity_bytes=None) for num_blocks in sizes]
    return [CapacityResult(size // block_bytes, capacity_bytes=size) for size in sizes]


def measure(
    trace: Trace,
    rows: Sequence[CapacityResult],
    policies: Sequence[str],
    packing_ratio: float | None,
    on_progress: Callable[[float], object],
) -> None:
    """Fill in the rows' hit ratios, and their packed ones if there is a `packing_ratio`.

    `on_progress` is called with the fraction of the work that is done.
    """
    # Each case is the dict to fill in, and the capacity to replay at.
    cases = [(row.hit_ratios, row.capacity_blocks) for row in rows]
    if packing_ratio:
        cases += [(row.packed_hit_ratios, int(row.capacity_blocks * packing_ratio)) for row in rows]
    num_to_replay = len(cases) * len(policies) * len(trace.requests)
    num_replayed = 0
    for hit_ratios, capacity in cases:
        for policy in policies:
            total_hit_blocks = 0
            for hit_blocks in REPLAYS[policy](trace.requests, capacity):
                total_hit_blocks += hit_blocks
                num_replayed += 1
                if num_replayed % REQUESTS_PER_PROGRESS_CALL == 0:
                    on_progress(num_replayed / num_to_replay)
            hit_ratios[policy] = total_hit_blocks / trace.blocks
