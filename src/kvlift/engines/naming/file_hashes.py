"""Hashing every byte of a checkpoint's files, and remembering the hashes of large ones.

A file's hash is remembered in the user's cache folder under its device and inode, with its size, mtime and ctime.
No program can set a ctime, so a later start only has to call `stat`. Without that folder, every start hashes.
"""

import logging
import os
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from hashlib import file_digest
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_128

from kvlift.engines.naming.listing import ListedFile
from kvlift.units import MIB

THREADS = 4
REMEMBER_FROM_BYTES = 16 * MIB
"""Smaller files are hashed at every start."""
SETTLED_NS = 2 * 10**9
"""A file that is younger than this could be written again within one tick of its file system's clock."""
SLOWEST_BYTES_PER_SECOND = 50 * MIB
"""Another process that is hashing the same file is waited for as long as it would take at this rate."""

log = logging.getLogger("kvlift")


class FileHashes:
    """Starts to hash files on background threads."""

    def __init__(self, files: Sequence[ListedFile]) -> None:
        self._files = files
        self._unhashed = deque(files)
        self._hashes: dict[ListedFile, str] = {}
        # Daemons, so that an engine that fails to start does not wait for them.
        self._threads = [threading.Thread(target=self._work, name="kvlift-hash", daemon=True) for _ in files[:THREADS]]
        for thread in self._threads:
            thread.start()

    def done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def result(self) -> list[str] | None:
        """Wait for each file's hash, in order. None if one could not be read, or is no longer as it was listed."""
        for thread in self._threads:
            thread.join()
        if any(file not in self._hashes for file in self._files):
            return None
        return [self._hashes[file] for file in self._files]

    def _work(self) -> None:
        # A thread ends when the queue is empty, or at a file that it can't read.
        with suppress(IndexError, OSError):
            while True:
                file = self._unhashed.popleft()
                if file.size >= REMEMBER_FROM_BYTES:
                    self._hashes[file] = _recall_or_hash(file)
                else:
                    self._hashes[file] = _hash(file)


def cache_folder() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_home, "kvlift", "file-hashes")


def _recall_or_hash(file: ListedFile) -> str:
    entry = cache_folder() / f"{file.device}-{file.inode}"
    version = f"{file.size} {file.mtime_ns} {file.ctime_ns}"
    lock_timeout = 1 + file.size / SLOWEST_BYTES_PER_SECOND
    with ExitStack() as cleanup:
        # An engine's ranks all come here together, and the lock lets one of them hash. A timeout is an OSError too.
        with suppress(OSError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            cleanup.enter_context(FileLock(f"{entry}.lock", timeout=lock_timeout, mode=0o600))
        remembered = _recall(entry, version)
        if remembered:
            return remembered
        is_settled = time.time_ns() > file.ctime_ns + SETTLED_NS
        file_hash = _hash(file)
        if is_settled:
            _remember(entry, version, file_hash)
        return file_hash


def _recall(entry: Path, version: str) -> str | None:
    """The hash in a cache entry, if it is that of this version of the file."""
    try:
        line = entry.read_text(errors="replace")
    except OSError:
        return None
    match = re.fullmatch(rf"{version} ([0-9a-f]{{32}})\n", line)
    return match[1] if match else None


def _remember(entry: Path, version: str, file_hash: str) -> None:
    try:
        entry.touch(mode=0o600)
        entry.write_text(f"{version} {file_hash}\n")
    except OSError as error:
        log.info("kvlift will hash the weights at every start, unless XDG_CACHE_HOME can be written: %s", error)


def _hash(file: ListedFile) -> str:
    with file.path.open("rb", buffering=0) as opened:
        file_hash = file_digest(opened, xxh3_128).hexdigest()
        file_now = ListedFile.from_stat(file.path, file.name, os.fstat(opened.fileno()))
        if file_now != file:
            raise OSError(f"{file.name!r} has changed")
    return file_hash
