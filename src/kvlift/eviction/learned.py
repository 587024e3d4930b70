"""The default policy. It learns when each class of prefix is reused, and keeps each for as long as that pays.

For each request it

1. looks the keys up in a history that is larger than the cache, and counts those found as reused (`reuse_tracker`),
2. cuts the prefix into runs, and gives each a reuse class (`reuse_classes`),
3. gives each run its class's TTL, and does a little of the work of fitting those TTLs anew (`ttls`), and
4. plays the request on two ghost caches, and has the store use the TTLs only while they beat LRU (`ghost_cache`).

Nothing here depends on what is stored, so it learns as much from a miss as from a hit.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, groupby, islice, repeat

from kvlift.eviction.ghost_cache import GhostCache
from kvlift.eviction.order import PrefixTTLs
from kvlift.eviction.reuse_classes import (
    CONVERSATION,
    LAST_CHUNK,
    ClassifiedRun,
    LastUse,
    PrefixHistory,
    ReuseClass,
    classify,
    find_overlap,
    num_keys_in_last_chunk,
)
from kvlift.eviction.reuse_tracker import BUCKET_STARTS, LAST_BUCKET, ReuseTracker, round_up_to_bucket
from kvlift.eviction.ttls import fit_ttls

HISTORY_CAPACITIES = 16
"""A key is remembered until this many capacities of new keys have come. That is also the statistics' half-life."""
MAX_HISTORY_KEYS = 1 << 18
"""A store that would need more samples its keys: every second one of a prefix, or every third, and so on.

A remembered key takes about 155 bytes, so a full history is 40 MiB. Sampling starts at about 32,000 chunks.
"""
MAX_LEAD_CAPACITIES = 0.25
"""A lead or lag in hits over LRU counts up to this fraction of the capacity, which sets how soon it can reverse."""
FIT_STEPS_PER_REQUEST = 2
CLASSES_PER_STEP = 4


class LearnedPolicy:
    def __init__(self) -> None:
        self._sample_stride = 1
        self._capacity = 1
        """In sampled keys, like all counts of keys here."""
        self._history: dict[bytes, int] = {}
        """The run of each key that is remembered, the least recently used first."""
        self._last_uses: dict[int, tuple[int, ...]] = {}
        """Each run's `LastUse`, as a plain tuple, which the garbage collector stops tracking."""
        self._run_ids = count()
        self._tracker = ReuseTracker()
        self._class_ttls: dict[ReuseClass, int] = {}
        """Empty before the first fit, and while there is room for everything."""
        self._new_keys_since_fit = 0
        self._fit_steps = self._fit_forever()
        self._ttl_ghost = GhostCache()
        self._lru_ghost = GhostCache()
        self._lead_over_lru = 0.0
        """How many more hits the TTLs' ghost cache has had lately than LRU's."""

    def assign_ttls(self, prefix: Sequence[bytes], capacity: int) -> PrefixTTLs:
        keys = self._sample(prefix, capacity)
        self._tracker.tick()
        history = self._pop_history(keys)
        keys_per_chunk = max(1, num_keys_in_last_chunk(keys))
        runs, turn = classify(history, keys_per_chunk, self._tracker.now)
        overlap = find_overlap(history, runs, self._sample_stride)
        sample_ttls = self._add_to_history(keys, runs, turn, overlap.num_keys // self._sample_stride)
        sample_ttls = sample_ttls._replace(overlap=overlap)
        self._trim_history()
        for _ in range(FIT_STEPS_PER_REQUEST):
            next(self._fit_steps)
        if not sample_ttls.ttls or len(keys) == len(prefix):
            return sample_ttls
        return self._scale_to_prefix(sample_ttls, len(keys), len(prefix))

    def _sample(self, prefix: Sequence[bytes], capacity: int) -> list[bytes]:
        """Adjust to the store's capacity, and return the prefix's keys that are in the sample, each once."""
        ideal_stride = HISTORY_CAPACITIES * capacity / MAX_HISTORY_KEYS
        # The capacity in chunks wavers with their size, and each change of stride confuses the history for a while.
        if not self._sample_stride / 4 < ideal_stride < self._sample_stride * 2:
            self._sample_stride = max(1, round(ideal_stride))
        stride = self._sample_stride
        self._capacity = max(1, capacity // stride)
        return list(dict.fromkeys(prefix[stride - 1 :: stride]))

    def _scale_to_prefix(self, sample_ttls: PrefixTTLs, num_sampled_keys: int, num_keys: int) -> PrefixTTLs:
        """Stretch the sample's TTLs over the whole prefix. The last run takes the keys after the last sampled one."""
        stride = self._sample_stride
        ttls = [(run_length * stride, ttl) for run_length, ttl in sample_ttls.ttls]
        last_length, last_ttl = ttls[-1]
        num_left_over = num_keys - num_sampled_keys * stride
        ttls[-1] = (last_length + num_left_over, last_ttl)
        return sample_ttls._replace(ttls=ttls)

    def _pop_history(self, keys: list[bytes]) -> PrefixHistory:
        """Take these keys out of the history, and count those that were in it as reused."""
        history: list[tuple[int, LastUse | None]] = []
        run_id_of_each_key = map(self._history.pop, keys, repeat(None))
        for run_id, members in groupby(run_id_of_each_key):
            num_keys = len(list(members))
            if run_id is None:
                history.append((num_keys, None))
                self._new_keys_since_fit += num_keys
            else:
                history.append((num_keys, LastUse(*self._last_uses[run_id])))
                self._lead_over_lru += self._stop_waiting(run_id, num_keys, reused=True)
        max_lead = MAX_LEAD_CAPACITIES * self._capacity
        self._lead_over_lru = max(-max_lead, min(self._lead_over_lru, max_lead))
        return history

    def _add_to_history(
        self, keys: list[bytes], runs: list[ClassifiedRun], turn: int, overlap_length: int
    ) -> PrefixTTLs:
        """Put a prefix's runs into the history and the ghost caches, and return their TTLs."""
        now = self._tracker.now
        default_ttl = self._lru_retention()
        run_ids = list(islice(self._run_ids, len(runs)))
        ttls = []
        expiry = now + 1
        end = len(keys)
        # From the tail, since a chunk must outlast all that follow it: in this prefix, and in earlier ones.
        for run_id, run in zip(reversed(run_ids), reversed(runs), strict=True):
            num_keys, reuse_class, num_reuses, earlier_expiry = run
            class_ttl = self._class_ttls.get(reuse_class, default_ttl)
            if reuse_class.role == LAST_CHUNK:
                conversation_class = ReuseClass(CONVERSATION, reuse_class.frequency_bucket, reuse_class.distance_bucket)
                class_ttl = min(class_ttl, self._class_ttls.get(conversation_class, default_ttl))
            expiry = max(expiry, earlier_expiry, now + class_ttl)
            ttls.append(round_up_to_bucket(expiry - now))
            self._history.update(zip(reversed(keys[end - num_keys : end]), repeat(run_id)))
            self._last_uses[run_id] = (now, reuse_class.role, num_reuses, expiry, turn, len(keys), overlap_length)
            self._tracker.start_waiting(run_id, reuse_class, num_keys)
            end -= num_keys
        ttls.reverse()
        if not self._class_ttls:
            ttls.clear()

        run_lengths = [run.num_keys for run in runs]
        ttls_by_run = [(1, ttl) for ttl in ttls]
        self._lru_ghost.add(run_ids, run_lengths, PrefixTTLs(now), self._capacity)
        self._ttl_ghost.add(run_ids, run_lengths, PrefixTTLs(now, default_ttl, ttls_by_run), self._capacity)
        ttls_by_keys = list(zip(run_lengths, ttls, strict=False))
        return PrefixTTLs(now, default_ttl, ttls_by_keys, use_ttls=self._lead_over_lru > 0)

    def _lru_retention(self) -> int:
        """How long LRU keeps a chunk at present: the age of the oldest one that it would still have."""
        oldest_run_id = self._lru_ghost.next_victim
        if oldest_run_id is None:
            return 1
        last_use_time = self._last_uses[oldest_run_id][0]
        return self._tracker.now - last_use_time + 1

    def _trim_history(self) -> None:
        max_keys = min(HISTORY_CAPACITIES * self._capacity, MAX_HISTORY_KEYS)
        num_excess = len(self._history) - max_keys
        if num_excess <= 0:
            return
        # In batches, since finding a dict's first key means passing all that were removed before it.
        oldest_keys = list(islice(self._history, num_excess + max_keys // 256))
        for run_id, num_keys in Counter(map(self._history.pop, oldest_keys)).items():
            self._stop_waiting(run_id, num_keys, reused=False)

    def _stop_waiting(self, run_id: int, num_keys: int, reused: bool) -> int:
        """Drop keys that have left the history. Return how many more of them the TTLs would have kept than LRU."""
        self._tracker.stop_waiting(run_id, num_keys, reused)
        if run_id not in self._tracker.waiting_keys:
            del self._last_uses[run_id]
        return self._ttl_ghost.remove(run_id, num_keys) - self._lru_ghost.remove(run_id, num_keys)

    def _fit_forever(self) -> Iterator[None]:
        """Fit the classes' TTLs again and again, and yield after each short step of that."""
        num_requests = 0.0  # It decays along with the statistics.
        previous_fit_time = 0
        while True:
            now = self._tracker.now
            decay = 0.5 ** (self._new_keys_since_fit / (HISTORY_CAPACITIES * self._capacity))
            self._new_keys_since_fit = 0
            num_requests = num_requests + now - previous_fit_time
            previous_fit_time = now

            num_buckets = min(bisect_right(BUCKET_STARTS, now), LAST_BUCKET)
            stats = {}
            for reuse_class in self._tracker.reuse_classes:
                stats[reuse_class] = self._tracker.read_and_decay(reuse_class, num_buckets, decay)
                if len(stats) % CLASSES_PER_STEP == 0:
                    yield
            self._class_ttls = yield from fit_ttls(stats, num_requests, self._capacity)
            num_requests *= decay
            yield
