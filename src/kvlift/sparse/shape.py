"""The sizes that every table and kernel of a `SparseKV` is built for."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from kvlift.errors import ConfigError, UsageError
from kvlift.layout.paged import MAX_LAYERS
from kvlift.units import format_size, parse_size

MAX_HOT_ROWS, MAX_REQUESTS, MAX_TOKENS, MAX_ROW_BYTES, MAX_PAGE_TOKENS = 2**15, 4096, 2**24, 2**16, 1024
MAX_ROWS = 2**31 - 2
"""In either pool, and entries in the page table: kernels number them in 32 bits."""


@dataclass(frozen=True)
class Shape:
    layers: int
    row_bytes: int
    page_tokens: int
    max_requests: int
    max_tokens: int
    max_queries: int
    hot_rows: int
    host_pages: int
    resident_pages: int
    leaders: tuple[int, ...]
    """The layers that have an index of their own. Each has a plan, which the layers up to the next one share."""

    @classmethod
    def checked(
        cls, layers: int, row_bytes: int, top_k: int, page_tokens: int, max_requests: int, max_tokens: int,
        max_queries: int, hot_rows: int | None, host_size: object, resident_size: object,
        shared_layers: Collection[int],
    ) -> Self:  # fmt: skip
        layers = _within("layers", layers, 1, MAX_LAYERS)
        row_bytes = _within("row_bytes", row_bytes, 4, MAX_ROW_BYTES)
        top_k = _within("top_k", top_k, 1, MAX_HOT_ROWS)
        page_tokens = _within("page_tokens", page_tokens, 1, MAX_PAGE_TOKENS)
        max_requests = _within("max_requests", max_requests, 1, MAX_REQUESTS)
        max_tokens = _within("max_tokens", max_tokens, 1, min(MAX_TOKENS, MAX_ROWS // 2 // max_requests * page_tokens))
        max_queries = _within("max_queries", max_queries, 1, MAX_HOT_ROWS // top_k)
        if hot_rows is None:
            hot_rows = min((max_queries + 1) * top_k, MAX_HOT_ROWS)
        hot_rows = _within("hot_rows", hot_rows, max_queries * top_k, MAX_HOT_ROWS)
        if row_bytes % 4:
            raise ConfigError(f"row_bytes is {row_bytes}: pad the rows to a multiple of 4 bytes")
        if not isinstance(shared_layers, Collection) or not all(n in range(1, layers) for n in shared_layers):
            raise ConfigError(f"shared_layers is {shared_layers!r}: list layers from 1 to {layers - 1}")

        # Every request can always decode: a tail and a step's new pages each, and as much again to prefill in.
        least = (max_requests + 1) * (1 + -(-max_queries // page_tokens))
        page_bytes, hot = layers * page_tokens * row_bytes, max_requests * hot_rows
        host_pages = _pages("host_size", host_size, page_bytes, 1, MAX_ROWS // page_tokens)
        resident_pages = _pages("resident_size", resident_size, page_bytes, least, (MAX_ROWS // 2 - hot) // page_tokens)
        leaders = tuple(n for n in range(layers) if n not in shared_layers)
        sizes = max_requests, max_tokens, max_queries, hot_rows, host_pages, resident_pages
        return cls(layers, row_bytes, page_tokens, *sizes, leaders)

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
        """In a layer: the resident pages, then each request's hot buffer."""
        return self.resident_rows + self.max_requests * self.hot_rows

    @property
    def prefill_pages(self) -> int:
        """The share of the resident pages that a long prefill may hold."""
        return self.resident_pages // 2

    @property
    def max_append(self) -> int:
        return (self.prefill_pages - 1) * self.page_tokens

    @property
    def plans(self) -> list[range]:
        return [range(*ends) for ends in pairwise([*self.leaders, self.layers])]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def check_layer(self, layer: int) -> None:
        if not is_within(layer, 0, self.layers - 1):
            raise UsageError(f"layer must be from 0 to {self.layers - 1}, not {layer!r}")


def is_within(value: object, low: int, high: int) -> bool:
    """Engines keep their counts in numpy, whose integers are no `int`s."""
    return isinstance(value, int | np.integer) and low <= int(value) <= high


def _within(name: str, value: int, low: int, high: int) -> int:
    if not is_within(value, low, high):
        raise ConfigError(f"{name} is {value!r}: write a whole number from {low:,} to {high:,}")
    return int(value)


def _pages(name: str, size: object, page_bytes: int, least: int, most: int) -> int:
    try:
        pages = parse_size(size) // page_bytes
    except ValueError as error:
        raise ConfigError(f"{name} is {size!r}: {error}") from None
    if not least <= pages <= most:
        bound = (
            f"at least {least * page_bytes:,} bytes" if pages < least else f"at most {format_size(most * page_bytes)}"
        )
        raise ConfigError(f"{name} is {size!r}, and a page of all layers takes {format_size(page_bytes)}: give {bound}")
    return pages
