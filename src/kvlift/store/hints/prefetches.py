"""Bringing whole prefixes up to host memory, one after another, while no load waits for them."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from kvlift.core.context import RequestContext
from kvlift.core.keys import MAX_KEYS
from kvlift.store.tiering import TieringManager

MAX_PREFETCHES = 256
"""So many may wait, with `MAX_KEYS` keys in all. Further ones are dropped."""
MAX_PREFETCH_SHARE = 0.5
"""Of a tenant's share of the arena, for one prefix. Beyond that, its tail would soon evict its head."""
STALL_SECONDS = 10.0
"""A prefetch is given up when no chunk has arrived for this long."""
KEYS_PER_TURN = 1024


@dataclass(eq=False)
class _Prefetch:
    keys: Sequence[bytes]
    context: RequestContext
    on_end: Callable[[], object]
    is_looked_up: bool = False
    num_arrived: int = 0
    arrived_pages: int = 0
    deadline: float | None = None
    """None until its turn has come."""


class PrefetchQueue:
    """It reads within the `Prefetcher`'s allowance for lookups, and so never keeps a load waiting."""

    def __init__(self, tiering: TieringManager, clock: Callable[[], float]) -> None:
        self._tiering = tiering
        self._clock = clock
        self._max_pages = MAX_PREFETCH_SHARE * tiering.tenant_share * tiering.index.capacity_pages
        self._queue: deque[_Prefetch] = deque()
        self._num_keys = 0

    def __len__(self) -> int:
        return len(self._queue)

    def add(self, keys: Sequence[bytes], context: RequestContext, on_end: Callable[[], object] = lambda: None) -> None:
        """`on_end` is called when the prefix has arrived, or no more of it will."""
        self._tiering.index.touch(keys)
        for executor in self._tiering.executors:
            executor.tier.touch(keys)
        is_full = len(self._queue) >= MAX_PREFETCHES or self._num_keys + len(keys) > MAX_KEYS
        if is_full or not keys or not self._tiering.executors:
            on_end()
            return
        prefetch = _Prefetch(keys, context, on_end)
        self._queue.append(prefetch)
        self._num_keys += len(keys)

    def poll(self) -> None:
        while self._queue and not self._advance(self._queue[0]):
            prefetch = self._queue.popleft()
            self._num_keys -= len(prefetch.keys)
            # The chunks have arrived head first, but must be evicted tail first.
            self._tiering.index.touch(prefetch.keys)
            prefetch.on_end()

    def _advance(self, prefetch: _Prefetch) -> bool:
        """Start the next reads. Return whether more chunks are to come."""
        tiering = self._tiering
        if prefetch.deadline is None:
            prefetch.deadline = self._clock() + STALL_SECONDS
            self._look_up(prefetch)
        if not prefetch.is_looked_up:
            return self._clock() < prefetch.deadline
        if self._take_arrivals(prefetch):
            prefetch.deadline = self._clock() + STALL_SECONDS
        next_keys = prefetch.keys[prefetch.num_arrived : prefetch.num_arrived + self._num_next_keys(prefetch)]
        if not next_keys or self._clock() > prefetch.deadline:
            return False
        if not tiering.prefetcher.is_coming(next_keys[0], prefetch.context):
            return False
        tiering.write_ahead_of_eviction(tiering.prefetcher.window_pages)
        tiering.prefetcher.prefetch(next_keys, prefetch.context, for_load=False)
        return True

    def _num_next_keys(self, prefetch: _Prefetch) -> int:
        """How many more chunks fit, if they are as large as those that have arrived. The first comes alone."""
        if not prefetch.num_arrived:
            return 1
        pages_left = max(0, self._max_pages - prefetch.arrived_pages)
        return min(KEYS_PER_TURN, ceil(pages_left * prefetch.num_arrived / prefetch.arrived_pages))

    def _look_up(self, prefetch: _Prefetch) -> None:
        """A shared tier knows only of the chunks that it has been asked about."""

        def on_answer(_: bytes) -> None:
            prefetch.is_looked_up = True

        # No engine waits, so a shared tier is worth asking however fast one would compute.
        context = RequestContext(prefetch.context.request_id, prefetch.context.tenant)
        if self._tiering.lookup.start(prefetch.keys, [0], context, on_answer) is not None:
            prefetch.is_looked_up = True

    def _take_arrivals(self, prefetch: _Prefetch) -> bool:
        """Go past the leading chunks that are in host memory, and have them count as its own. False if none are."""
        index = self._tiering.index
        source_tiers = self._tiering.prefetcher.source_tiers
        num_before = prefetch.num_arrived
        while prefetch.num_arrived < len(prefetch.keys) and prefetch.keys[prefetch.num_arrived] in index.keys:
            key = prefetch.keys[prefetch.num_arrived]
            prefetch.num_arrived += 1
            prefetch.arrived_pages += index.describe(key).num_pages
            if source_tiers.pop(key, None):
                # It was promised on arrival, but promises are few, and lookups need them.
                index.promises.use([key])
        return prefetch.num_arrived > num_before
