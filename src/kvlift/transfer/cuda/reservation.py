"""Holding the GPU memory that kvlift will need, while an engine sizes its KV cache to fill all that is free."""

import torch

from kvlift.transfer.cuda.driver import driver_for
from kvlift.transfer.cuda.mover import load_ring_bytes
from kvlift.units import GIB, MIB

OTHER_MOVER_BYTES = 140 * MIB
"""What the mover takes beside its load slots: save slots, kernels, and the tables of each tensor-parallel size."""
PAGE_TABLE_BYTES_PER_GIB = 2 * MIB
"""The GPU keeps an entry of 8 bytes for each 4 KiB of pinned host memory."""


class GpuReservation:
    """GPU memory that is held until the mover needs it.

    It comes straight from the driver, so neither torch's allocator nor an engine's sleep mode can hand it out.
    """

    def __init__(self, device: torch.device, arena_bytes: int) -> None:
        self._driver = driver_for(device)
        mover_bytes = load_ring_bytes(self._driver) + OTHER_MOVER_BYTES
        self.size = mover_bytes + arena_bytes * PAGE_TABLE_BYTES_PER_GIB // GIB
        with self._driver:
            self._address = self._driver.call_for_result("cuMemAlloc_v2", self.size)

    def release(self) -> None:
        """Call this just before the mover is made. A second call does nothing."""
        address = self._address
        self._address = 0
        if address:
            with self._driver:
                self._driver.call_blocking("cuMemFree_v2", address)
