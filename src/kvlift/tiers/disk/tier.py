"""One folder as a tier. It opens, and opens again after any trouble, as part of its upkeep."""

import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.eviction import PrefixTTLs, TenantShares
from kvlift.tiers import checksum
from kvlift.tiers.clock import clock
from kvlift.tiers.disk.adopted import AdoptedKeys, AdoptionRecord
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.encryption import describe_other_key
from kvlift.tiers.disk.files import FolderFiles
from kvlift.tiers.disk.full_drive import FullDrivePolicy
from kvlift.tiers.disk.opening import FolderOpener, OpenFolder
from kvlift.tiers.disk.shrinking import FolderShrinker
from kvlift.tiers.disk.upkeep import UpkeepRound
from kvlift.tiers.encryption import ChunkCipher, key_id_of
from kvlift.tiers.tier import ChunkInfo, ClearScope, SpaceTally, TierFull, TierOperation, Views, operation_with_result

CHECK_SECONDS = 1.0
"""An idle folder checks this often that its files are still there, and one that is out of use tries to open."""


class DiskTier:
    """A `LocalTier`, whose docstrings say what the methods do."""

    name = "disk"
    num_threads = 8

    def __init__(
        self, folder: Path, quota: int | None, folders_on_drive: int = 1, cipher: ChunkCipher | None = None
    ) -> None:
        """Wait until the folder is open, or is found to be unusable for now. A folder that never will be raises.

        Without a `quota`, the folders on one drive divide half of its room.
        """
        self.neighbours: Sequence[DiskTier] = ()
        """The other folders of the quota, which take what no longer fits in this one."""
        self.model_names: Mapping[bytes, str] = {}
        self.on_change: Callable[[bytes, bool], object] = lambda _key, _is_stored: None
        self._folder = folder
        self._key_id = key_id_of(cipher)
        self._opener = FolderOpener(folder, quota, folders_on_drive, cipher)
        self._open_problem: str | None = None
        self._full_drive = FullDrivePolicy(folder)
        self._files: FolderFiles | None = None
        self._catalog = DiskCatalog(0, b"", 0)
        self._adopted = AdoptedKeys(self._catalog, {})
        self._shrinker: FolderShrinker | None = None
        self._offers: dict[bytes, bytes] = {}
        """The space that asks for each former one, until that is in the folder's table or has been turned down."""
        self._sync_callbacks: list[Callable[[bool], object]] = []
        self._tenant_share = 1.0
        self._has_unsaved_names = False
        self._is_destroying = False
        self._saved_since_shrink_step = False
        self._checked_at = time.monotonic()
        self._install(self._opener.open_at_start())

    @property
    def problem(self) -> str | None:
        if self._files and self.is_locked:
            return describe_other_key(self._folder, self._files.key_id, self._key_id)
        return self._open_problem

    @property
    def has_other_key(self) -> bool:
        """Whether the folder's header names another key than ours. An empty folder takes ours by the next upkeep."""
        return self._files is not None and self._files.key_id != self._key_id

    @property
    def is_locked(self) -> bool:
        return self.has_other_key and bool(self._catalog.entries)

    @property
    def capacity_pages(self) -> int:
        if self.is_locked:
            return 0
        return self._catalog.allocator.capacity_pages

    @property
    def free_pages(self) -> int:
        if self.is_locked:
            return 0
        return self._catalog.allocator.free_pages

    @property
    def keys(self) -> Collection[bytes]:
        if self.is_locked:
            return ()
        if self._adopted.records:
            return self._adopted
        return self._catalog.entries

    @property
    def tally(self) -> SpaceTally:
        return self._adopted.tally()

    @property
    def shares(self) -> TenantShares:
        return self._catalog.order.shares

    @property
    def adopters(self) -> Mapping[bytes, bytes]:
        return self._adopted.table.adopters

    @property
    def is_adopting(self) -> bool:
        return bool(self._files and self._offers)

    @property
    def is_erasing(self) -> bool:
        return self.has_unerased_bytes or self._needs_our_key or bool(self._shrinker and self._shrinker.is_moving)

    @property
    def has_unerased_bytes(self) -> bool:
        return self._is_destroying or bool(self._catalog.runs_to_destroy)

    def gauges(self) -> dict[str, int]:
        stored_bytes = PAGE * self.tally.pages.total()
        num_chunks = len(self._catalog.entries)
        return {"capacity_bytes": PAGE * self.capacity_pages, "stored_bytes": stored_bytes, "chunks": num_chunks}

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        self._offers = {**offers, **self._offers}
        self._drop_useless_offers()

    def set_model_names(self, model_names: Mapping[bytes, str]) -> None:
        self._has_unsaved_names |= model_names != self.model_names
        self.model_names = dict(model_names)

    def describe(self, key: bytes) -> ChunkInfo:
        return self._catalog.describe(self._adopted.stored_key(key))

    def saved_outside(self, earliest: float, latest: float) -> list[bytes]:
        return self._catalog.saved_outside(earliest, latest)

    def keys_in(self, scope: ClearScope) -> list[bytes]:
        return self._adopted.keys_in(scope)

    def touch(self, keys: Sequence[bytes]) -> None:
        if not self.is_locked:
            self._catalog.touch(self._adopted.stored_keys(keys))

    def apply_ttls(self, prefix: Sequence[bytes], prefix_ttls: PrefixTTLs) -> None:
        self._catalog.order.apply_ttls(self._adopted.stored_keys(prefix), prefix_ttls)

    def set_tenant_share(self, share: float) -> None:
        self._tenant_share = share
        self.shares.set_share(share)

    def demote(self, keys: Sequence[bytes]) -> None:
        self._catalog.order.demote([key for key in self._adopted.stored_keys(keys) if key in self._catalog.entries])

    def read(self, key: bytes, into: Views, context: RequestContext) -> TierOperation:
        files = self._files
        assert files
        stored_key = self._adopted.stored_key(key)
        # Nothing keeps these pages from eviction and reuse meanwhile. It is unlikely, and the checksum would tell.
        self._catalog.touch([stored_key])
        runs = self._catalog.runs(stored_key)

        def run() -> None:
            files.read(runs, into, stored_key)
            checksum.rekey(into, stored_key, key)

        return TierOperation(run)

    def write(self, key: bytes, chunk: ChunkInfo, views: Views) -> TierOperation | None:
        if not self._shrinker:
            return self.place(key, chunk, views, evict=True)
        fits_elsewhere = any(other.free_pages >= chunk.num_pages or other.is_erasing for other in self.neighbours)
        num_chunks_before = len(self._catalog.entries)
        operation = self.place(key, chunk, views, evict=not fits_elsewhere)
        self._shrinker.num_dropped += num_chunks_before - len(self._catalog.entries)
        return operation

    def place(self, key: bytes, chunk: ChunkInfo, views: Views, evict: bool) -> TierOperation | None:
        """Write a chunk, into free room alone unless it may `evict`. None if there is no room."""
        # The folder may have been opened anew by the time that the write ends.
        files = self._files
        catalog = self._catalog
        if not files or self.has_other_key:
            return None
        evict = evict and not self.is_erasing and self._full_drive.eviction_helps
        is_overwrite = not catalog.allocator.free_pages
        # A folder that is out of use for now may have room for the chunks that wait to move.
        spare_beyond_quota = not all(other.capacity_pages for other in self.neighbours)
        # The chunk counts towards its tenant's share while it is written.
        catalog.order.shares.add(chunk.tenant, chunk.num_pages)
        runs = catalog.allocate(chunk.num_pages, evict, spare_beyond_quota, chunk.tenant)
        if runs is None:
            catalog.order.shares.remove(chunk.tenant, chunk.num_pages)
            return None
        num_removals = catalog.stale_records.num_removals
        drive_was_full = False

        def run() -> None:
            nonlocal drive_was_full
            try:
                catalog.stale_records.clear(num_removals, files.clear_records)
                files.write(runs, views)
            except TierFull:
                drive_was_full = True
                raise

        def end(succeeded: bool) -> None:
            catalog.order.shares.remove(chunk.tenant, chunk.num_pages)
            if succeeded:
                catalog.add(key, chunk, runs)
                self._full_drive.overwrites_fail = False
            elif drive_was_full and catalog is self._catalog:
                self._full_drive.after_full_write(catalog, runs, is_overwrite)
            else:
                catalog.runs_to_destroy += runs

        return TierOperation(run, end)

    def after_sync(self, on_synced: Callable[[bool], object]) -> None:
        self._sync_callbacks.append(on_synced)

    def erase(self, keys: Sequence[bytes], tenant: bytes = UNKNOWN_TENANT) -> None:
        self._catalog.erase(keys)
        if self._adopted.records:
            for key in keys:
                self._catalog.erase(self._adopted.table.former_keys(key))

    def scrub(self) -> None:
        self._full_drive.release_withheld(self._catalog)
        self._catalog.scrub()

    def upkeep(self, durable: bool) -> TierOperation | None:
        if durable and not self._files:
            return None
        durable = durable or bool(self._sync_callbacks)
        self._full_drive.allow_growth_if_due(self._catalog)
        if not durable:
            shrink_step = self._next_shrink_step()
            if shrink_step:
                return shrink_step
        now = time.monotonic()
        must_save = self._files and (durable or self._has_unsaved_work())
        if not must_save and now < self._checked_at + CHECK_SECONDS:
            return None
        self._checked_at = now
        if not self._files:
            return operation_with_result(self._opener.open, self._install)
        return self._start_round(self._files, durable)

    @property
    def _needs_our_key(self) -> bool:
        return self.has_other_key and not self._catalog.entries

    def _has_unsaved_work(self) -> bool:
        if self._catalog.unsaved_records or self._catalog.runs_to_destroy or self._needs_our_key:
            return True
        return bool(self._offers) and self._full_drive.may_retry_tables

    def _next_shrink_step(self) -> TierOperation | None:
        """Steps take turns with saving the catalog."""
        if self._shrinker and self._shrinker.is_done:
            self._shrinker = None
        if not self._shrinker or not self._saved_since_shrink_step:
            return None
        if any(folder.has_other_key for folder in (self, *self.neighbours)):
            return None
        self._saved_since_shrink_step = False
        return self._shrinker.step(self.neighbours, self._adopted)

    def _report_change(self, stored_key: bytes) -> None:
        key = self._adopted.table.present_key(stored_key)
        self.on_change(key, key in self.keys)

    def _drop_useless_offers(self) -> None:
        """Drop the offers for a former space that is adopted already, or of which the folder has nothing."""
        if self._files:
            adoptable = self._catalog.tally.chunks.keys() - self._adopted.records.keys()
            self._offers = {former: space for former, space in self._offers.items() if former in adoptable}

    def _start_round(self, files: FolderFiles, durable: bool) -> TierOperation:
        now = clock.now()
        adoptions = None
        if self._offers:
            adoptions = {former_space: AdoptionRecord(space, now) for former_space, space in self._offers.items()}
            adoptions.update(self._adopted.records)
        if self._needs_our_key:
            self.scrub()
        may_make_room = not self.is_locked and self._full_drive.may_make_room_for((self.model_names, self._offers))
        upkeep = UpkeepRound(
            files,
            records=self._catalog.unsaved_records,
            stale_records=self._catalog.stale_records,
            num_removals=self._catalog.stale_records.num_removals,
            runs_to_destroy=self._catalog.runs_to_destroy,
            model_names=self.model_names if self._has_unsaved_names else None,
            adoptions=adoptions,
            clock_lead=clock.lead,
            new_key_id=self._key_id if self._needs_our_key else None,
            durable=durable,
            may_make_room=may_make_room,
            is_shrinking=bool(self._shrinker),
        )
        self._catalog.unsaved_records = {}
        self._catalog.runs_to_destroy = []
        self._has_unsaved_names = False
        self._is_destroying = bool(upkeep.runs_to_destroy)
        return TierOperation(upkeep.run, partial(self._end_round, upkeep, adoptions, len(self._sync_callbacks)))

    def _end_round(
        self, upkeep: UpkeepRound, adoptions: Mapping[bytes, AdoptionRecord] | None, num_callbacks: int, succeeded: bool
    ) -> None:
        """Take back what the round has left undone. Only the first `num_callbacks` were waiting when it began."""
        catalog = self._catalog
        self._is_destroying = False
        self._saved_since_shrink_step = succeeded
        self._has_unsaved_names |= upkeep.model_names is not None
        if upkeep.vanished:
            self._install(upkeep.vanished)
            self._checked_at = 0
            return
        if succeeded:
            self._call_sync_callbacks(num_callbacks, synced=True)
        catalog.free(upkeep.destroyed_runs)
        catalog.unsaved_records = upkeep.records | catalog.unsaved_records
        catalog.runs_to_destroy = upkeep.runs_to_destroy + catalog.runs_to_destroy
        # Only once it is written, so that no hit comes from a space that a crash could leave free for another adopter.
        if adoptions and upkeep.adoptions is None:
            self._adopted = AdoptedKeys(catalog, adoptions)
            self._drop_useless_offers()
        if upkeep.max_slots is not None:
            self._full_drive.after_full_index(catalog, upkeep.max_slots)
        if upkeep.tables_lack_room and upkeep.may_make_room:
            self._full_drive.make_room_for((self.model_names, self._offers), catalog, upkeep.table_pages)
        elif upkeep.tables_lack_room:
            self._full_drive.postpone_tables()

    def _call_sync_callbacks(self, num_callbacks: int, synced: bool) -> None:
        callbacks = self._sync_callbacks[:num_callbacks]
        del self._sync_callbacks[:num_callbacks]
        for on_synced in callbacks:
            on_synced(synced)

    def _install(self, opened: OpenFolder | Exception) -> None:
        """Start to use a folder that has been opened, or go out of use because of an error."""
        self._full_drive.withheld_runs = []
        self._shrinker = None
        self._call_sync_callbacks(len(self._sync_callbacks), synced=False)
        if isinstance(opened, Exception):
            reason = getattr(opened, "strerror", None) or opened
            self._open_problem = f"the folder {str(self._folder)!r} can't be used for now: {reason}"
            self._files = None
            self._catalog = DiskCatalog(0, b"", 0)
            self._adopted = AdoptedKeys(self._catalog, {})
            return
        self._open_problem = None
        self._files = opened.files
        self._catalog = opened.catalog
        self.shares.set_share(self._tenant_share)
        # A cycle of references would keep the folder locked after the tier has gone.
        self._catalog.on_change = partial(DiskTier._report_change, weakref.proxy(self))
        self._adopted = AdoptedKeys(opened.catalog, opened.adoptions)
        self._has_unsaved_names = bool(self.model_names)
        self.model_names = opened.model_names | dict(self.model_names)
        clock.lead = max(clock.lead, opened.files.clock_lead)
        if opened.exceeds_quota:
            self._shrinker = FolderShrinker(self, opened.files, opened.catalog)
        self._drop_useless_offers()
