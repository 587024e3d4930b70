"""What the store does differently for the object tier."""

from collections.abc import Callable, Sequence

from kvlift.core.context import RequestContext
from kvlift.tiers.executor import SharedTierExecutor
from kvlift.tiers.object_store.tier import ObjectTier
from kvlift.tiers.tier import ChunkInfo


class ObjectTierExecutor(SharedTierExecutor):
    """It gives up a load that is much slower than computing, has old objects written again, and learns sizes late."""

    tier: ObjectTier

    def can_read(self, key: bytes, context: RequestContext) -> bool:
        return super().can_read(key, context) and self.tier.is_worth_reading(key, context)

    def inquire(self, keys: Sequence[bytes], context: RequestContext) -> bool:
        return self.tier.is_worth_reading(keys[0], context) and super().inquire(keys, context)

    def unwritten_among(self, keys: set[bytes], describe: Callable[[bytes], ChunkInfo]) -> set[bytes]:
        return self.tier.worth_writing(keys, describe)

    def chunk_as_read(self, key: bytes, expected: ChunkInfo) -> ChunkInfo | None:
        if key not in self.tier.keys:
            return None
        chunk = self.tier.describe(key)
        return expected._replace(num_pages=chunk.num_pages, saved_at=chunk.saved_at)
