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
from kvlift.store.listener import listen, remove_stale_socket
from kvlift.store.runtime import claim_if_runtime_folder, runtime_folder, socket_name, start_lock, store_sockets

START_SECONDS = 120.0
"""A store reads its disk's index before it answers, at some seconds for each million chunks."""
EXIT_SECONDS = 2.0
"""A private store that has not exited this long after its connection was closed is killed."""


def arena_size(host_size: int | None) -> int:
    """The size of a new store's arena, given the setting `host_size` and the memory that is left for it."""
    # What running stores have not touched yet, the system still reports as free.
    untouched_bytes = sum(store.untouched_bytes for store in _running_stores())
    return memory.arena_size(host_size, untouched_bytes)


def held_by_stores() -> int:
    """The memory that would become available if this user's stores ended."""
    return sum(store.capacity - store.untouched_bytes for store in _running_stores())


def child_environment() -> dict[str, str]:
    """An environment in which `python -P` imports the very kvlift that we did, however we came by it."""
    search_path = list(sys.path)
    if not sys.flags.safe_path:
        # The script's own folder comes last, or a user's `random.py` or `select.py` would shadow the real one.
        search_path = search_path[1:] + search_path[:1]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}


class StoreLauncher(Protocol):
    """How a worker gets its store, at first and after it has lost one."""

    path: Path
    """The store's socket."""

    def start(self) -> BlockingClient:
        """Connect, to a new store if need be."""

    def reap(self) -> None:
        """Clean up after a connection that is now closed."""


class NamedStore:
    """A store that somebody else runs, such as that of `kvlift serve`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def start(self) -> BlockingClient:
        claim_if_runtime_folder(self.path.parent)
        return BlockingClient.connect(self.path)

    def reap(self) -> None:
        """The store is not ours to end."""


class PrivateStore:
    """A store in a child process, which exits when the connection that `start` returns is closed."""

    def __init__(self, settings: Settings) -> None:
        self.path = runtime_folder() / socket_name()
        self._settings = settings
        self._host_size = settings.host_size
        """Once a store has started, its size, which any later one gets too."""
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> BlockingClient:
        with start_lock(2 * START_SECONDS):
            self._host_size = arena_size(self._host_size)
            config = StoreConfig.of(self._settings, self._host_size)
            self._process, sock = _spawn(self.path, config, detached=False)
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

    def __init__(self, name: str, settings: Settings, num_ranks: int = 1) -> None:
        self.path = runtime_folder() / socket_name(name)
        self._settings = settings
        self._num_ranks = num_ranks
        self._host_size = settings.host_size
        """Once a store has started, its size, which any later one gets too."""

    def start(self) -> BlockingClient:
        with start_lock(2 * START_SECONDS) as is_locked:
            client = self._connect_to_running(is_locked)
            if client is None:
                client = self._start_new()
        self._host_size = client.capacity
        return client

    def reap(self) -> None:
        """The store is nobody's child, so there is nothing to wait for."""

    def _connect_to_running(self, is_locked: bool) -> BlockingClient | None:
        try:
            if is_locked:
                return BlockingClient.connect(self.path)
            # Without the lock, the store may be one that another rank is still starting.
            return BlockingClient.connect(self.path, START_SECONDS)
        except StoreDown as error:
            # A store that is frozen, or just leaving, still owns the path.
            if not isinstance(error.__cause__, ConnectionRefusedError | FileNotFoundError):
                raise
            return None

    def _start_new(self) -> BlockingClient:
        config = StoreConfig.of(self._settings, arena_size(self._host_size), self._num_ranks)
        try:
            parent, sock = _spawn(self.path, config, detached=True)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return BlockingClient.connect(self.path, START_SECONDS)
        client = BlockingClient(sock, START_SECONDS)
        # It has forked the store, and exits at once.
        parent.wait()
        return client


def _spawn(path: Path, config: StoreConfig, detached: bool) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Start a store that listens at `path`. Return its process, and a socket that is connected to it."""
    listening_sock = listen(path)
    ours, theirs = socket.socketpair()
    with theirs, listening_sock:
        descriptors = [listening_sock.fileno(), theirs.fileno()]
        arguments = [str(number) for number in (int(detached), *descriptors)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvlift.store", *arguments],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=detached,
            env=child_environment() | {CONFIG_VARIABLE: msgspec.json.encode(config).decode()},
        )
    return process, ours


def _running_stores() -> Iterator[BlockingClient]:
    """Connect to each of this user's stores in turn, and remove the sockets that killed ones have left."""
    folder = runtime_folder()
    for path in store_sockets(folder):
        try:
            with closing(BlockingClient.connect(path, seconds=1.0)) as client:
                yield client
        except StoreDown as error:
            if path.parent == folder and isinstance(error.__cause__, ConnectionRefusedError):
                remove_stale_socket(path)
