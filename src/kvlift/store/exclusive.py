"""Exclusive caching: a full arena drops what an engine's own KV cache holds, so that the two add up.

It costs a second save of each chunk. So it is on only while prefixes come back that the arena alone can't keep.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

from kvlift import protocol
from kvlift.core.tiers import ABSENT, ON_DEVICE, SAVE_AGAIN
from kvlift.store.connection import ClientConnection
from kvlift.store.tiering import TieringManager

SAMPLED_KEYS = 2048
"""About how many keys of a full arena are followed."""
HISTORY_CAPACITIES = 8
SAVES_PER_RETURN = 16
"""Computing a chunk costs more than saving this many."""
MAX_CREDIT_CAPACITIES = 2
"""Once so many capacities have passed with nothing coming back, second saves stop."""
REFRESH_SECONDS = 60.0
"""With several lower tiers, no lookup tells that one has lost a chunk. So a chunk in use is saved again this often."""


class ReturnCounter:
    """Tells whether enough chunks come back after an LRU cache of the arena's size would have evicted them."""

    def __init__(self) -> None:
        self.credit = 0
        """Each chunk that comes back adds to it, and each that would be evicted takes one away."""
        self._max_credit = 0
        self._kept: OrderedDict[bytes, None] = OrderedDict()
        self._evicted: OrderedDict[bytes, None] = OrderedDict()

    def on_lookup(self, keys: Sequence[bytes]) -> None:
        if not self._evicted:
            return
        for key in filter(self._evicted.__contains__, keys):
            del self._evicted[key]
            self.credit = min(self.credit + SAVES_PER_RETURN, self._max_credit)

    def on_finish(self, keys: Sequence[bytes], capacity_chunks: int) -> None:
        """Only a request's end counts, or one that waits or runs for long would seem to come back."""
        # A key ends with a hash, so its last byte picks a sample.
        byte_limit = min(256, max(1, 256 * SAMPLED_KEYS // capacity_chunks))
        capacity = max(1, capacity_chunks * byte_limit // 256)
        self._max_credit = MAX_CREDIT_CAPACITIES * capacity
        for key in [key for key in reversed(keys) if key[-1] < byte_limit]:
            self._evicted.pop(key, None)
            self._kept[key] = None
            self._kept.move_to_end(key)
        while len(self._kept) > capacity:
            oldest_key, _ = self._kept.popitem(last=False)
            self._evicted[oldest_key] = None
            self.credit = max(0, self.credit - 1)
        while len(self._evicted) > HISTORY_CAPACITIES * capacity:
            self._evicted.popitem(last=False)


class ExclusiveCaching:
    """An *engine* is the connection of its scheduler."""

    def __init__(self, tiering: TieringManager, shares_keys: Callable[[ClientConnection], bool]) -> None:
        """`shares_keys` tells whether another engine could hit this one's chunks."""
        self._returns = ReturnCounter()
        self._tiering = tiering
        self._index = tiering.index
        self._table = tiering.index.on_device
        self._table.must_stay = self._must_stay
        self._shares_keys = shares_keys
        # Writing ahead of eviction needs an order that holds still.
        self._is_possible = all(writer.policy != "evicted" for writer in tiering.writers.values())
        self._has_several_lower_tiers = len(tiering.writers) > 1

    def is_on_for(self, engine: ClientConnection) -> bool:
        # Making room for a large save empties much of the arena for a moment.
        is_full = self._index.free_pages < self._index.capacity_pages // 4 or bool(self._table.dropped)
        return self._is_possible and is_full and self._returns.credit > 0 and not self._shares_keys(engine)

    def apply(self, engine: ClientConnection, request: protocol.DeviceChunksRequest) -> None:
        match request.state:
            case "held":
                if self.is_on_for(engine):
                    self._table.add(engine, request.keys)
            case "leaving":
                self._table.keep(request.keys)
            case "gone" if request.keys:
                self._table.keep(request.keys)
                self._index.forget_dropped(request.keys)
            case "gone":
                self.forget(engine)

    def forget(self, engine: ClientConnection) -> None:
        """The engine has gone, or has emptied its cache."""
        self._table.keep(self._table.duplicates_of(engine))
        self._index.forget_dropped(self._table.dropped_of(engine))

    def on_touch(self, touch: protocol.TouchRequest) -> None:
        index = self._index
        if touch.finished and index.keys:
            capacity_chunks = index.capacity_pages * len(index.keys) // index.tally.pages.total()
            self._returns.on_finish(touch.keys, capacity_chunks)

    def on_lookup(self, engine: ClientConnection, keys: Sequence[bytes], tier_flags: bytes) -> bytes:
        """Return the flags, changed to tell the engine which of its dropped chunks to save now, and which not yet."""
        self._returns.on_lookup(keys)
        dropped = self._table.dropped
        if not dropped or dropped.keys().isdisjoint(keys):
            return tier_flags
        is_on = self.is_on_for(engine)
        spills = self._tiering.spills
        due_before = time.monotonic() - REFRESH_SECONDS
        flags = bytearray(tier_flags)
        for position, key in enumerate(keys):
            chunk = dropped.get(key)
            if not chunk or chunk.engine is not engine:
                continue
            if flags[position] == ABSENT:
                if is_on and not spills:
                    flags[position] = ON_DEVICE
            elif spills and self._has_several_lower_tiers and chunk.dropped_at < due_before:
                # It must still hit, for the engine may have evicted it.
                flags[position] |= SAVE_AGAIN
        return bytes(flags)

    def on_introduction(self) -> None:
        """The new client may be an engine that wants another's chunks."""
        for engine in set(self._table.duplicates.values()):
            assert isinstance(engine, ClientConnection)
            if self._shares_keys(engine):
                self._table.keep(self._table.duplicates_of(engine))

    def _must_stay(self, key: bytes) -> bool:
        """Whether the chunk is retained, has been read for a load, or has yet to reach a lower tier."""
        if key in self._index.order.retained_keys or key in self._tiering.prefetcher.source_tiers:
            return True
        return any(key in writer.keys_to_retry for writer in self._tiering.writers.values())
