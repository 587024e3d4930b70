"""One folder's files. Every call here may wait for the disk. `docs/format.md` specifies what they hold."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from kvlift.errors import ConfigError
from kvlift.tiers.arena import PAGE, Run
from kvlift.tiers.tier import Damaged, Views
from kvlift.units import MIB

MAGIC, VERSION = b"KVLIFTIX", 1
HEADER = struct.Struct("<8sI")
HOLDER = slice(64, 320)
INDEX, DATA, MODELS = "kvlift.index", "kvlift.chunks", "kvlift.models"
ADOPTED = "kvlift.adopted"
# ext4 takes writes into unallocated blocks one at a time, so the file grows well ahead of them.
GROWTH = 256 * MIB

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_PUNCH_HOLE = 3

T = TypeVar("T")


class Held(OSError):
    """Another store has the folder."""


class Vanished(OSError):
    """The files that we have open are no longer the folder's."""


class Files:
    """Holds the folder's lock until the last reference goes, so no write can outlive it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._index = self._open(INDEX)
        try:
            fcntl.flock(self._index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(self._index, PAGE, 0)[HOLDER].rstrip(b"\0").decode(errors="replace")
            raise Held(f"it is held by {holder!r}") from None
        found = os.pread(self._index, PAGE, 0).ljust(PAGE, b"\0")
        magic, version = HEADER.unpack_from(found)
        if magic == MAGIC and version > VERSION and found.startswith(_header(version)):
            raise ConfigError(
                f"disk_path: {str(folder)!r} has format {version}, and this kvlift knows {VERSION}: "
                "upgrade kvlift, or choose another folder"
            )
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        os.pwrite(self._index, (_header(VERSION).ljust(HOLDER.start, b"\0") + holder.encode()).ljust(PAGE, b"\0"), 0)
        try:
            self._data = self._open(DATA, os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._data = self._open(DATA)
        self.size = self._limit = os.fstat(self._data).st_size
        self._growing = threading.Lock()

    def automatic_quota(self) -> int:
        """Half of the room that there is, with what we already take counted as free."""
        system = os.fstatvfs(self._data)
        return (system.f_bavail * system.f_frsize + 512 * os.fstat(self._data).st_blocks) // 2

    def confine(self, data_bytes: int, record_bytes: int) -> None:
        self._limit = data_bytes
        for descriptor, size in ((self._data, data_bytes), (self._index, PAGE + record_bytes)):
            if os.fstat(descriptor).st_size > size:
                os.ftruncate(descriptor, size)
        self.size = os.fstat(self._data).st_size

    def read_records(self) -> bytes:
        with open(self._index, "rb", closefd=False) as file:
            file.seek(PAGE)
            return file.read()

    def write_records(self, records: Mapping[int, bytes]) -> None:
        for slot, record in records.items():
            if os.pwrite(self._index, record, PAGE + slot * len(record)) < len(record):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def read_table(self, name: str, kind: type[T]) -> T | None:
        """One of the small msgpack files, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode((self._folder / name).read_bytes(), type=kind)
        return None

    def write_table(self, name: str, table: object) -> None:
        """Replace one of the small files. A crash leaves either version whole."""
        draft = self._folder / f"{name}.new"
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o600)) as file:
            file.write(msgspec.msgpack.encode(table))
            file.flush()
            os.fsync(file)
        draft.replace(self._folder / name)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def read(self, runs: Sequence[Run], into: Views) -> None:
        if not self._transfer(os.preadv, runs, into):
            raise Damaged

    def write(self, runs: Sequence[Run], views: Views) -> None:
        end = PAGE * max(map(sum, runs))
        with self._growing:
            if end > self.size:
                size = min(self._limit, end + min(end, GROWTH))
                # If this fails, the write either manages without it or says what is wrong.
                _libc.fallocate(self._data, 0, self.size, size - self.size)
                self.size = size
        if not self._transfer(os.pwritev, runs, views):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def destroy(self, runs: Iterable[Run]) -> None:
        for start, pages in runs:
            if _libc.fallocate(self._data, _PUNCH_HOLE, PAGE * start, PAGE * pages) and (
                (number := ctypes.get_errno()) != errno.EOPNOTSUPP
            ):
                raise OSError(number, os.strerror(number))

    def sync(self) -> None:
        os.fdatasync(self._data)
        os.fdatasync(self._index)

    def check(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            pairs = (self._index, INDEX), (self._data, DATA)
            if all(os.path.samestat(os.fstat(own), (self._folder / name).stat()) for own, name in pairs):
                return
        raise Vanished("its files are gone")

    def _open(self, name: str, flags: int = 0) -> int:
        descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _transfer(self, call: Callable[[int, list[memoryview], int], int], runs: Sequence[Run], views: Views) -> bool:
        """The runs on disk and the views in memory are cut in different places."""
        rest = [*views]
        for start, pages in runs:
            buffers, missing = [], PAGE * pages
            while missing:
                buffers.append(rest[0][:missing])
                rest[:1] = [rest[0][missing:]] if len(rest[0]) > missing else []
                missing -= len(buffers[-1])
            if call(self._data, buffers, PAGE * start) < PAGE * pages:
                return False
        return True


def _header(version: int) -> bytes:
    front = HEADER.pack(MAGIC, version)
    return front + zlib.crc32(front).to_bytes(4, "little")
