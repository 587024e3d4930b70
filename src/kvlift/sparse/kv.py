"""`SparseKV`, which checks each call of a step and hands it on."""

from collections.abc import Collection, Mapping
from math import gcd
from typing import Self

import torch
from torch import Tensor

from kvlift.errors import ConfigError, UsageError
from kvlift.layout import PagedKV
from kvlift.sparse.core import Core
from kvlift.sparse.request import Request
from kvlift.sparse.shape import MAX_TOKENS, Shape, is_within
from kvlift.sparse.stats import SparseStats, stats_of


class SparseKV:
    """The KV of a model with sparse attention: all of it on the host, and a little of it on the device.

    A step is one `begin`, and then for each layer an `append` and a `resolve`. Those two only launch kernels, so a
    CUDA graph may hold them. Make all calls from one thread, on one stream. `docs/sparse.md` has the arguments.
    """

    def __init__(
        self,
        *,
        layers: int,
        row_bytes: int,
        top_k: int,
        max_requests: int,
        max_tokens: int,
        host_size: int | str,
        resident_size: int | str,
        device: torch.device | str,
        dtype: torch.dtype = torch.uint8,
        max_queries: int = 1,
        hot_rows: int | None = None,
        page_tokens: int = 64,
        shared_layers: Collection[int] = (),
        pool: str | None = None,
    ) -> None:
        limits = top_k, page_tokens, max_requests, max_tokens, max_queries, hot_rows
        self._shape = shape = Shape.checked(layers, row_bytes, *limits, host_size, resident_size, shared_layers)
        if not isinstance(dtype, torch.dtype) or row_bytes % dtype.itemsize:
            raise ConfigError(f"dtype is {dtype!r}: name a torch dtype whose size divides row_bytes, {row_bytes}")
        try:
            # Tensors that are made in inference mode can't be written outside it.
            with torch.inference_mode(False):
                self._core = Core(shape, dtype, _checked(device), pool)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{device} has no room for {shape.device_rows:,} rows in each layer: "
                "lower resident_size, max_requests or hot_rows"
            ) from None
        self._plans = {layer: plan for plan, layer in enumerate(shape.leaders)}

    @property
    def rows(self) -> Tensor:
        """The device's rows, by layer and by the numbers that `resolve` gives. It never moves; only read it."""
        return self._open.rows

    @property
    def host(self) -> PagedKV:
        """The host pool, to make a `Cache` with."""
        return self._open.host

    @property
    def pool(self) -> str:
        """What the other ranks of this host pass as `pool`, to read this rank's host pool."""
        return self._open.pool.handle

    @property
    def max_append(self) -> int:
        """The most rows that one request may append in one step."""
        return self._shape.max_append

    def open(self, tokens: int) -> Request:
        """Set host memory aside for a request's prompt and all that it may generate, or raise `PoolFull`."""
        most = min(self._shape.max_tokens, self._shape.host_rows)
        if not is_within(tokens, 1, most):
            raise UsageError(f"max_tokens and host_size allow a request 1 to {most:,} tokens, not {tokens!r}")
        return Request(self._open, self._core.open(int(tokens)))

    def begin(self, batch: Mapping[Request, int]) -> None:
        """Start a step. `batch` has its requests in order, each with the number of rows that it appends."""
        core = self._open
        if not isinstance(batch, Mapping) or not all(
            isinstance(request, Request) and request._core is core and is_within(rows, 0, MAX_TOKENS)
            for request, rows in batch.items()
        ):
            raise UsageError("batch must map requests of this SparseKV to the numbers of their new rows")
        core.begin({request._tenant: int(rows) for request, rows in batch.items()})

    def append(self, layer: int, rows: Tensor) -> None:
        """Write a layer's new rows: each request's, in the batch's order, and then any padding."""
        core, shape = self._within_step(layer), self._shape
        self._check(rows, "rows", core.rows.dtype, gcd(shape.row_bytes, 16))
        if rows.shape[1:] != core.rows.shape[2:] or not core.appended <= len(rows) <= shape.resident_rows:
            raise UsageError(
                f"rows must be {core.appended:,} to {shape.resident_rows:,} rows of {core.rows.shape[2]} values, "
                f"not of shape {tuple(rows.shape)}"
            )
        if len(rows):
            core.swapper.append(layer, rows)

    def resolve(self, layer: int, positions: Tensor) -> Tensor:
        """Where `positions[entry, query, k]` are in `rows[layer]`, after fetching those that the device lacks.

        Padding resolves to -1: an entry beyond the batch, or a position that is negative or beyond its request's
        length. The answer serves the layers that share this one's index too. The next call overwrites it.
        """
        core, shape = self._within_step(layer), self._shape
        if layer not in self._plans:
            raise UsageError(f"layer {layer} shares an index: use the answer of the layer that has it")
        self._check(positions, "positions", torch.int32, 4)
        least = max(len(core.step or ()), 1)
        if not (least <= len(positions) <= shape.max_requests and 0 < positions[0].numel() <= shape.hot_rows):
            raise UsageError(
                f"positions must be {least} to {shape.max_requests} entries of 1 to {shape.hot_rows:,} positions each, "
                f"not of shape {tuple(positions.shape)}"
            )
        core.swapper.resolve(self._plans[layer], positions)
        return core.tables.found[: positions.numel()].view_as(positions)

    def stats(self) -> SparseStats:
        """This waits for the device, so call it between steps."""
        return stats_of(self._open)

    def close(self) -> None:
        """Wait for saves and fills, and close all requests. Calling it again does nothing."""
        if not self._core.closed:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _open(self) -> Core:
        if self._core.closed:
            raise UsageError("the SparseKV is closed")
        return self._core

    def _within_step(self, layer: int) -> Core:
        if self._open.step is None:
            raise UsageError("call `begin` first: a step ends when one of its requests rolls back, saves or closes")
        self._shape.check_layer(layer)
        return self._core

    def _check(self, tensor: Tensor, name: str, dtype: torch.dtype, alignment: int) -> None:
        device = self._core.rows.device
        if not (
            isinstance(tensor, Tensor)
            and (tensor.dtype, tensor.device) == (dtype, device)
            and tensor.dim() > 1
            and tensor.is_contiguous()
            and tensor.data_ptr() % alignment == 0
        ):
            found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}" if isinstance(tensor, Tensor) else None
            raise UsageError(
                f"{name} must be a contiguous {dtype} tensor on {device}, of several dimensions and aligned to "
                f"{alignment} bytes; got {found or type(tensor).__name__}"
            )


def _checked(device: torch.device | str) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError):
        found = None
    if not found or found.type not in ("cpu", "cuda"):
        raise ConfigError(f'device is {device!r}: write "cpu", or a GPU that this torch can see, as in "cuda:0"')
    return found
