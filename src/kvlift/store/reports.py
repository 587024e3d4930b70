"""What a store holds and has moved, as gauges."""

from collections import Counter, defaultdict

from kvlift.core.places import PAGE
from kvlift.core.status import StoreContents
from kvlift.store.tiering import TieringManager


def report(levels: TieringManager) -> dict[str, int]:
    gauges, promotion = levels.index.report(), levels.promotion
    for name, cascade in levels.cascades.items():
        own = Counter[str]()
        for guard in cascade.guards:
            own.update(guard.tier.report(), errors=guard.errors)
        moved = {
            "read_bytes": promotion.read_bytes[name],
            "written_bytes": cascade.written_bytes,
            "skipped_chunks": cascade.skipped_chunks,
            "damaged_chunks": promotion.damaged_chunks[name],
        }
        gauges |= {f"{name}_{metric}": value for metric, value in (moved | own).items()}
    return gauges | ({"prefetching_bytes": PAGE * promotion.reading_pages} if levels.layered else {})


def survey(levels: TieringManager) -> StoreContents:
    models: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    names = levels.names.models
    for tier, tally in levels.tallies():
        for space, chunks in tally.chunks.items():
            own = models[names.get(space, "")]
            before = own.get(tier, (0, 0))
            own[tier] = before[0] + chunks, before[1] + PAGE * tally.pages[space]
    problems = levels.problems + [line for own in levels.guards for line in own.pauses]
    return StoreContents(report(levels), models, problems, levels.unerased)
