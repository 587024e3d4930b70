"""What a store holds and has moved, as gauges and by model."""

from collections import Counter, defaultdict

from kvlift.core.places import PAGE
from kvlift.core.status import StoreContents
from kvlift.store.hints import HintManager
from kvlift.store.tiering import TieringManager


def store_gauges(tiering: TieringManager, hints: HintManager) -> dict[str, int]:
    gauges = tiering.index.gauges() | hints.gauges()
    prefetcher = tiering.prefetcher
    for tier_name, writer in tiering.writers.items():
        tier_gauges = {
            "read_bytes": prefetcher.read_bytes[tier_name],
            "written_bytes": writer.written_bytes,
            "skipped_chunks": writer.skipped_chunks,
            "damaged_chunks": prefetcher.damaged_chunks[tier_name],
        }
        sums = Counter[str]()
        for executor in writer.executors:
            sums.update(executor.tier.gauges())
            sums["errors"] += executor.num_errors
        # A tier's figure replaces the store's: only the cluster knows which of its writes sent any bytes.
        tier_gauges.update(sums)
        for name, value in tier_gauges.items():
            gauges[f"{tier_name}_{name}"] = value
    if tiering.executors:
        gauges["prefetching_bytes"] = PAGE * prefetcher.reading_pages
    return gauges


def store_contents(tiering: TieringManager, hints: HintManager) -> StoreContents:
    models: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    model_by_space = tiering.names.model_by_space
    for tier_name, tally in tiering.tallies():
        for space in tally.chunks:
            by_tier = models[model_by_space.get(space, "")]
            num_chunks, num_bytes = by_tier.get(tier_name, (0, 0))
            by_tier[tier_name] = (num_chunks + tally.chunks[space], num_bytes + PAGE * tally.pages[space])
    problems = tiering.problems
    for executor in tiering.executors:
        problems += executor.queue_problems
    return StoreContents(
        store_gauges(tiering, hints), models, problems, tiering.eraser.pending(), tiering.eraser.unknown_tenant_chunks
    )
