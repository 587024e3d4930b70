"""`SparseKV`, which checks each call of a step and hands it on."""

from collections.abc import Collection, Mapping
from math import gcd
from typing import Self

import torch
from torch import Tensor

from kvlift.errors import ConfigError, UsageError
from kvlift.layout import PagedKV
from kvlift.sparse.core import SparseCore
from kvlift.sparse.request import Request
from kvlift.sparse.shape import MAX_TOKENS, SparseShape, is_within
from kvlift.sparse.stats import SparseStats, collect_stats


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
        shape = SparseShape.from_arguments(
            layers=layers,
            row_bytes=row_bytes,
            top_k=top_k,
            page_tokens=page_tokens,
            max_requests=max_requests,
            max_tokens=max_tokens,
            max_queries=max_queries,
            hot_rows=hot_rows,
            host_size=host_size,
            resident_size=resident_size,
            shared_layers=shared_layers,
        )
        self._shape = shape
        if not isinstance(dtype, torch.dtype) or row_bytes % dtype.itemsize:
            raise ConfigError(f"dtype is {dtype!r}: name a torch dtype whose size divides row_bytes, {row_bytes}")
        try:
            # Tensors that are made in inference mode can't be written outside it.
            with torch.inference_mode(False):
                self._core = SparseCore(shape, dtype, _checked_device(device), pool)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{device} has no room for {shape.device_rows:,} rows in each layer: "
                "lower resident_size, max_requests or hot_rows"
            ) from None
        self._index_group_by_layer = {layer: group for group, layer in enumerate(shape.index_layers)}

    @property
    def rows(self) -> Tensor:
        """The device's rows, by layer and by the numbers that `resolve` gives. It never moves; only read it."""
        return self._open_core().rows

    @property
    def host(self) -> PagedKV:
        """The host pool, to make a `Cache` with."""
        return self._open_core().host_kv

    @property
    def pool(self) -> str:
        """What the other ranks of this host pass as `pool`, to read this rank's host pool."""
        return self._open_core().pool.handle

    @property
    def max_append(self) -> int:
        """The most rows that one request may append in one step."""
        return self._shape.max_append

    def open(self, tokens: int) -> Request:
        """Set host memory aside for a request's prompt and all that it may generate, or raise `PoolFull`."""
        max_tokens = min(self._shape.max_tokens, self._shape.host_rows)
        if not is_within(tokens, 1, max_tokens):
            raise UsageError(f"max_tokens and host_size allow a request 1 to {max_tokens:,} tokens, not {tokens!r}")
        core = self._open_core()
        return Request(core, core.open(int(tokens)))

    def begin(self, batch: Mapping[Request, int]) -> None:
        """Start a step. `batch` has its requests in order, each with the number of rows that it appends."""
        core = self._open_core()
        if not _is_batch_of(core, batch):
            raise UsageError("batch must map requests of this SparseKV to the numbers of their new rows")
        core.begin({request._ready_pages(): int(num_rows) for request, num_rows in batch.items()})

    def append(self, layer: int, rows: Tensor) -> None:
        """Write a layer's new rows: each request's, in the batch's order, and then any padding."""
        core = self._core
        shape = self._shape
        self._check_within_step(layer)
        self._check_tensor(rows, "rows", core.rows.dtype, alignment=gcd(shape.row_bytes, 16))
        if rows.shape[1:] != core.rows.shape[2:] or not core.num_new_rows <= len(rows) <= shape.resident_rows:
            raise UsageError(
                f"rows must be {core.num_new_rows:,} to {shape.resident_rows:,} rows of {core.rows.shape[2]} values, "
                f"not of shape {tuple(rows.shape)}"
            )
        if len(rows):
            core.swapper.append(layer, rows)

    def resolve(self, layer: int, positions: Tensor) -> Tensor:
        """Return where `positions[entry, query, k]` are in `rows[layer]`, after fetching those that the device lacks.

        Padding resolves to -1: an entry beyond the batch, or a position that is negative or beyond its request's
        length. The answer serves the layers that share this one's index too. The next call overwrites it.
        """
        core = self._core
        shape = self._shape
        self._check_within_step(layer)
        if layer not in self._index_group_by_layer:
            raise UsageError(f"layer {layer} shares an index: use the answer of the layer that has it")
        self._check_tensor(positions, "positions", torch.int32, alignment=4)
        min_entries = len(core.step) if core.step else 1
        if not (min_entries <= len(positions) <= shape.max_requests and 0 < positions[0].numel() <= shape.hot_rows):
            raise UsageError(
                f"positions must be {min_entries} to {shape.max_requests} entries of 1 to {shape.hot_rows:,} positions "
                f"each, not of shape {tuple(positions.shape)}"
            )
        core.swapper.resolve(self._index_group_by_layer[layer], positions)
        return core.tables.resolved[: positions.numel()].view_as(positions)

    def stats(self) -> SparseStats:
        """Return the counters and gauges. This waits for the device, so call it between steps."""
        return collect_stats(self._open_core())

    def close(self) -> None:
        """Wait for saves and fills, and close all requests. Calling it again does nothing."""
        if not self._core.is_closed:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_core(self) -> SparseCore:
        if self._core.is_closed:
            raise UsageError("the SparseKV is closed")
        return self._core

    def _check_within_step(self, layer: int) -> None:
        if self._open_core().step is None:
            raise UsageError("call `begin` first: a step ends when one of its requests rolls back, saves or closes")
        self._shape.check_layer(layer)

    def _check_tensor(self, tensor: object, name: str, dtype: torch.dtype, alignment: int) -> None:
        device = self._core.rows.device
        if isinstance(tensor, Tensor):
            is_right_kind = tensor.dtype == dtype and tensor.device == device and tensor.dim() > 1
            if is_right_kind and tensor.is_contiguous() and tensor.data_ptr() % alignment == 0:
                return
            given = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        else:
            given = type(tensor).__name__
        raise UsageError(
            f"{name} must be a contiguous {dtype} tensor on {device}, of several dimensions and aligned to "
            f"{alignment} bytes; got {given}"
        )


def _is_batch_of(core: SparseCore, batch: object) -> bool:
    if not isinstance(batch, Mapping):
        return False
    return all(
        isinstance(request, Request) and request._core is core and is_within(num_rows, 0, MAX_TOKENS)
        for request, num_rows in batch.items()
    )


def _checked_device(device: torch.device | str) -> torch.device:
    """Return the device with its index filled in."""
    try:
        resolved = torch.empty(0, device=device).device
    except (AssertionError, RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ConfigError(f'device is {device!r}: write "cpu", or a GPU that this torch can see, as in "cuda:0"')
    return resolved
