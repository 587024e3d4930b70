"""Chunks of one group with their keys: the form in which loads and saves are cut up and enqueued."""

from collections.abc import Iterator
from typing import NamedTuple

from kvlift.store.protocol import MAX_KEYS
from kvlift.transfer.mover import Batch


class Run(NamedTuple):
    batch: Batch
    keys: list[bytes]

    def select(self, chunks: slice | list[int]) -> "Run":
        keys = self.keys[chunks] if isinstance(chunks, slice) else [self.keys[n] for n in chunks]
        return Run(self.batch._replace(blocks=self.batch.blocks[chunks]), keys)

    def pieces(self, first_bytes: int, growth: float, limit: int = MAX_KEYS) -> Iterator["Run"]:
        for part in parts(len(self.keys), first_bytes / self.batch.format.kv_bytes, growth, limit):
            yield self.select(slice(part.start, part.stop))


def parts(chunks: int, first: float, growth: float, limit: int) -> Iterator[range]:
    """Ever longer parts, so that each takes long enough on the link to prepare the next."""
    start, size = 0, max(1.0, first)
    while start < chunks:
        yield range(start, start := min(chunks, start + min(round(size), limit)))
        size = min(size * growth, limit)
