"""Records at what age the runs of each reuse class are reused, whether or not they were still stored.

This is survival analysis. For each age bucket it counts the reuses, and the exposure: how long runs have waited at
that age. Runs that are still waiting add to the exposure too. A run is one observation whatever its length, since its
chunks are reused together.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from typing import NamedTuple

from kvlift.eviction.reuse_classes import ReuseClass

BUCKET_STARTS = (0, *sorted({round(2 ** (half_doublings / 2)) for half_doublings in range(2, 57)}))
"""The age, in requests, at which each age bucket starts. The last bucket has no end."""
LAST_BUCKET = len(BUCKET_STARTS) - 1

_RunRecord = tuple[int, int, int, int]
"""A run's last use, its id, its histogram's index and its first number of keys.

The garbage collector stops tracking a plain tuple of numbers, but never a NamedTuple.
"""


def round_up_to_bucket(ttl: int) -> int:
    """Round a TTL up to the start of an age bucket, since an `EvictionOrder` has a queue for each different one."""
    return BUCKET_STARTS[min(bisect_left(BUCKET_STARTS, ttl), LAST_BUCKET)]


class ReuseStats(NamedTuple):
    """What has been observed of one reuse class."""

    reuses: list[float]
    """By age bucket: the runs that were reused."""
    exposure: list[float]
    """By age bucket: the runs that waited, times how long they did."""
    num_keys: float
    """The keys that have been given this class."""


class _AgeHistogram:
    """The counts of one reuse class, by age bucket."""

    def __init__(self) -> None:
        self.reuses = [0.0] * len(BUCKET_STARTS)
        self.waiting_runs = [0.0] * len(BUCKET_STARTS)
        self.exposure_offset = [0.0] * len(BUCKET_STARTS)
        """The times at which runs left the bucket, less those at which they entered it.

        The exposure is this plus `waiting_runs * now`, so no clock has to tick for each run.
        """
        self.num_keys = 0.0

    def add_waiting(self, bucket: int, num_runs: float, now: int) -> None:
        """Runs enter the bucket, or leave it if `num_runs` is negative."""
        self.waiting_runs[bucket] += num_runs
        self.exposure_offset[bucket] -= num_runs * now


class ReuseTracker:
    def __init__(self) -> None:
        self.now = 0
        """The number of requests so far, which serves as the clock."""
        self.waiting_keys: dict[int, int] = {}
        """By run: how many of its keys have been neither reused nor forgotten."""
        self._records: dict[int, _RunRecord] = {}
        self._histogram_indexes: dict[ReuseClass, int] = {}
        self._histograms: list[_AgeHistogram] = []
        # The runs in each age bucket, the oldest first. One that has ended stays until it would move on.
        self._buckets: list[deque[_RunRecord]] = [deque() for _ in range(LAST_BUCKET)]
        # No run moves on from the last bucket, so that one keeps none.
        self._buckets.append(deque(maxlen=0))

    @property
    def reuse_classes(self) -> list[ReuseClass]:
        return list(self._histogram_indexes)

    def tick(self) -> None:
        """Count one request, and move the runs that have outgrown their age bucket to the next."""
        self.now += 1
        now = self.now
        waiting_keys = self.waiting_keys
        bucket_ends = BUCKET_STARTS[1 : bisect_right(BUCKET_STARTS, now)]
        for bucket, (records, end_age) in enumerate(zip(self._buckets, bucket_ends, strict=False)):
            while records and records[0][0] + end_age <= now:
                record = records.popleft()
                _, run_id, histogram_index, first_num_keys = record
                if run_id not in waiting_keys:
                    continue
                histogram = self._histograms[histogram_index]
                waiting_fraction = waiting_keys[run_id] / first_num_keys
                # This is `add_waiting` for both buckets, inlined because it runs many times for each request.
                histogram.waiting_runs[bucket] -= waiting_fraction
                histogram.waiting_runs[bucket + 1] += waiting_fraction
                histogram.exposure_offset[bucket] += waiting_fraction * now
                histogram.exposure_offset[bucket + 1] -= waiting_fraction * now
                self._buckets[bucket + 1].append(record)

    def start_waiting(self, run_id: int, reuse_class: ReuseClass, num_keys: int) -> None:
        """A run has just been used, and now waits for its reuse."""
        histogram_index = self._histogram_indexes.get(reuse_class)
        if histogram_index is None:
            histogram_index = len(self._histograms)
            self._histogram_indexes[reuse_class] = histogram_index
            self._histograms.append(_AgeHistogram())
        record = (self.now, run_id, histogram_index, num_keys)
        self._records[run_id] = record
        self._buckets[0].append(record)
        self.waiting_keys[run_id] = num_keys
        histogram = self._histograms[histogram_index]
        histogram.add_waiting(0, 1, self.now)
        histogram.num_keys += num_keys

    def stop_waiting(self, run_id: int, num_keys: int, reused: bool) -> None:
        """Some of a run's keys have been reused, or else forgotten."""
        last_use_time, _, histogram_index, first_num_keys = self._records[run_id]
        bucket = bisect_right(BUCKET_STARTS, self.now - last_use_time) - 1
        histogram = self._histograms[histogram_index]
        run_fraction = num_keys / first_num_keys
        histogram.add_waiting(bucket, -run_fraction, self.now)
        if reused:
            histogram.reuses[bucket] += run_fraction
        self.waiting_keys[run_id] -= num_keys
        if not self.waiting_keys[run_id]:
            del self.waiting_keys[run_id]
            del self._records[run_id]

    def read_and_decay(self, reuse_class: ReuseClass, num_buckets: int, decay: float) -> ReuseStats:
        """Return a class's first `num_buckets` age buckets. From now on, those counts weigh `decay` times as much."""
        histogram = self._histograms[self._histogram_indexes[reuse_class]]
        now = self.now
        clock_terms = [num_runs * now for num_runs in histogram.waiting_runs[:num_buckets]]
        exposure = [
            max(0.0, offset + clock_term)
            for offset, clock_term in zip(histogram.exposure_offset, clock_terms, strict=False)
        ]
        stats = ReuseStats(histogram.reuses[:num_buckets], exposure, histogram.num_keys)

        histogram.reuses[:num_buckets] = [decay * reuses for reuses in stats.reuses]
        histogram.exposure_offset[:num_buckets] = [
            decay * waited - clock_term for waited, clock_term in zip(exposure, clock_terms, strict=True)
        ]
        histogram.num_keys *= decay
        return stats
