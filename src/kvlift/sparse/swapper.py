"""The interface between the bookkeeping and a device."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kvlift.sparse.host import HostPool
from kvlift.sparse.tables import DeviceTables
from kvlift.transfer.codec import Array


class RowSwapper(Protocol):
    """Moves rows, in the order of the caller's current stream. The caller has checked the arguments."""

    host: Tensor
    """The host pool's bytes by layer and row, as a tensor of the device."""

    def apply_edits(self, edits: Array) -> None:
        """Write the result of `DeviceTables.edits_for` to the device."""

    def append(self, layer: int, rows: Tensor) -> None:
        """Copy each new row to its target, if it has one. A CUDA graph may capture this."""

    def resolve(self, index_group: int, positions: Tensor) -> None:
        """Put each position's row into `DeviceTables.resolved`, and fetch the misses in all the group's layers.

        Each miss takes a hot row with the oldest stamp, which no hit of this call has. A CUDA graph may capture this.
        """

    def gather(self, slot: int, layer: int, out: Tensor) -> None:
        """Fill `out` with a request's first rows, from wherever they are."""

    def mirror(self, copies: Sequence[tuple[int, int]], number: int) -> None:
        """Start to copy resident pages to host pages, beside later work. Then set the pool's `finished_mirror`."""

    def order_after_mirror(self, number: int) -> None:
        """Order later work after that unfinished mirror, without blocking the caller."""

    def close(self) -> None:
        """Wait for all work."""


def swapper_for(tables: DeviceTables, pool: HostPool) -> RowSwapper:
    # Imported here because Triton comes only with torch's CUDA builds.
    if tables.rows.is_cuda:
        from kvlift.sparse.cuda import CudaSwapper
        from kvlift.transfer.cuda.driver import driver_for

        return CudaSwapper(tables, pool, driver_for(tables.rows.device))
    from kvlift.sparse.cpu import CpuSwapper

    return CpuSwapper(tables, pool)
