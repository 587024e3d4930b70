"""One folder as a tier. It opens, and opens again after any trouble, as part of its upkeep."""

import errno
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kvlift.errors import ConfigError
from kvlift.tiers import checksum
from kvlift.tiers.arena import PAGE, Run
from kvlift.tiers.disk.adopted import AdoptedKeys, Taker
from kvlift.tiers.disk.catalog import EMPTY, RECORD, Catalog
from kvlift.tiers.disk.files import ADOPTED, MODELS, Files, Held, Vanished
from kvlift.tiers.eviction import Verdict
from kvlift.tiers.tier import Chunk, Operation, Tally, Views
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

_Opened = tuple[Files, Catalog, dict[bytes, str], dict[bytes, Taker]] | Exception


class DiskTier:
    name = "disk"
    threads = 8

    def __init__(self, folder: Path, quota: int | None, sharers: int = 1) -> None:
        """Waits until the folder is open, or is found to be unusable for now. A folder that never will be raises.

        Without a `quota`, it takes its part of half the drive, which `sharers` folders are on.
        """
        self._folder, self._quota, self._sharers = folder, quota, sharers
        self._destroying = False
        self._withheld: list[Run] = []
        self._full_until = 0.0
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

    def older_than(self, time: float) -> list[bytes]:
        return self._catalog.older_than(time)

    def touch(self, keys: Sequence[bytes]) -> None:
        self._catalog.touch(self._stored_keys(keys))

    def settle(self, prefix: Sequence[bytes], verdict: Verdict) -> None:
        self._catalog.order.settle(self._stored_keys(prefix), verdict)

    def read(self, key: bytes, into: Views, request: str) -> Operation:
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
        files, catalog = self._files, self._catalog
        if not files or (runs := catalog.take(chunk.pages, evict=not self.erasing)) is None:
            return None
        errors: list[int | None] = []

        def run() -> None:
            try:
                files.write(runs, views)
            except OSError as error:
                errors.append(error.errno)
                raise

        def end(ok: bool) -> None:
            if ok:
                catalog.add(key, chunk, runs)
            elif errors in ([errno.ENOSPC], [errno.EDQUOT]) and catalog is self._catalog:
                self._withheld += [*runs, *catalog.arena.take_all()]
                self._full_until = time.monotonic() + FULL_SECONDS
            else:
                catalog.doomed += runs

        return Operation(run, end)

    def erase(self, keys: Sequence[bytes]) -> None:
        self._catalog.erase(keys)
        if self._adopted.table:
            self._catalog.erase([former_key for key in keys for former_key in self._adopted.former_keys(key)])

    def scrub(self) -> None:
        self._catalog.scrub()

    @property
    def erasing(self) -> bool:
        return self._destroying or bool(self._catalog.doomed)

    def upkeep(self, durable: bool) -> Operation | None:
        catalog, due = self._catalog, time.monotonic() > self._checked + CHECK_SECONDS
        if self._withheld and time.monotonic() > self._full_until:
            catalog.doomed, self._withheld = catalog.doomed + self._withheld, []
        if not (due or (self._files and (durable or catalog.changes or catalog.doomed or self._offers))):
            return None
        self._checked = time.monotonic()
        if self._files:
            return self._save(self._files, catalog, durable)
        opened: list[_Opened] = []
        return Operation(lambda: opened.append(self._open()), lambda ok: self._install(opened.pop()) if ok else None)

    def _stored_keys(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        return [*map(self._adopted.stored_key, keys)] if self._adopted.table else keys

    def _drop_vain_offers(self) -> None:
        """Those for a space that is taken, or of which the folder has nothing."""
        if self._files:
            free = self._catalog.tally.chunks.keys() - self._adopted.table.keys()
            self._offers = {former_space: space for former_space, space in self._offers.items() if former_space in free}

    def _save(self, files: Files, catalog: Catalog, durable: bool) -> Operation:
        changes, doomed, models = catalog.changes, catalog.doomed, self.models if self._unsaved_models else None
        catalog.changes, catalog.doomed, self._unsaved_models = {}, [], False
        self._destroying = bool(doomed)
        vanished: list[Vanished] = []
        named: list[bool] = []
        takers = {former_space: Taker(space, time.time()) for former_space, space in self._offers.items()}
        table = {**takers, **self._adopted.table}

        def run() -> None:
            try:
                files.check()
            except Vanished as error:
                vanished.append(error.with_traceback(None))
                raise
            # Erasures first, since they work on a full drive.
            files.write_records({slot: record for slot, record in changes.items() if record == EMPTY})
            files.destroy(_joined(doomed))
            files.write_records({slot: record for slot, record in changes.items() if record != EMPTY})
            if models is not None:
                # Only `stats` and `clear` need them, so they can wait for the next time.
                with suppress(OSError):
                    files.write_table(MODELS, models)
                    named.append(True)
            if takers:
                files.write_table(ADOPTED, table)
            if durable:
                files.sync()

        def end(ok: bool) -> None:
            self._destroying = False
            self._unsaved_models |= models is not None and not named
            if ok:
                catalog.arena.give(doomed)
                # Only now, so that no hit comes from a space that a crash could leave free for another taker.
                if takers:
                    self._adopted = AdoptedKeys(catalog, table)
                    self._drop_vain_offers()
            elif vanished:
                self._install(vanished.pop())
                self._checked = 0
            else:
                catalog.changes, catalog.doomed = changes | catalog.changes, doomed + catalog.doomed

        return Operation(run, end)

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
            files.confine(PAGE * pages, RECORD.size * pages)
            catalog = Catalog(pages, files.read_records(), files.size // PAGE)
            models = files.read_table(MODELS, dict[bytes, str]) or {}
            return files, catalog, models, files.read_table(ADOPTED, dict[bytes, Taker]) or {}
        except (OSError, ConfigError) as error:
            # Its traceback would keep the lock.
            error.__context__ = None
            return error.with_traceback(None)

    def _install(self, opened: _Opened) -> None:
        self._withheld = []
        if isinstance(opened, Exception):
            reason = getattr(opened, "strerror", None) or opened
            self.problem = f"the folder {str(self._folder)!r} can't be used for now: {reason}"
            self._files, self._catalog, table = None, Catalog(0, b"", 0), dict[bytes, Taker]()
        else:
            self._files, self._catalog, found, table = opened
            self.models, self.problem, self._unsaved_models = found | dict(self.models), None, bool(self.models)
        self._adopted = AdoptedKeys(self._catalog, table)
        self._drop_vain_offers()


def _joined(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for start, pages in sorted(runs):
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + pages
        else:
            joined.append((start, pages))
    return joined
