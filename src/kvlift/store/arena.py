"""The allocator of the host arena, in pages.

A chunk gets one run of pages where a hole fits it, since that is one DMA. Otherwise it gets a few, so
that making room evicts about the chunk's own size instead of everything up to a hole that large.
"""

from bisect import bisect_left, insort

from kvlift.store.protocol import MAX_RUNS

Run = tuple[int, int]
"""(first page, pages)"""


class Arena:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.free = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self.give([(0, pages)])

    def take(self, pages: int) -> list[Run] | None:
        """Runs that add up to `pages`, or None if `MAX_RUNS` holes don't."""
        if sum(size for size, _ in self._by_size[-MAX_RUNS:]) < pages:
            return None
        runs = []
        while pages:
            # The smallest hole that finishes the chunk, or else the largest there is.
            size, start = self._by_size[min(bisect_left(self._by_size, (pages, 0)), len(self._by_size) - 1)]
            used = min(size, pages)
            self._close(start)
            if used < size:
                self._open(start + used, size - used)
            runs.append((start, used))
            pages -= used
        return runs

    def give(self, runs: list[Run]) -> None:
        for start, size in runs:
            if start + size in self._size_at:
                size += self._close(start + size)
            if start in self._start_before:
                start = self._start_before[start]
                size += self._close(start)
            self._open(start, size)

    def _open(self, start: int, size: int) -> None:
        insort(self._by_size, (size, start))
        self._size_at[start] = size
        self._start_before[start + size] = start
        self.free += size

    def _close(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_before[start + size]
        del self._by_size[bisect_left(self._by_size, (size, start))]
        self.free -= size
        return size
