"""Keeps the device and the host pool in line with the bookkeeping. Arguments have been checked.

Ctrl-C is held back while the two differ: a page that counts as sealed but was never copied would be served wrong.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any

import torch

from kvlift.layout import PagedKV
from kvlift.sparse.host import HostPool
from kvlift.sparse.pages import Pages, RequestPages
from kvlift.sparse.shape import Shape
from kvlift.sparse.swapper import swapper_for
from kvlift.sparse.tables import Tables
from kvlift.worker.signals import deferred_signals


class Core:
    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, pool: str | None) -> None:
        self.shape = shape
        self.pool = HostPool(shape, pool)
        self.pages = Pages(shape)
        self.tables = Tables(shape, device)
        self.swapper = swapper_for(self.tables, self.pool)
        self.rows = self.tables.rows.view(dtype)
        pages = self.swapper.host.view(dtype).view(shape.layers, shape.host_pages, shape.page_tokens, -1)
        self.host = PagedKV(pages.unbind(), axes="block token dim")
        self.step: Mapping[RequestPages, int] | None = None
        """None once the device's picture of it is out of date."""
        self.appended = self.fills = 0
        self.closed = False
        self._started: set[RequestPages] = set()
        self._jobs: dict[Future[Any], list[int]] = {}

    def open(self, tokens: int) -> RequestPages:
        self._jobs = {job: pages for job, pages in self._jobs.items() if not job.done()}
        if self._jobs:
            # Waiting here, rather than choosing other pages, keeps the ranks in agreement.
            given = self.pages.next_host_pages(tokens)
            wait([job for job, pages in self._jobs.items() if not given.isdisjoint(pages)])
        with deferred_signals:
            return self.pages.open(tokens)

    def begin(self, step: Mapping[RequestPages, int]) -> None:
        """If this raises, no request has gained a row."""
        pages, lengths = self.pages, [tenant.length for tenant in step]
        pages.check(step)
        try:
            with deferred_signals:
                self.step = None
                self.seal(pages.tenants.values())
                pages.extend(step)
            if self.pool.writes:
                self.follow(pages.awaited)
            else:
                self.pool.await_mirror(pages.awaited)
            with deferred_signals:
                self._publish(step)
        except BaseException:
            self.step = None
            for tenant, length in zip(step, lengths, strict=True):
                pages.roll_back(tenant, tenant.length - length)
            raise

    def end_step_of(self, tenant: RequestPages) -> None:
        if self.step and tenant in self.step:
            self.step = None

    def seal(self, tenants: Iterable[RequestPages]) -> None:
        if (copies := self.pages.seal(tenants)) and self.pool.writes:
            self.swapper.mirror(copies, self.pages.mirrors)

    def follow(self, mirror: int) -> None:
        if mirror > self.pool.mirrored:
            self.swapper.follow(mirror)

    def track(self, job: Future[Any], tenant: RequestPages) -> None:
        """The job uses the request's host pages, perhaps after the request has closed."""
        self._jobs[job] = tenant.host

    def release(self, tenant: RequestPages) -> None:
        with deferred_signals:
            self.end_step_of(tenant)
            self._started.discard(tenant)
            self.pages.close(tenant)

    def close(self) -> None:
        self.closed = True
        wait(self._jobs)
        self.swapper.close()
        self.pool.close()
        # Requests outlive this, and must not keep the memory.
        del self.swapper, self.tables, self.pool, self.rows, self.host

    def _publish(self, step: Mapping[RequestPages, int]) -> None:
        # Not when it opens: a graph may still be replayed for the slot's last request, until the tables change.
        for tenant in step.keys() - self._started:
            self.tables.empty_hot_buffer(tenant.slot)
        self._started.update(step)
        self.swapper.edit(self.tables.edits(step, self.pages.changes))
        self.pages.changes.clear()
        self.step, self.appended = step, sum(step.values())
