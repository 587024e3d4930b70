"""One folder's files. Every call here may wait for the disk. `docs/format.md` specifies what they hold."""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import stat
import struct
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from kvlift.core.places import PAGE
from kvlift.errors import ConfigError
from kvlift.tiers.arena import Run
from kvlift.tiers.private import make_private, refuse_another_owner
from kvlift.tiers.tier import Damaged, Full, Views
from kvlift.units import MIB

MAGIC, VERSION = b"KVLIFTIX", 1
HEADER = struct.Struct("<8sI")
CLOCK_LEAD, CLOCK_LEAD_AT = struct.Struct("<dI"), 16
HOLDER = slice(64, 320)
INDEX, DATA, MODELS = "kvlift.index", "kvlift.chunks", "kvlift.models"
ADOPTED = "kvlift.adopted"
# ext4 takes writes into unallocated blocks one at a time, so the file grows well ahead of them.
GROWTH = 256 * MIB
INDEX_SHARE = 256
"""The index reserves this fraction of each growth, so that a drive which fills up later has room for the records."""
DESTROY_SECONDS, ZEROED_PAGES = 2.0, 4 * MIB // PAGE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_KEEP_SIZE, _PUNCH_HOLE = 1, 3

T = TypeVar("T")
_Call = Callable[[int, list[memoryview], int], int]


class Held(OSError):
    """Another store has the folder."""


class Vanished(OSError):
    """The files that we have open are no longer the folder's."""


class Files:
    """Holds the folder's lock until the last reference goes, so no write can outlive it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_all_private(folder)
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
        lead, _ = CLOCK_LEAD.unpack_from(found, CLOCK_LEAD_AT)
        self.clock_lead: float = lead if found.startswith(_clock_field(lead), CLOCK_LEAD_AT) else 0.0
        front = (_header(VERSION) + _clock_field(self.clock_lead)).ljust(HOLDER.start, b"\0")
        os.pwrite(self._index, (front + holder.encode()).ljust(PAGE, b"\0"), 0)
        try:
            self._data = self._open(DATA, os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._data = self._open(DATA)
        self.size = self._limit = os.fstat(self._data).st_size
        self._index_limit = PAGE
        self._growing = threading.Lock()

    def automatic_quota(self) -> int:
        """Half of the room that there is, with what we already take counted as free."""
        system = os.fstatvfs(self._data)
        return (system.f_bavail * system.f_frsize + 512 * os.fstat(self._data).st_blocks) // 2

    def confine(self, data_bytes: int, record_bytes: int) -> bool:
        """Let the files grow no further than this. Returns whether one is larger already, and so needs a `cut`."""
        self._limit, self._index_limit = data_bytes, PAGE + record_bytes
        return self.size > self._limit or os.fstat(self._index).st_size > self._index_limit

    def cut(self) -> None:
        self.sync()
        for descriptor, size in ((self._data, self._limit), (self._index, self._index_limit)):
            if os.fstat(descriptor).st_size > size:
                os.ftruncate(descriptor, size)

    def read_records(self) -> bytes:
        with open(self._index, "rb", closefd=False) as file:
            file.seek(PAGE)
            return file.read()

    def write_records(self, records: Mapping[int, bytes]) -> int | None:
        """If the drive has no room for the index to grow, returns how many records it holds."""
        for slot, record in sorted(records.items()):
            offset = PAGE + slot * len(record)
            try:
                if os.pwrite(self._index, record, offset) < len(record):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            except OSError as error:
                size = os.fstat(self._index).st_size
                if not is_full(error) or offset + len(record) <= size:
                    raise
                return (size - PAGE) // len(record)
        return None

    def write_clock_lead(self, lead: float) -> None:
        if lead != self.clock_lead:
            os.pwrite(self._index, _clock_field(lead), CLOCK_LEAD_AT)
            self.clock_lead = lead

    def read_table(self, name: str, kind: type[T]) -> T | None:
        """One of the small msgpack files, or None if it is missing or damaged."""
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.msgpack.decode((self.folder / name).read_bytes(), type=kind)
        return None

    def write_table(self, name: str, table: object) -> None:
        """Replace one of the small files. A crash leaves either version whole."""
        draft = self.folder / f"{name}.new"
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o600)) as file:
            file.write(msgspec.msgpack.encode(table))
            file.flush()
            os.fsync(file)
        draft.replace(self.folder / name)
        folder = os.open(self.folder, os.O_RDONLY)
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
                self._reserve_records((size - self.size) // INDEX_SHARE)
                # If this fails, the write either manages without it or says what is wrong.
                _libc.fallocate(self._data, 0, self.size, size - self.size)
                self.size = size
        try:
            if not self._transfer(os.pwritev, runs, views):
                raise Full
        except OSError as error:
            if is_full(error):
                raise Full from None
            raise

    def destroy(self, runs: Iterable[Run]) -> tuple[list[Run], list[Run]]:
        """Punch these out, or else overwrite them. Returns those that are done, and those that time ran out for."""
        done, left = list[Run](), deque(_joined(runs))
        deadline, size = time.monotonic() + DESTROY_SECONDS, os.fstat(self._data).st_size
        while left and not (done and time.monotonic() > deadline):
            start, pages = left.popleft()
            if PAGE * start < size and _libc.fallocate(self._data, _PUNCH_HOLE, PAGE * start, PAGE * pages):
                if pages > ZEROED_PAGES:
                    left.appendleft((start + ZEROED_PAGES, pages - ZEROED_PAGES))
                    pages = ZEROED_PAGES
                self._zero(start, pages)
            done.append((start, pages))
        return done, [*left]

    def sync(self) -> None:
        os.fdatasync(self._data)
        os.fdatasync(self._index)

    def check(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            pairs = (self._index, INDEX), (self._data, DATA)
            if all(os.path.samestat(os.fstat(own), (self.folder / name).stat()) for own, name in pairs):
                return
        raise Vanished("its files are gone")

    def _open(self, name: str, flags: int = 0) -> int:
        descriptor = os.open(self.folder / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, 0o600)
        weakref.finalize(self, os.close, descriptor).atexit = False
        make_private("disk_path", self.folder / name, descriptor)
        return descriptor

    def _reserve_records(self, size: int) -> None:
        end = os.fstat(self._index).st_size
        _libc.fallocate(self._index, _KEEP_SIZE, end, min(max(size, PAGE), self._index_limit - end))

    def _zero(self, start: int, pages: int) -> None:
        """Only if there is something: writing to a hole would take room."""
        buffer = memoryview(mmap.mmap(-1, PAGE * pages))
        found = buffer[: -(-self._call(os.preadv, [buffer], PAGE * start) // PAGE) * PAGE]
        if bytes(found) != (zeros := bytes(len(found))):
            found[:] = zeros
            if self._call(os.pwritev, [found], PAGE * start) < len(found):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _call(self, call: _Call, buffers: list[memoryview], offset: int) -> int:
        try:
            return call(self._data, buffers, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # A file system may open a file for direct I/O and then refuse it, as where its blocks exceed a page.
        fcntl.fcntl(self._data, fcntl.F_SETFL, fcntl.fcntl(self._data, fcntl.F_GETFL) & ~os.O_DIRECT)
        return call(self._data, buffers, offset)

    def _transfer(self, call: _Call, runs: Sequence[Run], views: Views) -> bool:
        """The runs on disk and the views in memory are cut in different places."""
        rest = [*views]
        for start, pages in runs:
            buffers, missing = [], PAGE * pages
            while missing:
                buffers.append(rest[0][:missing])
                rest[:1] = [rest[0][missing:]] if len(rest[0]) > missing else []
                missing -= len(buffers[-1])
            if self._call(call, buffers, PAGE * start) < PAGE * pages:
                return False
        return True


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _make_all_private(folder: Path) -> None:
    """The folder itself too, unless it serves others as well, as a drive's root or /tmp does."""
    present = {*os.listdir(folder)}
    ours = {name for name in present if name.startswith((INDEX, DATA, MODELS, ADOPTED, "kvlift.pool-"))}
    for path in [folder / name for name in sorted(ours)]:
        with suppress(FileNotFoundError):
            refuse_another_owner("disk_path", path, found := path.lstat())
            if stat.S_ISREG(found.st_mode) and found.st_mode & 0o077:
                with suppress(PermissionError):
                    path.chmod(0o600)
    found = folder.stat()
    if found.st_uid == os.geteuid() and found.st_mode & 0o077 and not found.st_mode & stat.S_ISVTX and present == ours:
        with suppress(PermissionError):
            folder.chmod(0o700)


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for start, pages in sorted(runs):
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + pages
        else:
            joined.append((start, pages))
    return joined


def _clock_field(lead: float) -> bytes:
    return CLOCK_LEAD.pack(lead, zlib.crc32(struct.pack("<d", lead)))


def _header(version: int) -> bytes:
    front = HEADER.pack(MAGIC, version)
    return front + zlib.crc32(front).to_bytes(4, "little")
