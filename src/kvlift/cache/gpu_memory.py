"""Reserving a rank's GPU memory before the rank, or its store, has started."""

from contextlib import closing
from typing import TYPE_CHECKING

from kvlift import memory
from kvlift.config import Settings
from kvlift.store.client import Connection, StoreDown

if TYPE_CHECKING:
    import torch

    from kvlift.transfer.cuda.reservation import Reservation


def reserve_gpu_memory(device: "torch.device", settings: Settings) -> "Reservation | None":
    """None on a device that is no GPU."""
    if device.type != "cuda":
        return None
    from kvlift.transfer.cuda.reservation import Reservation

    return Reservation(device, expected_arena_bytes(settings) if settings.pin_memory else 0)


def expected_arena_bytes(settings: Settings) -> int:
    if not settings.store:
        return settings.host_size or memory.arena_size(None, claimed=0)
    try:
        with closing(Connection.to(settings.store)) as store:
            return store.capacity
    except (StoreDown, OSError):
        # It may start later, and take all the memory that is free. The automatic size is a quarter of that.
        return 4 * memory.arena_size(None, claimed=0)
