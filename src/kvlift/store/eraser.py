"""Removing chunks from every tier: those that are damaged, cleared by an operator, or older than `max_age`."""

from collections.abc import Callable, Collection, Sequence

from kvlift.core.keys import SPACE_BYTES
from kvlift.core.status import PendingErasure
from kvlift.store.index import HostIndex
from kvlift.store.names import NameRegistry
from kvlift.store.prefetcher import Prefetcher
from kvlift.store.tier_writer import TierWriter
from kvlift.tiers.clock import clock
from kvlift.tiers.tier import LocalTier, SharedTier

SCANS_PER_AGE = 16
"""How often old chunks are looked for within `max_age`."""


class ChunkEraser:
    def __init__(
        self,
        index: HostIndex,
        local_tiers: Sequence[LocalTier],
        shared_tier: SharedTier | None,
        prefetcher: Prefetcher,
        writers: Collection[TierWriter],
        names: NameRegistry,
        max_age: float | None,
    ) -> None:
        self._index = index
        self._local_tiers = local_tiers
        self._shared_tier = shared_tier
        self._prefetcher = prefetcher
        self._writers = writers
        self._names = names
        self._max_age = max_age
        self._scanned_at = 0.0

    def pending(self) -> PendingErasure:
        return PendingErasure(
            held_chunks=len(self._index.zero_when_free),
            host_blocks=self._index.zeroer.num_due_blocks,
            folders=sum(tier.has_unerased_bytes for tier in self._local_tiers),
        )

    def discard(self, key: bytes) -> None:
        """Forget a damaged chunk."""
        self._erase_on_this_host([key], lambda other: other == key, scrub=False)
        if self._shared_tier:
            self._shared_tier.erase([key])

    def clear(self, models: Sequence[str] | None) -> int:
        """Erase these models' chunks, or all. Return how many this host had. The erasure is durable after a flush."""
        model_by_space = self._names.model_by_space
        cleared_models = self._names.models_called(models or ())

        def is_cleared(key: bytes) -> bool:
            return models is None or model_by_space.get(key[:SPACE_BYTES], "") in cleared_models

        keys = set(filter(is_cleared, self._index.keys))
        for tier in self._local_tiers:
            keys.update(filter(is_cleared, tier.keys))
        self._erase_on_this_host(list(keys), is_cleared, scrub=True)
        if self._shared_tier:
            spaces = None
            if models is not None:
                spaces = [space for space, model in model_by_space.items() if model in cleared_models]
            self._shared_tier.wipe(spaces)
        return len(keys)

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
        keys = self._index.saved_before(earliest)
        for tier in self._local_tiers:
            # A chunk from the future was saved before the clock was set back, while no store ran. Its age is unknown.
            keys += tier.saved_outside(earliest, now + scan_seconds)
        self._erase_on_this_host(keys, set(keys).__contains__, scrub=True)

    def make_scan_due(self) -> None:
        self._scanned_at = 0.0

    def _erase_on_this_host(self, keys: list[bytes], is_erased: Callable[[bytes], bool], scrub: bool) -> None:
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
