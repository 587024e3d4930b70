"""What a store has lately heard of the chunks in a pool, which other hosts fill and evict too."""

import time
from collections import OrderedDict
from collections.abc import Container, Sequence
from itertools import islice
from typing import NamedTuple

from kvlift.tiers.cluster.messages import SIZED_AT_ONCE
from kvlift.tiers.cluster.names import PoolChunk
from kvlift.tiers.tier import ClearScope

MAX_KNOWN = 1 << 19
MAX_ASKED = 1 << 15
"""Of a prefix's chunks, by one lookup, which has to end within its deadline."""
FRESH_SECONDS = 1.0
"""A chunk that was found isn't asked about again for this long."""
STALE_SECONDS = 30.0
"""Older word of a chunk is forgotten: a load asks the pool again, and a use in host memory sends it again."""
UNREADABLE_SECONDS = 10.0
"""The master lists a dead owner's objects for this long, so one that could not be read counts as absent."""


class KnownChunk(NamedTuple):
    num_pages: int
    """0 until they are known."""
    heard_at: float
    stored: PoolChunk


class KnownChunkCache:
    """Only the store's thread may use it."""

    def __init__(self) -> None:
        self.by_key: OrderedDict[bytes, KnownChunk] = OrderedDict()
        """What was heard of longest ago comes first."""
        self.unsized: dict[bytes, PoolChunk] = {}
        """The chunks whose size is still to be asked for, in order."""
        self._unreadable_until: OrderedDict[bytes, float] = OrderedDict()

    def worth_asking(self, keys: Sequence[bytes], being_erased: Container[bytes]) -> list[bytes]:
        """Those of the keys about which a lookup should ask the pool."""
        now = time.monotonic()
        unreadable = self._unreadable_until
        while unreadable and next(iter(unreadable.values())) < now:
            unreadable.popitem(last=False)
        fresh_since = now - FRESH_SECONDS
        asked_keys = []
        for key in keys:
            if key in self.by_key and self.by_key[key].heard_at >= fresh_since:
                continue
            if key not in unreadable and key not in being_erased:
                asked_keys.append(key)
        return asked_keys[:MAX_ASKED]

    def next_unsized(self) -> dict[bytes, PoolChunk]:
        """As many unsized chunks as one call may ask about."""
        return dict(islice(self.unsized.items(), SIZED_AT_ONCE))

    def remember(self, key: bytes, num_pages: int, stored: PoolChunk) -> None:
        self.by_key[key] = KnownChunk(num_pages, time.monotonic(), stored)
        self.by_key.move_to_end(key)
        self.forget_stale()

    def forget(self, key: bytes) -> None:
        self.by_key.pop(key, None)

    def forget_in(self, scope: ClearScope) -> None:
        for key in [key for key, known in self.by_key.items() if scope.covers(key, known.stored.tenant)]:
            del self.by_key[key]

    def forget_stale(self) -> None:
        by_key = self.by_key
        stale_before = time.monotonic() - STALE_SECONDS
        while by_key and (len(by_key) > MAX_KNOWN or next(iter(by_key.values())).heard_at < stale_before):
            by_key.popitem(last=False)

    def mark_unreadable(self, key: bytes) -> None:
        self._unreadable_until[key] = time.monotonic() + UNREADABLE_SECONDS
        self._unreadable_until.move_to_end(key)
