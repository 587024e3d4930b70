"""Removing chunks from every tier: those that are damaged, cleared by an operator, or older than `max_age`."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kvlift.core.context import RequestContext
from kvlift.core.status import PendingErasure
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.store.entries import IsErased, StoreLease
from kvlift.store.index import HostIndex
from kvlift.store.names import NameRegistry
from kvlift.store.prefetcher import Prefetcher
from kvlift.store.residency_log import ResidencyLog
from kvlift.store.tier_writer import TierWriter
from kvlift.tiers.clock import clock
from kvlift.tiers.tier import ClearScope, LocalTier, SharedTier

SCANS_PER_AGE = 16
"""How often old chunks are looked for within `max_age`."""
MAX_PAST_CLEARS = 1024
"""A request that began before so many clears saves nothing more, whatever they were about."""


class _PastClear(NamedTuple):
    time: float
    scope: ClearScope


class ChunkEraser:
    def __init__(
        self,
        index: HostIndex,
        local_tiers: Sequence[LocalTier],
        shared_tiers: Sequence[SharedTier],
        prefetcher: Prefetcher,
        writers: Collection[TierWriter],
        names: NameRegistry,
        residency: ResidencyLog,
        max_age: float | None,
    ) -> None:
        self._index = index
        self._local_tiers = local_tiers
        self._shared_tiers = shared_tiers
        self._prefetcher = prefetcher
        self._writers = writers
        self._names = names
        self._residency = residency
        self._max_age = max_age
        self._scanned_at = 0.0
        self._past_clears: deque[_PastClear] = deque()

    def pending(self) -> PendingErasure:
        return PendingErasure(
            held_chunks=len(self._index.zero_when_free),
            host_blocks=self._index.zeroer.num_due_blocks,
            folders=sum(tier.has_unerased_bytes for tier in self._local_tiers),
        )

    def discard(self, key: bytes) -> None:
        """Forget a damaged chunk."""
        tenant = self._index.describe(key).tenant if key in self._index.keys else UNKNOWN_TENANT
        self._erase_on_this_host([key], lambda other, _: other == key, scrub=False)
        for tier in self._shared_tiers:
            tier.erase([key], tenant)

    def scope_of(self, models: Sequence[str] | None, tenants: Sequence[bytes] | None) -> ClearScope:
        """The scope of these models and tenants. None stands for all, and the empty name for unknown models."""
        scope = ClearScope(tenants=None if tenants is None else frozenset(tenants))
        if models is None:
            return scope
        model_by_space = self._names.model_by_space
        names = self._names.models_called(models)
        spaces = {*model_by_space, *self._index.tally.chunks}
        for tier in self._local_tiers:
            spaces.update(tier.tally.chunks)
        model_spaces = frozenset(space for space in spaces if model_by_space.get(space, "") in names)
        return scope._replace(spaces=model_spaces, models=frozenset(names))

    def clear(self, scope: ClearScope) -> int:
        """Erase these chunks. Return how many this host had. The erasure is durable after a flush."""
        keys = self._keys_on_this_host(scope)
        self._index.cancel_reservations(scope.covers)
        self._erase_on_this_host(keys, scope.covers, scrub=True)
        for tier in self._shared_tiers:
            tier.wipe(scope)
        self._residency.on_clear(scope)
        self._past_clears.append(_PastClear(time.monotonic(), scope))
        if len(self._past_clears) > MAX_PAST_CLEARS:
            self._past_clears.popleft()
            self._past_clears[0] = self._past_clears[0]._replace(scope=ClearScope())
        return len(keys)

    def count_unknown_tenant(self, models: Sequence[str] | None) -> int:
        """Return the number of such chunks on this host. After a flush, `unknown_tenant_chunks` has the others."""
        scope = self.scope_of(models, [UNKNOWN_TENANT])
        for tier in self._shared_tiers:
            tier.count_unknown_tenant(scope)
        return len(self._keys_on_this_host(scope))

    @property
    def unknown_tenant_chunks(self) -> dict[str, int | None]:
        return {tier.name: tier.num_unknown_tenant for tier in self._shared_tiers}

    def cancel_cleared_saves(self, lease: StoreLease, contexts: Sequence[RequestContext]) -> None:
        """Cancel the reservations of requests that a clear has hit. `contexts` are those of the lease's last ones."""
        if not self._past_clears or not contexts:
            return
        for (key, entry), context in zip(lease.reserved[-len(contexts) :], contexts, strict=True):
            if context.started_at is not None and self._is_cleared_since(context.started_at, key, context.tenant):
                self._index.cancel_reservation(lease, entry)

    def expire(self) -> None:
        """If a scan is due, erase all chunks that would be too old by the next."""
        if not self._max_age:
            return
        now = clock.now()
        scan_seconds = self._max_age / SCANS_PER_AGE
        if now < self._scanned_at + scan_seconds:
            return
        self._scanned_at = now
        earliest = now - self._max_age + 2 * scan_seconds
        keys = self._index.saved_before(earliest) + self._index.on_device.dropped_saved_before(earliest)
        for tier in self._local_tiers:
            # A chunk from the future was saved before the clock was set back, while no store ran. Its age is unknown.
            keys += tier.saved_outside(earliest, now + scan_seconds)
        self._residency.on_expiry(earliest)
        expired_keys = set(keys)
        self._erase_on_this_host(keys, lambda key, _: key in expired_keys, scrub=True)

    def make_scan_due(self) -> None:
        self._scanned_at = 0.0

    def _is_cleared_since(self, since: float, key: bytes, tenant: bytes) -> bool:
        for past in reversed(self._past_clears):
            if past.time < since:
                return False
            if past.scope.covers(key, tenant):
                return True
        return False

    def _keys_on_this_host(self, scope: ClearScope) -> list[bytes]:
        keys = set(self._index.keys_in(scope))
        keys.update(self._index.on_device.dropped_in(scope))
        for tier in self._local_tiers:
            keys.update(tier.keys_in(scope))
        return list(keys)

    def _erase_on_this_host(self, keys: list[bytes], is_erased: IsErased, scrub: bool) -> None:
        """`is_erased` also covers chunks on their way between tiers. `scrub` destroys all KV left in free pages."""
        for key in keys:
            self._index.discard(key)
        if scrub:
            self._index.zero_free_pages()
        for tier in self._local_tiers:
            tier.erase(keys)
            if scrub:
                tier.scrub()
        self._prefetcher.cancel(is_erased)
        for writer in self._writers:
            writer.cancel(is_erased)
