"""Zeroing the arena's free pages after an erasure, since every client can read them.

Pages can't be handed back to the system instead: a GPU that has them pinned would go on using the old ones. They are
zeroed a little at a time between requests, and out of turn if a new chunk needs them first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from kvlift.core.places import PAGE
from kvlift.tiers.allocator import Run
from kvlift.units import MIB

BLOCK_PAGES = 2 * MIB // PAGE
BLOCKS_PER_TURN = 2


class PageZeroer:
    """It remembers which blocks have had pages freed, so it never faults in memory that no chunk has been near."""

    def __init__(self, capacity_pages: int, zero_run: Callable[[Run], object]) -> None:
        self._zero_run = zero_run
        num_blocks = (capacity_pages + BLOCK_PAGES - 1) // BLOCK_PAGES
        self._is_dirty = bytearray(num_blocks)
        """For each block: whether its free pages may hold KV."""
        self._due_runs: dict[int, list[Run]] = defaultdict(list)
        """By block, the free pages that are to be zeroed."""

    @property
    def num_due_blocks(self) -> int:
        return len(self._due_runs)

    def note_freed(self, runs: Iterable[Run]) -> None:
        for run in runs:
            blocks = _blocks_of(run)
            self._is_dirty[blocks.start : blocks.stop] = b"\1" * len(blocks)

    def start(self, holes: Iterable[Run]) -> None:
        """Begin to zero whatever chunks have left in `holes`, which are all the free pages."""
        for block in self._due_runs:
            self._is_dirty[block] = True
        self._due_runs.clear()
        if True not in self._is_dirty:
            return
        for hole in holes:
            for block in _blocks_of(hole):
                if self._is_dirty[block]:
                    self._due_runs[block].append(_part_in_block(hole, block))
        self._is_dirty = bytearray(len(self._is_dirty))

    def add(self, runs: Iterable[Run]) -> None:
        """Have these pages zeroed too, which have just been freed."""
        for run in runs:
            for block in _blocks_of(run):
                self._due_runs[block].append(_part_in_block(run, block))

    def before_use(self, runs: Iterable[Run]) -> None:
        """Zero now what is due in the blocks of these pages, which are about to get a new chunk."""
        if not self._due_runs:
            return
        for run in runs:
            for block in _blocks_of(run):
                for due_run in self._due_runs.pop(block, ()):
                    self._zero_run(due_run)

    def zero_some(self) -> None:
        for _ in range(min(BLOCKS_PER_TURN, len(self._due_runs))):
            _, runs = self._due_runs.popitem()
            for run in runs:
                self._zero_run(run)


def _blocks_of(run: Run) -> range:
    start, num_pages = run
    return range(start // BLOCK_PAGES, (start + num_pages - 1) // BLOCK_PAGES + 1)


def _part_in_block(run: Run, block: int) -> Run:
    run_start, num_pages = run
    start = max(run_start, block * BLOCK_PAGES)
    end = min(run_start + num_pages, (block + 1) * BLOCK_PAGES)
    return start, end - start
