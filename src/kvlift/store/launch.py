"""Starting a private store, and finding this user's other stores."""

import fcntl
import os
import secrets
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from kvlift import memory
from kvlift.errors import ConfigError
from kvlift.store.client import Connection, StoreDown

START_SECONDS = 60.0
EXIT_SECONDS = 2.0
_SOCKET_PATH_LIMIT = 107


def runtime_folder() -> Path:
    """Where this user's stores listen. Whoever can enter it can read the KV, so it must be ours alone."""
    name = f"kvlift-{os.getuid()}"
    folder = Path(tempfile.gettempdir(), name)
    if len(os.fsencode(folder / _socket_name())) > _SOCKET_PATH_LIMIT:
        folder = Path("/tmp", name)
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{str(folder)!r} must be your own folder, with mode 0700: fix it, or set TMPDIR")
    return folder


class PrivateStore:
    """A store in a child process, which exits when the connection that `start` returns is closed."""

    def __init__(self, host_size: int | None) -> None:
        self.path = runtime_folder() / _socket_name()
        self._host_size = host_size
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> Connection:
        # One at a time, so that ranks which start together each count the others' memory.
        folder = os.open(runtime_folder(), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            self._host_size = memory.arena_size(self._host_size, _claimed_by_others(self.path.parent))
            return Connection(self._spawn(self._host_size), START_SECONDS)
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)

    def reap(self) -> None:
        """Wait until the store has gone, once its connection is closed."""
        if self._process is None:
            return
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process = None
        self.path.unlink(missing_ok=True)

    def _spawn(self, capacity: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(os.fspath(self.path))
            self.path.chmod(0o600)
            listener.listen()
            descriptors = [listener.fileno(), theirs.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvlift.store", *map(str, [capacity, *descriptors])],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # The child must import the very kvlift that we did, however we came by it.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(_import_path())},
            )
        return ours


def _socket_name() -> str:
    return f"{secrets.token_hex(6)}.sock"


def _import_path() -> list[str]:
    # Not the script's own folder, where a user's `random.py` or `select.py` would shadow the real one.
    return [*sys.path[0 if sys.flags.safe_path else 1 :], *sys.path[:1]]


def _claimed_by_others(folder: Path) -> int:
    """Memory that running stores may still touch, and which the system therefore still reports as free."""
    claimed = 0
    for path in folder.glob("*.sock"):
        try:
            with closing(Connection.to(path, within=1.0)) as other:
                claimed += other.untouched
        except StoreDown as down:
            if isinstance(down.__cause__, ConnectionRefusedError):
                path.unlink(missing_ok=True)
    return claimed
