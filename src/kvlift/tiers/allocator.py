"""The allocator of the host arena and of a disk's file, in pages.

Each run of pages costs a DMA, unless it follows the previous chunk's. So a chunk starts where the last
one ended if it can, and otherwise in the smallest hole that fits. Where none does it gets a few runs, so
that making room evicts about the chunk's own size, unless far smaller chunks have fragmented the arena.
So a full arena is over 99% used, and a disk can evict by the chunk with no compaction.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

from kvlift.core.places import MAX_RUNS

Run = tuple[int, int]
"""Consecutive pages: (first page, number of pages). A run of free pages is a hole."""


class RunAllocator:
    def __init__(self, capacity_pages: int, used: Iterable[Run] = ()) -> None:
        """`used` are the runs that are allocated from the start, in ascending order."""
        self.capacity_pages = capacity_pages
        self.free_pages = 0
        self._last_end = 0
        """The page behind the latest allocation."""
        self._holes_by_size: list[tuple[int, int]] = []
        """(number of pages, first page), sorted."""
        self._hole_size_by_start: dict[int, int] = {}
        self._hole_start_by_end: dict[int, int] = {}
        used_end = 0
        for start, size in (*used, (capacity_pages, 0)):
            if start > used_end:
                self._add_hole(used_end, start - used_end)
            used_end = start + size

    def allocate(self, num_pages: int) -> list[Run] | None:
        """Return runs that add up to `num_pages`, or None if no `MAX_RUNS` holes do."""
        adjacent_pages = self._hole_size_by_start.get(self._last_end, 0)
        if adjacent_pages >= num_pages:
            return [self._carve(self._last_end, num_pages)]
        largest_holes = self._holes_by_size[-MAX_RUNS:]
        if sum(size for size, _ in largest_holes) < num_pages:
            return None
        runs = []
        missing_pages = num_pages
        if adjacent_pages:
            # Start in the adjacent hole, if the runs that are then left can finish the chunk.
            other_sizes = [size for size, start in largest_holes if start != self._last_end]
            if adjacent_pages + sum(other_sizes[1 - MAX_RUNS :]) >= num_pages:
                runs.append(self._carve(self._last_end, num_pages))
                missing_pages -= adjacent_pages
        while missing_pages:
            # The smallest hole that finishes the chunk, or else the largest there is.
            position = bisect_left(self._holes_by_size, (missing_pages, 0))
            _, start = self._holes_by_size[min(position, len(self._holes_by_size) - 1)]
            run = self._carve(start, missing_pages)
            runs.append(run)
            missing_pages -= run[1]
        return runs

    def allocate_all(self) -> list[Run]:
        runs = self.holes()
        self._holes_by_size = []
        self._hole_size_by_start = {}
        self._hole_start_by_end = {}
        self.free_pages = 0
        return runs

    def free(self, runs: list[Run]) -> None:
        for start, size in runs:
            if start + size in self._hole_size_by_start:
                size += self._remove_hole(start + size)
            if start in self._hole_start_by_end:
                start = self._hole_start_by_end[start]
                size += self._remove_hole(start)
            self._add_hole(start, size)

    def holes(self) -> list[Run]:
        return list(self._hole_size_by_start.items())

    @property
    def largest_hole(self) -> Run:
        size, start = self._holes_by_size[-1]
        return start, size

    def _carve(self, start: int, max_pages: int) -> Run:
        """Allocate the front of the hole at `start`."""
        size = self._remove_hole(start)
        if size > max_pages:
            self._add_hole(start + max_pages, size - max_pages)
            size = max_pages
        self._last_end = start + size
        return start, size

    def _add_hole(self, start: int, size: int) -> None:
        insort(self._holes_by_size, (size, start))
        self._hole_size_by_start[start] = size
        self._hole_start_by_end[start + size] = start
        self.free_pages += size

    def _remove_hole(self, start: int) -> int:
        """Return its size."""
        size = self._hole_size_by_start.pop(start)
        del self._hole_start_by_end[start + size]
        del self._holes_by_size[bisect_left(self._holes_by_size, (size, start))]
        self.free_pages -= size
        return size
