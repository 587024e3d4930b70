"""Starting a store, and finding this user's other stores."""

import errno
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Protocol

import msgspec

from kvlift.client import BlockingClient, StoreDown
from kvlift.config import Settings
from kvlift.host import memory
from kvlift.store.config import CONFIG_VARIABLE, StoreConfig
from kvlift.store.listener import listen
from kvlift.store.runtime import claim_if_runtime_folder, one_at_a_time, socket_name, sockets
from kvlift.store.runtime import runtime_folder as runtime_folder

# It reads its disk's index first, at some seconds for each million chunks.
START_SECONDS = 120.0
EXIT_SECONDS = 2.0


def arena_size(host_size: int | None) -> int:
    # What running stores have not touched yet, the system still reports as free.
    return memory.arena_size(host_size, sum(store.untouched_bytes for store in _running_stores()))


def held_by_stores() -> int:
    """The memory that would become available if this user's stores ended."""
    return sum(store.capacity - store.untouched_bytes for store in _running_stores())


def child_environment() -> dict[str, str]:
    """In which `python -P` imports the very kvlift that we did, however we came by it."""
    # The script's own folder comes last, or a user's `random.py` or `select.py` would shadow the real one.
    path = [*sys.path[0 if sys.flags.safe_path else 1 :], *sys.path[:1]]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


class Launcher(Protocol):
    path: Path

    def start(self) -> BlockingClient:
        """Connect, to a new store if need be."""

    def reap(self) -> None:
        """Clean up after a connection that is now closed."""


class NamedStore:
    """Somebody else's store."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start(self) -> BlockingClient:
        claim_if_runtime_folder(self.path.parent)
        return BlockingClient.connect(self.path)

    def reap(self) -> None:
        """It is not ours to end."""


class PrivateStore:
    """A store in a child process, which exits when the connection that `start` returns is closed."""

    def __init__(self, settings: Settings) -> None:
        self.path = runtime_folder() / socket_name()
        self._settings, self._host_size = settings, settings.host_size
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> BlockingClient:
        with one_at_a_time(2 * START_SECONDS):
            self._host_size = arena_size(self._host_size)
            self._process, sock = _spawn(self.path, StoreConfig.of(self._settings, self._host_size), detached=False)
            return BlockingClient(sock, START_SECONDS)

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
        self.path, self._ranks = runtime_folder() / socket_name(name), ranks
        self._settings, self._host_size = settings, settings.host_size

    def start(self) -> BlockingClient:
        with one_at_a_time(2 * START_SECONDS) as locked:
            try:
                # Without the lock, the store may be one that another rank is still starting.
                connection = (
                    BlockingClient.connect(self.path) if locked else BlockingClient.connect(self.path, START_SECONDS)
                )
            except StoreDown as down:
                # One that is frozen, or just leaving, still owns the path.
                if not isinstance(down.__cause__, ConnectionRefusedError | FileNotFoundError):
                    raise
                connection = self._start_anew()
        self._host_size = connection.capacity
        return connection

    def reap(self) -> None:
        """It is nobody's child."""

    def _start_anew(self) -> BlockingClient:
        blueprint = StoreConfig.of(self._settings, arena_size(self._host_size), self._ranks)
        try:
            parent, sock = _spawn(self.path, blueprint, detached=True)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return BlockingClient.connect(self.path, START_SECONDS)
        connection = BlockingClient(sock, START_SECONDS)
        parent.wait()
        return connection


def _spawn(path: Path, blueprint: StoreConfig, detached: bool) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    listener = listen(path)
    ours, theirs = socket.socketpair()
    with theirs, listener:
        descriptors = [listener.fileno(), theirs.fileno()]
        arguments = map(str, [int(detached), *descriptors])
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvlift.store", *arguments],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=detached,
            env=child_environment() | {CONFIG_VARIABLE: msgspec.json.encode(blueprint).decode()},
        )
    return process, ours


def _running_stores() -> Iterator[BlockingClient]:
    folder = runtime_folder()
    for path in sockets(folder):
        try:
            with closing(BlockingClient.connect(path, seconds=1.0)) as other:
                yield other
        except StoreDown as down:
            if path.parent == folder and isinstance(down.__cause__, ConnectionRefusedError):
                path.unlink(missing_ok=True)
