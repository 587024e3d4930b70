"""Reserving a worker's GPU memory before the worker, or its store, has started."""

from contextlib import closing
from typing import TYPE_CHECKING

from kvlift.client import BlockingClient, StoreDown
from kvlift.config import Settings
from kvlift.host import memory

if TYPE_CHECKING:
    import torch

    from kvlift.transfer.cuda.reservation import GpuReservation


def reserve_gpu_memory(device: "torch.device", settings: Settings) -> "GpuReservation | None":
    """Hold the memory that the mover will need, so that the engine sizes its KV pool without it. None on a CPU."""
    if device.type != "cuda":
        return None
    from kvlift.transfer.cuda.reservation import GpuReservation

    return GpuReservation(device, expected_arena_bytes(settings) if settings.pin_memory else 0)


def expected_arena_bytes(settings: Settings) -> int:
    if not settings.store:
        return settings.host_size or memory.arena_size(None, claimed=0)
    try:
        with closing(BlockingClient.connect(settings.store)) as client:
            return client.capacity
    except (StoreDown, OSError):
        # It may start later, and take all the memory that is free. The automatic size is a quarter of that.
        return 4 * memory.arena_size(None, claimed=0)
