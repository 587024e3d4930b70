"""Each use of a prefix, put to the eviction policies of host memory and of the disk, and to the trace."""

from collections.abc import Mapping, Sequence
from functools import partial

from kvlift.config import Eviction
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.eviction import POLICIES, PrefixTTLs, num_keys_in_last_chunk
from kvlift.store.index import HostIndex
from kvlift.store.tier_writer import TierWriter
from kvlift.store.trace_recorder import TraceRecorder
from kvlift.tiers.tier import LocalTier

LRU_USES_AFTER_WINDOW = 1024
"""For so many uses after that of a model with windows, eviction is by LRU."""


class _TierPolicy:
    """Tenants that are over their share have a policy of their own.

    Otherwise a flood of prompts that never return would push all others out of the history, and teach the policy that
    nobody's prompts return.
    """

    def __init__(self, eviction: Eviction) -> None:
        self._within_share = POLICIES[eviction]()
        self._over_share = POLICIES[eviction]()
        self._num_uses = 0

    def assign_ttls(self, prefix: Sequence[bytes], capacity_chunks: int, is_over_share: bool) -> PrefixTTLs:
        policy = self._over_share if is_over_share else self._within_share
        self._num_uses += 1
        # The tier's order has one clock.
        return policy.assign_ttls(prefix, capacity_chunks)._replace(now=self._num_uses)


class EvictionManager:
    def __init__(
        self,
        index: HostIndex,
        local_tiers: Sequence[LocalTier],
        writers: Mapping[str, TierWriter],
        eviction: Eviction,
        trace: TraceRecorder | None,
        tenant_share: float = 1.0,
    ) -> None:
        index.set_tenant_share(tenant_share)
        for tier in local_tiers:
            tier.set_tenant_share(tenant_share)
        self._index = index
        self._local_tiers = local_tiers
        self._writers = writers
        self._trace = trace
        write_policies = {writers[tier.name].policy for tier in local_tiers}
        # Writing ahead of eviction needs an order that holds still.
        host_eviction = "lru" if "evicted" in write_policies else eviction
        # A disk that takes only some chunks isn't the cache that a policy takes it for.
        disk_eviction = eviction if write_policies == {"all"} else "lru"
        self._host_policy = _TierPolicy(host_eviction)
        self._disk_policy = _TierPolicy(disk_eviction)
        self._lru_uses_left = 0

    def on_use(self, prefix: Sequence[bytes]) -> None:
        """Call once for each request, with all the keys of its prefix."""
        index = self._index
        if self._trace:
            self._trace.add(prefix, self._kv_bytes_in_host)
        num_chunks = len(index.keys)
        if not num_chunks:
            return
        if _has_windows(prefix):
            self._lru_uses_left = LRU_USES_AFTER_WINDOW
        elif self._lru_uses_left:
            self._lru_uses_left -= 1
        # A policy counts in chunks. The average size of those in host memory turns pages into chunks.
        num_pages = index.tally.pages.total()
        host_chunks = index.capacity_pages * num_chunks // num_pages
        tenant = self._tenant_of(prefix)
        is_over_share = tenant in index.order.shares.over_share
        index.order.apply_ttls(prefix, self._decide(self._host_policy, prefix, host_chunks, is_over_share))
        disk_pages = sum(tier.capacity_pages for tier in self._local_tiers)
        if not disk_pages:
            return
        # The same TTLs for all drives, since a prefix needs them all. They wait for the prefix to be written.
        is_over_share = any(tenant in tier.shares.over_share for tier in self._local_tiers)
        prefix_ttls = self._decide(self._disk_policy, prefix, disk_pages * num_chunks // num_pages, is_over_share)
        for tier in self._local_tiers:
            self._writers[tier.name].after_pending(partial(tier.apply_ttls, prefix, prefix_ttls))

    def _decide(
        self, policy: _TierPolicy, prefix: Sequence[bytes], capacity_chunks: int, is_over_share: bool
    ) -> PrefixTTLs:
        # A hit that ends earlier needs a window that no use names. The policy would keep the rest without it, and
        # count that as a hit, so it can't tell that LRU does better.
        if self._lru_uses_left:
            return policy.assign_ttls((), capacity_chunks, is_over_share)._replace(use_ttls=False)
        return policy.assign_ttls(prefix, capacity_chunks, is_over_share)

    def _tenant_of(self, prefix: Sequence[bytes]) -> bytes:
        stored_key = next(filter(self._index.keys.__contains__, prefix), None)
        if stored_key is None:
            return UNKNOWN_TENANT
        return self._index.describe(stored_key).tenant

    def _kv_bytes_in_host(self, key: bytes) -> int:
        if key not in self._index.keys:
            return 0
        return self._index.describe(key).kv_bytes


def _has_windows(prefix: Sequence[bytes]) -> bool:
    """Whether some groups are named only at the prefix's end, so that its first chunk has fewer keys than its last."""
    keys_in_last_chunk = num_keys_in_last_chunk(prefix)
    reversed_head = prefix[:keys_in_last_chunk][::-1]
    keys_in_first_chunk = num_keys_in_last_chunk(reversed_head)
    return keys_in_first_chunk < keys_in_last_chunk
