"""One direction of the link: two streams that take turns on the slots of a ring, and the jobs' tables."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import cycle

from kvlift.transfer.chunk import round_up
from kvlift.transfer.cuda.driver import Driver, Event, OwnStream
from kvlift.transfer.cuda.group_transfer import Step
from kvlift.units import MIB

SLOTS = 2
TABLE_BYTES = 4 * MIB

Stage = Callable[[OwnStream, Step, int], None]


class Ring:
    """`filler` fills a slot, then `drainer` empties it, while the other is being filled. Not thread-safe."""

    def __init__(self, driver: Driver, slot_bytes: int) -> None:
        self._driver = driver
        self.filler, self.drainer = driver.stream(), driver.stream()
        self._memory = driver.allocate(SLOTS * slot_bytes)
        self._slots = cycle([(self._memory.data_ptr() + n * slot_bytes, driver.event()) for n in range(SLOTS)])
        self._filled = driver.event()
        self._tables = driver.allocate(TABLE_BYTES)
        self._staging = driver.pinned(TABLE_BYTES)
        self._addresses: tuple[int, int] = self._tables.data_ptr(), self._staging.ctypes.data
        # Positions count up for ever, and are taken modulo the size. Each user ends at its event.
        self._start = self._end = 0
        self._users: deque[tuple[int, Event]] = deque()

    def upload(self, stream: OwnStream, tables: Iterable[bytes]) -> list[int]:
        """Send tables to the GPU, and return their addresses. They stay until the event given to `retire`."""
        offsets, joined = [], bytearray()
        for table in tables:
            offsets.append(len(joined))
            joined += table.ljust(round_up(len(table), 16))
        size = len(joined)
        assert size <= TABLE_BYTES
        self._start = self._end if self._end % TABLE_BYTES + size <= TABLE_BYTES else round_up(self._end, TABLE_BYTES)
        self._end = self._start + size
        while self._users and self._end - self._users[0][0] > TABLE_BYTES:
            self._users.popleft()[1].synchronize()
        at = self._start % TABLE_BYTES
        self._staging.data[at : at + size] = joined
        device, host = self._addresses
        stream.copy(device + at, host + at, size)
        return [device + at + offset for offset in offsets]

    def retire(self, event: Event) -> None:
        while self._users and self._users[0][1].done():
            self._users.popleft()
        self._users.append((self._start, event))

    def turn(self, step: Step, fill: Stage, drain: Stage) -> None:
        """Enqueue one step through the next slot."""
        slot, drained = next(self._slots)
        self.filler.wait(drained)
        fill(self.filler, step, slot)
        self.drainer.wait(self.filler.record(self._filled))
        drain(self.drainer, step, slot)
        self.drainer.record(drained)

    def synchronize(self) -> None:
        self.filler.synchronize()
        self.drainer.synchronize()

    def close(self) -> None:
        self.synchronize()
        self._driver.unpin(self._staging.ctypes.data)
        self.filler.close()
        self.drainer.close()
