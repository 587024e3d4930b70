"""One folder as a tier. It opens, and opens again after any trouble, as part of its upkeep."""

import time
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

from kvlift.errors import ConfigError
from kvlift.tiers.arena import PAGE, Run
from kvlift.tiers.disk.catalog import RECORD, Catalog
from kvlift.tiers.disk.files import Files, Held, Vanished
from kvlift.tiers.tier import Chunk, Operation, Tally, Views
from kvlift.units import KIB

CHECK_SECONDS = 1.0
WAIT_SECONDS = 3.0
"""For a store that is just leaving the folder."""
OTHER_FILES = 512 * KIB
"""The index's header and the models' names."""
MAX_PAGES = (1 << 32) - 1


class DiskTier:
    name = "disk"

    def __init__(self, folder: Path, quota: int | None) -> None:
        """Waits until the folder is open, or is found to be unusable for now. A folder that never will be raises."""
        self._folder, self._quota = folder, quota
        self._files: Files | None = None
        self._catalog = Catalog(0, b"", 0)
        self.models: Mapping[bytes, str] = {}
        self.problem: str | None = None
        self._unsaved_models = False
        self._checked = time.monotonic()
        while isinstance(opened := self._open(), Held) and time.monotonic() < self._checked + WAIT_SECONDS:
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
        return self._catalog.entries

    @property
    def tally(self) -> Tally:
        return self._catalog.tally

    def name_models(self, models: Mapping[bytes, str]) -> None:
        self._unsaved_models |= models != self.models
        self.models = dict(models)

    def describe(self, key: bytes) -> Chunk:
        return self._catalog.describe(key)

    def older_than(self, time: float) -> list[bytes]:
        return self._catalog.older_than(time)

    def touch(self, keys: Sequence[bytes]) -> None:
        self._catalog.touch(keys)

    def read(self, key: bytes, into: Views) -> Operation:
        assert self._files
        # Nothing keeps these pages from eviction and reuse meanwhile. It is unlikely, and the checksum would tell.
        self._catalog.touch([key])
        return Operation(partial(self._files.read, self._catalog.runs(key), into))

    def write(self, key: bytes, chunk: Chunk, views: Views) -> Operation | None:
        files, catalog = self._files, self._catalog
        if not files or (runs := catalog.take(chunk.pages)) is None:
            return None
        return Operation(
            partial(files.write, runs, views),
            lambda ok: catalog.add(key, chunk, runs) if ok else catalog.doomed.extend(runs),
        )

    def erase(self, keys: Sequence[bytes]) -> None:
        self._catalog.erase(keys)

    def upkeep(self, durable: bool) -> Operation | None:
        catalog, due = self._catalog, time.monotonic() > self._checked + CHECK_SECONDS
        if not (due or (self._files and (durable or catalog.changes or catalog.doomed or self._unsaved_models))):
            return None
        self._checked = time.monotonic()
        if self._files:
            return self._save(self._files, catalog, durable)
        opened: list[tuple[Files, Catalog, dict[bytes, str]] | Exception] = []
        return Operation(lambda: opened.append(self._open()), lambda ok: self._install(opened.pop()) if ok else None)

    def _save(self, files: Files, catalog: Catalog, durable: bool) -> Operation:
        changes, doomed, models = catalog.changes, catalog.doomed, self.models if self._unsaved_models else None
        catalog.changes, catalog.doomed, self._unsaved_models = {}, [], False
        vanished: list[Vanished] = []

        def run() -> None:
            try:
                files.check()
            except Vanished as error:
                vanished.append(error.with_traceback(None))
                raise
            if models is not None:
                files.write_models(models)
            files.write_records(changes)
            files.destroy(_joined(doomed))
            if durable:
                files.sync()

        def end(ok: bool) -> None:
            if ok:
                catalog.arena.give(doomed)
            elif vanished:
                self._install(vanished.pop())
                self._checked = 0
            else:
                catalog.changes, catalog.doomed = changes | catalog.changes, doomed + catalog.doomed
                self._unsaved_models |= models is not None

        return Operation(run, end)

    def _open(self) -> tuple[Files, Catalog, dict[bytes, str]] | Exception:
        try:
            files = Files(self._folder)
            # The index has room for as many records as there can be chunks, which are a page or more each.
            pages = ((self._quota or files.automatic_quota()) - OTHER_FILES) // (PAGE + RECORD.size)
            pages = min(max(pages, 1 if self._quota else max(1, files.size // PAGE)), MAX_PAGES)
            files.confine(PAGE * pages, RECORD.size * pages)
            return files, Catalog(pages, files.read_records(), files.size // PAGE), files.read_models()
        except (OSError, ConfigError) as error:
            # Its traceback would keep the lock.
            error.__context__ = None
            return error.with_traceback(None)

    def _install(self, opened: tuple[Files, Catalog, dict[bytes, str]] | Exception) -> None:
        if isinstance(opened, Exception):
            reason = getattr(opened, "strerror", None) or opened
            self.problem = f"kvlift can't use {str(self._folder)!r} for now, and does without it: {reason}"
            self._files, self._catalog = None, Catalog(0, b"", 0)
        else:
            self._files, self._catalog, found = opened
            self.models, self.problem, self._unsaved_models = found | dict(self.models), None, bool(self.models)


def _joined(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for start, pages in sorted(runs):
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + pages
        else:
            joined.append((start, pages))
    return joined
