"""Where chunks lie in the arena, as arrays: no loop here runs once a chunk."""

from dataclasses import dataclass

import numpy as np

from kvlift.store.protocol import MAX_RUNS, PAGE
from kvlift.transfer.codec import Array


@dataclass(frozen=True)
class Places:
    """`start[chunk, run]` and `length[chunk, run]`, in bytes. A chunk's bytes fill its runs in order."""

    start: Array
    length: Array

    @classmethod
    def parse(cls, places: bytes) -> "Places":
        runs = np.frombuffer(places, "<u4").reshape(-1, MAX_RUNS, 2) * np.int64(PAGE)
        return cls(runs[:, :, 0], runs[:, :, 1])

    @classmethod
    def end_to_end(cls, sizes: Array, first: int = 0) -> "Places":
        """Chunks of these sizes one after another, for an arena that no store manages."""
        length = (-(-sizes // PAGE) * PAGE)[:, None]
        return cls(first + length.cumsum(0) - length, length)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chunks: slice | Array) -> "Places":
        return Places(self.start[chunks], self.length[chunks])

    @property
    def found(self) -> Array:
        return np.asarray(self.length[:, 0] > 0)

    @property
    def room(self) -> Array:
        return np.asarray(self.length.sum(1))

    def pieces(self, begin: Array, end: Array) -> tuple[Array, Array, Array]:
        """The stretches of the arena that hold bytes `begin[part, chunk]` to `end[part, chunk]` of each chunk.

        Returns (the index into `begin.flat`, the arena offset, the length), in that index's order.
        """
        runs = int(np.count_nonzero(self.length.any(0)))
        length = self.length[:, :runs]
        before = length.cumsum(1) - length
        low = np.maximum(begin[..., None], before)
        size = (np.minimum(end[..., None], before + length) - low).reshape(-1)
        kept = np.flatnonzero(size > 0)
        return kept // runs, (low + (self.start[:, :runs] - before)).take(kept), size[kept]

    def page(self, number: int) -> Array:
        """The arena's number for each chunk's `number`th page."""
        if number == 0:
            return self.start[:, 0] // PAGE
        begin = np.full((1, len(self)), number * PAGE)
        return self.pieces(begin, begin + 1)[1] // PAGE
