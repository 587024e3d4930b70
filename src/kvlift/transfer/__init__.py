"""Moving chunks between an engine's KV pages and the arena, which is the store's shared host memory.

`mover.py` is the interface, and `cpu.py` and `cuda/` implement it. `chunk.py`, `codec.py` and `fp8_codec.py` define
the stored bytes.
"""

from typing import TYPE_CHECKING

from kvlift.transfer.mover import Mover

if TYPE_CHECKING:
    import torch


def mover_for(device: "torch.device", pin: bool) -> Mover:
    # Imported here because Triton comes only with torch's CUDA builds.
    if device.type == "cuda":
        from kvlift.transfer.cuda.driver import driver_for
        from kvlift.transfer.cuda.mover import CudaMover

        return CudaMover(driver_for(device), pin)
    from kvlift.transfer.cpu import CpuMover

    return CpuMover()
