"""A store's socket. Whatever cleans TMPDIR removes its file, so the store keeps checking, and listens again."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kvlift.core.namespaces import digest
from kvlift.errors import ConfigError
from kvlift.store.runtime import claim_if_runtime_folder, runtime_folder, socket_name

BACKLOG = 256
LOCK_SECONDS = 1.0
"""The lock on a socket's folder is held for a few system calls. A holder that takes longer than this is stopped."""
RESTORE_LOCK_SECONDS = 0.02
"""A running store waits only this long for that lock, since it serves no client meanwhile."""

log = logging.getLogger("kvlift")


def listen(path: Path, gid: int | None = None, lock_seconds: float = LOCK_SECONDS) -> socket.socket:
    """Listen for this user, and for the group `gid` if one is given.

    A socket that a killed store has left is replaced. Anything else at the path raises an `OSError`.
    """
    if gid is None:
        folder_mode = 0o700
        socket_mode = 0o600
        gid = -1  # `chown` then leaves the group as it is.
    else:
        folder_mode = 0o711
        socket_mode = 0o660
    claim_if_runtime_folder(path.parent)
    with suppress(FileExistsError):
        path.parent.mkdir(mode=folder_mode, parents=True)
    sock = socket.socket(socket.AF_UNIX)
    try:
        with _folder_lock(path.parent, lock_seconds):
            _unlink_if_stale(path)
            # Nobody can connect before `listen`, so there is no moment with the wrong mode.
            _bind(sock, path)
            path.chmod(socket_mode)
            os.chown(path, -1, gid)
            sock.listen(BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


def remove_stale_socket(path: Path) -> None:
    """Remove the socket at `path` if a killed store has left it. Anything else stays."""
    with _folder_lock(path.parent, LOCK_SECONDS):
        _unlink_if_stale(path)


class StoreListener:
    def __init__(self, sock: socket.socket, gid: int | None = None, keeps_link: bool = False) -> None:
        """With `keeps_link`, a symlink in the runtime folder lets the commands find a socket that is elsewhere."""
        self._wanted_path = Path(sock.getsockname())
        self._gid = gid
        self._keeps_link = keeps_link
        self._link: Path | None = None
        self._use(sock)
        self._make_link()

    @property
    def is_displaced(self) -> bool:
        """Whether its path has gone to something else, so that it listens in the runtime folder instead."""
        return self._path != self._wanted_path

    def restore(self) -> socket.socket | None:
        """Listen again if the socket's file is gone. Return the socket that `sock` has replaced, to be closed."""
        former_sock = self.sock
        former_path = self._path
        was_reachable = self._is_reachable()
        if self.is_displaced or not was_reachable:
            with suppress(OSError, ConfigError):
                self._use(self._listen_again(or_elsewhere=not was_reachable))
        self._make_link()
        if self.sock is former_sock:
            return None
        if was_reachable:
            former_path.unlink(missing_ok=True)
        log.warning("kvlift's store had lost its socket, and listens at %r now", str(self._path))
        return former_sock

    def close(self) -> None:
        # Another store may be listening at the path already. Its file and the link to it must stay.
        with suppress(OSError):
            if self._is_reachable():
                self._path.unlink()
            if self._link and not self._wanted_path.exists():
                self._link.unlink()
        self.sock.close()

    def _use(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self._path = Path(sock.getsockname())
        self._file_id = _file_id(self._path)

    def _is_reachable(self) -> bool:
        return self._file_id is not None and _file_id(self._path) == self._file_id

    def _listen_again(self, or_elsewhere: bool) -> socket.socket:
        try:
            return listen(self._wanted_path, self._gid, RESTORE_LOCK_SECONDS)
        except (OSError, ConfigError):
            if not or_elsewhere:
                raise
        return listen(runtime_folder() / socket_name(), lock_seconds=RESTORE_LOCK_SECONDS)

    def _make_link(self) -> None:
        """A link that a killed store leaves behind leads nowhere, and does no harm."""
        if not self._keeps_link:
            return
        with suppress(OSError, ConfigError):
            folder = runtime_folder()
            if self._wanted_path.suffix == ".sock" and self._wanted_path.parent.samefile(folder):
                return
            self._link = folder / f"{digest(str(self._wanted_path))}.link"
            self._link.symlink_to(self._wanted_path.resolve())


def _file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _bind(sock: socket.socket, path: Path) -> None:
    if path.is_socket():
        raise OSError(errno.EADDRINUSE, "another store is listening there")
    if path.exists():
        raise OSError(errno.EEXIST, "it is not a socket")
    sock.bind(os.fspath(path))


def _unlink_if_stale(path: Path) -> None:
    if not path.is_socket():
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:
            path.unlink(missing_ok=True)


@contextmanager
def _folder_lock(folder: Path, wait_seconds: float) -> Iterator[None]:
    """Held to make a socket in `folder`, and to remove a stale one. Goes ahead without the lock if it can't be had.

    Between `bind` and `listen`, a new socket refuses connections just as a stale one does.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            folder_fd = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, folder_fd)
            if _wait_for_lock(folder_fd, wait_seconds):
                # Closing would not unlock it if another thread has forked meanwhile.
                stack.callback(fcntl.flock, folder_fd, fcntl.LOCK_UN)
        yield


def _wait_for_lock(fd: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.001)
    return False
