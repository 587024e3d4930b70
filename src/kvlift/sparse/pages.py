"""Which page of which request is where. This is a state machine: it moves no rows, and says what must be moved.

A page is *open* while a step may still write or roll back its rows, and then lives on the device alone. At the next
step it is *sealed*, and its copy to the host starts. One such copy, of all the pages just sealed, is a *mirror*, and
mirrors are numbered from 1. To *spill* a page is to give up its place on the device. Only sealed pages spill, so a
rejected row never reaches the host or a hot buffer, and nothing there ever needs invalidating.

All of it follows from the calls alone, so ranks that make the same calls agree on it.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from kvlift.errors import UsageError
from kvlift.sparse.errors import PoolFull
from kvlift.sparse.shape import SparseShape
from kvlift.units import format_size


@dataclass(eq=False)
class RequestPages:
    """One open request's pages. A page's *index* is its position within the request."""

    slot: int
    """Which row of the page table, and which hot buffer, are this request's."""
    reserved_tokens: int
    host_pages: list[int]
    length: int = 0
    final_length: int = 0
    """The rows that can no longer be rolled back."""
    num_sealed: int = 0
    resident_pages: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """The ids of those of its pages that are on the device, by ascending index."""


@dataclass(eq=False)
class _ResidentPage:
    page_id: int
    ref_count: int = 0
    mirror: int = 0
    """The host has this page's rows once the mirror of this number has finished."""
    key: Hashable | None = None
    """Set once the page has been saved, so that a request with the same prefix can share it."""


class PageAllocator:
    """Gives out slots, host pages and resident pages, and collects the changes that the device has yet to learn of."""

    def __init__(self, shape: SparseShape) -> None:
        self._shape = shape
        self.requests: dict[int, RequestPages] = {}
        """The open requests, by slot."""
        self.last_mirror = 0
        self.required_mirror = 0
        """The mirror that must have finished before the device acts on `table_changes`."""
        self.table_changes: dict[tuple[int, int], int] = {}
        """New page table entries, by slot and index: a resident page's id, or the complement of a host page's."""
        self.num_mirrored_pages = 0
        self.num_spilled_pages = 0

        self._free_slots = list(reversed(range(shape.max_requests)))
        # First in, first out: what a closed request's save still reads is the last to be given out again.
        self._free_host_pages = deque(range(shape.host_pages))
        self._resident = [_ResidentPage(page_id) for page_id in range(shape.resident_pages)]
        self._free_resident = self._resident[::-1]
        self._resident_by_key: dict[Hashable, _ResidentPage] = {}
        self._evictable: OrderedDict[_ResidentPage, None] = OrderedDict()
        """The pages that have a key but no request, oldest first."""

    @property
    def num_used_host_pages(self) -> int:
        return self._shape.host_pages - len(self._free_host_pages)

    @property
    def num_used_resident_pages(self) -> int:
        return len(self._resident) - len(self._free_resident) - len(self._evictable)

    def next_host_pages(self, tokens: int) -> set[int]:
        """Return the host pages that `open` would give out now."""
        return set(islice(self._free_host_pages, self._shape.pages_for(tokens)))

    def open(self, tokens: int) -> RequestPages:
        shape = self._shape
        num_pages = shape.pages_for(tokens)
        if not self._free_slots:
            raise PoolFull(f"{shape.max_requests} requests are open already: raise max_requests or wait")
        if num_pages > len(self._free_host_pages):
            need = format_size(num_pages * shape.page_bytes)
            free = format_size(len(self._free_host_pages) * shape.page_bytes)
            raise PoolFull(f"{tokens:,} tokens need {need} of host memory, and {free} is free: raise host_size or wait")
        host_pages = [self._free_host_pages.popleft() for _ in range(num_pages)]
        request = RequestPages(self._free_slots.pop(), tokens, host_pages)
        self.requests[request.slot] = request
        return request

    def close(self, request: RequestPages) -> None:
        while request.resident_pages:
            _, page_id = request.resident_pages.popitem()
            self._release(page_id)
        self._free_host_pages += request.host_pages
        del self.requests[request.slot]
        self._free_slots.append(request.slot)

    def seal(self, requests: Iterable[RequestPages]) -> list[tuple[int, int]]:
        """Make their rows final. Return the (resident page, host page) pairs that mirror `last_mirror` must copy."""
        copies = []
        for request in requests:
            num_full = request.length // self._shape.page_tokens
            for index in range(request.num_sealed, num_full):
                copies.append((request.resident_pages[index], request.host_pages[index]))
            request.final_length = request.length
            request.num_sealed = num_full
        if copies:
            self.last_mirror += 1
            self.num_mirrored_pages += len(copies)
        for page_id, _ in copies:
            self._resident[page_id].mirror = self.last_mirror
        return copies

    def check(self, step: Mapping[RequestPages, int]) -> None:
        """Raise `UsageError` unless each request can append its number of rows."""
        shape = self._shape
        for request, num_rows in step.items():
            new_length = request.length + num_rows
            if num_rows > shape.max_append:
                raise UsageError(f"a request may append {shape.max_append:,} rows in a step, not {num_rows:,}")
            if new_length > request.reserved_tokens:
                raise UsageError(f"a request opened for {request.reserved_tokens:,} tokens can't have {new_length:,}")
        # Open pages can't spill, whether or not their request is in the step.
        num_open = 0
        for request in self.requests.values():
            new_length = request.length + step.get(request, 0)
            num_open += shape.pages_for(new_length) - request.length // shape.page_tokens
        if num_open > len(self._resident):
            raise UsageError(
                f"this step writes to {num_open:,} pages with the requests' tails, and {len(self._resident):,} are "
                "resident: append fewer rows at once, or raise resident_size"
            )

    def extend(self, step: Mapping[RequestPages, int]) -> None:
        """Give a checked step its pages. All earlier rows must be sealed."""
        shape = self._shape
        for request, num_rows in step.items():
            new_indices = range(shape.pages_for(request.length), shape.pages_for(request.length + num_rows))
            # A prefill that can't stay resident anyway must not push out the requests that can.
            is_prefill = num_rows > shape.max_queries
            if is_prefill and len(request.host_pages) > len(self._resident):
                while len(request.resident_pages) + len(new_indices) > shape.prefill_pages:
                    self._spill_oldest(request)
            for index in new_indices:
                self._assign(request, index, self._allocate())
            request.length += num_rows

    def roll_back(self, request: RequestPages, num_rows: int) -> None:
        request.length -= num_rows
        num_pages = self._shape.pages_for(request.length)
        while request.resident_pages and next(reversed(request.resident_pages)) >= num_pages:
            _, page_id = request.resident_pages.popitem()
            self._release(page_id)

    def set_keys(self, request: RequestPages, keys: Sequence[Hashable]) -> None:
        """Let later requests find the first pages of this one, which are sealed, for as long as they stay resident."""
        for index, page_id in request.resident_pages.items():
            page = self._resident[page_id]
            if index < len(keys) and page.key is None and keys[index] not in self._resident_by_key:
                page.key = keys[index]
                self._resident_by_key[page.key] = page

    def adopt_prefix(self, request: RequestPages, keys: Sequence[Hashable]) -> None:
        """Note that a fill has put these first pages of an empty request on the host. Share those that are resident."""
        for index, key in enumerate(keys):
            page = self._resident_by_key.get(key)
            if page:
                self._evictable.pop(page, None)
                self._assign(request, index, page)
            else:
                self.table_changes[request.slot, index] = ~request.host_pages[index]
        request.num_sealed = len(keys)
        request.length = len(keys) * self._shape.page_tokens
        request.final_length = request.length

    def _allocate(self) -> _ResidentPage:
        while not self._free_resident and not self._evictable:
            # Take from the request that has most, so that a short request stays whole beside long ones.
            candidates = filter(_can_spill, self.requests.values())
            self._spill_oldest(max(candidates, key=lambda request: len(request.resident_pages)))
        if self._free_resident:
            page = self._free_resident.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
        self._resident_by_key.pop(page.key, None)
        page.key = None
        return page

    def _assign(self, request: RequestPages, index: int, page: _ResidentPage) -> None:
        page.ref_count += 1
        request.resident_pages[index] = page.page_id
        self.table_changes[request.slot, index] = page.page_id

    def _spill_oldest(self, request: RequestPages) -> None:
        index, page_id = request.resident_pages.popitem(last=False)
        self.table_changes[request.slot, index] = ~request.host_pages[index]
        self.required_mirror = max(self.required_mirror, self._resident[page_id].mirror)
        self.num_spilled_pages += 1
        self._release(page_id)

    def _release(self, page_id: int) -> None:
        page = self._resident[page_id]
        page.ref_count -= 1
        if page.ref_count:
            return
        if page.key is None:
            self._free_resident.append(page)
        else:
            self._evictable[page] = None


def _can_spill(request: RequestPages) -> bool:
    """Return whether the request has a resident page that is sealed."""
    oldest_index = next(iter(request.resident_pages), None)
    return oldest_index is not None and oldest_index < request.num_sealed
