"""The chunks that lookups have found, and that stay in host memory for a few seconds so that their loads do too."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

PROMISE_SECONDS = 5.0
MAX_PART_OF_SHARE = 0.4
"""Of a tenant's share, for its promised chunks. Retained ones may take half, and its saves and loads need the rest."""


class PromiseTable:
    def __init__(
        self,
        max_pages: int,
        clock: Callable[[], float],
        pages_of_key: Callable[[bytes], int],
        tenant_of_key: Callable[[bytes], bytes],
    ) -> None:
        self.deadlines: OrderedDict[bytes, float] = OrderedDict()
        """By key, the earliest first."""
        self.num_pages = 0
        self.max_pages = max_pages
        self._clock = clock
        self._pages_of_key = pages_of_key
        self._tenant_of_key = tenant_of_key
        self._counts: Counter[bytes] = Counter()
        self._max_tenant_pages = 0.0
        """0 while there are no shares. `_pages_by_tenant` then stays empty."""
        self._pages_by_tenant: Counter[bytes] = Counter()

    def set_tenant_share(self, share_pages: float) -> None:
        """Call it before any promise. A tenant at its share must be able to evict some of its own chunks."""
        self._max_tenant_pages = MAX_PART_OF_SHARE * share_pages

    def add(self, stored_keys: Iterable[bytes], is_renewal: bool) -> None:
        """Promise as many of the leading chunks as fit. A renewal only extends the promises that they have."""
        self.expire()
        deadline = self._clock() + PROMISE_SECONDS
        for key in stored_keys:
            if key in self.deadlines:
                self.deadlines.move_to_end(key)
            else:
                num_pages = self._pages_of_key(key)
                if self.num_pages + num_pages > self.max_pages:
                    break
                if self._max_tenant_pages and not self._add_for_tenant(key, num_pages):
                    break
                self.num_pages += num_pages
            self.deadlines[key] = deadline
            if not is_renewal or key not in self._counts:
                self._counts[key] += 1

    def use(self, keys: Iterable[bytes]) -> None:
        """A load uses up one promise of each chunk. Others may have been made the same."""
        for key in filter(self.deadlines.__contains__, keys):
            self._counts[key] -= 1
            if not self._counts[key]:
                self.end(key)

    def expire(self) -> None:
        now = self._clock()
        while self.deadlines:
            oldest_key = next(iter(self.deadlines))
            if self.deadlines[oldest_key] > now:
                break
            self.end(oldest_key)

    def end(self, key: bytes) -> None:
        """Call it while the chunk is still stored."""
        del self.deadlines[key]
        del self._counts[key]
        num_pages = self._pages_of_key(key)
        self.num_pages -= num_pages
        if self._max_tenant_pages:
            self._add_for_tenant(key, -num_pages)

    def _add_for_tenant(self, key: bytes, num_pages: int) -> bool:
        """Count pages towards the chunk's tenant, unless that exceeds its limit. A negative number is given back."""
        tenant = self._tenant_of_key(key)
        total = self._pages_by_tenant[tenant] + num_pages
        if total > self._max_tenant_pages:
            return False
        if total:
            self._pages_by_tenant[tenant] = total
        else:
            del self._pages_by_tenant[tenant]
        return True
