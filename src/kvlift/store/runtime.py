"""The folder in which a user's stores listen, and the lock that has them start one at a time."""

import fcntl
import logging
import os
import secrets
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from kvlift.errors import ConfigError
from kvlift.tiers.private import GROUP_AND_OTHERS

START_LOCK_NAME = "start.lock"
HEARTBEAT_SECONDS = 0.25
"""The lock's holder touches its file this often."""
SILENCE_SECONDS = 3.0
"""A holder that has not touched the file for this long has been stopped."""
_SOCKET_PATH_LIMIT = 107

log = logging.getLogger("kvlift")


def runtime_folder() -> Path:
    """Where this user's stores listen."""
    try:
        folder = Path(tempfile.gettempdir(), _folder_name())
    except FileNotFoundError:
        raise ConfigError("there is no temporary folder that can be written: set TMPDIR to one") from None
    if len(os.fsencode(folder / socket_name())) > _SOCKET_PATH_LIMIT:
        folder = Path("/tmp", folder.name)
    claim_if_runtime_folder(folder)
    return folder


def claim_if_runtime_folder(folder: Path) -> None:
    """Make a runtime folder if it is gone, and check that it is ours alone: whoever can enter it can read the KV."""
    if folder.name != _folder_name():
        return
    try:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700, parents=True)
        status = folder.lstat()
    except OSError as error:
        raise ConfigError(f"can't make {str(folder)!r}: {error.strerror}; set TMPDIR") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & GROUP_AND_OTHERS:
        raise ConfigError(f"{str(folder)!r} must be your own folder, with mode 0700: fix it, or set TMPDIR")


def socket_name(name: str = "") -> str:
    """A socket's file name. It is the same for one `name`, and random without one."""
    if not name:
        return f"{secrets.token_hex(6)}.sock"
    return f"{sha256(ascii(name).encode()).hexdigest()[:12]}.sock"


def store_sockets(folder: Path) -> set[Path]:
    """Where this user's stores may listen: in the runtime `folder`, or where a link in it leads."""
    paths = set(folder.glob("*.sock"))
    for link in folder.glob("*.link"):
        with suppress(OSError):
            paths.add(link.readlink())
    return paths


@contextmanager
def start_lock(wait_seconds: float) -> Iterator[bool]:
    """Held to start a store, so that ranks which start together find one, and each store counts the others' memory.

    Gives False if it has gone ahead without the lock, whose holder is stopped or has taken more than `wait_seconds`.
    """
    lock_fd = os.open(runtime_folder() / START_LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600)
    released = threading.Event()
    heartbeat = threading.Thread(target=_send_heartbeats, args=(lock_fd, released), name="kvlift-start", daemon=True)
    try:
        is_locked = _lock(lock_fd, wait_seconds)
        if is_locked:
            heartbeat.start()
        else:
            log.warning("kvlift waits no longer for another process, which is stopped or stuck while starting a store")
        yield is_locked
    finally:
        released.set()
        if heartbeat.is_alive():
            heartbeat.join()
        fcntl.flock(lock_fd, fcntl.LOCK_UN)
        os.close(lock_fd)


def _lock(lock_fd: int, wait_seconds: float) -> bool:
    now = time.monotonic()
    deadline = now + wait_seconds
    heard_at = now
    last_mtime = None
    while now < min(deadline, heard_at + SILENCE_SECONDS):
        with suppress(BlockingIOError):
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        mtime = os.fstat(lock_fd).st_mtime_ns
        if mtime != last_mtime:
            last_mtime = mtime
            heard_at = now
        time.sleep(0.01)
        now = time.monotonic()
    return False


def _send_heartbeats(lock_fd: int, released: threading.Event) -> None:
    with suppress(OSError):
        while not released.wait(HEARTBEAT_SECONDS):
            os.utime(lock_fd)


def _folder_name() -> str:
    return f"kvlift-{os.getuid()}"
