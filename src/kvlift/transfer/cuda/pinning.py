"""Page-locking the arena, in pieces and in the background, so that a large one doesn't hold up start-up."""

import logging
import threading
from collections.abc import Iterable

import numpy as np

from kvlift.core.groups import ceil_div
from kvlift.host.mapping import populate
from kvlift.transfer.chunk import StoredChunk
from kvlift.transfer.cuda.driver import CudaDriver
from kvlift.transfer.mover import DeviceError
from kvlift.transfer.places import byte_ranges
from kvlift.units import MIB, format_size

PIECE_BYTES = 64 * MIB
"""One DMA can't span two pieces. Registering one stalls the engine's own CUDA calls, so they stay small."""
NUM_THREADS = 4

log = logging.getLogger("kvlift")


class PinnedArena:
    """The arena as the GPU sees it. If `pin` is set, threads start to pin it at once."""

    def __init__(self, driver: CudaDriver, memory: memoryview, pin: bool) -> None:
        self._driver = driver
        self.memory = memory
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data
        num_pieces = ceil_div(len(memory), PIECE_BYTES)
        self._pinned = [False] * num_pieces
        self._piece_locks = [threading.Lock() for _ in range(num_pieces)]
        self._is_all_pinned = False
        # Once this is False, no piece changes state again: a piece must never be registered under a copy.
        self._may_pin = pin
        self._warned = threading.Lock()
        """The first thread to fail takes this for good, so that there is only one warning."""
        self._threads: list[threading.Thread] = []
        if pin:
            for first_piece in range(NUM_THREADS):
                pieces = range(first_piece, num_pieces, NUM_THREADS)
                thread = threading.Thread(target=self._pin_all, args=(pieces,), name="kvlift-pin", daemon=True)
                self._threads.append(thread)
        for thread in self._threads:
            thread.start()

    def ensure_pinned(self, chunks: Iterable[StoredChunk]) -> bool:
        """Pin these chunks' pieces ahead of their turn. Return False if any of them will stay unpinned."""
        if self._is_all_pinned:
            return True
        pieces: set[int] = set()
        for chunk in chunks:
            for start, length in byte_ranges(chunk.place, 0, chunk.size):
                last_byte = start + length - 1
                pieces.update(range(start // PIECE_BYTES, last_byte // PIECE_BYTES + 1))
        results = [self._pin(piece) for piece in pieces]
        self._is_all_pinned = all(self._pinned)
        return all(results)

    def join(self) -> None:
        """Wait for the background threads to end."""
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        self._may_pin = False
        self.join()
        with self._driver:
            for piece, is_pinned in enumerate(self._pinned):
                if is_pinned:
                    self._driver.unpin(self.address + piece * PIECE_BYTES)

    def _pin_all(self, pieces: range) -> None:
        for piece in pieces:
            self._pin(piece)

    def _pin(self, piece: int) -> bool:
        """Pin a piece if that is still to be done, and return whether it is pinned."""
        with self._piece_locks[piece]:
            if self._may_pin and not self._pinned[piece]:
                offset = piece * PIECE_BYTES
                size = min(PIECE_BYTES, len(self.memory) - offset)
                # Faulting the pages in is most of the work. The driver would hold its lock for that, and we don't.
                populate(self.address + offset, size)
                try:
                    with self._driver:
                        self._driver.pin(self.address + offset, size)
                    self._pinned[piece] = True
                except DeviceError as error:
                    self._give_up(error)
            return self._pinned[piece]

    def _give_up(self, error: DeviceError) -> None:
        self._may_pin = False
        if self._warned.acquire(blocking=False):
            log.warning(
                "kvlift could pin only %s of its %s of host memory (%s), and copies to the rest are several times "
                "slower. Lower host_size, or raise the limit on locked memory.",
                format_size(sum(self._pinned) * PIECE_BYTES),
                format_size(len(self.memory)),
                error,
            )
