"""One request's rows, and their way to and from a `Cache`."""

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
from kvlift.sparse.core import Core
from kvlift.sparse.host import HostPool
from kvlift.sparse.pages import RequestPages
from kvlift.sparse.shape import is_within
from kvlift.worker.saver import Saved
from kvlift.worker.signals import deferred_signals


class Request:
    """Made by `SparseKV.open`."""

    def __init__(self, core: Core, tenant: RequestPages) -> None:
        self._core, self._own = core, tenant
        self._filling: tuple[Future[int], list[Hashable]] | None = None

    @property
    def length(self) -> int:
        """The rows that it has in each layer, with those of the current step. This waits for a `fill`."""
        return self._tenant.length

    def rollback(self, rows: int) -> None:
        """Take back the last `rows` of those that the latest step appended. That ends the step."""
        tenant = self._tenant
        if not is_within(rows, 0, tenant.length - tenant.final):
            raise UsageError(
                f"can't roll back {rows!r} rows, but 0 to {tenant.length - tenant.final}: "
                "rows are final once they are saved, or the next step begins"
            )
        with deferred_signals:
            self._core.end_step_of(tenant)
            self._core.pages.roll_back(tenant, int(rows))

    def gather(self, layer: int) -> Tensor:
        """All its rows of one layer, in a new tensor on the device: for a prefill, whose queries are too many."""
        core, tenant = self._core, self._tenant
        if tenant not in (core.step or ()):
            raise UsageError(
                "gather works within a step: name the request in `begin`, with 0 rows if it has no new ones"
            )
        core.shape.check_layer(layer)
        out = torch.empty(tenant.length, core.rows.shape[2], dtype=core.rows.dtype, device=core.rows.device)
        if tenant.length:
            core.swapper.gather(tenant.slot, layer, out)
        return out

    def save(self, cache: Cache, tokens: "Integers | Hashes", salt: str | None = None) -> Future[Saved]:
        """`Cache.save`, from the host, of as many of `tokens` as have rows. That makes those final, and ends the step.

        The request may go on, or close, at once. On a rank that doesn't write, the result says 0 tokens.
        """
        core, tenant = self._core, self._tenant
        tokens, names = self._pages_of(cache, tokens, salt, tenant.length)
        with deferred_signals:
            core.end_step_of(tenant)
            core.seal([tenant])
            core.pages.name(tenant, names)
            if core.pool.writes:
                core.follow(core.pages.mirrors)
                core.track(saving := cache.save(tokens, tenant.host, salt, kv=core.host), tenant)
            else:
                (saving := Future[Saved]()).set_result(Saved())
        return saving

    def fill(self, cache: Cache, tokens: "Integers | Hashes", salt: str | None = None) -> Future[int]:
        """`Cache.load`, to the host, into a request that has no rows yet. The result is its length, on every rank."""
        core, tenant = self._core, self._tenant
        if tenant.length:
            raise UsageError(f"only an empty request can be filled, and this one has {tenant.length:,} rows")
        tokens, names = self._pages_of(cache, tokens, salt, tenant.reserved)
        filled, pool, number = Future[int](), core.pool, core.fills + 1
        filled.set_running_or_notify_cancel()

        def finish(loading: Future[Any]) -> None:
            pool.post_fill(number, loading.result().tokens)
            filled.set_result(loading.result().tokens)

        with deferred_signals:
            core.end_step_of(tenant)
            if pool.writes:
                # A closed request's mirror may still be writing to these pages.
                core.follow(core.pages.mirrors)
                cache.load(tokens, tenant.host, salt, kv=core.host).add_done_callback(finish)
                core.track(filled, tenant)
            else:
                threading.Thread(
                    target=_await_fill, args=(pool, number, filled), name="kvlift-fill", daemon=True
                ).start()
            core.fills, self._filling = number, (filled, names)
        return filled

    def close(self) -> None:
        """Give back its memory. That ends a step which it is in. Calling it again does nothing."""
        if self._is_open:
            self._core.release(self._own)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _is_open(self) -> bool:
        return not self._core.closed and self._core.pages.tenants.get(self._own.slot) is self._own

    @property
    def _tenant(self) -> RequestPages:
        if not self._is_open:
            raise UsageError("the request is closed")
        if self._filling:
            filled, names = self._filling
            pages = filled.result() // self._core.shape.page_tokens
            with deferred_signals:
                self._core.pages.adopt(self._own, names[:pages])
                self._filling = None
        return self._own

    def _pages_of(self, cache: Cache, tokens: Any, salt: str | None, limit: int) -> tuple[Any, list[Hashable]]:
        """The first `limit` tokens, and a name for each page of their whole chunks."""
        if not isinstance(cache, Cache):
            raise UsageError(f"cache must be a kvlift.Cache, not a {type(cache).__name__}")
        if isinstance(tokens, Hashes):
            tokens = Hashes(tokens.values[: limit // tokens.tokens_each], tokens.tokens_each)
        elif hasattr(tokens, "__getitem__"):
            tokens = tokens[:limit]
        checked = cache._layout.check_tokens(tokens, salt, cache._layout.check_kv(self._core.host))
        each = cache.chunk_tokens // self._core.shape.page_tokens
        return tokens, [(key, page) for key in checked.prefix.keys(checked.num_chunks) for page in range(each)]


def _await_fill(pool: HostPool, number: int, filled: Future[int]) -> None:
    try:
        filled.set_result(pool.await_fill(number))
    except KVLiftError as error:
        filled.set_exception(error)
