"""Each use of a prefix, put to the eviction policies of host memory and of the disk, and to the trace."""

from collections.abc import Mapping, Sequence
from functools import partial

from kvlift.config import Eviction
from kvlift.eviction import POLICIES, Policy, Verdict, last_chunk
from kvlift.store.index import Index
from kvlift.store.recording import Recording
from kvlift.store.tier_writer import TierWriter
from kvlift.tiers.tier import LocalTier

WARY_USES = 1024
"""For so many uses after that of a model with windows, eviction is by LRU."""


class EvictionManager:
    def __init__(
        self,
        index: Index,
        tiers: Sequence[LocalTier],
        cascades: Mapping[str, TierWriter],
        eviction: Eviction,
        recording: Recording | None,
    ) -> None:
        self._index, self._tiers, self._cascades, self._recording = index, tiers, cascades, recording
        writes = {cascades[tier.name].policy for tier in tiers}
        # Writing ahead of eviction needs an order that holds still. A disk that takes only some chunks isn't the
        # cache that a policy takes it for.
        self._host_policy = POLICIES["lru" if "evicted" in writes else eviction]()
        self._disk_policy = POLICIES[eviction if writes == {"all"} else "lru"]()
        self._wary = 0

    def used(self, prefix: Sequence[bytes]) -> None:
        index = self._index
        if self._recording:
            self._recording.add(prefix, lambda key: index.describe(key).kv_bytes if key in index.keys else 0)
        if not (chunks := len(index.keys)):
            return
        self._wary = WARY_USES if _is_windowed(prefix) else max(0, self._wary - 1)
        pages = index.tally.pages.total()
        index.settle(prefix, self._judge(self._host_policy, prefix, index.pages * chunks // pages))
        if room := sum(tier.pages for tier in self._tiers):
            # One verdict for all drives, since a prefix needs them all. It waits for the prefix to be written.
            verdict = self._judge(self._disk_policy, prefix, room * chunks // pages)
            for tier in self._tiers:
                self._cascades[tier.name].after_all(partial(tier.settle, prefix, verdict))

    def _judge(self, policy: Policy, prefix: Sequence[bytes], capacity: int) -> Verdict:
        # A hit that ends earlier needs a window that no use names. The policy would keep the rest without it, and
        # count that as a hit, so it can't tell that LRU does better.
        if self._wary:
            return policy.judge((), capacity)._replace(trusted=False)
        return policy.judge(prefix, capacity)


def _is_windowed(prefix: Sequence[bytes]) -> bool:
    """Whether some groups are named only at the prefix's end."""
    width = last_chunk(prefix)
    return last_chunk(prefix[:width][::-1]) < width
