"""Cutting a load or a save into parts, so that its first chunks cross the link while the rest is prepared."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from kvlift.core.context import RequestContext
from kvlift.core.keys import MAX_KEYS
from kvlift.transfer.mover import ChunkBatch

T = TypeVar("T")


class KeyedBatch(NamedTuple):
    """Chunks of one shard, with the key of each."""

    batch: ChunkBatch
    keys: list[bytes]
    contexts: list[RequestContext] | None = None
    """One for each chunk, if they are of several requests."""

    def select(self, indices: slice | list[int]) -> "KeyedBatch":
        contexts = self.contexts and _items_at(self.contexts, indices)
        return KeyedBatch(select_chunks(self.batch, indices), _items_at(self.keys, indices), contexts)


def select_chunks(batch: ChunkBatch, indices: slice | list[int]) -> ChunkBatch:
    return ChunkBatch(batch.group, batch.format, batch.blocks[indices])


def growing_parts(num_chunks: int, first_chunks: float, growth: float, max_chunks: int = MAX_KEYS) -> Iterator[range]:
    """Cut `range(num_chunks)` into ever longer parts, so that each is on the link long enough to prepare the next."""
    start = 0
    size = max(1.0, first_chunks)
    while start < num_chunks:
        stop = min(num_chunks, start + min(round(size), max_chunks))
        yield range(start, stop)
        start = stop
        size = min(size * growth, max_chunks)


def _items_at(items: list[T], indices: slice | list[int]) -> list[T]:
    if isinstance(indices, slice):
        return items[indices]
    return [items[index] for index in indices]
