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

BEAT_SECONDS, SILENCE_SECONDS = 0.25, 3.0
"""The lock's holder touches the folder this often. One that hasn't for that long has been stopped."""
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
    """Make it if it is gone. Whoever can enter it can read the KV, so it must be ours alone."""
    if folder.name != _folder_name():
        return
    try:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700, parents=True)
        found = folder.lstat()
    except OSError as error:
        raise ConfigError(f"can't make {str(folder)!r}: {error.strerror}; set TMPDIR") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{str(folder)!r} must be your own folder, with mode 0700: fix it, or set TMPDIR")


def socket_name(name: str = "") -> str:
    """The same for one `name`, and without one random."""
    return f"{sha256(ascii(name).encode()).hexdigest()[:12] if name else secrets.token_hex(6)}.sock"


def sockets(folder: Path) -> set[Path]:
    """Where this user's stores may listen: in the runtime `folder`, or where a sign in it leads."""
    paths = {*folder.glob("*.sock")}
    for sign in folder.glob("*.link"):
        with suppress(OSError):
            paths.add(sign.readlink())
    return paths


@contextmanager
def one_at_a_time(within: float) -> Iterator[bool]:
    """So that ranks which start together find one store, and stores each count the others' memory.

    Gives False if it has gone ahead without the lock, whose holder is stopped or has taken longer than `within`.
    """
    folder, released = os.open(runtime_folder(), os.O_RDONLY), threading.Event()
    beats = threading.Thread(target=_beat, args=(folder, released), name="kvlift-start", daemon=True)
    try:
        if locked := _lock(folder, within):
            beats.start()
        else:
            log.warning("kvlift waits no longer for another process, which is stopped or stuck while starting a store")
        yield locked
    finally:
        released.set()
        if beats.is_alive():
            beats.join()
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _lock(folder: int, within: float) -> bool:
    started = heard = time.monotonic()
    last_beat = None
    while (now := time.monotonic()) < min(started + within, heard + SILENCE_SECONDS):
        with suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if (beat := os.fstat(folder).st_mtime_ns) != last_beat:
            last_beat, heard = beat, now
        time.sleep(0.01)
    return False


def _beat(folder: int, released: threading.Event) -> None:
    with suppress(OSError):
        while not released.wait(BEAT_SECONDS):
            os.utime(folder)


def _folder_name() -> str:
    return f"kvlift-{os.getuid()}"
