"""One folder's files. Every call here may wait for the disk. `docs/format.md` specifies what they hold."""

import errno
import fcntl
import os
import socket
import stat
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from kvlift.core.places import PAGE
from kvlift.errors import ConfigError
from kvlift.tiers.allocator import Run
from kvlift.tiers.disk import header, page_io
from kvlift.tiers.disk.encryption import encrypted_copy
from kvlift.tiers.disk.records import EMPTY_RECORD
from kvlift.tiers.encryption import ChunkCipher
from kvlift.tiers.private import GROUP_AND_OTHERS, make_private, refuse_another_owner
from kvlift.tiers.tier import ChunkDamaged, TierFull, Views
from kvlift.units import MIB

INDEX_FILE = "kvlift.index"
DATA_FILE = "kvlift.chunks"
MODELS_FILE = "kvlift.models"
ADOPTED_FILE = "kvlift.adopted"
_OUR_PREFIXES = (INDEX_FILE, DATA_FILE, MODELS_FILE, ADOPTED_FILE, "kvlift.pool-")

MAX_GROWTH = 256 * MIB
"""ext4 takes writes into unallocated blocks one at a time, so the data file grows well ahead of them."""
DATA_BYTES_PER_INDEX_BYTE = 256
"""The index reserves room with each growth, so that a drive which fills up later has room for the records."""

T = TypeVar("T")


class FolderLocked(OSError):
    """Another store has the folder."""


class FilesVanished(OSError):
    """The files that we have open are no longer the folder's."""


class FolderFiles:
    """It holds the folder's lock until the last reference to it goes, so no write can outlive the lock."""

    def __init__(self, folder: Path, cipher: ChunkCipher | None = None) -> None:
        self.folder = folder
        self._cipher = cipher
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_all_private(folder)
        self._index = self._open(INDEX_FILE)
        self._lock_folder()
        first_page = os.pread(self._index, PAGE, 0).ljust(PAGE, b"\0")
        self._refuse_newer_format(first_page)
        self.clock_lead = header.read_clock_lead(first_page)
        self.key_id = header.read_key_id(first_page)
        """Of the key that the chunks are encrypted with. None if the folder is new, or if its header is damaged."""
        self._write_header(header.read_version(first_page))
        try:
            self._data = self._open(DATA_FILE, os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._data = self._open(DATA_FILE)
        self.data_size = os.fstat(self._data).st_size
        self._max_data_size = self.data_size
        self._max_index_size = PAGE
        self._growth_lock = threading.Lock()

    def automatic_quota(self) -> int:
        """Half of the room that there is, with what we already take counted as free."""
        drive = os.fstatvfs(self._data)
        free_bytes = drive.f_bavail * drive.f_frsize
        our_bytes = 512 * os.fstat(self._data).st_blocks
        return (free_bytes + our_bytes) // 2

    def set_limits(self, data_bytes: int, record_bytes: int) -> bool:
        """Let the files grow no further than this. Return whether one is larger already, and so needs `truncate`."""
        self._max_data_size = data_bytes
        self._max_index_size = PAGE + record_bytes
        return self.data_size > self._max_data_size or os.fstat(self._index).st_size > self._max_index_size

    def truncate(self) -> None:
        """Cut the files to their limits."""
        self.sync()
        if os.fstat(self._data).st_size > self._max_data_size:
            os.ftruncate(self._data, self._max_data_size)
        if os.fstat(self._index).st_size > self._max_index_size:
            os.ftruncate(self._index, self._max_index_size)

    def read_records(self) -> bytes:
        with open(self._index, "rb", closefd=False) as file:
            file.seek(PAGE)
            return file.read()

    def write_records(self, record_by_slot: Mapping[int, bytes]) -> int | None:
        """Return None if all are written. If the drive has no room for the index to grow, return how many it holds."""
        for slot, record in sorted(record_by_slot.items()):
            offset = PAGE + slot * len(record)
            try:
                if os.pwrite(self._index, record, offset) < len(record):
                    raise page_io.drive_full_error()
            except OSError as error:
                index_size = os.fstat(self._index).st_size
                if not page_io.is_drive_full(error) or offset + len(record) <= index_size:
                    raise
                return (index_size - PAGE) // len(record)
        return None

    def clear_records(self, slots: Iterable[int]) -> None:
        """Make these slots empty, durably."""
        index_size = os.fstat(self._index).st_size
        try:
            for slot in slots:
                offset = PAGE + slot * len(EMPTY_RECORD)
                if offset < index_size:
                    os.pwrite(self._index, EMPTY_RECORD[: index_size - offset], offset)
            os.fdatasync(self._index)
        except OSError as error:
            if page_io.is_drive_full(error):
                raise TierFull from None
            raise

    def write_clock_lead(self, lead: float) -> None:
        if lead != self.clock_lead:
            os.pwrite(self._index, header.pack_clock_lead(lead), header.CLOCK_LEAD_OFFSET)
            self.clock_lead = lead

    def write_key_id(self, key_id: bytes) -> None:
        os.pwrite(self._index, header.pack_key_id(key_id), header.KEY_ID_OFFSET)
        os.fdatasync(self._index)
        self.key_id = key_id

    def read_table(self, name: str, table_type: type[T]) -> T | None:
        """One of the small msgpack files, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode((self.folder / name).read_bytes(), type=table_type)
        return None

    def write_table(self, name: str, table: object) -> None:
        """Replace one of the small msgpack files. A crash leaves either version whole."""
        draft = self.folder / f"{name}.new"
        with open(draft, "wb", opener=_open_private) as file:
            file.write(msgspec.msgpack.encode(table))
            file.flush()
            os.fsync(file)
        draft.replace(self.folder / name)
        folder_fd = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(folder_fd)
        finally:
            os.close(folder_fd)

    def read(self, runs: Sequence[Run], into: Views, stored_key: bytes) -> None:
        if not page_io.transfer(os.preadv, self._data, runs, into):
            raise ChunkDamaged
        if self._cipher:
            self._cipher.decrypt(into, stored_key)

    def write(self, runs: Sequence[Run], views: Views) -> None:
        if self._cipher:
            views = [encrypted_copy(self._cipher, views)]
        end_page = max(start + num_pages for start, num_pages in runs)
        with self._growth_lock:
            if PAGE * end_page > self.data_size:
                self._grow_beyond(PAGE * end_page)
        try:
            if not page_io.transfer(os.pwritev, self._data, runs, views):
                raise TierFull
        except OSError as error:
            if page_io.is_drive_full(error):
                raise TierFull from None
            raise

    def destroy(self, runs: Iterable[Run]) -> tuple[list[Run], list[Run]]:
        """Make these pages unreadable. Return those that are done, and those that time ran out for."""
        return page_io.destroy_runs(self._data, runs)

    def sync(self) -> None:
        os.fdatasync(self._data)
        os.fdatasync(self._index)

    def check_still_there(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            if self._is_open_as(INDEX_FILE, self._index) and self._is_open_as(DATA_FILE, self._data):
                return
        raise FilesVanished("its files are gone")

    def _is_open_as(self, name: str, descriptor: int) -> bool:
        return os.path.samestat(os.fstat(descriptor), (self.folder / name).stat())

    def _open(self, name: str, flags: int = 0) -> int:
        descriptor = _open_private(self.folder / name, os.O_RDWR | os.O_CREAT | flags)
        closer = weakref.finalize(self, os.close, descriptor)
        closer.atexit = False
        make_private("disk_path", self.folder / name, descriptor)
        return descriptor

    def _lock_folder(self) -> None:
        try:
            fcntl.flock(self._index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = header.read_holder(os.pread(self._index, PAGE, 0))
            raise FolderLocked(f"it is held by {holder!r}") from None

    def _refuse_newer_format(self, first_page: bytes) -> None:
        version = header.read_version(first_page)
        if version is not None and version > header.VERSION:
            raise ConfigError(
                f"disk_path: {str(self.folder)!r} has format {version}, and this kvlift knows {header.VERSION}: "
                "upgrade kvlift, or choose another folder"
            )

    def _write_header(self, former_version: int | None) -> None:
        """This one write also upgrades format 1, whose records are valid as they are."""
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        os.pwrite(self._index, header.pack_header(self.clock_lead, self.key_id, holder), 0)
        if former_version == 1:
            # From here on an older kvlift refuses the folder. It would take the new records for damaged ones.
            os.fdatasync(self._index)

    def _grow_beyond(self, needed_size: int) -> None:
        new_size = min(self._max_data_size, needed_size + min(needed_size, MAX_GROWTH))
        growth = new_size - self.data_size
        index_size = os.fstat(self._index).st_size
        index_growth = max(growth // DATA_BYTES_PER_INDEX_BYTE, PAGE)
        index_growth = min(index_growth, self._max_index_size - index_size)
        # If these fail, the write either manages without them or says what is wrong.
        page_io.fallocate(self._index, page_io.KEEP_SIZE, index_size, index_growth)
        page_io.fallocate(self._data, 0, self.data_size, growth)
        self.data_size = new_size


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _make_all_private(folder: Path) -> None:
    """Narrow the modes of our files, and of the folder unless it serves others too, as a drive's root or /tmp does."""
    all_names = set(os.listdir(folder))
    our_names = {name for name in all_names if name.startswith(_OUR_PREFIXES)}
    for name in sorted(our_names):
        path = folder / name
        with suppress(FileNotFoundError):
            status = path.lstat()
            refuse_another_owner("disk_path", path, status)
            if stat.S_ISREG(status.st_mode) and status.st_mode & GROUP_AND_OTHERS:
                with suppress(PermissionError):
                    path.chmod(0o600)
    status = folder.stat()
    serves_others = status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX or all_names != our_names
    if status.st_mode & GROUP_AND_OTHERS and not serves_others:
        with suppress(PermissionError):
            folder.chmod(0o700)
