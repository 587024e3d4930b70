"""Between an engine's block tables and chunks: which blocks a load fills, and which a save can take."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvlift.planner.hits import Rule
from kvlift.planner.jobs import NOT_HELD


class Lane(NamedTuple):
    """One of the engine's groups, with its own block table."""

    rule: Rule
    state: bool = False
    """Recurrent state, which exists only where the engine says that it has kept a snapshot."""

    @property
    def each(self) -> int:
        return self.rule.chunk_tokens // self.rule.block_size

    @property
    def span(self) -> int:
        """The blocks stored of a chunk. Hits end with a chunk, so none needs more than a window's worth."""
        reach = self.rule.reach
        return self.each if reach is None else min(self.each, -(-reach // self.rule.block_size))

    def blocks(self, table: Sequence[int], chunks: Iterable[int]) -> list[int]:
        each, span = self.each, self.span
        return [block for chunk in chunks for block in table[(chunk + 1) * each - span : (chunk + 1) * each]]

    def to_load(self, table: Sequence[int], local: int, end: int) -> tuple[range, list[int]] | None:
        """The chunks and blocks for tokens `local` to `end`. None if that leaves a block of theirs unwritten.

        Blocks before `local` belong to other requests too, so they are left alone even within a chunk.
        """
        size, block_size = self.rule.chunk_tokens, self.rule.block_size
        hit, first, stop = -(-end // size), local // block_size, -(-end // block_size)
        wanted = [*[NOT_HELD] * first, *table[first:stop], *[NOT_HELD] * (hit * self.each - stop)]
        chunks = range(max(local // size, self.rule.needed(hit).start), hit)
        blocks = self.blocks(wanted, chunks)
        covered = len(blocks) - blocks.count(NOT_HELD) == len(wanted) - wanted.count(NOT_HELD)
        return (chunks, blocks) if covered and not (self.state and end % size) else None

    def to_save(self, table: Sequence[int], sent: bytearray, ends: Sequence[int]) -> list[int]:
        """The chunks that hits of these ascending lengths need, that weren't sent and that are whole in `table`."""
        if self.rule.reach is None or isinstance(ends, range):
            # A window's freed blocks lead its table, so there is nothing to find among them.
            freed = bisect_left(table, True, key=lambda block: block != NOT_HELD)
            chunks: Iterable[int] = range(max((sent + b"\0").find(0), freed // self.each), ends[-1])
        else:
            chunks = sorted({chunk for end in ends for chunk in self.rule.needed(end)})
        return [chunk for chunk in chunks if not sent[chunk] and self._whole(self.blocks(table, [chunk]))]

    def _whole(self, blocks: list[int]) -> bool:
        return len(blocks) == self.span and NOT_HELD not in blocks
