"""The use and the hits of a store's largest tenants, for `kvlift stats` and `top`."""

from collections import Counter
from collections.abc import Sequence

from kvlift.core.places import PAGE
from kvlift.core.status import TenantStatus
from kvlift.core.tenants import short_id
from kvlift.eviction import TenantShares
from kvlift.store.entries import StoreLease, chunk_of
from kvlift.store.index import HostIndex
from kvlift.tiers.tier import LocalTier

MAX_SHOWN = 10
MAX_COUNTED = 4096
"""Each time that so many more tenants have had hits, the counts of all but the largest are dropped."""


class TenantStats:
    def __init__(self, index: HostIndex, local_tiers: Sequence[LocalTier]) -> None:
        self._index = index
        self._local_tiers = local_tiers
        self._hit_chunks: Counter[bytes] = Counter()
        self._max_counted = MAX_COUNTED

    def count_load(self, lease: StoreLease) -> None:
        num_chunks = min(len(lease.entries), len(lease.keys))
        if not num_chunks:
            return
        self._hit_chunks[chunk_of(lease.entries[0]).tenant] += num_chunks
        if len(self._hit_chunks) > self._max_counted:
            kept_tenants = self._candidates() & self._hit_chunks.keys()
            self._hit_chunks = Counter({tenant: self._hit_chunks[tenant] for tenant in kept_tenants})
            self._max_counted = len(kept_tenants) + MAX_COUNTED

    def largest(self) -> list[TenantStatus]:
        """The largest come first."""
        shares_by_tier = self._shares_by_tier()
        statuses = []
        for tenant in self._candidates():
            bytes_by_tier: Counter[str] = Counter()
            for tier_name, shares in shares_by_tier:
                bytes_by_tier[tier_name] += PAGE * shares.pages.get(tenant, 0)
            statuses.append(TenantStatus(short_id(tenant), dict(bytes_by_tier), self._hit_chunks[tenant]))
        statuses.sort(key=lambda status: (-sum(status.stored_bytes.values()), status.id))
        return statuses[:MAX_SHOWN]

    def _shares_by_tier(self) -> list[tuple[str, TenantShares]]:
        return [("host", self._index.order.shares), *((tier.name, tier.shares) for tier in self._local_tiers)]

    def _candidates(self) -> set[bytes]:
        return {tenant for _, shares in self._shares_by_tier() for tenant in shares.largest}
