"""Running a tier's operations so that its faults don't reach the store or the other tiers."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from kvlift.core.context import RequestContext
from kvlift.tiers.operation_queue import OperationCancelled, OperationQueue
from kvlift.tiers.tier import ChunkInfo, LookupQuery, SharedTier, Tier, UpkeepUnfinished

DEADLINE_SECONDS = 10.0
"""For one read or write."""
UPKEEP_DEADLINE_SECONDS = 60.0
"""Syncing a slow disk's cache can take a while."""
LOOKUP_DEADLINE_SECONDS = 0.5
"""With the store's tick added, this is still within the second after which an engine gives the store up."""
INQUIRY_SECONDS = 2 * DEADLINE_SECONDS
"""A master may go on listing a chunk that can't be read, so a load asks only once in this time. It outlasts a read."""
MAX_READS = 256
MAX_WRITES_PER_THREAD = 4
MAX_LOOKUPS = 256

SyncCallback = Callable[[bool], object]


class TierExecutor:
    """One tier, with a queue each for its reads, its writes and its upkeep."""

    def __init__(self, tier: Tier, wake: Callable[[], object]) -> None:
        """`wake` is called from any thread when `poll` has something to do."""
        self.tier = tier
        max_writes = MAX_WRITES_PER_THREAD * tier.num_threads
        self.reads = OperationQueue(f"{tier.name} reads", tier.num_threads, MAX_READS, DEADLINE_SECONDS, wake)
        self.writes = OperationQueue(f"{tier.name} writes", tier.num_threads, max_writes, DEADLINE_SECONDS, wake)
        self._upkeep = OperationQueue(f"{tier.name} upkeep", 1, 1, UPKEEP_DEADLINE_SECONDS, wake)
        self._queues = [self.reads, self.writes, self._upkeep]
        self._sync_callbacks: list[SyncCallback] = []

    @property
    def is_readable(self) -> bool:
        return bool(self.tier.capacity_pages) and self.reads.is_working

    @property
    def serves_lookups(self) -> bool:
        """Whether a lookup may count on the tier. Chunks that have been found need only `is_readable`."""
        return self.is_readable

    @property
    def is_writable(self) -> bool:
        return bool(self.tier.capacity_pages) and self.writes.is_working and self._upkeep.is_working

    @property
    def num_errors(self) -> int:
        return sum(queue.num_errors for queue in self._queues)

    @property
    def queue_problems(self) -> list[str]:
        """A sentence for each queue that is paused or stuck."""
        problems = [queue.problem for queue in self._queues]
        return [problem for problem in problems if problem]

    def can_read(self, key: bytes, context: RequestContext) -> bool:
        """Whether to read this chunk from here, for the request of `context`."""
        return key in self.tier.keys and self.is_readable

    def unwritten_among(self, keys: set[bytes], describe: Callable[[bytes], ChunkInfo]) -> set[bytes]:
        """Those of host memory's chunks that the tier needs."""
        tier_keys = self.tier.keys
        return {key for key in keys if key not in tier_keys}

    def chunk_as_read(self, key: bytes, expected: ChunkInfo) -> ChunkInfo | None:
        """A chunk that has just been read may be smaller or older than its tier had said. None if it is of no use."""
        return expected

    def sync(self, on_synced: SyncCallback) -> None:
        """Make all that has been written and erased durable. `on_synced` is told whether that worked."""
        self._sync_callbacks.append(on_synced)

    def poll(self) -> None:
        """Call back for the operations that have ended, and start the tier's upkeep if it is due."""
        for queue in self._queues:
            queue.poll()
        upkeep = self._upkeep
        if not upkeep.has_room and upkeep.is_working:
            return
        callbacks = self._sync_callbacks
        self._sync_callbacks = []
        on_answer = partial(self._after_upkeep, callbacks)
        operation = None
        if upkeep.has_room and not upkeep.is_paused:
            operation = self.tier.upkeep(durable=bool(callbacks))
        if operation:
            upkeep.submit(operation, on_answer)
        else:
            on_answer(OperationCancelled())

    def _after_upkeep(self, callbacks: list[SyncCallback], error: Exception | None) -> None:
        if isinstance(error, UpkeepUnfinished):
            self._sync_callbacks += callbacks
            return
        for on_synced in callbacks:
            on_synced(error is None)


class SharedTierExecutor(TierExecutor):
    """Adds a queue for lookups, since a shared tier has to ask other hosts what it holds."""

    tier: SharedTier

    def __init__(self, tier: SharedTier, wake: Callable[[], object]) -> None:
        super().__init__(tier, wake)
        title = f"{tier.name} lookups"
        self._lookups = OperationQueue(title, tier.num_lookup_threads, MAX_LOOKUPS, LOOKUP_DEADLINE_SECONDS, wake)
        self._queues.append(self._lookups)
        self._inquired_at: OrderedDict[bytes, float] = OrderedDict()
        """By the first key of each recent `inquire`, the oldest first."""
        self._unanswered: set[bytes] = set()

    @property
    def serves_lookups(self) -> bool:
        return self.is_readable and self._lookups.is_working

    def can_read(self, key: bytes, context: RequestContext) -> bool:
        return super().can_read(key, context) and self.tier.is_worth_reading(key, context)

    def unwritten_among(self, keys: set[bytes], describe: Callable[[bytes], ChunkInfo]) -> set[bytes]:
        return self.tier.worth_writing(keys, describe)

    def chunk_as_read(self, key: bytes, expected: ChunkInfo) -> ChunkInfo | None:
        return self.tier.chunk_as_read(key, expected)

    def find(self, query: LookupQuery, on_answer: Callable[[], object]) -> bool:
        """Ask about the missing chunks, and call `on_answer` by the deadline. False if there is nothing to wait for."""
        if not self._can_ask:
            return False
        operation = self.tier.find(query)
        if not operation:
            return False
        self._lookups.submit(operation, lambda _: on_answer(), context=query.context)
        return True

    def inquire(self, keys: Sequence[bytes], context: RequestContext) -> bool:
        """Ask about these chunks for a load that polls for the first. Return whether the answer is still to come."""
        first_key = keys[0]
        if not self.tier.is_worth_reading(first_key, context):
            return False
        now = time.monotonic()
        while self._inquired_at and next(iter(self._inquired_at.values())) < now - INQUIRY_SECONDS:
            self._inquired_at.popitem(last=False)
        if first_key in self._inquired_at:
            return first_key in self._unanswered
        if not self._can_ask:
            # A brief stall of the master pauses lookups. The load waits that out, within its own deadline.
            return self.is_readable
        operation = self.tier.find(LookupQuery(keys, range(len(keys)), [0], context))
        if not operation:
            return False
        self._lookups.submit(operation, partial(self._after_inquiry, first_key), context=context)
        self._inquired_at[first_key] = now
        self._unanswered.add(first_key)
        return True

    @property
    def _can_ask(self) -> bool:
        return self.serves_lookups and self._lookups.has_room

    def _after_inquiry(self, first_key: bytes, error: Exception | None) -> None:
        self._unanswered.discard(first_key)
        if error:
            self._inquired_at.pop(first_key, None)
