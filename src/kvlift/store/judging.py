"""Each use of a prefix, put to the eviction policies of host memory and of the disk, and to the trace."""

from collections.abc import Mapping, Sequence
from functools import partial

from kvlift.config import Eviction
from kvlift.store.cascade import Cascade
from kvlift.store.index import Index
from kvlift.store.recording import Recording
from kvlift.tiers.eviction import POLICIES
from kvlift.tiers.tier import LocalTier


class Judging:
    def __init__(
        self,
        index: Index,
        tiers: Sequence[LocalTier],
        cascades: Mapping[str, Cascade],
        eviction: Eviction,
        recording: Recording | None,
    ) -> None:
        self._index, self._tiers, self._cascades, self._recording = index, tiers, cascades, recording
        writes = {cascades[tier.name].policy for tier in tiers}
        # Writing ahead of eviction needs an order that holds still. A disk that takes only some chunks isn't the
        # cache that a policy takes it for.
        self._host_policy = POLICIES["lru" if "evicted" in writes else eviction]()
        self._disk_policy = POLICIES[eviction if writes == {"all"} else "lru"]()

    def used(self, prefix: Sequence[bytes]) -> None:
        index = self._index
        if self._recording:
            self._recording.add(prefix, lambda key: index.describe(key).kv_bytes if key in index.keys else 0)
        if not (chunks := len(index.keys)):
            return
        pages = index.tally.pages.total()
        index.settle(prefix, self._host_policy.judge(prefix, index.pages * chunks // pages))
        if room := sum(tier.pages for tier in self._tiers):
            # One verdict for all drives, since a prefix needs them all. It waits for the prefix to be written.
            verdict = self._disk_policy.judge(prefix, room * chunks // pages)
            for tier in self._tiers:
                self._cascades[tier.name].after_all(partial(tier.settle, prefix, verdict))
