"""The interface between the bookkeeping and a device."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kvlift.sparse.host import HostPool
from kvlift.sparse.tables import Tables
from kvlift.transfer.codec import Array


class Swapper(Protocol):
    """Moves rows, in the order of the caller's current stream. Arguments have been checked."""

    host: Tensor
    """The host pool's bytes by layer and row, as a tensor of the device."""

    def edit(self, edits: Array) -> None:
        """Apply `Tables.edits`."""

    def append(self, layer: int, rows: Tensor) -> None:
        """Copy each row to its target, if it has one. Can be captured."""

    def resolve(self, plan: int, positions: Tensor) -> None:
        """Put each position's row into `Tables.found`, and fetch the misses in all the plan's layers. Can be captured.

        Each miss takes a hot row with the oldest stamp, which no hit of this call has.
        """

    def gather(self, slot: int, layer: int, out: Tensor) -> None:
        """Copy a request's first rows, from wherever they are."""

    def mirror(self, copies: Sequence[tuple[int, int]], number: int) -> None:
        """Start to copy resident pages to host pages, beside later work. The pool has `number` once they are there."""

    def follow(self, number: int) -> None:
        """Order later work after that unfinished mirror, without blocking the caller."""

    def close(self) -> None:
        """Wait for all work."""


def swapper_for(tables: Tables, pool: HostPool) -> Swapper:
    # Imported here because Triton comes only with torch's CUDA builds.
    if tables.rows.is_cuda:
        from kvlift.sparse.cuda import CudaSwapper
        from kvlift.transfer.cuda.driver import driver_for

        return CudaSwapper(tables, pool, driver_for(tables.rows.device))
    from kvlift.sparse.cpu import CpuSwapper

    return CpuSwapper(tables, pool)
