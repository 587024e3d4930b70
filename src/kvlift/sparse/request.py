"""One request's rows, and how they are saved to a `Cache` and filled from it."""

import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch import Tensor

from kvlift.cache import Cache
from kvlift.cache.cache import Integers
from kvlift.core.keys import Hashes
from kvlift.errors import KVLiftError, UsageError
from kvlift.sparse.core import SparseCore
from kvlift.sparse.host import HostPool
from kvlift.sparse.pages import RequestPages
from kvlift.sparse.shape import is_within
from kvlift.worker.saver import Saved
from kvlift.worker.signals import deferred_signals


class Request:
    """One sequence's rows in a `SparseKV`. `SparseKV.open` makes it."""

    def __init__(self, core: SparseCore, pages: RequestPages) -> None:
        self._core = core
        self._pages = pages
        self._pending_fill: tuple[Future[int], list[Hashable]] | None = None
        """A fill that the bookkeeping doesn't know the result of yet, and the keys of the pages that it asked for."""

    @property
    def length(self) -> int:
        """The rows that it has in each layer, with those of the current step. This waits for a `fill`."""
        return self._ready_pages().length

    def rollback(self, rows: int) -> None:
        """Take back the last `rows` of those that the latest step appended. That ends the step."""
        pages = self._ready_pages()
        max_rows = pages.length - pages.final_length
        if not is_within(rows, 0, max_rows):
            raise UsageError(
                f"can't roll back {rows!r} rows, but 0 to {max_rows}: "
                "rows are final once they are saved, or the next step begins"
            )
        with deferred_signals:
            self._core.end_step_of(pages)
            self._core.allocator.roll_back(pages, int(rows))

    def gather(self, layer: int) -> Tensor:
        """Copy all its rows of one layer to a new tensor on the device, for a prefill, whose queries are too many."""
        core = self._core
        pages = self._ready_pages()
        if core.step is None or pages not in core.step:
            raise UsageError(
                "gather works within a step: name the request in `begin`, with 0 rows if it has no new ones"
            )
        core.shape.check_layer(layer)
        out = torch.empty(pages.length, core.rows.shape[2], dtype=core.rows.dtype, device=core.rows.device)
        if pages.length:
            core.swapper.gather(pages.slot, layer, out)
        return out

    def save(self, cache: Cache, tokens: "Integers | Hashes", salt: str | None = None) -> Future[Saved]:
        """Save as many of `tokens` as have rows, from the host pool. That makes those rows final, and ends the step.

        The request may go on, or close, at once. On a rank that doesn't write, the result says 0 tokens.
        """
        core = self._core
        pages = self._ready_pages()
        tokens, page_keys = self._tokens_and_page_keys(cache, tokens, salt, pages.length)
        with deferred_signals:
            core.end_step_of(pages)
            core.seal([pages])
            core.allocator.set_keys(pages, page_keys)
            if core.pool.is_writer:
                core.order_after_mirror(core.allocator.last_mirror)
                saving = cache.save(tokens, pages.host_pages, salt, kv=core.host_kv)
                core.hold_host_pages(saving, pages)
            else:
                saving = Future()
                saving.set_result(Saved())
        return saving

    def fill(self, cache: Cache, tokens: "Integers | Hashes", salt: str | None = None) -> Future[int]:
        """Load the stored prefix of `tokens` into an empty request's host pages. Every rank's result is its length.

        Pages of the same prefix that are still resident are read in place. If the cache got that prefix from another
        computation, the two copies may differ by rounding.
        """
        core = self._core
        pages = self._ready_pages()
        if pages.length:
            raise UsageError(f"only an empty request can be filled, and this one has {pages.length:,} rows")
        tokens, page_keys = self._tokens_and_page_keys(cache, tokens, salt, pages.reserved_tokens)
        pool = core.pool
        fill_number = core.last_fill + 1
        filled: Future[int] = Future()
        filled.set_running_or_notify_cancel()

        def finish(loading: Future[Any]) -> None:
            num_tokens = loading.result().tokens
            pool.publish_fill(fill_number, num_tokens)
            filled.set_result(num_tokens)

        with deferred_signals:
            core.end_step_of(pages)
            if pool.is_writer:
                # A closed request's mirror may still be writing to these pages.
                core.order_after_mirror(core.allocator.last_mirror)
                loading = cache.load(tokens, pages.host_pages, salt, kv=core.host_kv)
                loading.add_done_callback(finish)
                core.hold_host_pages(filled, pages)
            else:
                arguments = (pool, fill_number, filled)
                threading.Thread(target=_wait_for_fill, args=arguments, name="kvlift-fill", daemon=True).start()
            core.last_fill = fill_number
            self._pending_fill = (filled, page_keys)
        return filled

    def close(self) -> None:
        """Give back its memory. That ends a step which it is in. Calling it again does nothing."""
        if self._is_open:
            self._core.release(self._pages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_open(self) -> bool:
        return not self._core.is_closed and self._core.allocator.requests.get(self._pages.slot) is self._pages

    def _ready_pages(self) -> RequestPages:
        """Return the request's pages, after waiting for a pending fill and accounting for what it restored."""
        if not self._is_open:
            raise UsageError("the request is closed")
        if self._pending_fill:
            filled, page_keys = self._pending_fill
            num_pages = filled.result() // self._core.shape.page_tokens
            with deferred_signals:
                self._core.allocator.adopt_prefix(self._pages, page_keys[:num_pages])
                self._pending_fill = None
        return self._pages

    def _tokens_and_page_keys(
        self, cache: Cache, tokens: Any, salt: str | None, max_tokens: int
    ) -> tuple[Any, list[Hashable]]:
        """Return the first `max_tokens` tokens, and a key for each page of their whole chunks."""
        if not isinstance(cache, Cache):
            raise UsageError(f"cache must be a kvlift.Cache, not a {type(cache).__name__}")
        if isinstance(tokens, Hashes):
            tokens = Hashes(tokens.values[: max_tokens // tokens.tokens_each], tokens.tokens_each)
        elif hasattr(tokens, "__getitem__"):
            tokens = tokens[:max_tokens]
        checked_kv = cache._layout.check_kv(self._core.host_kv)
        checked = cache._layout.check_tokens(tokens, salt, checked_kv)
        chunk_keys = checked.prefix.keys(checked.num_chunks)
        pages_per_chunk = cache.chunk_tokens // self._core.shape.page_tokens
        return tokens, [(chunk_key, page) for chunk_key in chunk_keys for page in range(pages_per_chunk)]


def _wait_for_fill(pool: HostPool, number: int, filled: Future[int]) -> None:
    """On a rank that only reads the pool: give `filled` the result of the writer's fill."""
    try:
        filled.set_result(pool.wait_for_fill(number))
    except KVLiftError as error:
        filled.set_exception(error)
