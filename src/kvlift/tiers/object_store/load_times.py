"""How long the object tier has lately taken, by which it tells whether an engine would compute sooner."""

import time
from collections import deque
from statistics import fmean, median
from typing import NamedTuple

from kvlift.core.keys import SPACE_BYTES
from kvlift.tiers.tier import LookupQuery

NUM_SAMPLES = 32
MAX_SAMPLE_AGE = 60.0
"""A tier that was found too slow is tried again after this long."""


class _Sample(NamedTuple):
    taken_at: float
    seconds: float
    num_parallel: int = 1
    """How many such reads a long load has under way."""


class LoadTimes:
    """Only the store's thread may use it."""

    def __init__(self, num_threads: int, window_bytes: int) -> None:
        """The store reads at most `window_bytes` ahead of a load."""
        self._num_threads = num_threads
        self._window_bytes = window_bytes
        self._lookups: deque[_Sample] = deque(maxlen=NUM_SAMPLES)
        self._reads_by_space: dict[bytes, deque[_Sample]] = {}

    def add_lookup(self, seconds: float) -> None:
        self._lookups.append(_Sample(time.monotonic(), seconds))

    def add_read(self, key: bytes, num_bytes: int, seconds: float) -> None:
        space = key[:SPACE_BYTES]
        if space not in self._reads_by_space:
            self._reads_by_space = {other: reads for other, reads in self._reads_by_space.items() if _recent(reads)}
            self._reads_by_space[space] = deque(maxlen=NUM_SAMPLES)
        num_parallel = min(self._num_threads, max(1, self._window_bytes // num_bytes))
        self._reads_by_space[space].append(_Sample(time.monotonic(), seconds, num_parallel))

    def seconds_per_chunk(self, key: bytes) -> float:
        """What each chunk of this key's shard adds to a long load. 0 if that isn't known.

        After short loads it is too low, since reads slow each other down. The next long one then corrects it.
        """
        reads = _recent(self._reads_by_space.get(key[:SPACE_BYTES]))
        if not reads:
            return 0.0
        return fmean(read.seconds / read.num_parallel for read in reads)

    def is_faster_than_computing(self, query: LookupQuery) -> bool:
        """Whether to look up and load all that this host lacks would take less time than to compute it."""
        num_shards = len(query.lookback_chunks)
        first_missing = query.missing_positions[0]
        for position in query.missing_positions:
            # A hit lacks most of its earlier windows, so full attention shows best where it ends.
            if not query.lookback_chunks[position % num_shards]:
                first_missing = position
                break
        num_chunks = len(query.keys) // num_shards - first_missing // num_shards
        # A load waits for one round trip to find its chunks, and at least one to get them.
        lookups = _recent(self._lookups)
        load_seconds = 2 * median(lookup.seconds for lookup in lookups) if lookups else 0.0
        for key, lookback_chunks in zip(query.keys, query.lookback_chunks, strict=False):
            load_seconds += min(num_chunks, lookback_chunks or num_chunks) * self.seconds_per_chunk(key)
        return load_seconds <= num_chunks * query.context.chunk_seconds


def _recent(samples: deque[_Sample] | None) -> list[_Sample]:
    earliest = time.monotonic() - MAX_SAMPLE_AGE
    return [sample for sample in samples or () if sample.taken_at > earliest]
