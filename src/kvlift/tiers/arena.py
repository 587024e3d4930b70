"""The allocator of the host arena and of a disk's file, in pages.

Each run of pages costs a DMA, unless it follows the previous chunk's. So a chunk starts where the last
one ended if it can, and otherwise in the smallest hole that fits. Where none does it gets a few runs, so
that making room evicts about the chunk's own size, unless far smaller chunks have shredded the arena.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

from kvlift.core.places import MAX_RUNS

Run = tuple[int, int]
"""(first page, pages)"""


class Arena:
    def __init__(self, pages: int, used: Iterable[Run] = ()) -> None:
        """`used` runs are given in order."""
        self.pages = pages
        self.free = 0
        self._last_end = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        end = 0
        for start, size in (*used, (pages, 0)):
            if start > end:
                self._open(end, start - end)
            end = start + size

    def take(self, pages: int) -> list[Run] | None:
        """Runs that add up to `pages`, or None if `MAX_RUNS` holes don't."""
        if (adjacent := self._size_at.get(self._last_end, 0)) >= pages:
            return [self._carve(self._last_end, pages)]
        if sum(size for size, _ in self._by_size[-MAX_RUNS:]) < pages:
            return None
        runs = []
        if adjacent:
            others = [size for size, start in self._by_size[-MAX_RUNS:] if start != self._last_end]
            if adjacent + sum(others[1 - MAX_RUNS :]) >= pages:
                runs.append(self._carve(self._last_end, pages))
                pages -= runs[-1][1]
        while pages:
            # The smallest hole that finishes the chunk, or else the largest there is.
            _, start = self._by_size[min(bisect_left(self._by_size, (pages, 0)), len(self._by_size) - 1)]
            runs.append(self._carve(start, pages))
            pages -= runs[-1][1]
        return runs

    def holes(self) -> list[Run]:
        return [*self._size_at.items()]

    def take_all(self) -> list[Run]:
        runs = self.holes()
        self._by_size, self._size_at, self._start_before, self.free = [], {}, {}, 0
        return runs

    @property
    def largest_hole(self) -> Run:
        size, start = self._by_size[-1]
        return start, size

    def give(self, runs: list[Run]) -> None:
        for start, size in runs:
            if start + size in self._size_at:
                size += self._close(start + size)
            if start in self._start_before:
                start = self._start_before[start]
                size += self._close(start)
            self._open(start, size)

    def _carve(self, start: int, most: int) -> Run:
        size = self._close(start)
        if size > most:
            self._open(start + most, size - most)
        self._last_end = start + min(size, most)
        return start, min(size, most)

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
