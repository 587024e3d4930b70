"""The sizes that every table and kernel of a `SparseKV` is built for."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from kvlift.core.groups import ceil_div
from kvlift.errors import ConfigError, UsageError
from kvlift.layout.paged import MAX_LAYERS
from kvlift.units import format_size, parse_size

MAX_HOT_ROWS = 2**15
MAX_REQUESTS = 4096
MAX_TOKENS = 2**24
MAX_ROW_BYTES = 2**16
MAX_PAGE_TOKENS = 1024
MAX_ROWS = 2**31 - 2
"""The most rows on the host or on the device, and entries in the page table: kernels number them in 32 bits."""


@dataclass(frozen=True)
class SparseShape:
    layers: int
    row_bytes: int
    page_tokens: int
    max_requests: int
    max_tokens: int
    max_queries: int
    hot_rows: int
    host_pages: int
    resident_pages: int
    index_layers: tuple[int, ...]
    """The layers that choose their own top-k. The layers up to the next of them share that choice."""

    @classmethod
    def from_arguments(
        cls,
        *,
        layers: int,
        row_bytes: int,
        top_k: int,
        page_tokens: int,
        max_requests: int,
        max_tokens: int,
        max_queries: int,
        hot_rows: int | None,
        host_size: object,
        resident_size: object,
        shared_layers: Collection[int],
    ) -> Self:
        """Check the arguments of `SparseKV`, and raise `ConfigError` for the first that is wrong."""
        layers = _checked_count("layers", layers, 1, MAX_LAYERS)
        row_bytes = _checked_count("row_bytes", row_bytes, 4, MAX_ROW_BYTES)
        top_k = _checked_count("top_k", top_k, 1, MAX_HOT_ROWS)
        page_tokens = _checked_count("page_tokens", page_tokens, 1, MAX_PAGE_TOKENS)
        max_requests = _checked_count("max_requests", max_requests, 1, MAX_REQUESTS)
        page_table_tokens = MAX_ROWS // 2 // max_requests * page_tokens
        max_tokens = _checked_count("max_tokens", max_tokens, 1, min(MAX_TOKENS, page_table_tokens))
        max_queries = _checked_count("max_queries", max_queries, 1, MAX_HOT_ROWS // top_k)
        if hot_rows is None:
            hot_rows = min((max_queries + 1) * top_k, MAX_HOT_ROWS)
        hot_rows = _checked_count("hot_rows", hot_rows, max_queries * top_k, MAX_HOT_ROWS)
        if row_bytes % 4:
            raise ConfigError(f"row_bytes is {row_bytes}: pad the rows to a multiple of 4 bytes")
        if not isinstance(shared_layers, Collection) or not all(layer in range(1, layers) for layer in shared_layers):
            raise ConfigError(f"shared_layers is {shared_layers!r}: list layers from 1 to {layers - 1}")

        page_bytes = layers * page_tokens * row_bytes
        host_pages = _checked_pages("host_size", host_size, page_bytes, 1, MAX_ROWS // page_tokens)
        # Every request can always decode: it has room for its last page and a step's new ones. As much again is left
        # to prefill in.
        decode_pages = 1 + ceil_div(max_queries, page_tokens)
        min_resident = (max_requests + 1) * decode_pages
        max_resident = (MAX_ROWS // 2 - max_requests * hot_rows) // page_tokens
        resident_pages = _checked_pages("resident_size", resident_size, page_bytes, min_resident, max_resident)
        return cls(
            layers=layers,
            row_bytes=row_bytes,
            page_tokens=page_tokens,
            max_requests=max_requests,
            max_tokens=max_tokens,
            max_queries=max_queries,
            hot_rows=hot_rows,
            host_pages=host_pages,
            resident_pages=resident_pages,
            index_layers=tuple(layer for layer in range(layers) if layer not in shared_layers),
        )

    @property
    def page_bytes(self) -> int:
        """A page spans all layers."""
        return self.layers * self.page_tokens * self.row_bytes

    @property
    def host_rows(self) -> int:
        return self.host_pages * self.page_tokens

    @property
    def resident_rows(self) -> int:
        return self.resident_pages * self.page_tokens

    @property
    def device_rows(self) -> int:
        """The rows of one layer on the device: the resident pages, and then each request's hot buffer."""
        return self.resident_rows + self.max_requests * self.hot_rows

    @property
    def prefill_pages(self) -> int:
        """The most resident pages that a long prefill may hold."""
        return self.resident_pages // 2

    @property
    def max_append(self) -> int:
        return (self.prefill_pages - 1) * self.page_tokens

    @property
    def index_groups(self) -> list[range]:
        """The runs of layers that share one top-k, and so keep the same rows in their hot buffers."""
        return [range(start, stop) for start, stop in pairwise([*self.index_layers, self.layers])]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def check_layer(self, layer: int) -> None:
        if not is_within(layer, 0, self.layers - 1):
            raise UsageError(f"layer must be from 0 to {self.layers - 1}, not {layer!r}")


def is_within(value: object, low: int, high: int) -> bool:
    """Check for an integer from `low` to `high`. Engines keep their counts in numpy, whose integers are no `int`s."""
    return isinstance(value, int | np.integer) and low <= int(value) <= high


def _checked_count(name: str, value: int, low: int, high: int) -> int:
    if not is_within(value, low, high):
        raise ConfigError(f"{name} is {value!r}: write a whole number from {low:,} to {high:,}")
    return int(value)


def _checked_pages(name: str, size: object, page_bytes: int, min_pages: int, max_pages: int) -> int:
    """Return the pages that a size such as "4GB" holds."""
    try:
        num_pages = parse_size(size) // page_bytes
    except ValueError as error:
        raise ConfigError(f"{name} is {size!r}: {error}") from None
    if num_pages < min_pages:
        bound = f"at least {min_pages * page_bytes:,} bytes"
    elif num_pages > max_pages:
        bound = f"at most {format_size(max_pages * page_bytes)}"
    else:
        return num_pages
    raise ConfigError(f"{name} is {size!r}, and a page of all layers takes {format_size(page_bytes)}: give {bound}")
