"""Hit ratios at several capacities, by several policies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from kvlift.eviction import POLICIES
from kvlift.tools.plan.gpu_pool import GpuPool, gpu_hits
from kvlift.tools.plan.optimum import optimum
from kvlift.tools.plan.replay import replay
from kvlift.tools.plan.trace import Trace

REPLAYS = (*POLICIES, "optimum")

MAX_SWEEP_POINTS = 7
REQUESTS_PER_PROGRESS_CALL = 256


@dataclass
class CapacityResult:
    """The results for one capacity. The fields are keys of the output of `kvlift plan --json`."""

    capacity_blocks: int
    """Without packing."""
    capacity_bytes: int | None
    is_disk: bool = False
    hit_ratios: dict[str, float] = field(default_factory=dict)
    """By policy. They include the hits in the GPU's pool, if there is one."""
    packed_hit_ratios: dict[str, float] = field(default_factory=dict)
    store_hit_ratios: dict[str, float] = field(default_factory=dict)
    """The part of `hit_ratios` that the store serves."""
    packed_store_hit_ratios: dict[str, float] = field(default_factory=dict)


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
    gpu_blocks: int,
    on_progress: Callable[[float], object],
) -> float:
    """Fill in the rows' hit ratios, and their packed ones if there is a `packing_ratio`. Return the GPU's own.

    `on_progress` is called with the fraction of the work that is done.
    """
    gpu_hit_ratio = sum(gpu_hits(trace.requests, gpu_blocks)) / trace.blocks
    # Each case has the two dicts to fill in, the capacity to replay at, and the pool beside it.
    cases = []
    for row in rows:
        gpu = GpuPool(gpu_blocks, is_exclusive=not row.is_disk)
        cases.append((row.hit_ratios, row.store_hit_ratios, row.capacity_blocks, gpu))
        if packing_ratio:
            packed_blocks = int(row.capacity_blocks * packing_ratio)
            cases.append((row.packed_hit_ratios, row.packed_store_hit_ratios, packed_blocks, gpu))
    num_to_replay = len(cases) * len(policies) * len(trace.requests)
    num_replayed = 0
    for hit_ratios, store_hit_ratios, capacity, gpu in cases:
        for policy in policies:
            total_hit_blocks = 0
            for hit_blocks in _hits(trace, policy, capacity, gpu):
                total_hit_blocks += hit_blocks
                num_replayed += 1
                if num_replayed % REQUESTS_PER_PROGRESS_CALL == 0:
                    on_progress(num_replayed / num_to_replay)
            hit_ratios[policy] = total_hit_blocks / trace.blocks
            store_hit_ratios[policy] = hit_ratios[policy] - gpu_hit_ratio
    return gpu_hit_ratio


def _hits(trace: Trace, policy: str, capacity: int, gpu: GpuPool) -> Iterator[int]:
    for eviction in POLICIES:
        if eviction == policy:
            return replay(trace.requests, capacity, eviction, gpu)
    # This bound takes the pool and the store as one cache.
    return optimum(trace.requests, capacity + gpu.num_blocks)
