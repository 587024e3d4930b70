"""Holding a bucket to its quota and to `max_age`, with no coordinator.

Names are hashes, so each folder of the bucket holds an even sample of its chunks. A host lists one folder at a time,
and deletes the oldest of what exceeds that folder's share of the quota. Hosts that sweep one folder at once choose the
same objects. Each host sweeps in step with what it writes, so the bucket's excess doesn't grow with their number.

A bucket can't tell when an object was last read. So a chunk that is used in the second half of its life is written
again, which makes the order close to LRU.
"""

import random
import time
from math import inf
from typing import NamedTuple

from kvlift.tiers.object_store.names import MAX_DEPTH, digits_at
from kvlift.tiers.object_store.objects import ChunkObjects, ListedChunk

MIN_SAMPLE = 500
"""A listing takes in enough folders to have about this many chunks, if the bucket has."""
ROUNDS_PER_QUOTA = 16
"""A host goes through all folders at least once for each 1/16 of the quota that it writes. That much stays free."""
ROUNDS_PER_MAX_AGE = 16
IDLE_SECONDS = 60.0
MIN_REWRITE_AGE = 2.0
"""S3 gives times in whole seconds."""


class SweepResult(NamedTuple):
    digits: str
    """Of the folder that was listed."""
    listed_at: float
    kept: list[ListedChunk]
    num_deleted: int
    quota: int


class BucketSweeper:
    """`sweep` is for the upkeep's thread, and all else for the store's."""

    def __init__(self, objects: ChunkObjects, quota: int | None, max_age: float | None) -> None:
        self.quota = quota or 0
        self.stored_bytes = 0
        """Of all hosts, as estimated at the last sweep."""
        self.unswept_bytes = 0
        """What this host has written, less what its sweeps have made up for."""
        self.depth = MAX_DEPTH
        self._objects = objects
        self._given_quota = quota
        self._max_age = max_age
        self._bytes_at_start: int | None = None
        self._next_folder = random.randrange(16**MAX_DEPTH)
        self._swept_at = -inf
        self._jitter = random.random()
        """Hosts that start together would otherwise all sweep at once, and late."""
        self._rewrite_age = inf

    @property
    def is_due(self) -> bool:
        num_folders = 16**self.depth
        pause = IDLE_SECONDS
        if self._max_age:
            pause = min(pause, self._max_age / ROUNDS_PER_MAX_AGE / num_folders)
        has_written_enough = self.unswept_bytes > self._jitter * self.quota / ROUNDS_PER_QUOTA / num_folders
        return bool(has_written_enough or time.monotonic() > self._swept_at + pause)

    @property
    def is_behind(self) -> bool:
        """Whether writes should wait for it."""
        return self.unswept_bytes > 2 * self.quota / ROUNDS_PER_QUOTA

    @property
    def rewrite_before(self) -> float:
        """A chunk that is in use, and whose object was written before this time, is written again."""
        return time.monotonic() - self._rewrite_age

    def sweep(self, evicts: bool) -> SweepResult:
        """List the next folder, and delete what is too old. A host that has written nothing `evicts` nothing else."""
        listed_at = time.monotonic()
        digits, chunks = self._list_next_folder()
        num_folders = 16 ** len(digits)
        used_bytes = num_folders * sum(chunk.stored.size for chunk in chunks)
        if self._bytes_at_start is None:
            self._bytes_at_start = used_bytes
        # An automatic quota never shrinks a bucket.
        quota = self._given_quota or max(self._objects.bucket.automatic_quota(used_bytes), self._bytes_at_start)
        bytes_left = (1 - 1 / ROUNDS_PER_QUOTA) * quota / num_folders if evicts else inf
        kept = []
        victims = []
        for chunk in sorted(chunks, key=_age_order, reverse=True):
            if self._objects.is_expired(chunk.stored.written_at):
                victims.append(chunk.name)
                continue
            bytes_left -= chunk.stored.size
            if bytes_left < 0:
                victims.append(chunk.name)
            else:
                kept.append(chunk)
        self._objects.bucket.delete(victims)
        return SweepResult(digits, listed_at, kept, len(victims), quota)

    def after_sweep(self, result: SweepResult, unswept_before: int) -> None:
        num_folders = 16 ** len(result.digits)
        self.quota = result.quota
        self.stored_bytes = num_folders * sum(chunk.stored.size for chunk in result.kept)
        if result.digits:
            unswept_before = min(unswept_before, 2 * self.quota // ROUNDS_PER_QUOTA // num_folders + 1)
        self.unswept_bytes -= unswept_before
        self._swept_at = time.monotonic()
        self._jitter = random.random()
        self.depth = len(result.digits)
        if self.depth < MAX_DEPTH and len(result.kept) > 2 * 16 * MIN_SAMPLE:
            self.depth += 1
        self._rewrite_age = inf
        # Under `max_age`, a second write would make a chunk younger than it is.
        if result.kept and self.stored_bytes > self.quota * 3 / 4 and not self._max_age:
            lifetime = self._swept_at - result.kept[-1].stored.written_at
            self._rewrite_age = max(MIN_REWRITE_AGE, lifetime / 2)

    def _list_next_folder(self) -> tuple[str, list[ListedChunk]]:
        """If it has too few chunks to stand for the bucket, its parent is listed."""
        depth = self.depth
        while True:
            digits = digits_at(MAX_DEPTH)[self._next_folder][:depth]
            chunks = list(self._objects.list_chunks(digits))
            if not depth or len(chunks) >= MIN_SAMPLE:
                break
            depth -= 1
        self._next_folder = (self._next_folder + 16 ** (MAX_DEPTH - depth)) % 16**MAX_DEPTH
        return digits, chunks


def _age_order(chunk: ListedChunk) -> tuple[float, str]:
    return chunk.stored.written_at, chunk.name
