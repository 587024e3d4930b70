"""Keeping this host's reads within its part of the staging buffer, through which an owner reads its SSD."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvlift.core.places import PAGE
from kvlift.tiers.cluster.messages import PoolCall


class StagingBudget:
    """Safe to use from several threads."""

    def __init__(self, buffer_size: int, ratio: float) -> None:
        """This host may use `ratio` of an owner's buffer."""
        self._buffer_size = buffer_size
        self._budget = int(buffer_size * ratio)
        self._used = 0
        self._changed = threading.Condition()

    def exceeds_buffer(self, call: PoolCall) -> bool:
        return _staged_size(call) > self._buffer_size

    def split(self, calls: Sequence[PoolCall]) -> Iterator[list[PoolCall]]:
        """Batches that fit the budget. A chunk that exceeds it goes alone."""
        batch: list[PoolCall] = []
        batch_size = 0
        for call in calls:
            size = _staged_size(call)
            if batch and batch_size + size > self._budget:
                yield batch
                batch = []
                batch_size = 0
            batch.append(call)
            batch_size += size
        if batch:
            yield batch

    @contextmanager
    def room_for(self, batch: Sequence[PoolCall]) -> Iterator[None]:
        """Wait until the batch fits beside those that are being read, or is the only one."""
        size = sum(map(_staged_size, batch))
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= self._budget)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


def _staged_size(call: PoolCall) -> int:
    """What a chunk takes of the buffer."""
    return call.size + 2 * PAGE
