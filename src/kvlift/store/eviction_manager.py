"""Each use of a prefix, put to the eviction policies of host memory and of the disk, and to the trace."""

from collections.abc import Container, Mapping, Sequence
from functools import partial

from kvlift.config import Eviction
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.eviction import POLICIES, HybridPrefix, PrefixTTLs, WindowPolicy, WindowSpaces
from kvlift.store.index import HostIndex
from kvlift.store.tier_writer import TierWriter
from kvlift.store.trace_recorder import TraceRecorder
from kvlift.tiers.tier import LocalTier


class _TierPolicy:
    """Tenants that are over their share have a policy of their own.

    Otherwise a flood of prompts that never return would push all others out of the history, and teach the policy that
    nobody's prompts return.
    """

    def __init__(self, eviction: Eviction, host_keys: Container[bytes]) -> None:
        self._within_share = POLICIES[eviction]()
        self._over_share = POLICIES[eviction]()
        self._windows_within_share = WindowPolicy(host_keys)
        self._windows_over_share = WindowPolicy(host_keys)
        self._num_uses = 0

    def assign_ttls(
        self, prefix: Sequence[bytes], hybrid: HybridPrefix | None, capacity_chunks: int, is_over_share: bool
    ) -> tuple[Sequence[bytes], PrefixTTLs]:
        """Return the keys that get TTLs, and those. With a `hybrid` prefix, they include windows that no use names."""
        policy = self._over_share if is_over_share else self._within_share
        keys = hybrid.full_keys if hybrid else prefix
        self._num_uses += 1
        # The tier's order has one clock.
        prefix_ttls = policy.assign_ttls(keys, capacity_chunks)._replace(now=self._num_uses)
        if not hybrid or not prefix_ttls.overlap:
            return keys, prefix_ttls
        windows = self._windows_over_share if is_over_share else self._windows_within_share
        return windows.add_windows(hybrid, prefix_ttls, prefix_ttls.overlap)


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
        self._host_policy = _TierPolicy(host_eviction, index.keys)
        self._disk_policy = _TierPolicy(disk_eviction, index.keys)
        self._window_spaces = WindowSpaces()

    def on_use(self, prefix: Sequence[bytes]) -> None:
        """Call once for each request, with all the keys of its prefix."""
        index = self._index
        if self._trace:
            self._trace.add(prefix, self._kv_bytes_in_host)
        if not index.keys:
            return
        hybrid = self._window_spaces.split(prefix)
        num_chunks = self._num_chunks_of_full_attention()
        # A policy counts in chunks. The average size of those in host memory turns pages into chunks.
        num_pages = index.tally.pages.total()
        host_chunks = index.capacity_pages * num_chunks // num_pages + len(index.on_device.dropped)
        tenant = self._tenant_of(prefix)
        is_over_share = tenant in index.order.shares.over_share
        index.order.apply_ttls(*self._host_policy.assign_ttls(prefix, hybrid, host_chunks, is_over_share))
        disk_pages = sum(tier.capacity_pages for tier in self._local_tiers)
        if not disk_pages:
            return
        # The same TTLs for all drives, since a prefix needs them all. They wait for the prefix to be written.
        is_over_share = any(tenant in tier.shares.over_share for tier in self._local_tiers)
        disk_chunks = disk_pages * num_chunks // num_pages
        keys, prefix_ttls = self._disk_policy.assign_ttls(prefix, hybrid, disk_chunks, is_over_share)
        for tier in self._local_tiers:
            self._writers[tier.name].after_pending(partial(tier.apply_ttls, keys, prefix_ttls))

    def _num_chunks_of_full_attention(self) -> int:
        """In host memory. A policy plans only for those, so the room that windows take is not in its capacity."""
        window_spaces = self._window_spaces.lookbacks
        return sum(num_chunks for space, num_chunks in self._index.tally.chunks.items() if space not in window_spaces)

    def _tenant_of(self, prefix: Sequence[bytes]) -> bytes:
        stored_key = next(filter(self._index.keys.__contains__, prefix), None)
        if stored_key is None:
            return UNKNOWN_TENANT
        return self._index.describe(stored_key).tenant

    def _kv_bytes_in_host(self, key: bytes) -> int:
        if key not in self._index.keys:
            return 0
        return self._index.describe(key).kv_bytes
