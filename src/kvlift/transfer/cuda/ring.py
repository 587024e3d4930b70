"""One direction of the link: two streams that take turns on the slots of a ring, and the jobs' tables."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from kvlift.transfer.codec import Array
from kvlift.transfer.cuda.driver import Driver, Event
from kvlift.transfer.cuda.route import SLOT
from kvlift.units import MIB

TABLE_BYTES = 8 * MIB


class Ring:
    """`filler` fills a slot, then `drainer` empties it, while the next is being filled. Not thread-safe."""

    def __init__(self, driver: Driver, slots: int) -> None:
        self._driver = driver
        self.filler, self.drainer = driver.stream(), driver.stream()
        self._memory = driver.allocate(slots * SLOT)
        self._slots: deque[tuple[int, Event | None]] = deque(
            (self._memory.data_ptr() + slot * SLOT, None) for slot in range(slots)
        )
        self._tables = driver.allocate(TABLE_BYTES)
        self._staging = driver.pinned(TABLE_BYTES)
        self._staging_address: int = self._staging.ctypes.data
        # Positions count up for ever, and are taken modulo the size. Each user ends at its event.
        self._start = self._end = 0
        self._users: deque[tuple[int, Event]] = deque()

    def upload(self, tables: Sequence[Array]) -> list[int]:
        """Send tables to the GPU ahead of the next fill. They stay until the event given to `retire`."""
        *offsets, size = accumulate((-(-table.nbytes // 16) * 16 for table in tables), initial=0)
        assert size <= TABLE_BYTES
        self._start = (
            self._end if self._end % TABLE_BYTES + size <= TABLE_BYTES else -(-self._end // TABLE_BYTES) * TABLE_BYTES
        )
        self._end = self._start + size
        while self._users:
            start, event = self._users[0]
            if not event.done():
                if self._end - start <= TABLE_BYTES:
                    break
                event.synchronize()
            self._users.popleft()
        at = self._start % TABLE_BYTES
        for table, offset in zip(tables, offsets, strict=True):
            # Through a memoryview, since numpy would give up the GIL for a copy.
            self._staging.data[at + offset : at + offset + table.nbytes] = np.ascontiguousarray(table).data.cast("B")
        device = self._tables.data_ptr() + at
        self.filler.copy(device, self._staging_address + at, size)
        return [device + offset for offset in offsets]

    def retire(self, event: Event) -> None:
        self._users.append((self._start, event))

    def turn(self, fill: Callable[[int], None], drain: Callable[[int], None], last: bool) -> Event:
        """Enqueue one step through the next slot. Both callbacks get its address."""
        slot, free = self._slots[0]
        if free:
            self.filler.wait(free)
        fill(slot)
        self.drainer.wait(self.filler.record())
        drain(slot)
        drained = self.drainer.record(sleeping=last)
        self._slots[0] = slot, drained
        self._slots.rotate(-1)
        return drained

    def synchronize(self) -> None:
        self.filler.synchronize()
        self.drainer.synchronize()

    def close(self) -> None:
        self.synchronize()
        self._driver.unpin(self._staging_address)
        self.filler.close()
        self.drainer.close()
