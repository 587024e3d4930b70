"""Keeps the device and the host pool in line with the bookkeeping.

Ctrl-C is held back while the two differ: a page that counts as sealed but was never copied would be served wrong.
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any

import torch

from kvlift.layout import PagedKV
from kvlift.sparse.host import HostPool
from kvlift.sparse.pages import PageAllocator, RequestPages
from kvlift.sparse.shape import SparseShape
from kvlift.sparse.swapper import swapper_for
from kvlift.sparse.tables import DeviceTables
from kvlift.worker.signals import deferred_signals


class SparseCore:
    """The state that a `SparseKV` and its requests share. They have checked the arguments that they pass."""

    def __init__(self, shape: SparseShape, dtype: torch.dtype, device: torch.device, pool_handle: str | None) -> None:
        self.shape = shape
        self.pool = HostPool(shape, pool_handle)
        self.allocator = PageAllocator(shape)
        self.tables = DeviceTables(shape, device)
        self.swapper = swapper_for(self.tables, self.pool)
        self.rows = self.tables.rows.view(dtype)
        host_pages = self.swapper.host.view(dtype).view(shape.layers, shape.host_pages, shape.page_tokens, -1)
        self.host_kv = PagedKV(host_pages.unbind(), axes="block token dim")
        self.step: Mapping[RequestPages, int] | None = None
        """The rows that each request of the current step appends. None once the device's tables are out of date."""
        self.num_new_rows = 0
        self.last_fill = 0
        self.is_closed = False
        self._started: set[RequestPages] = set()
        """The open requests that have been in a step."""
        self._host_pages_by_job: dict[Future[Any], list[int]] = {}

    def open(self, tokens: int) -> RequestPages:
        jobs = {job: pages for job, pages in self._host_pages_by_job.items() if not job.done()}
        self._host_pages_by_job = jobs
        if jobs:
            # Waiting here, rather than choosing other pages, keeps the ranks in agreement.
            next_pages = self.allocator.next_host_pages(tokens)
            wait([job for job, pages in jobs.items() if not next_pages.isdisjoint(pages)])
        with deferred_signals:
            return self.allocator.open(tokens)

    def begin(self, step: Mapping[RequestPages, int]) -> None:
        """Start a step. If this raises, no request has gained a row."""
        allocator = self.allocator
        old_lengths = [request.length for request in step]
        allocator.check(step)
        try:
            with deferred_signals:
                self.step = None
                self.seal(allocator.requests.values())
                allocator.extend(step)
            if self.pool.is_writer:
                self.order_after_mirror(allocator.required_mirror)
            else:
                self.pool.wait_for_mirror(allocator.required_mirror)
            with deferred_signals:
                self._send_to_device(step)
        except BaseException:
            self.step = None
            for request, old_length in zip(step, old_lengths, strict=True):
                allocator.roll_back(request, request.length - old_length)
            raise

    def end_step_of(self, request: RequestPages) -> None:
        if self.step and request in self.step:
            self.step = None

    def seal(self, requests: Iterable[RequestPages]) -> None:
        """Make their rows final, and start to copy their newly full pages to the host."""
        copies = self.allocator.seal(requests)
        if copies and self.pool.is_writer:
            self.swapper.mirror(copies, self.allocator.last_mirror)

    def order_after_mirror(self, mirror: int) -> None:
        """Hold back later work on the caller's stream until the mirror of this number has finished."""
        if mirror > self.pool.finished_mirror:
            self.swapper.order_after_mirror(mirror)

    def hold_host_pages(self, job: Future[Any], request: RequestPages) -> None:
        """Give no other request these host pages until a save or a fill has ended, even if this one closes first."""
        self._host_pages_by_job[job] = request.host_pages

    def release(self, request: RequestPages) -> None:
        with deferred_signals:
            self.end_step_of(request)
            self._started.discard(request)
            self.allocator.close(request)

    def close(self) -> None:
        self.is_closed = True
        wait(self._host_pages_by_job)
        self.swapper.close()
        self.pool.close()
        # Requests outlive this, and must not keep the memory.
        del self.swapper, self.tables, self.pool, self.rows, self.host_kv

    def _send_to_device(self, step: Mapping[RequestPages, int]) -> None:
        # A hot buffer is cleared now, and not when its request opens: until the tables change, a graph may still be
        # replayed for the slot's last request.
        for request in step.keys() - self._started:
            self.tables.clear_hot_buffer(request.slot)
        self._started.update(step)
        self.swapper.apply_edits(self.tables.edits_for(step, self.allocator.table_changes))
        self.allocator.table_changes.clear()
        self.step = step
        self.num_new_rows = sum(step.values())
