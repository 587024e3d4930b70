"""Writing chunks from host memory down to a lower tier, in the order in which they were offered."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from kvlift.config import DiskWrites
from kvlift.core.places import PAGE
from kvlift.store.activity import ActivityCounters
from kvlift.store.entries import ChunkPin, IsErased
from kvlift.store.index import HostIndex
from kvlift.tiers import checksum
from kvlift.tiers.executor import TierExecutor
from kvlift.tiers.tier import TierOperation, Views

RETRY_SECONDS = 1.0
"""An idle writer tries its skipped chunks again this often."""

WritePolicy = DiskWrites | Literal["none"]


@dataclass(eq=False)
class _WriteBatch:
    prefix: Sequence[bytes]
    waiting: deque[ChunkPin] = field(default_factory=deque)
    num_writing: int = 0
    on_done: Callable[[], object] | None = None


class TierWriter:
    """It serves all tiers of one name, any of which may take a chunk. A chunk is pinned until it is written."""

    def __init__(
        self,
        executors: Sequence[TierExecutor],
        policy: WritePolicy,
        index: HostIndex,
        views_of: Callable[[ChunkPin], Views],
        activity: ActivityCounters,
    ) -> None:
        self.executors = deque(executors)
        """It rotates with each write, so that the drives take turns."""
        self.policy = policy
        self.written_bytes = 0
        self.skipped_chunks = 0
        self.keys_to_retry: dict[bytes, None] = {}
        """The chunks in host memory that were offered but could not be written then, in order."""
        self._index = index
        self._views_of = views_of
        self._activity = activity
        self._batches: deque[_WriteBatch] = deque()
        self._pending: dict[bytes, ChunkPin] = {}
        self._pending_pages = 0
        self._retried_at = 0.0

    @property
    def is_writable(self) -> bool:
        return any(executor.is_writable for executor in self.executors)

    def offer(self, prefix: Sequence[bytes], patient: bool, pages_before: int = 0) -> None:
        """Write those chunks that host memory has and these tiers lack. They may continue a longer prefix.

        Unless their saver is `patient`, they may pin only half of the arena, so that a slow tier doesn't slow RAM.
        """
        unwritten = self._unwritten_among(prefix)
        if not unwritten:
            return
        batch = _WriteBatch(prefix)
        capacity_pages = sum(executor.tier.capacity_pages for executor in self.executors if executor.is_writable)
        pages_left = capacity_pages - pages_before
        for key in prefix:
            num_pages = self._pages_of(key)
            pages_left -= num_pages
            if pages_left < 0:
                # Beyond the tiers' size, a prefix's tail would only evict its head.
                break
            if not patient and self._pending_pages + num_pages > self._index.capacity_pages // 2:
                break
            if key in unwritten:
                unwritten.remove(key)
                pin = self._index.pin(key)
                batch.waiting.append(pin)
                self._pending[key] = pin
                self._pending_pages += pin.chunk.num_pages
        self.skipped_chunks += len(unwritten)
        if pages_left >= 0 or not self.is_writable:
            self.keys_to_retry |= dict.fromkeys(filter(unwritten.__contains__, prefix))
        if batch.waiting:
            self._batches.append(batch)

    def is_pending(self, key: bytes) -> bool:
        return key in self._pending

    def retry_skipped(self, patient: bool) -> None:
        if not self.keys_to_retry or not self.is_writable:
            return
        keys = list(self.keys_to_retry)
        self.keys_to_retry = {}
        self._retried_at = time.monotonic()
        # These have been counted as skipped once already.
        skipped_chunks = self.skipped_chunks
        self.offer(keys, patient)
        self.skipped_chunks = skipped_chunks

    def after_pending(self, on_done: Callable[[], object]) -> None:
        """Call `on_done` once all that has been offered so far is written or given up."""
        self._batches.append(_WriteBatch((), on_done=on_done))

    def cancel(self, is_erased: IsErased) -> None:
        """Keep erased chunks from reaching a tier. Writes that are under way count as failed when they end."""
        self._pending = {key: pin for key, pin in self._pending.items() if not is_erased(key, pin.chunk.tenant)}

    def poll(self) -> None:
        """Start as many writes as the tiers take, and end the batches that are written."""
        if not self._batches and time.monotonic() > self._retried_at + RETRY_SECONDS:
            self.retry_skipped(patient=False)
        for batch in self._batches:
            while batch.waiting and self._start_next(batch):
                batch.waiting.popleft()
            if batch.waiting:
                break
        while self._batches:
            batch = self._batches[0]
            if batch.waiting or batch.num_writing:
                break
            self._batches.popleft()
            for executor in self.executors:
                executor.tier.touch(batch.prefix)
            if batch.on_done:
                batch.on_done()

    def _unwritten_among(self, prefix: Sequence[bytes]) -> set[bytes]:
        """The chunks that host memory has, and that are neither in these tiers nor on their way."""
        host_keys = self._index.keys
        keys = {key for key in prefix if key in host_keys}.difference(self._pending)
        for executor in self.executors:
            keys = executor.unwritten_among(keys, self._index.describe)
        return keys

    def _start_next(self, batch: _WriteBatch) -> bool:
        """Start to write the batch's next chunk, or skip it. False if it has to wait for room."""
        pin = batch.waiting[0]
        candidates = [
            executor
            for executor in self.executors
            if executor.is_writable and executor.tier.capacity_pages >= pin.chunk.num_pages
        ]
        if candidates and self._pending.get(pin.key) is pin:
            for executor in candidates:
                if executor.writes.has_room and self._start_write(executor, batch, pin):
                    return True
            is_writing = any(other.num_writing for other in self._batches)
            if is_writing or any(executor.tier.is_erasing for executor in candidates):
                return False
            # The tiers have nothing left to evict: the drive is full, or writes that timed out hold their room.
        self._skip(pin)
        self._release(pin)
        return True

    def _start_write(self, executor: TierExecutor, batch: _WriteBatch, pin: ChunkPin) -> bool:
        views = self._views_of(pin)
        write = executor.tier.write(pin.key, pin.chunk, views)
        if not write:
            return False
        operation = TierOperation(partial(_seal_and_write, views, write.run), partial(self._end_write, pin, write))
        operation = self._activity.timed(operation, f"{executor.tier.name}_write", PAGE * pin.chunk.num_pages)
        executor.writes.submit(operation, partial(self._after_write, batch, pin), partial(self._release, pin))
        batch.num_writing += 1
        self.executors.rotate(-1)
        return True

    def _end_write(self, pin: ChunkPin, write: TierOperation, succeeded: bool) -> None:
        is_still_wanted = self._pending.get(pin.key) is pin
        write.end(succeeded and is_still_wanted)

    def _after_write(self, batch: _WriteBatch, pin: ChunkPin, error: Exception | None) -> None:
        batch.num_writing -= 1
        if error:
            self._skip(pin)
        else:
            self.written_bytes += PAGE * pin.chunk.num_pages

    def _skip(self, pin: ChunkPin) -> None:
        if self._pending.get(pin.key) is pin:
            self.skipped_chunks += 1
            self.keys_to_retry[pin.key] = None

    def _release(self, pin: ChunkPin) -> None:
        if self._pending.get(pin.key) is pin:
            del self._pending[pin.key]
        self._pending_pages -= pin.chunk.num_pages
        self._index.unpin(pin)

    def _pages_of(self, key: bytes) -> int:
        if key in self._index.keys:
            return self._index.describe(key).num_pages
        for executor in self.executors:
            if key in executor.tier.keys:
                return executor.tier.describe(key).num_pages
        return 0


def _seal_and_write(views: Views, write: Callable[[], object]) -> None:
    checksum.seal(views)
    write()
