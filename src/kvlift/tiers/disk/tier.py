"""One folder as a tier. It opens, and opens again after any trouble, as part of its upkeep."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.errors import ConfigError
from kvlift.eviction import Verdict
from kvlift.tiers import checksum
from kvlift.tiers.arena import Run
from kvlift.tiers.clock import clock
from kvlift.tiers.disk.adopted import AdoptedKeys, Taker
from kvlift.tiers.disk.catalog import RECORD, Catalog
from kvlift.tiers.disk.files import ADOPTED, MODELS, Files, Held
from kvlift.tiers.disk.shrinking import Shrinking
from kvlift.tiers.disk.upkeep import Upkeep
from kvlift.tiers.tier import Chunk, Full, Operation, Tally, Views
from kvlift.units import KIB

CHECK_SECONDS = 1.0
WAIT_SECONDS = 3.0
"""For a store that is just leaving the folder."""
OPEN_SECONDS = 60.0
FULL_SECONDS = 60.0
"""After the drive was full, for this long the file doesn't grow, and chunks take the place of others."""
OTHER_FILES = 512 * KIB
"""The index's header and the models' names."""
MAX_PAGES = (1 << 32) - 1

log = logging.getLogger("kvlift")


class _Contents(NamedTuple):
    files: Files
    catalog: Catalog
    models: dict[bytes, str]
    takers: dict[bytes, Taker]
    exceeds_quota: bool


_Opened = _Contents | Exception
_Tables = tuple[Mapping[bytes, str], Mapping[bytes, bytes]]
"""The models' names, and the offers."""


class DiskTier:
    name = "disk"
    threads = 8

    def __init__(self, folder: Path, quota: int | None, sharers: int = 1) -> None:
        """Waits until the folder is open, or is found to be unusable for now. A folder that never will be raises.

        Without a `quota`, it takes its part of half the drive, which `sharers` folders are on.
        """
        self._folder, self._quota, self._sharers = folder, quota, sharers
        self.neighbours: Sequence[DiskTier] = ()
        """The other folders of the quota, which take what no longer fits in this one."""
        self._shrinking: Shrinking | None = None
        self._destroying = self._saved_last = False
        self._withheld: list[Run] = []
        self._overwrites_fail = False
        """A full drive that copies on write refuses even the room of an evicted chunk."""
        self._room_made_for: _Tables | None = None
        self._sync_waiters: list[Callable[[bool], object]] = []
        self._full_until = self._room_made_until = self._tables_wait_until = 0.0
        self._files: Files | None = None
        self._catalog = Catalog(0, b"", 0)
        self._adopted = AdoptedKeys(self._catalog, {})
        self._offers: dict[bytes, bytes] = {}
        """The space that asks for each former one, until that is in the folder's table or has been turned down."""
        self.models: Mapping[bytes, str] = {}
        self.problem: str | None = None
        self._unsaved_models = False
        self._checked = time.monotonic()
        while isinstance(opened := self._open_in_time(), Held) and time.monotonic() < self._checked + WAIT_SECONDS:
            time.sleep(0.05)
        if isinstance(opened, ConfigError):
            raise opened
        if isinstance(opened, FileExistsError | NotADirectoryError):
            raise ConfigError(f"disk_path: {str(folder)!r} is not a folder: choose another")
        self._install(opened)

    @property
    def pages(self) -> int:
        return self._catalog.arena.pages

    @property
    def free_pages(self) -> int:
        return self._catalog.arena.free

    @property
    def keys(self) -> Collection[bytes]:
        return self._adopted if self._adopted.table else self._catalog.entries

    @property
    def tally(self) -> Tally:
        return self._adopted.tally()

    @property
    def takers(self) -> Mapping[bytes, bytes]:
        return {former_space: taker.space for former_space, taker in self._adopted.table.items()}

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        self._offers = {**offers, **self._offers}
        self._drop_vain_offers()

    @property
    def adopting(self) -> bool:
        return bool(self._files and self._offers)

    def report(self) -> dict[str, int]:
        stored = PAGE * self.tally.pages.total()
        return {"capacity_bytes": PAGE * self.pages, "stored_bytes": stored, "chunks": len(self.keys)}

    def name_models(self, models: Mapping[bytes, str]) -> None:
        self._unsaved_models |= models != self.models
        self.models = dict(models)

    def describe(self, key: bytes) -> Chunk:
        return self._catalog.describe(self._adopted.stored_key(key))

    def born_outside(self, earliest: float, latest: float) -> list[bytes]:
        return self._catalog.born_outside(earliest, latest)

    def touch(self, keys: Sequence[bytes]) -> None:
        self._catalog.touch(self._stored_keys(keys))

    def settle(self, prefix: Sequence[bytes], verdict: Verdict) -> None:
        self._catalog.order.settle(self._stored_keys(prefix), verdict)

    def read(self, key: bytes, into: Views, context: RequestContext) -> Operation:
        files, stored_key = self._files, self._adopted.stored_key(key)
        assert files
        # Nothing keeps these pages from eviction and reuse meanwhile. It is unlikely, and the checksum would tell.
        self._catalog.touch([stored_key])
        runs = self._catalog.runs(stored_key)

        def run() -> None:
            files.read(runs, into)
            checksum.rekey(into, stored_key, key)

        return Operation(run)

    def write(self, key: bytes, chunk: Chunk, views: Views) -> Operation | None:
        if not self._shrinking:
            return self.place(key, chunk, views, evict=True)
        room_elsewhere = any(other.free_pages >= chunk.pages or other.erasing for other in self.neighbours)
        chunks = len(self._catalog.entries)
        operation = self.place(key, chunk, views, evict=not room_elsewhere)
        self._shrinking.dropped += chunks - len(self._catalog.entries)
        return operation

    def place(self, key: bytes, chunk: Chunk, views: Views, evict: bool) -> Operation | None:
        files, catalog = self._files, self._catalog
        evicting_is_vain = self._overwrites_fail and bool(self._withheld)
        evict = evict and not self.erasing and not evicting_is_vain
        overwrites = not catalog.arena.free
        # A folder that is out of use for now may have room for the chunks that wait to move.
        spare_overhanging = not all(other.pages for other in self.neighbours)
        if not files or (runs := catalog.take(chunk.pages, evict, spare_overhanging)) is None:
            return None
        full: list[bool] = []

        def run() -> None:
            try:
                files.write(runs, views)
            except Full:
                full.append(True)
                raise

        def end(ok: bool) -> None:
            if ok:
                catalog.add(key, chunk, runs)
                self._overwrites_fail = False
            elif full and catalog is self._catalog:
                self._withheld += [*runs, *catalog.arena.take_all()]
                self._overwrites_fail |= overwrites
                self._note_full()
            else:
                catalog.doomed += runs

        return Operation(run, end)

    def after_sync(self, then: Callable[[bool], object]) -> None:
        self._sync_waiters.append(then)

    def erase(self, keys: Sequence[bytes]) -> None:
        self._catalog.erase(keys)
        if self._adopted.table:
            self._catalog.erase([former_key for key in keys for former_key in self._adopted.former_keys(key)])

    def scrub(self) -> None:
        self._give_back_withheld()
        self._catalog.scrub()

    @property
    def erasing(self) -> bool:
        return self.unerased or bool(self._shrinking and self._shrinking.moving)

    @property
    def unerased(self) -> bool:
        return self._destroying or bool(self._catalog.doomed)

    def upkeep(self, durable: bool) -> Operation | None:
        catalog, now = self._catalog, time.monotonic()
        durable = durable or bool(self._sync_waiters)
        if now > self._full_until:
            self._give_back_withheld()
            catalog.max_slots = None
        if (step := None if durable else self._shrink()) is not None:
            return step
        offered = self._offers and now > self._tables_wait_until
        if now < self._checked + CHECK_SECONDS and not (
            self._files and (durable or catalog.changes or catalog.doomed or offered)
        ):
            return None
        self._checked = now
        if self._files:
            return self._save(self._files, catalog, durable)
        opened: list[_Opened] = []
        return Operation(lambda: opened.append(self._open()), lambda ok: self._install(opened.pop()) if ok else None)

    def _shrink(self) -> Operation | None:
        """Steps take turns with saving the catalog."""
        if self._shrinking and self._shrinking.done:
            self._shrinking = None
        if not self._shrinking or not self._saved_last:
            return None
        self._saved_last = False
        return self._shrinking.step(self.neighbours, self._adopted)

    def _note_full(self) -> None:
        if not self._full_until:
            log.warning("kvlift: the drive of %r is full, so new chunks take the place of old ones", str(self._folder))
        self._full_until = time.monotonic() + FULL_SECONDS

    def _give_back_withheld(self) -> None:
        self._catalog.doomed += self._withheld
        self._withheld = []

    def _stored_keys(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        return [*map(self._adopted.stored_key, keys)] if self._adopted.table else keys

    def _drop_vain_offers(self) -> None:
        """Those for a space that is taken, or of which the folder has nothing."""
        if self._files:
            free = self._catalog.tally.chunks.keys() - self._adopted.table.keys()
            self._offers = {former_space: space for former_space, space in self._offers.items() if former_space in free}

    def _save(self, files: Files, catalog: Catalog, durable: bool) -> Operation:
        now, offers = clock.now(), self._offers.items()
        takers = {former_space: Taker(space, now) for former_space, space in offers} | dict(self._adopted.table)
        tables = self.models, self._offers
        upkeep = Upkeep(
            files,
            catalog.changes,
            catalog.doomed,
            self.models if self._unsaved_models else None,
            takers if offers else None,
            clock.lead,
            durable,
            may_make_room=time.monotonic() > self._room_made_until and tables != self._room_made_for,
            shrinking=bool(self._shrinking),
        )
        catalog.changes, catalog.doomed, self._unsaved_models = {}, [], False
        self._destroying = bool(upkeep.doomed)
        return Operation(upkeep.run, partial(self._end_save, upkeep, upkeep.takers, len(self._sync_waiters)))

    def _end_save(self, upkeep: Upkeep, takers: Mapping[bytes, Taker] | None, waiters: int, ok: bool) -> None:
        catalog, self._destroying, self._saved_last = self._catalog, False, ok
        self._unsaved_models |= upkeep.models is not None
        if upkeep.vanished:
            self._install(upkeep.vanished)
            self._checked = 0
            return
        if ok:
            self._tell_sync_waiters(waiters, synced=True)
        catalog.give(upkeep.destroyed)
        catalog.changes, catalog.doomed = upkeep.records | catalog.changes, upkeep.doomed + catalog.doomed
        # Only once it is written, so that no hit comes from a space that a crash could leave free for another taker.
        if takers and upkeep.takers is None:
            self._adopted = AdoptedKeys(catalog, takers)
            self._drop_vain_offers()
        if upkeep.index_slots is not None:
            self._note_full()
            catalog.limit_slots(upkeep.index_slots)
            catalog.max_slots = upkeep.index_slots
        if upkeep.tables_lack_room and upkeep.may_make_room:
            self._make_room_for_tables(upkeep.table_pages)
        elif upkeep.tables_lack_room:
            self._tables_wait_until = time.monotonic() + CHECK_SECONDS

    def _make_room_for_tables(self, pages: int) -> None:
        """Only once for the same tables: where holes can't be punched, dropping chunks frees nothing."""
        self._room_made_until = time.monotonic() + FULL_SECONDS
        self._room_made_for = self.models, self._offers
        self._give_back_withheld()
        if dropped := self._catalog.drop_oldest(pages):
            log.warning(
                "kvlift drops %s chunks of %r: its full drive has no room for the models' names",
                dropped,
                str(self._folder),
            )

    def _tell_sync_waiters(self, count: int, synced: bool) -> None:
        told, self._sync_waiters = self._sync_waiters[:count], self._sync_waiters[count:]
        for then in told:
            then(synced)

    def _open_in_time(self) -> _Opened:
        opened: list[_Opened] = [TimeoutError("it doesn't answer")]
        (thread := threading.Thread(target=lambda: opened.append(self._open()), daemon=True)).start()
        thread.join(OPEN_SECONDS)
        return opened.pop()

    def _open(self) -> _Opened:
        try:
            files = Files(self._folder)
            # The index has room for as many records as there can be chunks, which are a page or more each.
            pages = ((self._quota or files.automatic_quota() // self._sharers) - OTHER_FILES) // (PAGE + RECORD.size)
            pages = min(max(pages, 1 if self._quota else max(1, files.size // PAGE)), MAX_PAGES)
            exceeds_quota = files.confine(PAGE * pages, RECORD.size * pages)
            catalog = Catalog(pages, files.read_records(), files.size // PAGE)
            models = files.read_table(MODELS, dict[bytes, str]) or {}
            return _Contents(files, catalog, models, files.read_table(ADOPTED, dict[bytes, Taker]) or {}, exceeds_quota)
        except (OSError, ConfigError) as error:
            # Its traceback would keep the lock.
            error.__context__ = None
            return error.with_traceback(None)

    def _install(self, opened: _Opened) -> None:
        self._withheld, self._shrinking = [], None
        self._tell_sync_waiters(len(self._sync_waiters), synced=False)
        if isinstance(opened, Exception):
            reason = getattr(opened, "strerror", None) or opened
            self.problem = f"the folder {str(self._folder)!r} can't be used for now: {reason}"
            self._files, self._catalog, table = None, Catalog(0, b"", 0), dict[bytes, Taker]()
        else:
            self._files, self._catalog, found, table, exceeds_quota = opened
            clock.lead = max(clock.lead, opened.files.clock_lead)
            if exceeds_quota:
                self._shrinking = Shrinking(self, opened.files, opened.catalog)
            self.models, self.problem, self._unsaved_models = found | dict(self.models), None, bool(self.models)
        self._adopted = AdoptedKeys(self._catalog, table)
        self._drop_vain_offers()
