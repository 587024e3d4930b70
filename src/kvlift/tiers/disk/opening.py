"""Opening a folder: taking its lock, working out its capacity, and reading its records and tables."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

from kvlift.core.places import PAGE
from kvlift.errors import ConfigError
from kvlift.tiers.disk.adopted import AdoptionRecord
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.files import ADOPTED_FILE, MODELS_FILE, FolderFiles, FolderLocked
from kvlift.tiers.disk.records import RECORD
from kvlift.tiers.encryption import NO_KEY_ID, ChunkCipher, key_id_of
from kvlift.units import KIB

LOCK_WAIT_SECONDS = 3.0
"""How long a store that starts waits for another that is just leaving the folder."""
OPEN_SECONDS = 60.0
OTHER_FILES = 512 * KIB
"""What a quota sets aside for the index's header and the models' names."""
MAX_PAGES = (1 << 32) - 1
"""What a record can address."""


class OpenFolder(NamedTuple):
    files: FolderFiles
    catalog: DiskCatalog
    model_names: dict[bytes, str]
    adoptions: dict[bytes, AdoptionRecord]
    exceeds_quota: bool


class FolderOpener:
    """Its methods wait for the disk. They return the error for which the folder can't be used for now."""

    def __init__(self, folder: Path, quota: int | None, folders_on_drive: int, cipher: ChunkCipher | None) -> None:
        self._cipher = cipher
        self._folder = folder
        self._quota = quota
        self._folders_on_drive = folders_on_drive

    def open_at_start(self) -> OpenFolder | Exception:
        """Raise `ConfigError` for a folder that will never be usable."""
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        result = self._open_in_time()
        while isinstance(result, FolderLocked) and time.monotonic() < deadline:
            time.sleep(0.05)
            result = self._open_in_time()
        if isinstance(result, ConfigError):
            raise result
        if isinstance(result, FileExistsError | NotADirectoryError):
            raise ConfigError(f"disk_path: {str(self._folder)!r} is not a folder: choose another")
        return result

    def open(self) -> OpenFolder | Exception:
        try:
            files = FolderFiles(self._folder, self._cipher)
            capacity_pages = self._capacity_pages(files)
            exceeds_quota = files.set_limits(PAGE * capacity_pages, RECORD.size * capacity_pages)
            catalog = DiskCatalog(capacity_pages, files.read_records(), files.data_size // PAGE)
            if files.key_id is None:
                # Pages without records may hold plain KV, which the tier destroys before it takes a key.
                has_only_leftovers = files.data_size and not catalog.entries
                files.write_key_id(NO_KEY_ID if has_only_leftovers else key_id_of(self._cipher))
            model_names = files.read_table(MODELS_FILE, dict[bytes, str]) or {}
            adoptions = files.read_table(ADOPTED_FILE, dict[bytes, AdoptionRecord]) or {}
            return OpenFolder(files, catalog, model_names, adoptions, exceeds_quota)
        except (OSError, ConfigError) as error:
            # Its traceback would keep the files open, and with them the lock.
            error.__context__ = None
            return error.with_traceback(None)

    def _open_in_time(self) -> OpenFolder | Exception:
        results: list[OpenFolder | Exception] = []
        thread = threading.Thread(target=lambda: results.append(self.open()), daemon=True)
        thread.start()
        thread.join(OPEN_SECONDS)
        if not results:
            return TimeoutError("it doesn't answer")
        return results.pop()

    def _capacity_pages(self, files: FolderFiles) -> int:
        if self._quota:
            quota = self._quota
            min_pages = 1
        else:
            quota = files.automatic_quota() // self._folders_on_drive
            # An automatic quota never shrinks a folder.
            min_pages = max(1, files.data_size // PAGE)
        # The index has room for as many records as there can be chunks, which are a page or more each.
        num_pages = (quota - OTHER_FILES) // (PAGE + RECORD.size)
        return min(max(num_pages, min_pages), MAX_PAGES)
