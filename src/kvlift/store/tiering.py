"""Host memory and the tiers below it, as one store: which chunks move between them, and when."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from kvlift.config import Eviction
from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.host.mapping import zero
from kvlift.store.activity import ActivityCounters
from kvlift.store.entries import ChunkPin, StoreLease
from kvlift.store.eraser import SCANS_PER_AGE, ChunkEraser
from kvlift.store.eviction_manager import EvictionManager
from kvlift.store.flushes import FlushTracker
from kvlift.store.index import HostIndex
from kvlift.store.lookup import TierLookup
from kvlift.store.names import NameRegistry
from kvlift.store.nodes import NumaAllocator
from kvlift.store.prefetcher import Prefetcher
from kvlift.store.residency_log import ResidencyLog
from kvlift.store.tenant_stats import TenantStats
from kvlift.store.tier_writer import TierWriter, WritePolicy
from kvlift.store.trace_recorder import TraceRecorder
from kvlift.store.uses import UseTracker
from kvlift.tiers.allocator import Run
from kvlift.tiers.executor import SharedTierExecutor, TierExecutor
from kvlift.tiers.tier import LocalTier, SharedTier, SpaceTally, Views

TICK_SECONDS = 0.1
EVICTION_LOOKAHEAD = 4096
"""The most chunks that are written ahead of their eviction at a time."""

log = logging.getLogger("kvlift")


class TieringManager:
    def __init__(
        self,
        arena: memoryview,
        local_tiers: Sequence[LocalTier],
        shared_tiers: Sequence[SharedTier],
        write_policies: Mapping[str, WritePolicy],
        max_age: float | None,
        eviction: Eviction,
        trace: TraceRecorder | None,
        wake: Callable[[], object],
        numa_allocator: NumaAllocator | None,
        tenant_share: float = 1.0,
    ) -> None:
        """`wake` is called from any thread when `poll` has work."""
        self._arena = arena
        self.local_tiers = local_tiers
        self.shared_tiers = shared_tiers
        self.tenant_share = tenant_share
        self.num_evictions = 0
        self.activity = ActivityCounters()
        self.index = HostIndex(len(arena), time.monotonic, self._after_eviction, numa_allocator, self._zero_run)

        self.executors = [TierExecutor(tier, wake) for tier in local_tiers]
        """One for each lower tier, the fastest first."""
        self.executors += [SharedTierExecutor(tier, wake) for tier in shared_tiers]
        self._logged_problems = {executor: executor.tier.problem for executor in self.executors}

        self.writers: dict[str, TierWriter] = {}
        """By the name of their tiers."""
        for tier_name, policy in write_policies.items():
            executors = [executor for executor in self.executors if executor.tier.name == tier_name]
            if executors:
                self.writers[tier_name] = TierWriter(executors, policy, self.index, self._views_of, self.activity)
        self._write_through = [writer for writer in self.writers.values() if writer.policy == "all"]
        self._write_back = [writer for writer in self.writers.values() if writer.policy == "evicted"]
        if self._write_back:
            self.index.must_wait_for = self._is_being_written_back

        self.residency = ResidencyLog(self.index, local_tiers, shared_tiers)
        self.prefetcher = Prefetcher(self.executors, self.index, self._views_of, self.activity)
        self.prefetcher.on_admit = self.residency.on_change
        self.lookup = TierLookup(self.index, self.prefetcher, self.executors)
        self.tenants = TenantStats(self.index, local_tiers)
        self.flushes = FlushTracker(self.writers.values())
        self.names = NameRegistry(local_tiers, self._spaces_with_chunks)
        self.eraser = ChunkEraser(
            self.index,
            local_tiers,
            shared_tiers,
            self.prefetcher,
            self.writers.values(),
            self.names,
            self.residency,
            max_age,
        )
        eviction_manager = EvictionManager(self.index, local_tiers, self.writers, eviction, trace, tenant_share)
        self._uses = UseTracker(time.monotonic, eviction_manager.on_use)

        self.tick_seconds: float | None = None
        """The longest that `poll` may be left uncalled. None if it never needs to be called."""
        if max_age:
            self.tick_seconds = min(TICK_SECONDS, max_age / SCANS_PER_AGE)
        elif self.executors:
            self.tick_seconds = TICK_SECONDS
        self.eraser.expire()

    @property
    def problems(self) -> list[str]:
        """A sentence for each tier that can't be used."""
        return [executor.tier.problem for executor in self.executors if executor.tier.problem]

    @property
    def spills(self) -> bool:
        """Whether a chunk that leaves host memory is still to be had."""
        return any(writer.is_writable for writer in self._write_through)

    def tallies(self) -> list[tuple[str, SpaceTally]]:
        """What each tier of this host holds, with its name."""
        tallies = [("host", self.index.tally)]
        for tier in self.local_tiers:
            tallies.append((tier.name, tier.tally))
        return tallies

    def promise(self, keys: Sequence[bytes], context: RequestContext, is_renewal: bool) -> None:
        self.index.promise(keys, is_renewal)
        if self.executors:
            self._touch_lower_tiers(keys)
            self._prefetch(keys, context, for_load=False)

    def touch(self, keys: Sequence[bytes], finished: bool | None) -> None:
        self.index.touch(keys)
        self._touch_lower_tiers(keys)
        for writer in self._write_through:
            writer.offer(keys, patient=False)
        self._uses.on_touch(keys, finished)

    def fetch(self, lease: StoreLease, keys: Sequence[bytes], context: RequestContext) -> tuple[bytes, bool]:
        """Lease the leading chunks that are in host memory, and prefetch the next ones.

        Return the leased chunks' places, and whether it is useless to wait for the first chunk.
        """
        host_keys = self.index.keys
        num_ready = 0
        ready_pages = 0
        for key in keys:
            # Half a window at a time, so that the window keeps filling while those chunks are copied.
            if key not in host_keys or ready_pages > self.prefetcher.window_pages // 2:
                break
            ready_pages += self.index.describe(key).num_pages
            num_ready += 1
        places = self.index.lease(lease, keys[:num_ready])
        has_room = self._prefetch(keys[num_ready:], context, for_load=True)
        if num_ready:
            return places, False
        if not has_room and lease.entries and self.index.order.shares.are_enforced:
            # A client that holds its whole hit at once has filled its tenant's share.
            return places, True
        is_gone = not keys or not self.lookup.may_arrive(keys, context)
        return places, is_gone

    def release(self, lease: StoreLease, loaded: bool) -> None:
        """End the lease of a load, or of a save that is given up."""
        if loaded:
            self.tenants.count_load(lease)
            for key in lease.prefetched_keys:
                self.prefetcher.source_tiers.pop(key, None)
        self.index.release(lease, commit=False)
        if lease.reserved:
            return
        self._touch_lower_tiers(lease.keys)
        for writer in self.writers.values():
            # A chunk that had a hit is written under every policy that writes at all.
            if writer.policy != "none":
                writer.offer(lease.keys, patient=False)
        self._uses.on_load(lease.keys, self.index.keys)

    def commit(self, lease: StoreLease, patient: bool, goes_on: bool) -> None:
        """Store the chunks that a client has written. `protocol.CommitRequest` explains the flags."""
        # The rest of a last page may hold another chunk's KV, which erasing that one would not reach.
        for padding in lease.padding():
            zero(self._arena[padding])
        if goes_on:
            lease = lease.take_part()
        self.index.release(lease, commit=True, goes_on=goes_on)
        self.residency.on_commit(lease.reserved)
        self._touch_lower_tiers(lease.keys)
        for writer in self._write_through:
            # The writer keeps the keys, and those of a lease that goes on still grow.
            writer.offer(lease.keys.copy(), patient, lease.pages_before)
        # Only a `Cache` is patient, and its lease names the whole prefix.
        if patient and not goes_on:
            self._uses.on_finish(lease.keys)
        self.write_ahead_of_eviction(0)
        source_tiers = self.prefetcher.source_tiers
        if source_tiers:
            for key in lease.keys:
                source_tiers.pop(key, None)

    def write_ahead_of_eviction(self, num_pages: int) -> None:
        """Call before evicting for so many pages. Tiers that take only evicted chunks get those that will go next."""
        for writer in self._write_back:
            writer.offer(self._next_victims(num_pages), patient=True)

    def adopt(self, offers: Mapping[bytes, bytes]) -> bool:
        """Pass on the offers of a `protocol.AdoptRequest`, and return whether all tiers have decided."""
        # An adopter that any folder remembers has won in all tiers.
        for tier in self.local_tiers:
            adopters = tier.adopters
            offers = {former: space for former, space in offers.items() if adopters.get(former, space) == space}
        for executor in self.executors:
            executor.tier.adopt(offers)
        return not any(executor.tier.is_adopting and executor.is_writable for executor in self.executors)

    def flush(self, leaving: bool = False) -> int:
        """Return a ticket for `flushes`. When the store is `leaving`, all in host memory is about to be evicted."""
        if leaving:
            self._uses.count_due()
            for writer in self._write_back:
                writer.offer(self._most_valuable_first(), patient=True)
        return self.flushes.start()

    def poll(self) -> None:
        """Do the background work: end and start the tiers' operations, and erase chunks that are too old."""
        for executor in self.executors:
            executor.poll()
        for writer in self.writers.values():
            writer.poll()
        # The writers may have asked for a sync.
        for executor in self.executors:
            executor.poll()
        for executor in self.executors:
            if executor.tier.problem != self._logged_problems[executor]:
                self._after_tier_change(executor)
        self.eraser.expire()

    def _after_tier_change(self, executor: TierExecutor) -> None:
        """Handle a tier that has gone out of use, or has come back."""
        tier = executor.tier
        log.warning("kvlift: %s", tier.problem or f"the {tier.name} tier can be used again")
        self._logged_problems[executor] = tier.problem
        self.residency.on_tier_change(tier)
        # It may have come back empty, or with chunks that are too old by now.
        writer = self.writers[tier.name]
        if writer.policy == "all":
            writer.keys_to_retry |= dict.fromkeys(self._most_valuable_first())
        self.eraser.make_scan_due()

    def _after_eviction(self, key: bytes) -> None:
        self.prefetcher.source_tiers.pop(key, None)
        for writer in self.writers.values():
            writer.keys_to_retry.pop(key, None)
        self.residency.on_change(key)
        self.num_evictions += 1

    def _is_being_written_back(self, key: bytes) -> bool:
        return any(writer.is_pending(key) for writer in self._write_back)

    def _touch_lower_tiers(self, keys: Sequence[bytes]) -> None:
        for executor in self.executors:
            executor.tier.touch(keys)

    def _prefetch(self, keys: Sequence[bytes], context: RequestContext, for_load: bool) -> bool:
        self.write_ahead_of_eviction(self.prefetcher.window_pages)
        return self.prefetcher.prefetch(keys, context, for_load)

    def _next_victims(self, num_pages: int) -> list[bytes]:
        """The chunks that must go before so many pages, and a quarter of the arena besides, are free. Heads first."""
        missing_pages = num_pages + self.index.capacity_pages // 4 - self.index.free_pages
        victims = []
        for key in islice(self.index.victims(), EVICTION_LOOKAHEAD):
            if missing_pages <= 0:
                break
            missing_pages -= self.index.describe(key).num_pages
            victims.append(key)
        victims.reverse()
        return victims

    def _most_valuable_first(self) -> list[bytes]:
        """All keys in host memory, in the reverse order of eviction. That puts each prefix's head before its tail."""
        keys = list(self.index.victims())
        keys.reverse()
        return keys

    def _spaces_with_chunks(self) -> set[bytes]:
        return {space for _, tally in self.tallies() for space in tally.chunks}

    def _views_of(self, pin: ChunkPin) -> Views:
        return [self._arena[PAGE * start : PAGE * (start + num_pages)] for start, num_pages in pin.runs]

    def _zero_run(self, run: Run) -> None:
        start, num_pages = run
        zero(self._arena[PAGE * start : PAGE * (start + num_pages)])
