"""Clearing an evicted chunk's record before its pages get other bytes.

Otherwise a crash could leave one tenant's KV under another's record, where no erasure of that tenant would find it.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager


class StaleRecords:
    """Removals are numbered from 1. `add` is for the store's thread, and the other methods for those that write."""

    def __init__(self) -> None:
        self.num_removals = 0
        self._lock = threading.Lock()
        self._pending: deque[tuple[int, int]] = deque()
        """The number and the slot of each removal that has yet to reach the index."""
        self._cleared_by: dict[int, int] = {}
        """For each slot that has been cleared ahead of upkeep: the number of that removal."""
        self._num_synced = 0

    def add(self, slot: int) -> None:
        self.num_removals += 1
        self._pending.append((self.num_removals, slot))

    def clear(self, num_removals: int, clear_and_sync: Callable[[Iterable[int]], object]) -> None:
        """Make the first so many removals durable. All that are known go along, so that few writes have to sync."""
        if num_removals <= self._num_synced:
            return
        with self._lock:
            if num_removals <= self._num_synced:
                return
            removals = list(self._pending.copy())
            self._cleared_by.update((slot, number) for number, slot in removals)
            clear_and_sync(slot for _, slot in removals)
            self._num_synced = removals[-1][0] if removals else num_removals
            self._drop_pending(self._num_synced)

    @contextmanager
    def saving(self, records: Mapping[int, bytes], num_removals: int) -> Iterator[dict[int, bytes]]:
        """Of the records that were unsaved after so many removals, give those that no later one has cleared.

        The caller writes them, or else saves them again later.
        """
        with self._lock:
            self._cleared_by = {slot: number for slot, number in self._cleared_by.items() if number > num_removals}
            yield {slot: record for slot, record in records.items() if slot not in self._cleared_by}
            self._drop_pending(num_removals)

    def _drop_pending(self, num_removals: int) -> None:
        while self._pending and self._pending[0][0] <= num_removals:
            self._pending.popleft()
