"""Which page of which request is where. A state machine: it moves no rows, and says what must be moved.

A page is *open* while a step may still write or roll back its rows, and then lives on the device alone. At the next
step it is *sealed*, and its copy to the host starts. Only sealed pages spill, so a rejected row never reaches the
host or a hot buffer, and nothing there ever needs invalidating.

All of it follows from the calls alone, so ranks that make the same calls agree on it.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from kvlift.errors import UsageError
from kvlift.sparse.errors import PoolFull
from kvlift.sparse.shape import Shape
from kvlift.units import format_size


@dataclass(eq=False)
class RequestPages:
    slot: int
    reserved: int
    host: list[int]
    length: int = 0
    final: int = 0
    """The rows that can no longer be rolled back."""
    sealed: int = 0
    resident: OrderedDict[int, int] = field(default_factory=OrderedDict)
    """By their number in the request, ascending."""


@dataclass(eq=False)
class _Page:
    number: int
    holders: int = 0
    mirror: int = 0
    """It is clean once the mirror of this number has finished."""
    name: Hashable | None = None


class Pages:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.tenants: dict[int, RequestPages] = {}
        self.mirrors = self.mirrored = self.spilled = 0
        self.awaited = 0
        """The mirror that must have finished before the device acts on the changes."""
        self.changes: dict[tuple[int, int], int] = {}
        """To the page table, by slot and number: a resident page, or the complement of a host page."""
        self._slots = list(reversed(range(shape.max_requests)))
        # First in, first out: what a closed request's save still reads is the last to be given out again.
        self._host = deque(range(shape.host_pages))
        self._pages = [_Page(number) for number in range(shape.resident_pages)]
        self._free = self._pages[::-1]
        self._named: dict[Hashable, _Page] = {}
        self._unheld: OrderedDict[_Page, None] = OrderedDict()

    @property
    def host_used(self) -> int:
        return self._shape.host_pages - len(self._host)

    @property
    def resident_used(self) -> int:
        return len(self._pages) - len(self._free) - len(self._unheld)

    def next_host_pages(self, tokens: int) -> set[int]:
        return set(islice(self._host, self._shape.pages_for(tokens)))

    def open(self, tokens: int) -> RequestPages:
        shape, pages = self._shape, self._shape.pages_for(tokens)
        if not self._slots:
            raise PoolFull(f"{shape.max_requests} requests are open already: raise max_requests or wait")
        if pages > len(self._host):
            need, left = (format_size(count * shape.page_bytes) for count in (pages, len(self._host)))
            raise PoolFull(f"{tokens:,} tokens need {need} of host memory, and {left} is free: raise host_size or wait")
        tenant = RequestPages(self._slots.pop(), tokens, [self._host.popleft() for _ in range(pages)])
        self.tenants[tenant.slot] = tenant
        return tenant

    def close(self, tenant: RequestPages) -> None:
        while tenant.resident:
            self._release(tenant.resident.popitem()[1])
        self._host += tenant.host
        self._slots.append(self.tenants.pop(tenant.slot).slot)

    def seal(self, tenants: Iterable[RequestPages]) -> list[tuple[int, int]]:
        """Make their rows final. Returns the resident and host pages of a new mirror, which `mirrors` numbers."""
        copies = []
        for tenant in tenants:
            whole = tenant.length // self._shape.page_tokens
            copies += [(tenant.resident[n], tenant.host[n]) for n in range(tenant.sealed, whole)]
            tenant.final, tenant.sealed = tenant.length, whole
        self.mirrors += bool(copies)
        self.mirrored += len(copies)
        for page, _ in copies:
            self._pages[page].mirror = self.mirrors
        return copies

    def check(self, step: Mapping[RequestPages, int]) -> None:
        shape = self._shape
        for tenant, rows in step.items():
            if rows > shape.max_append:
                raise UsageError(f"a request may append {shape.max_append:,} rows in a step, not {rows:,}")
            if tenant.length + rows > tenant.reserved:
                raise UsageError(f"a request opened for {tenant.reserved:,} tokens can't have {tenant.length + rows:,}")
        held = sum(
            shape.pages_for(tenant.length + step.get(tenant, 0)) - tenant.length // shape.page_tokens
            for tenant in self.tenants.values()
        )
        if held > len(self._pages):
            raise UsageError(
                f"this step writes to {held:,} pages with the requests' tails, and {len(self._pages):,} are resident: "
                "append fewer rows at once, or raise resident_size"
            )

    def extend(self, step: Mapping[RequestPages, int]) -> None:
        """Give a checked step its pages. All earlier rows must be sealed."""
        shape = self._shape
        for tenant, rows in step.items():
            new = range(shape.pages_for(tenant.length), shape.pages_for(tenant.length + rows))
            # What can't stay anyway must not push out what can.
            if rows > shape.max_queries and len(tenant.host) > len(self._pages):
                while len(tenant.resident) + len(new) > shape.prefill_pages:
                    self._spill(tenant)
            for number in new:
                self._hold(tenant, number, self._take())
            tenant.length += rows

    def roll_back(self, tenant: RequestPages, rows: int) -> None:
        tenant.length -= rows
        while tenant.resident and next(reversed(tenant.resident)) >= self._shape.pages_for(tenant.length):
            self._release(tenant.resident.popitem()[1])

    def name(self, tenant: RequestPages, names: Sequence[Hashable]) -> None:
        """Let later requests find the first pages of this one, which are sealed, for as long as they stay resident."""
        for number, at in tenant.resident.items():
            if number < len(names) and self._pages[at].name is None and names[number] not in self._named:
                self._pages[at].name, self._named[names[number]] = names[number], self._pages[at]

    def adopt(self, tenant: RequestPages, names: Sequence[Hashable]) -> None:
        """The host has these first pages of an empty request."""
        for number, name in enumerate(names):
            if page := self._named.get(name):
                self._unheld.pop(page, None)
                self._hold(tenant, number, page)
            else:
                self.changes[tenant.slot, number] = ~tenant.host[number]
        tenant.sealed = len(names)
        tenant.length = tenant.final = len(names) * self._shape.page_tokens

    def _take(self) -> _Page:
        while not (self._free or self._unheld):
            # From whoever has most, so that a short request stays whole beside long ones.
            able = (own for own in self.tenants.values() if next(iter(own.resident), own.sealed) < own.sealed)
            self._spill(max(able, key=lambda own: len(own.resident)))
        page = self._free.pop() if self._free else self._unheld.popitem(last=False)[0]
        self._named.pop(page.name, None)
        page.name = None
        return page

    def _hold(self, tenant: RequestPages, number: int, page: _Page) -> None:
        page.holders += 1
        tenant.resident[number] = self.changes[tenant.slot, number] = page.number

    def _spill(self, tenant: RequestPages) -> None:
        number, at = tenant.resident.popitem(last=False)
        self.changes[tenant.slot, number] = ~tenant.host[number]
        self.awaited = max(self.awaited, self._pages[at].mirror)
        self.spilled += 1
        self._release(at)

    def _release(self, at: int) -> None:
        page = self._pages[at]
        page.holders -= 1
        if page.holders:
            return
        if page.name is None:
            self._free.append(page)
        else:
            self._unheld[page] = None
