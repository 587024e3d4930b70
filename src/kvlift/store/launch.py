"""Starting a store, and finding this user's other stores."""

import fcntl
import os
import secrets
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Protocol

import msgspec

from kvlift import memory
from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.store.blueprint import Blueprint
from kvlift.store.client import Connection, StoreDown

# It reads its disk's index first, at some seconds for each million chunks.
START_SECONDS = 120.0
EXIT_SECONDS = 2.0
_SOCKET_PATH_LIMIT = 107


def runtime_folder() -> Path:
    """Where this user's stores listen. Whoever can enter it can read the KV, so it must be ours alone."""
    name = f"kvlift-{os.getuid()}"
    try:
        folder = Path(tempfile.gettempdir(), name)
    except FileNotFoundError:
        raise ConfigError("there is no temporary folder that can be written: set TMPDIR to one") from None
    if len(os.fsencode(folder / _socket_name())) > _SOCKET_PATH_LIMIT:
        folder = Path("/tmp", name)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        pass
    except OSError as error:
        raise ConfigError(f"can't make {str(folder)!r}: {error.strerror}; set TMPDIR") from None
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ConfigError(f"{str(folder)!r} must be your own folder, with mode 0700: fix it, or set TMPDIR")
    return folder


def sockets(folder: Path) -> set[Path]:
    """Where this user's stores may listen: in the runtime `folder`, or where a sign in it leads."""
    paths = {*folder.glob("*.sock")}
    for sign in folder.glob("*.link"):
        with suppress(OSError):
            paths.add(sign.readlink())
    return paths


def arena_size(host_size: int | None) -> int:
    # What running stores have not touched yet, the system still reports as free.
    return memory.arena_size(host_size, sum(store.untouched for store in _running_stores()))


def held_by_stores() -> int:
    """The memory that would become available if this user's stores ended."""
    return sum(store.capacity - store.untouched for store in _running_stores())


def child_environment() -> dict[str, str]:
    """In which `python -P` imports the very kvlift that we did, however we came by it."""
    # The script's own folder comes last, or a user's `random.py` or `select.py` would shadow the real one.
    path = [*sys.path[0 if sys.flags.safe_path else 1 :], *sys.path[:1]]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


class Launcher(Protocol):
    path: Path

    def start(self) -> Connection:
        """Connect, to a new store if need be."""

    def reap(self) -> None:
        """Clean up after a connection that is now closed."""


class NamedStore:
    """Somebody else's store."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start(self) -> Connection:
        return Connection.to(self.path)

    def reap(self) -> None:
        """It is not ours to end."""


class PrivateStore:
    """A store in a child process, which exits when the connection that `start` returns is closed."""

    def __init__(self, settings: Settings) -> None:
        self.path = runtime_folder() / _socket_name()
        self._settings, self._host_size = settings, settings.host_size
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> Connection:
        with _one_at_a_time():
            self._host_size = arena_size(self._host_size)
            self._process, sock = _spawn(self.path, Blueprint.of(self._settings, self._host_size), detached=False)
            return Connection(sock, START_SECONDS)

    def reap(self) -> None:
        if self._process is None:
            return
        try:
            self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process = None
        self.path.unlink(missing_ok=True)


class EngineStore:
    """The store of all ranks that give the same name. The first starts it, and it exits with its last client.

    It leaves its starter's process tree, since engines kill those, and since the other ranks may live on.
    """

    def __init__(self, name: str, settings: Settings, ranks: int = 1) -> None:
        self.path, self._ranks = runtime_folder() / _socket_name(name), ranks
        self._settings, self._host_size = settings, settings.host_size

    def start(self) -> Connection:
        with _one_at_a_time():
            try:
                connection = Connection.to(self.path)
            except StoreDown as down:
                # One that is frozen, or just leaving, still owns the path.
                if not isinstance(down.__cause__, ConnectionRefusedError | FileNotFoundError):
                    raise
                blueprint = Blueprint.of(self._settings, arena_size(self._host_size), self._ranks)
                parent, sock = _spawn(self.path, blueprint, detached=True)
                connection = Connection(sock, START_SECONDS)
                parent.wait()
        self._host_size = connection.capacity
        return connection

    def reap(self) -> None:
        """It is nobody's child."""


@contextmanager
def _one_at_a_time() -> Iterator[None]:
    """So that ranks which start together find one store, and stores each count the others' memory."""
    folder = os.open(runtime_folder(), os.O_RDONLY)
    try:
        deadline = time.monotonic() + 2 * START_SECONDS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise StoreDown("another process is stuck while starting a store")
            time.sleep(0.01)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _spawn(path: Path, blueprint: Blueprint, detached: bool) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.fspath(path))
        path.chmod(0o600)
        listener.listen()
        descriptors = [listener.fileno(), theirs.fileno()]
        arguments = [msgspec.json.encode(blueprint).decode(), *map(str, [int(detached), *descriptors])]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvlift.store", *arguments],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=detached,
            env=child_environment(),
        )
    return process, ours


def _socket_name(name: str = "") -> str:
    return f"{sha256(ascii(name).encode()).hexdigest()[:12] if name else secrets.token_hex(6)}.sock"


def _running_stores() -> Iterator[Connection]:
    folder = runtime_folder()
    for path in sockets(folder):
        try:
            with closing(Connection.to(path, within=1.0)) as other:
                yield other
        except StoreDown as down:
            if path.parent == folder and isinstance(down.__cause__, ConnectionRefusedError):
                path.unlink(missing_ok=True)
