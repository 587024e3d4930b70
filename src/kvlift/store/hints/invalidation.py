"""Erasing single prefixes, at a cost that depends on their length and not on the size of the store."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from kvlift.core.context import RequestContext
from kvlift.store.entries import StoreLease
from kvlift.store.hints.tables import Cutoffs
from kvlift.store.tiering import TieringManager
from kvlift.tiers.executor import SharedTierExecutor

SCRUB_SECONDS = 10.0
"""Free pages may hold copies of the chunks that were evicted earlier. Those are destroyed at most this often."""


class PrefixInvalidator:
    def __init__(self, tiering: TieringManager, clock: Callable[[], float]) -> None:
        self.cutoffs = Cutoffs(tiering.index.capacity_pages)
        """Of the keys that were invalidated, and of the sessions that have invalidated any."""
        self._tiering = tiering
        self._clock = clock
        self._is_scrub_due = False
        self._scrubbed_at = -inf

    def erase_on_this_host(self, keys: Sequence[bytes]) -> None:
        """It cancels the saves that have room already. Those that have none yet take an entry in `cutoffs`."""
        if not keys:
            return
        tiering = self._tiering
        erased_keys = set(keys)

        def is_erased(key: bytes, _: bytes) -> bool:
            return key in erased_keys

        tiering.index.cancel_reservations(is_erased)
        tiering.index.erase(keys)
        for tier in tiering.local_tiers:
            tier.erase(keys)
        tiering.prefetcher.cancel(is_erased)
        for writer in tiering.writers.values():
            writer.cancel(is_erased)
        self._is_scrub_due = True

    def erase_in_shared_tiers(self, keys: Sequence[bytes], tenant: bytes) -> None:
        for executor in self._tiering.executors:
            if isinstance(executor, SharedTierExecutor):
                erase = partial(executor.tier.erase, keys, tenant)
                erase()
                # A write that is under way may end after that erasure.
                self._tiering.writers[executor.tier.name].after_pending(erase)

    def cancel_overtaken_saves(self, lease: StoreLease, contexts: Sequence[RequestContext]) -> None:
        """`contexts` are those of the lease's last reservations."""
        if not contexts or not self.cutoffs:
            return
        is_overtaken = self.cutoffs.may_be_overtaken
        for (key, entry), context in zip(lease.reserved[-len(contexts) :], contexts, strict=True):
            started_at = context.started_at
            if started_at is None or started_at >= self.cutoffs.latest:
                continue
            if is_overtaken(key, started_at) or is_overtaken(context.session, started_at):
                self._tiering.index.cancel_reservation(lease, entry)

    def scrub_if_due(self, at_once: bool = False) -> None:
        if not self._is_scrub_due:
            return
        now = self._clock()
        if at_once or now >= self._scrubbed_at + SCRUB_SECONDS:
            self._is_scrub_due = False
            self._scrubbed_at = now
            self._tiering.index.zero_free_pages()
            for tier in self._tiering.local_tiers:
                tier.scrub()
