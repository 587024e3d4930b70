"""The object tier's background work: checking the service, deleting, clearing and sweeping."""

import logging
import time
from collections import Counter, deque
from functools import partial
from itertools import islice
from math import inf

from kvlift.errors import ConfigError
from kvlift.tiers.object_store.bucket import BucketRefused
from kvlift.tiers.object_store.known_objects import MAX_KNOWN, KnownObjectCache
from kvlift.tiers.object_store.objects import ChunkObjects
from kvlift.tiers.object_store.options import ObjectOptions
from kvlift.tiers.object_store.sweeper import BucketSweeper, SweepResult
from kvlift.tiers.object_store.wipe import BucketWipe
from kvlift.tiers.tier import (
    PAUSED_UPKEEP,
    ClearScope,
    TierFull,
    TierOperation,
    UpkeepUnfinished,
    operation_with_result,
)

CHECK_SECONDS = 60.0
RECHECK_SECONDS = 1.0
"""After a failure, and while the service is out of use."""
MAX_DELETIONS = 10_000
"""In one round."""
KEEPS_VERSIONS = "the bucket keeps versions, so a deletion only hides an object: use one that never had versioning"

log = logging.getLogger("kvlift")


class ObjectUpkeep:
    """For the store's thread. The operations that it returns run on another."""

    def __init__(self, options: ObjectOptions, objects: ChunkObjects, known: KnownObjectCache) -> None:
        """Wait for a first check. A service that is down is tried again; settings that can never work raise."""
        self.problem: str | None = None
        self.keeps_versions: bool | None = None
        self.num_unknown_tenant: int | None = None
        self.counters = Counter[str]()
        self.sweeper = BucketSweeper(objects, options.quota, options.max_age)
        self.tenants_to_erase: dict[bytes, bytes] = {}
        """By the key of each chunk whose object is to be deleted."""
        self.wipes: deque[BucketWipe] = deque()
        self.writes: dict[object, tuple[bytes, bytes]] = {}
        """The key and the tenant of each that is under way, by its `TierOperation.run`."""
        self._options = options
        self._objects = objects
        self._known = known
        self._names = objects.names
        self._markers: dict[str, None] = {}
        self._checked_at = -inf
        self._check_seconds = CHECK_SECONDS
        self._has_new_markers = False
        self._has_changed_since_sweep = False
        self._has_logged_other_key = False
        self._start()

    def is_being_erased(self, key: bytes, tenant: bytes) -> bool:
        return key in self.tenants_to_erase or any(
            wipe.deletes and wipe.scope.covers(key, tenant) for wipe in self.wipes
        )

    def add_markers(self, markers: list[str], max_markers: int) -> None:
        self._has_new_markers |= any(marker not in self._markers for marker in markers)
        self._markers = dict.fromkeys([*self._markers, *markers][-max_markers:])

    def add_erasure(self, key: bytes, tenant: bytes) -> None:
        if len(self.tenants_to_erase) < MAX_KNOWN:
            self.tenants_to_erase[key] = tenant
        elif not self.is_being_erased(key, tenant):
            # The service has been down for long. To erase too much costs only recomputes.
            self.add_wipe(ClearScope(tenants=frozenset([tenant])), deletes=True)

    def add_wipe(self, scope: ClearScope, deletes: bool) -> None:
        """It is tried until it succeeds. The chunks that it covers are out of use until then."""
        if not any(wipe.scope == scope and wipe.deletes == deletes for wipe in list(self.wipes)[1:]):
            self.wipes.append(BucketWipe(self._objects, scope, self.sweeper.depth, deletes))

    def note_written(self, num_bytes: int) -> None:
        self.counters["written_bytes"] += num_bytes
        self.sweeper.unswept_bytes += num_bytes
        self._has_changed_since_sweep = True

    def note_failure(self) -> None:
        """Check the service soon, so that lookups stop waiting for one that is down."""
        self._check_seconds = RECHECK_SECONDS

    def next_operation(self, durable: bool) -> TierOperation | None:
        """With `durable`, each but the last ends with `UpkeepUnfinished`."""
        is_check_due = time.monotonic() > self._checked_at + self._check_seconds
        if self.problem:
            return self._check() if is_check_due and not durable else None
        if self._has_new_markers or (is_check_due and not durable):
            return _in_turn([self._check()], is_last=not durable)

        # Erasures and writes may never stop. So deletions share each round, and a flush ends with one sweep.
        operations = []
        deletable_chunks = self._deletable_chunks()
        if self.tenants_to_erase:
            operations.append(self._delete(deletable_chunks))
        is_sweep_due = self._has_changed_since_sweep if durable else self.sweeper.is_due
        if self.wipes:
            operations.append(self._wipe(self.wipes[0]))
        elif is_sweep_due:
            operations.append(self._sweep())
        if not operations and not durable:
            return None
        has_more = bool(self.wipes) or len(deletable_chunks) < len(self.tenants_to_erase)
        return _in_turn(operations, is_last=not (durable and has_more))

    def _start(self) -> None:
        try:
            self._refresh([])
            self._after_sweep(0, self.sweeper.sweep(evicts=False))
        except BucketRefused as error:
            raise ConfigError(f"object_url: can't use {self._options.url!r}: {error}") from None
        except (OSError, TierFull) as error:
            self._after_check(error)
            return
        self._after_check(None)
        if self.keeps_versions:
            log.warning("kvlift can't hold %r to its quota, or clear it: %s", self._options.url, KEEPS_VERSIONS)

    def _refresh(self, markers: list[str]) -> None:
        if self.keeps_versions is None:
            self._objects.bucket.check_access()
            self.keeps_versions = self._objects.bucket.keeps_versions()
        if self.keeps_versions and self._options.max_age:
            raise BucketRefused(f"max_age can't hold there: {KEEPS_VERSIONS}")
        self._objects.refresh()
        self._objects.put_markers(markers)

    def _check(self) -> TierOperation:
        markers = list(self._markers)
        self._has_new_markers = False

        def run() -> Exception | None:
            try:
                self._refresh(markers)
            except OSError as error:
                return error
            except TierFull:
                pass
            return None

        return operation_with_result(run, self._after_check)

    def _after_check(self, failure: Exception | None) -> None:
        self._checked_at = time.monotonic()
        self._check_seconds = RECHECK_SECONDS if failure else CHECK_SECONDS
        if not failure:
            self.problem = None
        elif not self.problem or isinstance(failure, BucketRefused):
            # An outage keeps its first reason, so that it is logged once. A refusal has a fix, so it replaces that.
            if not self.problem:
                self.counters["errors"] += 1
            self.problem = f"the object tier {self._options.url!r} can't be used for now: {_reason(failure)}"
        if self._names is not self._objects.names:
            self._names = self._objects.names
            self._known.forget_if(lambda _key, _tenant: True)

    def _deletable_chunks(self) -> list[tuple[bytes, bytes]]:
        """Their keys and tenants. A chunk that is on its way to the bucket is deleted once it has arrived."""
        if not self.tenants_to_erase:
            return []
        writing_keys = {key for key, _ in self.writes.values()}
        erasures = islice(self.tenants_to_erase.items(), MAX_DELETIONS)
        return [(key, tenant) for key, tenant in erasures if key not in writing_keys]

    def _delete(self, chunks: list[tuple[bytes, bytes]]) -> TierOperation:
        if not chunks:
            return PAUSED_UPKEEP

        def run() -> None:
            self._objects.bucket.delete([self._objects.names.name_of(key, tenant) for key, tenant in chunks])

        def end(succeeded: bool) -> None:
            if not succeeded:
                self.note_failure()
                return
            for key, _ in chunks:
                del self.tenants_to_erase[key]

        return TierOperation(run, end)

    def _wipe(self, wipe: BucketWipe) -> TierOperation:
        if wipe.deletes and any(wipe.scope.covers(key, tenant) for key, tenant in self.writes.values()):
            # The listing might miss what they are about to add.
            return PAUSED_UPKEEP

        def run() -> None:
            wipe.run()
            if wipe.deletes:
                self.keeps_versions = self._objects.bucket.keeps_versions()

        def end(succeeded: bool) -> None:
            if not succeeded:
                self.note_failure()
                return
            self.wipes.popleft()
            if not wipe.deletes:
                self.num_unknown_tenant = wipe.num_chunks
                return
            # `kvlift clear` takes a rise for its own success, so one that was queued before it must not count.
            if not any(other.deletes for other in self.wipes):
                self.counters["clears"] += 1
            self.counters["erased_chunks"] += wipe.num_chunks
            # A sweep then brings the bucket's size, and what is known of its chunks, up to date.
            self._has_changed_since_sweep = True

        return TierOperation(run, end)

    def _sweep(self) -> TierOperation:
        unswept_bytes = self.sweeper.unswept_bytes
        self._has_changed_since_sweep = False
        sweep = partial(self.sweeper.sweep, evicts=unswept_bytes > 0)
        return operation_with_result(sweep, partial(self._after_sweep, unswept_bytes))

    def _after_sweep(self, unswept_before: int, result: SweepResult) -> None:
        self.sweeper.after_sweep(result, unswept_before)
        self.counters["evicted_chunks"] += result.num_deleted
        key_hashes = {chunk.parts.key_hash for chunk in result.kept}
        self._known.forget_unlisted(result.digits, key_hashes, result.listed_at)
        secret_id = self._objects.names.secret_id
        if not self._has_logged_other_key and any(chunk.parts.secret_id != secret_id for chunk in result.kept):
            self._has_logged_other_key = True
            log.warning(
                "kvlift misses the chunks in %r that were written under another encryption_key_file, or with none: "
                "give all its hosts the same",
                self._options.url,
            )


def _in_turn(operations: list[TierOperation], is_last: bool) -> TierOperation:
    """These operations as one. Unless it `is_last`, the executor asks for another before it calls a flush done."""
    num_succeeded = 0

    def run() -> None:
        nonlocal num_succeeded
        for operation in operations:
            operation.run()
            num_succeeded += 1
        if not is_last:
            raise UpkeepUnfinished

    def end(_: bool) -> None:
        for position, operation in enumerate(operations):
            operation.end(position < num_succeeded)

    return TierOperation(run, end)


def _reason(error: Exception) -> str:
    if isinstance(error, TierFull):
        return "it is full"
    return getattr(error, "strerror", None) or str(error)
