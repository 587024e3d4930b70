"""Page-locking the arena, in pieces and in the background, so that a large one doesn't hold up start-up."""

import logging
import threading
from collections.abc import Iterable

import numpy as np

from kvlift.host.mapping import populate
from kvlift.transfer.chunk import StoredChunk
from kvlift.transfer.cuda.driver import Driver
from kvlift.transfer.mover import DeviceError
from kvlift.transfer.places import stretches
from kvlift.units import MIB, format_size

PIECE = 64 * MIB
"""One DMA can't span two pieces. Registering one stalls the engine's own CUDA calls, so they stay small."""
THREADS = 4

log = logging.getLogger("kvlift")


class PinnedArena:
    def __init__(self, driver: Driver, memory: memoryview, pin: bool) -> None:
        self._driver = driver
        self.memory = memory
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data
        count = -(-len(memory) // PIECE)
        self._pinned = [False] * count
        self._locks = [threading.Lock() for _ in range(count)]
        self._complete = False
        # Once clear, no piece changes state again: a piece must never be registered under a copy.
        self._pinning = pin
        self._warned = threading.Lock()
        self._threads = [
            threading.Thread(target=self._pin_all, args=(range(first, count, THREADS),), name="kvlift-pin", daemon=True)
            for first in range(THREADS if pin else 0)
        ]
        for thread in self._threads:
            thread.start()

    def ensure(self, chunks: Iterable[StoredChunk]) -> bool:
        """Pin these chunks' places ahead of their turn. False if some of them will stay unpinned."""
        if self._complete:
            return True
        runs = (run for place, size, _ in chunks for run in stretches(place, 0, size))
        pieces = {piece for start, length in runs for piece in range(start // PIECE, -(-(start + length) // PIECE))}
        pinned = [self._pin(piece) for piece in pieces]
        self._complete = all(self._pinned)
        return all(pinned)

    def join(self) -> None:
        """Wait for the background work to end."""
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        self._pinning = False
        self.join()
        with self._driver:
            for piece, pinned in enumerate(self._pinned):
                if pinned:
                    self._driver.unpin(self.address + piece * PIECE)

    def _pin_all(self, pieces: range) -> None:
        for piece in pieces:
            self._pin(piece)

    def _pin(self, piece: int) -> bool:
        with self._locks[piece]:
            if self._pinning and not self._pinned[piece]:
                address, size = self.address + piece * PIECE, min(PIECE, len(self.memory) - piece * PIECE)
                # Faulting the pages in is most of the work, and unlike the driver holds no lock for it.
                populate(address, size)
                try:
                    with self._driver:
                        self._driver.pin(address, size)
                    self._pinned[piece] = True
                except DeviceError as error:
                    self._give_up(error)
            return self._pinned[piece]

    def _give_up(self, error: DeviceError) -> None:
        self._pinning = False
        if self._warned.acquire(blocking=False):
            log.warning(
                "kvlift could pin only %s of its %s of host memory (%s), and copies to the rest are several times "
                "slower. Lower host_size, or raise the limit on locked memory.",
                format_size(sum(self._pinned) * PIECE),
                format_size(len(self.memory)),
                error,
            )
