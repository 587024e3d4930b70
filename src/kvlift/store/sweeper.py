"""Zeroing the arena's free pages after an erasure, since every client can read them.

Pages can't be handed back to the system instead: a GPU that has them pinned would go on using the old ones. They are
zeroed a little at a time between requests, and out of turn if a new chunk needs them first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from kvlift.core.places import PAGE
from kvlift.tiers.arena import Run
from kvlift.units import MIB

BLOCK_PAGES = 2 * MIB // PAGE
BLOCKS_A_TURN = 2


class Sweeper:
    """It remembers which blocks have had pages freed, so it never faults in memory that no chunk has been near."""

    def __init__(self, pages: int, zero: Callable[[Run], object]) -> None:
        self._zero = zero
        self._littered = bytearray(-(-pages // BLOCK_PAGES))
        self._due: dict[int, list[Run]] = defaultdict(list)
        """By block, the free pages that are to be zeroed."""

    @property
    def due_blocks(self) -> int:
        return len(self._due)

    def note_freed(self, runs: Iterable[Run]) -> None:
        for run in runs:
            blocks = _blocks(run)
            self._littered[blocks.start : blocks.stop] = b"\1" * len(blocks)

    def start(self, holes: Iterable[Run]) -> None:
        """Zero whatever chunks have left in these, which are all the free pages."""
        for block in self._due:
            self._littered[block] = 1
        self._due.clear()
        for hole in holes if 1 in self._littered else ():
            for block in filter(self._littered.__getitem__, _blocks(hole)):
                self._due[block].append(_within(block, hole))
        self._littered = bytearray(len(self._littered))

    def add(self, runs: Iterable[Run]) -> None:
        """Zero these too, which have just been freed."""
        for run in runs:
            for block in _blocks(run):
                self._due[block].append(_within(block, run))

    def before_use(self, runs: Iterable[Run]) -> None:
        for run in runs if self._due else ():
            for block in _blocks(run):
                self._sweep(self._due.pop(block, ()))

    def take_turn(self) -> None:
        for _ in range(min(BLOCKS_A_TURN, len(self._due))):
            self._sweep(self._due.popitem()[1])

    def _sweep(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self._zero(run)


def _blocks(run: Run) -> range:
    return range(run[0] // BLOCK_PAGES, (sum(run) - 1) // BLOCK_PAGES + 1)


def _within(block: int, run: Run) -> Run:
    start = max(run[0], block * BLOCK_PAGES)
    return start, min(sum(run), (block + 1) * BLOCK_PAGES) - start
