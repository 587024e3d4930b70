"""A Mooncake pool as a tier. Other hosts fill and evict it too, so its `keys` are only what was heard of lately."""

import ctypes
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.tiers import checksum
from kvlift.tiers.clock import clock
from kvlift.tiers.cluster import messages as codes
from kvlift.tiers.cluster.encryption import CiphertextBuffer
from kvlift.tiers.cluster.known_chunks import MAX_KNOWN, KnownChunkCache
from kvlift.tiers.cluster.membership import PoolMembership
from kvlift.tiers.cluster.messages import FAILED, OUTCOMES, UNSIZED, PoolReply, Span, raise_on_error
from kvlift.tiers.cluster.names import PoolChunk
from kvlift.tiers.cluster.objects import FoundChunks, PoolObjects
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.encryption import ChunkCipher, key_id_of
from kvlift.tiers.tier import (
    PAUSED_UPKEEP,
    ChunkDamaged,
    ChunkInfo,
    ChunkMissing,
    ClearScope,
    LookupQuery,
    TierOperation,
    Views,
    operation_with_result,
)
from kvlift.units import format_size

CHECK_SECONDS = 1.0
"""The pool is checked this often, and asked about other hosts' clears."""
_UNLIMITED_PAGES = 1 << 48
_DAMAGE_ERRORS = (codes.BAD_CHECKSUM, codes.CANT_OPEN, codes.CANT_READ)
_ABSENCE_ERRORS = (
    codes.MISSING,
    codes.UNFINISHED,
    codes.LEASE_EXPIRED,
    codes.TOO_LARGE,
    codes.WRONG_SIZE,
    codes.BAD_ARGUMENT,
    codes.NO_REPLICA,
)

log = logging.getLogger("kvlift")


class ClusterTier:
    """A `SharedTier`, whose docstrings say what the methods do."""

    name = "cluster"
    # An operation only waits for the Mooncake process, which makes its batches from those that wait together.
    num_threads = 64
    num_lookup_threads = 4
    # Mooncake's client can count the objects that match a pattern only by removing them.
    num_unknown_tenant = None

    def __init__(
        self,
        options: ClusterOptions,
        arena_fd: int,
        arena: memoryview,
        folders: Sequence[Path],
        cipher: ChunkCipher | None,
    ) -> None:
        """Wait for a first try at joining. A pool that is down is tried again; one that can never work raises.

        The disk's `folders` get a copy of what must outlast the pool's memory.
        """
        log.info("kvlift: %s", options.topology)
        for doubt in options.warnings:
            log.warning("kvlift: Mooncake is %s", doubt)
        options.check_host(len(arena))
        self.problem: str | None = None
        self.on_change: Callable[[bytes, bool], object] = lambda _key, _is_stored: None
        self._options = options
        self._arena_address = _address_of(arena)
        self._arena_size = len(arena)
        self._cipher = cipher
        self._ciphertext: CiphertextBuffer | None = None
        buffer_fds = [arena_fd]
        if cipher and options.writes:
            self._ciphertext = CiphertextBuffer(len(arena))
            buffer_fds.append(self._ciphertext.descriptor)
        self._membership = PoolMembership(options, *buffer_fds)
        self._objects = PoolObjects(options, self._membership, folders, key_id_of(cipher))
        self._known = KnownChunkCache()
        self._naming: object = None
        """The `PoolObjects.naming` under which the known chunks were found."""
        self._offers: dict[bytes, bytes] = {}
        self._num_decided_offers = 0
        self._keys_to_erase: dict[bytes, bytes] = {}
        """With their tenants."""
        self._pending_wipes: list[ClearScope] = []
        self._counters = Counter[str]()
        self._has_warned_of_size = False
        self._checked_at = 0.0
        self._num_writing = 0
        self._after_check(num_offers=0, failure=self._objects.refresh({}))
        if options.writes and not self.problem:
            self._objects.refuse_unknown_tenant()

    @property
    def capacity_pages(self) -> int:
        if self.problem or self._membership.client.exit_error:
            return 0
        return _UNLIMITED_PAGES

    @property
    def keys(self) -> Collection[bytes]:
        return self._known.by_key

    @property
    def is_erasing(self) -> bool:
        return bool(self._keys_to_erase or self._pending_wipes)

    @property
    def is_adopting(self) -> bool:
        return bool(self.capacity_pages) and self._num_decided_offers < len(self._offers)

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        self._offers = {**offers, **self._offers}

    def gauges(self) -> dict[str, int]:
        gauges = {"up": int(self.capacity_pages > 0)}
        read_counters = [f"{outcome}_{unit}" for outcome in OUTCOMES for unit in ("chunks", "bytes")]
        for name in (*read_counters, "written_bytes", "erased_chunks", "clears", "errors"):
            gauges[name] = self._counters[name]
        gauges["restarts"] = self._membership.num_restarts
        return gauges

    def describe(self, key: bytes) -> ChunkInfo:
        known = self._known.by_key[key]
        if not known.num_pages:
            self._known.unsized[key] = known.stored
        return ChunkInfo(known.num_pages, 0, clock.now(), known.stored.tenant)

    def touch(self, keys: Sequence[bytes]) -> None:
        self._known.forget_stale()

    def is_worth_asking(self, query: LookupQuery) -> bool:
        return True

    def is_worth_reading(self, key: bytes, context: RequestContext) -> bool:
        return True

    def worth_writing(self, keys: set[bytes], describe: Callable[[bytes], ChunkInfo]) -> set[bytes]:
        by_key = self._known.by_key
        return {key for key in keys if key not in by_key}

    def chunk_as_read(self, key: bytes, expected: ChunkInfo) -> ChunkInfo | None:
        return expected

    def set_model(self, spaces: Sequence[bytes], names: Collection[str]) -> None:
        """The pool keeps no names."""

    def count_unknown_tenant(self, scope: ClearScope) -> None:
        """The pool can't."""

    def find(self, query: LookupQuery) -> TierOperation | None:
        asked_keys = self._known.worth_asking([*query.probe_keys, *query.missing_keys], self._keys_to_erase)
        if not asked_keys or self._pending_wipes:
            return None
        find = partial(self._objects.find, asked_keys, query.context.tenant)
        return operation_with_result(find, partial(self._learn, asked_keys))

    def read(self, key: bytes, into: Views, context: RequestContext) -> TierOperation:
        spans = self._spans_of(into)
        stored = self._known.by_key[key].stored
        has_started = False
        reply: PoolReply | None = None

        def run() -> None:
            nonlocal has_started, reply
            has_started = True
            reply = self._objects.get(stored, spans, context.request_id)
            if reply.error in _DAMAGE_ERRORS:
                raise ChunkDamaged
            if reply.error in _ABSENCE_ERRORS:
                raise ChunkMissing
            raise_on_error(reply)
            if self._cipher:
                self._cipher.decrypt(into, stored.key)
            checksum.rekey(into, stored.key, key)

        def end(_: bool) -> None:
            if has_started:
                self._after_read(key, sum(map(len, into)), reply)

        return TierOperation(run, end)

    def write(self, key: bytes, chunk: ChunkInfo, views: Views) -> TierOperation | None:
        # A put leaves an object that is there as it is, so the bad one has to go first.
        if key in self._keys_to_erase or self._pending_wipes:
            return None
        stored = PoolChunk(key, chunk.tenant)
        ciphertext = self._ciphertext
        span = ciphertext.allocate(PAGE * chunk.num_pages) if ciphertext else None
        if self._cipher and not span:
            return None
        self._num_writing += 1
        sent_bytes: int | None = None

        def run() -> None:
            nonlocal sent_bytes
            if self._cipher and ciphertext and span:
                self._cipher.encrypt(views, ciphertext.view_of(span))
                sent_bytes = self._objects.put(stored, [span])
            else:
                sent_bytes = self._objects.put(stored, self._spans_of(views))

        def end(succeeded: bool) -> None:
            self._num_writing -= 1
            if ciphertext and span:
                ciphertext.free(span)
            self._counters["written_bytes"] += sent_bytes or 0
            if succeeded:
                # If the pool had the chunk, its size is unknown: another host's copy may be packed where ours is raw.
                self._remember(key, chunk.num_pages if sent_bytes else 0, stored)
            elif sent_bytes is not None:
                # It was erased here while on its way there.
                self.erase([key], chunk.tenant)

        return TierOperation(run, end)

    def erase(self, keys: Sequence[bytes], tenant: bytes = UNKNOWN_TENANT) -> None:
        for key in keys:
            known = self._known.by_key.pop(key, None)
            if known and known.stored.tenant != UNKNOWN_TENANT:
                self._keys_to_erase[key] = known.stored.tenant
            elif tenant != UNKNOWN_TENANT or key not in self._keys_to_erase:
                self._keys_to_erase[key] = tenant
            self.on_change(key, False)

    def wipe(self, scope: ClearScope) -> None:
        """A wipe is tried once. Any later, it would take what other hosts have saved since."""
        if frozenset() in (scope.spaces, scope.tenants):
            self._counters["clears"] += 1
            return
        self._known.forget_in(scope)
        spaces = scope.spaces
        if spaces is not None:
            spaces |= {former_space for former_space, space in self._offers.items() if space in spaces}
        self._pending_wipes.append(scope._replace(spaces=spaces))

    def upkeep(self, durable: bool) -> TierOperation | None:
        is_usable = self.capacity_pages > 0
        if not is_usable:
            self._pending_wipes.clear()
        if not durable and (self.is_adopting or time.monotonic() > self._checked_at + CHECK_SECONDS):
            check = partial(self._objects.refresh, self._offers)
            return operation_with_result(check, partial(self._after_check, len(self._offers)))
        if not is_usable:
            return None
        if self._pending_wipes and self._num_writing:
            # The wipe would miss what they are about to add.
            return PAUSED_UPKEEP
        if durable or self.is_erasing:
            return self._erase_in_pool()
        unsized = self._known.next_unsized()
        if not unsized:
            return None
        ask_sizes = partial(self._objects.sizes, list(unsized.values()))
        return operation_with_result(ask_sizes, partial(self._learn, list(unsized)))

    def _erase_in_pool(self) -> TierOperation:
        keys = dict(self._keys_to_erase)
        wipes = list(self._pending_wipes)
        removed_counts: list[int] = []

        def run() -> None:
            for scope in wipes:
                removed_counts.append(self._objects.wipe(scope.spaces, scope.tenants))
            if keys:
                self._objects.erase(keys)

        def end(_: bool) -> None:
            self._counters["erased_chunks"] += sum(removed_counts)
            del self._pending_wipes[: len(wipes)]
            # `kvlift clear` takes a rise for its own success, so another's must not cause one before that.
            if len(removed_counts) == len(wipes) and not self._pending_wipes:
                self._counters["clears"] += len(wipes)
            # Even on failure: one that the master won't remove must not hold up all writes, and is found out again.
            for key in keys:
                del self._keys_to_erase[key]
            self._forget_if_renamed()

        return TierOperation(run, end)

    def _after_check(self, num_offers: int, failure: str | None) -> None:
        self._checked_at = time.monotonic()
        self._num_decided_offers = num_offers
        if not failure:
            self.problem = None
        elif not self.problem:
            self._counters["errors"] += 1
            self.problem = f"Mooncake at {self._options.shown_master!r} can't be used for now: {failure}"
            self._known.by_key.clear()
            self._known.unsized.clear()
        self._forget_if_renamed()

    def _forget_if_renamed(self) -> None:
        naming = self._objects.naming
        if naming != self._naming:
            self._naming = naming
            self._known.by_key.clear()

    def _learn(self, keys: Sequence[bytes], found: FoundChunks) -> None:
        unsized = self._known.unsized
        for key, (stored, size) in zip(keys, found, strict=True):
            unsized.pop(key, None)
            if size > 0 and size % PAGE:
                # A chunk is whole pages, so this object is none.
                self.erase([key], stored.tenant)
            if not size:
                self.on_change(key, False)
            is_being_wiped = self._pending_wipes and any(wipe.covers(*stored) for wipe in self._pending_wipes)
            if not size or size > self._arena_size or key in self._keys_to_erase or is_being_wiped:
                self._known.forget(key)
                continue
            num_pages = max(0, size) // PAGE
            known = self._known.by_key.get(key)
            if size == UNSIZED and known and known.stored == stored:
                num_pages = known.num_pages
            self._remember(key, num_pages, stored)
            if not num_pages and len(unsized) < MAX_KNOWN:
                unsized[key] = stored

    def _remember(self, key: bytes, num_pages: int, stored: PoolChunk) -> None:
        is_new = key not in self._known.by_key
        self._known.remember(key, num_pages, stored)
        if is_new:
            self.on_change(key, True)

    def _after_read(self, key: bytes, num_bytes: int, reply: PoolReply | None) -> None:
        """`reply` is None if the call raised."""
        outcome = reply.text if reply else FAILED
        self._counters[f"{outcome}_chunks"] += 1
        self._counters[f"{outcome}_bytes"] += num_bytes
        # A damaged one stays known, for the store to erase. No other failure is a reason to take it from other hosts.
        if reply and (not reply.error or reply.error in _DAMAGE_ERRORS):
            return
        self._known.forget(key)
        if reply and reply.error == codes.MISSING:
            self.on_change(key, False)
        if not reply or reply.error not in (codes.MISSING, codes.WRONG_SIZE):
            self._known.mark_unreadable(key)
        if reply and reply.error == codes.TOO_LARGE and not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning(
                "kvlift can't read a chunk of %s through an owner's staging buffer: "
                "raise that and cluster_staging_size, or lower chunk_tokens",
                format_size(num_bytes),
            )

    def _spans_of(self, views: Views) -> list[Span]:
        return [(_address_of(view) - self._arena_address, len(view)) for view in views]


def _address_of(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
