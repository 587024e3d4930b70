"""A bucket as a tier. Other hosts fill and evict it too, so its `keys` are only what was last heard of."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.tiers.clock import clock
from kvlift.tiers.encryption import ChunkCipher
from kvlift.tiers.object_store.known_objects import KnownObjectCache
from kvlift.tiers.object_store.load_times import LoadTimes
from kvlift.tiers.object_store.lookup import BucketLookup
from kvlift.tiers.object_store.names import model_marker
from kvlift.tiers.object_store.objects import WRITABLE_SHARE_OF_MAX_AGE, ChunkObjects, StoredObject
from kvlift.tiers.object_store.options import ObjectOptions
from kvlift.tiers.object_store.upkeep import ObjectUpkeep
from kvlift.tiers.tier import (
    ChunkDamaged,
    ChunkInfo,
    ChunkLarger,
    ChunkMissing,
    ClearScope,
    LookupQuery,
    TierOperation,
    Views,
)
from kvlift.units import MIB

MAX_WRITING_BYTES = 512 * MIB
"""A write may need a copy of its chunk."""
MAX_MARKERS = 4096
FRESH_SECONDS = 1.0
"""A hit that was found isn't asked about again for this long."""
ABANDON_RATIO = 2.0
"""A load that is under way is given up once it is this much slower than computing."""
_COUNTERS = (
    "written_bytes",
    "damaged_chunks",
    "evicted_chunks",
    "erased_chunks",
    "clears",
    "skipped_lookups",
    "errors",
)


class ObjectTier:
    """A `SharedTier`, whose docstrings say what the methods do."""

    name = "object"
    # One connection to S3 carries under 100 MB a second.
    num_threads = 32
    num_lookup_threads = 16
    is_adopting = False

    def __init__(self, options: ObjectOptions, cipher: ChunkCipher | None, arena_size: int, window_bytes: int) -> None:
        """Wait for a first check of the service. The store reads at most `window_bytes` ahead of a load."""
        self.on_change: Callable[[bytes, bool], object] = lambda _key, _is_stored: None
        self._options = options
        self._arena_size = arena_size
        self._objects = ChunkObjects(options.open_bucket(), cipher, options.max_age)
        self._known = KnownObjectCache(lambda key, is_stored: self.on_change(key, is_stored))
        self._upkeep = ObjectUpkeep(options, self._objects, self._known)
        self._times = LoadTimes(self.num_threads, window_bytes)
        self._writing_bytes = 0

    @property
    def problem(self) -> str | None:
        return self._upkeep.problem

    @property
    def capacity_pages(self) -> int:
        return 0 if self.problem else self._upkeep.sweeper.quota // PAGE

    @property
    def keys(self) -> Collection[bytes]:
        return self._known.by_key

    @property
    def is_erasing(self) -> bool:
        return bool(self._upkeep.tenants_to_erase) or self._upkeep.sweeper.is_behind

    @property
    def num_unknown_tenant(self) -> int | None:
        return self._upkeep.num_unknown_tenant

    def gauges(self) -> dict[str, int]:
        sweeper = self._upkeep.sweeper
        gauges = {name: self._upkeep.counters[name] for name in _COUNTERS}
        gauges["up"] = int(not self.problem)
        gauges["keeps_versions"] = int(bool(self._upkeep.keeps_versions))
        gauges["capacity_bytes"] = sweeper.quota
        gauges["stored_bytes"] = sweeper.stored_bytes + sweeper.unswept_bytes
        return gauges

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        """No release with former spaces had this tier."""

    def set_model(self, spaces: Sequence[bytes], names: Collection[str]) -> None:
        self._upkeep.add_markers([model_marker(name, space) for name in names for space in spaces], MAX_MARKERS)

    def describe(self, key: bytes) -> ChunkInfo:
        """Until the chunk has been read, its size may be a guess, and its age too low."""
        known = self._known.by_key[key]
        num_pages = min(self._known.pages_to_read(key), self._arena_size // PAGE)
        age = 0.0
        if self._options.max_age:
            age = time.monotonic() - known.written_at + WRITABLE_SHARE_OF_MAX_AGE * self._options.max_age
        return ChunkInfo(num_pages, 0, clock.now() - max(0.0, age), known.tenant)

    def chunk_as_read(self, key: bytes, expected: ChunkInfo) -> ChunkInfo | None:
        if key not in self.keys:
            return None
        chunk = self.describe(key)
        return expected._replace(num_pages=chunk.num_pages, saved_at=chunk.saved_at)

    def touch(self, keys: Sequence[bytes]) -> None:
        """A use counts by way of `worth_writing`."""

    def worth_writing(self, keys: set[bytes], describe: Callable[[bytes], ChunkInfo]) -> set[bytes]:
        """Those of these chunks whose object isn't known, or is near enough to eviction to be written again."""
        by_key = self._known.by_key
        rewrite_before = self._upkeep.sweeper.rewrite_before
        keys = {key for key in keys if key not in by_key or by_key[key].written_at <= rewrite_before}
        return {key for key in keys if not self._is_too_old_to_write(describe(key))}

    def is_worth_asking(self, query: LookupQuery) -> bool:
        if self._options.always_loads or not query.context.chunk_seconds or self._times.is_faster_than_computing(query):
            return True
        self._upkeep.counters["skipped_lookups"] += 1
        return False

    def is_worth_reading(self, key: bytes, context: RequestContext) -> bool:
        if self._options.always_loads or not context.chunk_seconds:
            return True
        return self._times.seconds_per_chunk(key) <= ABANDON_RATIO * context.chunk_seconds

    def find(self, query: LookupQuery) -> TierOperation | None:
        by_key = self._known.by_key
        fresh_since = time.monotonic() - FRESH_SECONDS
        if all(key in by_key and by_key[key].heard_at > fresh_since for key in query.missing_keys):
            return None
        holes = self._known.holes.keys() & query.keys
        lookup = BucketLookup(self._objects, query, holes, self._arena_size)
        return TierOperation(lookup.run, partial(self._after_lookup, lookup))

    def read(self, key: bytes, into: Views, context: RequestContext) -> TierOperation:
        tenant = self._known.by_key[key].tenant
        room = sum(map(len, into))
        stored: StoredObject | None = None
        failure: Exception | None = None
        seconds = 0.0

        def run() -> None:
            nonlocal stored, failure, seconds
            started_at = time.monotonic()
            try:
                stored = self._objects.read(key, tenant, into)
            except (OSError, ChunkMissing, ChunkDamaged) as error:
                failure = error
                raise
            if stored.size > room:
                raise ChunkLarger
            seconds = time.monotonic() - started_at

        def end(succeeded: bool) -> None:
            if stored and seconds:
                self._times.add_read(key, stored.size, seconds)
            if isinstance(failure, OSError):
                self._upkeep.note_failure()
            if isinstance(failure, ChunkDamaged) or (seconds and not succeeded):
                # Only damage is a reason to take an object from the other hosts.
                self._upkeep.counters["damaged_chunks"] += 1
                self.erase([key], tenant)
            elif failure or (stored and not self._learn(key, tenant, stored)):
                self._known.note_hole(key)

        return TierOperation(run, end)

    def write(self, key: bytes, chunk: ChunkInfo, views: Views) -> TierOperation | None:
        if self._is_too_old_to_write(chunk):
            return TierOperation(lambda: None)
        size = PAGE * chunk.num_pages
        is_busy = self._writing_bytes and self._writing_bytes + size > self._max_writing_bytes
        if is_busy or self._upkeep.sweeper.is_behind or self._upkeep.is_being_erased(key, chunk.tenant):
            return None
        rewrite_before = self._upkeep.sweeper.rewrite_before
        outcome: tuple[StoredObject, bool] | None = None
        has_started = False

        def run() -> None:
            nonlocal outcome, has_started
            has_started = True
            outcome = self._objects.write(key, chunk.tenant, views, rewrite_before)

        def end(succeeded: bool) -> None:
            self._writing_bytes -= size
            del self._upkeep.writes[run]
            if not outcome:
                if has_started:
                    self._upkeep.note_failure()
                return
            stored, was_sent = outcome
            if was_sent:
                self._upkeep.note_written(size)
            if succeeded:
                self._learn(key, chunk.tenant, stored)
            else:
                # It was erased here while on its way there.
                self.erase([key], chunk.tenant)

        self._writing_bytes += size
        self._upkeep.writes[run] = (key, chunk.tenant)
        return TierOperation(run, end)

    def erase(self, keys: Sequence[bytes], tenant: bytes = UNKNOWN_TENANT) -> None:
        for key in keys:
            known = self._known.by_key.get(key)
            self._upkeep.add_erasure(key, known.tenant if known else tenant)
            self._known.note_hole(key)

    def wipe(self, scope: ClearScope) -> None:
        self._known.forget_if(scope.covers)
        self._upkeep.add_wipe(scope, deletes=True)

    def count_unknown_tenant(self, scope: ClearScope) -> None:
        self._upkeep.num_unknown_tenant = None
        self._upkeep.add_wipe(scope._replace(tenants=frozenset([UNKNOWN_TENANT])), deletes=False)

    def upkeep(self, durable: bool) -> TierOperation | None:
        return self._upkeep.next_operation(durable)

    @property
    def _max_writing_bytes(self) -> int:
        """What is on its way can't be swept yet, so it must be small beside the quota too."""
        return min(MAX_WRITING_BYTES, self._upkeep.sweeper.quota // 16)

    def _is_too_old_to_write(self, chunk: ChunkInfo) -> bool:
        max_age = self._options.max_age
        return max_age is not None and clock.now() - chunk.saved_at > WRITABLE_SHARE_OF_MAX_AGE * max_age

    def _after_lookup(self, lookup: BucketLookup, succeeded: bool) -> None:
        query = lookup.query
        tenant = query.context.tenant
        if not succeeded:
            self._upkeep.note_failure()
            # The load would most likely fail too.
            self._known.forget(query.keys[query.missing_positions[0]])
            return
        self._times.add_lookup(lookup.first_round_seconds)
        for position in lookup.result.absent:
            self._known.forget(query.keys[position])
        for position, key_hash in zip(lookup.result.stored, lookup.stored_hashes, strict=True):
            key = query.keys[position]
            if not self._upkeep.is_being_erased(key, tenant):
                self._known.remember(key, key_hash, tenant)
        stored_positions = set(lookup.result.stored)
        for position, stored in lookup.answers.items():
            if position in stored_positions or (stored and not stored.is_whole_pages):
                self._learn(query.keys[position], tenant, stored)
        for key, stored in lookup.probe_answers.items():
            if not self._learn(key, tenant, stored):
                self._known.forget(key)

    def _learn(self, key: bytes, tenant: bytes, stored: StoredObject | None) -> bool:
        """Take in what the service has said of a chunk's object. Return whether it can be loaded."""
        if not stored or stored.size > self._arena_size or self._upkeep.is_being_erased(key, tenant):
            return False
        if not stored.is_whole_pages:
            self._upkeep.counters["damaged_chunks"] += 1
            self.erase([key], tenant)
            return False
        self._known.remember(key, self._objects.names.key_hash(key), tenant, stored.size // PAGE, stored.written_at)
        return True
