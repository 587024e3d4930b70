"""What the store does for a `protocol.HintRequest`, whose docstring gives the rules."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

from kvlift import protocol
from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.store.entries import StoreLease
from kvlift.store.hints.invalidation import PrefixInvalidator
from kvlift.store.hints.prefetches import PrefetchQueue
from kvlift.store.hints.retentions import RetentionTable
from kvlift.store.hints.sessions import ChunkOwners, LatestPrefixes
from kvlift.store.hints.tables import Cutoffs, max_table_bytes
from kvlift.store.tiering import TieringManager


class HintManager:
    def __init__(self, tiering: TieringManager, clock: Callable[[], float] = time.monotonic) -> None:
        self.retentions = RetentionTable(tiering.index, tiering.tenant_share, self._pages_on_this_host)
        self.owners = ChunkOwners(self._is_on_this_host, self._count_chunks, tiering.index.capacity_pages)
        self.latest_prefixes = LatestPrefixes(max_table_bytes(tiering.index.capacity_pages))
        self.prefetches = PrefetchQueue(tiering, clock)
        self.invalidator = PrefixInvalidator(tiering, clock)
        self._ended_retentions = Cutoffs(tiering.index.capacity_pages)
        self._tiering = tiering
        self._clock = clock

    def apply(self, hint: protocol.HintRequest) -> int:
        """Return how many of its leading keys are retained."""
        context = hint.context
        started_at = self._clock() if context.started_at is None else context.started_at
        name = context.tenant + hint.name
        match hint.action:
            case "retain":
                self._retain(name, hint, started_at)
            case "release":
                self._release(name, hint, started_at)
            case "invalidate":
                self._invalidate(name, hint, started_at)
            case "prefetch":
                self.latest_prefixes.note_prefetch(name, context.started_at)
                self.prefetches.add(hint.keys or self.latest_prefixes.keys_of(name), context)
        return len(list(takewhile(self.retentions.retained.__contains__, hint.keys)))

    def on_use(self, keys: Sequence[bytes], context: RequestContext) -> None:
        """A lookup, a lease or a touch has named these chunks."""
        # An engine's save for several requests leases without a context.
        if context.tenant != UNKNOWN_TENANT:
            self.owners.on_use(keys, context.session)

    def on_touch(self, touch: protocol.TouchRequest) -> None:
        context = touch.context
        self.on_use(touch.keys, context)
        if context.session and touch.finished is not False:
            self.latest_prefixes.add(context.tenant + context.session, touch.keys, context.started_at)

    def on_reserve(self, lease: StoreLease, keys: Sequence[bytes], contexts: Sequence[RequestContext]) -> None:
        """The leading keys have just been reserved in this lease, one for each context."""
        self.owners.on_save(keys, contexts)
        self.invalidator.cancel_overtaken_saves(lease, contexts)

    def poll(self) -> None:
        """Do the background work. Call it at least once a second, and whenever a read has ended."""
        self.retentions.expire(self._clock())
        self.prefetches.poll()
        self.invalidator.scrub_if_due()

    def gauges(self) -> dict[str, int]:
        return {
            "retained_bytes": PAGE * self.retentions.num_pages,
            "retain_refused_chunks": self.retentions.num_refused_chunks,
            "open_prefetches": len(self.prefetches),
        }

    def _retain(self, name: bytes, hint: protocol.HintRequest, started_at: float) -> None:
        if self._ended_retentions.is_overtaken(name, started_at):
            return
        context = hint.context
        self.on_use(hint.keys, context)
        self.latest_prefixes.add(name, hint.keys, context.started_at)
        self.retentions.retain(name, context.tenant, hint.keys, self._clock() + hint.seconds, started_at)
        kept_keys = self.retentions.keys_of(name)
        if not all(self._tiering.index.lookup(kept_keys)):
            self.prefetches.add(kept_keys, context, partial(self._forget_absent, kept_keys))

    def _forget_absent(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if key not in self._tiering.index.keys:
                self.retentions.forget(key)

    def _release(self, name: bytes, hint: protocol.HintRequest, started_at: float) -> None:
        retention = self.retentions.by_name.get(name)
        if retention and retention.started_at > started_at:
            # A later request has asked for it anew.
            return
        keys = self._unretained(self._end_retention(name, hint, started_at))
        index = self._tiering.index
        index.forget_dropped(keys)
        index.order.demote([key for key in keys if key in index.keys])
        for tier in self._tiering.local_tiers:
            # The end of a write counts as a use.
            self._tiering.writers[tier.name].after_pending(partial(tier.demote, keys))

    def _invalidate(self, name: bytes, hint: protocol.HintRequest, started_at: float) -> None:
        context = hint.context
        keys = self._end_retention(name, hint, started_at)
        if hint.keys:
            self.invalidator.cutoffs.add(keys, started_at)
        elif context.session:
            keys = self._unretained(keys)
            # Nobody else has used these chunks, so one entry does for them all.
            self.invalidator.cutoffs.add([context.session], started_at)
        self.latest_prefixes.forget(name)
        self.owners.forget(keys)
        self.invalidator.erase_on_this_host(keys)
        self._forget_absent(keys)
        if hint.keys:
            self.invalidator.erase_in_shared_tiers(keys, context.tenant)

    def _end_retention(self, name: bytes, hint: protocol.HintRequest, started_at: float) -> Sequence[bytes]:
        """Return the keys that a release or an invalidation may touch."""
        self._ended_retentions.add([name], started_at)
        retained_keys = self.retentions.end(name)
        session = hint.context.session
        if hint.keys:
            return hint.keys
        if hint.name == session:
            return self.owners.keys_of(session)
        named_keys = list(dict.fromkeys([*self.latest_prefixes.keys_of(name), *retained_keys]))
        return self.owners.owned_among(named_keys, session)

    def _unretained(self, keys: Sequence[bytes]) -> list[bytes]:
        return [key for key in keys if key not in self.retentions.retained]

    def _pages_on_this_host(self, key: bytes) -> int:
        index = self._tiering.index
        if key in index.keys:
            return index.describe(key).num_pages
        for tier in self._tiering.local_tiers:
            if key in tier.keys:
                return tier.describe(key).num_pages
        return 0

    def _is_on_this_host(self, key: bytes) -> bool:
        index = self._tiering.index
        if key in index.keys or key in index.on_device.dropped:
            return True
        return any(key in tier.keys for tier in self._tiering.local_tiers)

    def _count_chunks(self) -> int:
        index = self._tiering.index
        num_on_disk = sum(len(tier.keys) for tier in self._tiering.local_tiers)
        return len(index.keys) + len(index.on_device.dropped) + num_on_disk
