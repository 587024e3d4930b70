"""The prefixes that are kept from eviction in host memory for a time. A state machine: time is an argument."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvlift.core.keys import KEY_BYTES
from kvlift.store.hints.tables import ENTRY_BYTES, max_table_bytes, unpack_keys
from kvlift.store.index import HostIndex

MAX_RETAINED_SHARE = 0.5
"""Of the arena, for all retained chunks."""
MAX_TENANT_PART = 0.8
"""Of that, for one tenant. A lower `tenant_share` takes its place."""


class Retention(NamedTuple):
    tenant: bytes
    packed_keys: bytes
    deadline: float
    started_at: float
    """When the latest request that has asked for it began."""


class _Budget:
    """An amount, of which one tenant may use only a part."""

    def __init__(self, limit: float, tenant_part: float) -> None:
        self.used = 0
        self._limit = limit
        self._tenant_limit = limit * tenant_part
        self._used_by_tenant: Counter[bytes] = Counter()

    def left_for(self, tenant: bytes) -> float:
        return min(self._limit - self.used, self._tenant_limit - self._used_by_tenant[tenant])

    def add(self, tenant: bytes, amount: int) -> None:
        """A negative amount is given back."""
        self.used += amount
        self._used_by_tenant[tenant] += amount
        if not self._used_by_tenant[tenant]:
            del self._used_by_tenant[tenant]


class RetentionTable:
    def __init__(self, index: HostIndex, tenant_share: float, pages_on_this_host: Callable[[bytes], int]) -> None:
        """`pages_on_this_host` gives the size of a chunk in host memory or on disk, and 0 for any other."""
        self.by_name: dict[bytes, Retention] = {}
        self.retained: dict[bytes, tuple[bytes, int]] = {}
        """The tenant and pages of each chunk that is kept. One that is on its way from disk counts already."""
        self.num_refused_chunks = 0
        self._index = index
        self._pages_on_this_host = pages_on_this_host
        tenant_part = min(tenant_share, MAX_TENANT_PART)
        self._pages = _Budget(MAX_RETAINED_SHARE * index.capacity_pages, tenant_part)
        self._table_bytes = _Budget(max_table_bytes(index.capacity_pages), tenant_part)
        self._ref_counts: Counter[bytes] = Counter()
        """How many retentions name each key. They go on naming one whose chunk has been erased."""
        self._deadlines: list[tuple[float, bytes]] = []
        """A heap. It also has former deadlines, and those of retentions that have ended."""
        index.order.retained_keys = self.retained
        index.order.on_retained_gone = self.forget

    @property
    def num_pages(self) -> int:
        return self._pages.used

    def keys_of(self, name: bytes) -> list[bytes]:
        if name not in self.by_name:
            return []
        return unpack_keys(self.by_name[name].packed_keys)

    def retain(self, name: bytes, tenant: bytes, keys: Sequence[bytes], deadline: float, started_at: float) -> None:
        """Keep those of these chunks that this host has, head first, as far as the limits allow.

        A retention that has this name already keeps its chunks too, if they fit, and is never shortened.
        """
        former_keys: list[bytes] = []
        if name in self.by_name:
            deadline = max(deadline, self.by_name[name].deadline)
            started_at = max(started_at, self.by_name[name].started_at)
            former_keys = self._remove(name)
        wanted_keys = list(dict.fromkeys([*keys, *former_keys]))
        max_keys = max(0, int(self._table_bytes.left_for(tenant) - ENTRY_BYTES) // KEY_BYTES)
        kept_keys = self._keep_what_fits(tenant, wanted_keys, max_keys)
        self._index.touch(wanted_keys)
        if not kept_keys:
            return
        retention = Retention(tenant, b"".join(kept_keys), deadline, started_at)
        self.by_name[name] = retention
        self._table_bytes.add(tenant, ENTRY_BYTES + len(retention.packed_keys))
        self._ref_counts.update(kept_keys)
        heapq.heappush(self._deadlines, (deadline, name))
        if len(self._deadlines) > 2 * len(self.by_name) + 64:
            self._deadlines = sorted((other.deadline, other_name) for other_name, other in self.by_name.items())

    def end(self, name: bytes) -> list[bytes]:
        """Return the retention's keys. Those that no other one keeps count as used just now."""
        if name not in self.by_name:
            return []
        keys = self._remove(name)
        self._index.touch(keys)
        return keys

    def expire(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            _, name = heapq.heappop(self._deadlines)
            if name in self.by_name and self.by_name[name].deadline <= now:
                self.end(name)

    def forget(self, key: bytes) -> None:
        """Stop keeping a chunk that is not, or no longer, in host memory."""
        if key in self.retained:
            tenant, num_pages = self.retained.pop(key)
            self._add_pages(tenant, -num_pages)

    def _keep_what_fits(self, tenant: bytes, keys: Sequence[bytes], max_keys: int) -> list[bytes]:
        kept_keys: list[bytes] = []
        pages_left = self._pages.left_for(tenant)
        new_pages = 0
        for position, key in enumerate(keys):
            is_new = key not in self.retained
            num_pages = self._pages_on_this_host(key) if is_new else 0
            if is_new and not num_pages:
                continue
            if len(kept_keys) == max_keys or new_pages + num_pages > pages_left:
                self.num_refused_chunks += len(keys) - position
                break
            kept_keys.append(key)
            if is_new:
                self.retained[key] = (tenant, num_pages)
                new_pages += num_pages
        self._add_pages(tenant, new_pages)
        return kept_keys

    def _add_pages(self, tenant: bytes, num_pages: int) -> None:
        self._pages.add(tenant, num_pages)
        # Retentions and promises together must leave room for saves.
        self._index.promises.max_pages = (self._index.capacity_pages - self.num_pages) // 2

    def _remove(self, name: bytes) -> list[bytes]:
        retention = self.by_name.pop(name)
        self._table_bytes.add(retention.tenant, -ENTRY_BYTES - len(retention.packed_keys))
        keys = unpack_keys(retention.packed_keys)
        for key in keys:
            self._ref_counts[key] -= 1
            if not self._ref_counts[key]:
                self._ref_counts.pop(key)
                self.forget(key)
        return keys
