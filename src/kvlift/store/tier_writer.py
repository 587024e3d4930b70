"""Writing chunks from host memory down to a lower tier, in the order in which they were offered."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from kvlift.config import Writes
from kvlift.core.places import PAGE
from kvlift.store.activity import Activity
from kvlift.store.holds import Pin
from kvlift.store.index import Index
from kvlift.tiers import checksum
from kvlift.tiers.executor import TierExecutor
from kvlift.tiers.tier import Operation, Views

CATCH_UP_SECONDS = 1.0

WritePolicy = Writes | Literal["none"]


@dataclass(eq=False)
class _Batch:
    prefix: Sequence[bytes]
    waiting: deque[Pin] = field(default_factory=deque)
    writing: int = 0
    then: Callable[[], object] | None = None


class TierWriter:
    """To one level: tiers of one name, any of which may take a chunk. A chunk is pinned until it is written."""

    def __init__(
        self,
        guards: Sequence[TierExecutor],
        policy: WritePolicy,
        index: Index,
        views: Callable[[Pin], Views],
        activity: Activity,
    ) -> None:
        self.guards, self.policy, self._index, self._views = deque(guards), policy, index, views
        self._activity = activity
        self._batches: deque[_Batch] = deque()
        self._pending: dict[bytes, Pin] = {}
        self._pending_pages = 0
        self.written_bytes = self.skipped_chunks = 0
        self.owed: dict[bytes, None] = {}
        """Chunks in host memory that were offered but could not be written then."""
        self._caught_up = 0.0

    @property
    def writable(self) -> bool:
        return any(guard.writable for guard in self.guards)

    def offer(self, prefix: Sequence[bytes], patient: bool, after_pages: int = 0) -> None:
        """Write those chunks that host memory has and this level lacks. They may continue a longer prefix.

        Unless their saver is `patient`, they may pin only half of the arena, so that a slow tier doesn't slow RAM.
        """
        lacking = set(prefix).difference(self._pending)
        for guard in self.guards:
            lacking = {key for key in lacking if key not in guard.tier.keys}
        if not (lacking := {key for key in lacking if key in self._index.keys}):
            return
        batch, room = _Batch(prefix), sum(guard.tier.pages for guard in self.guards if guard.writable)
        room -= after_pages
        for key in prefix:
            # Beyond the level's size, a prefix's tail would only evict its head.
            room -= (pages := self._pages(key))
            if room < 0 or not (patient or self._pending_pages + pages <= self._index.pages // 2):
                break
            if key in lacking:
                lacking.remove(key)
                batch.waiting.append(pin := self._index.pin(key))
                self._pending[key] = pin
                self._pending_pages += pin.chunk.pages
        self.skipped_chunks += len(lacking)
        if room >= 0 or not self.writable:
            self.owed |= dict.fromkeys(filter(lacking.__contains__, prefix))
        if batch.waiting:
            self._batches.append(batch)

    def is_pending(self, key: bytes) -> bool:
        return key in self._pending

    def catch_up(self, patient: bool) -> None:
        if self.owed and self.writable:
            owed, self.owed, self._caught_up = [*self.owed], {}, time.monotonic()
            skipped = self.skipped_chunks
            self.offer(owed, patient)
            self.skipped_chunks = skipped

    def after_all(self, then: Callable[[], object]) -> None:
        """Call `then` once all that has been offered so far is written or given up."""
        self._batches.append(_Batch((), then=then))

    def cancel(self, doomed: Callable[[bytes], bool]) -> None:
        """These must not arrive. Those already under way count as failed when they end."""
        self._pending = {key: pin for key, pin in self._pending.items() if not doomed(key)}

    def pump(self) -> None:
        if not self._batches and time.monotonic() > self._caught_up + CATCH_UP_SECONDS:
            self.catch_up(patient=False)
        for batch in self._batches:
            while batch.waiting and self._start(batch):
                batch.waiting.popleft()
            if batch.waiting:
                break
        while self._batches and not (self._batches[0].waiting or self._batches[0].writing):
            batch = self._batches.popleft()
            for guard in self.guards:
                guard.tier.touch(batch.prefix)
            if batch.then:
                batch.then()

    def _start(self, batch: _Batch) -> bool:
        """Whether the batch's next chunk is dealt with."""
        pin = batch.waiting[0]
        takers = [guard for guard in self.guards if guard.writable and guard.tier.pages >= pin.chunk.pages]
        if not takers or self._pending.get(pin.key) is not pin:
            self._give_up(pin)
            self._release(pin)
            return True
        for guard in takers:
            views = self._views(pin)
            if guard.writes.has_room and (operation := guard.tier.write(pin.key, pin.chunk, views)):
                sealed = Operation(partial(_seal_then, views, operation.run), partial(self._end, pin, operation))
                timed = self._activity.timed(sealed, f"{guard.tier.name}_write", PAGE * pin.chunk.pages)
                guard.writes.submit(timed, partial(self._answer, batch, pin), partial(self._release, pin))
                batch.writing += 1
                self.guards.rotate(-1)
                return True
        if any(own.writing for own in self._batches) or any(guard.tier.erasing for guard in takers):
            return False
        # It has nothing left to evict: the drive is full, or writes that timed out hold its room.
        self._give_up(pin)
        self._release(pin)
        return True

    def _end(self, pin: Pin, operation: Operation, ok: bool) -> None:
        operation.end(ok and self._pending.get(pin.key) is pin)

    def _answer(self, batch: _Batch, pin: Pin, error: Exception | None) -> None:
        batch.writing -= 1
        if error:
            self._give_up(pin)
        else:
            self.written_bytes += PAGE * pin.chunk.pages

    def _give_up(self, pin: Pin) -> None:
        if self._pending.get(pin.key) is pin:
            self.skipped_chunks += 1
            self.owed[pin.key] = None

    def _release(self, pin: Pin) -> None:
        if self._pending.get(pin.key) is pin:
            del self._pending[pin.key]
        self._pending_pages -= pin.chunk.pages
        self._index.unpin(pin)

    def _pages(self, key: bytes) -> int:
        if key in self._index.keys:
            return self._index.describe(key).pages
        return next((guard.tier.describe(key).pages for guard in self.guards if key in guard.tier.keys), 0)


def _seal_then(views: Views, run: Callable[[], object]) -> None:
    checksum.seal(views)
    run()
