"""A store's socket. Whatever cleans TMPDIR removes it, so the store keeps looking, and listens again."""

import errno
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

from kvlift.core.namespaces import digest
from kvlift.errors import ConfigError
from kvlift.store.runtime import claim_if_runtime_folder, runtime_folder, socket_name

BACKLOG = 256

log = logging.getLogger("kvlift")


def listen(path: Path, gid: int | None = None) -> socket.socket:
    """A socket that a killed store has left is replaced. Anything else there raises an `OSError`."""
    claim_if_runtime_folder(path.parent)
    with suppress(FileExistsError):
        path.parent.mkdir(mode=0o700 if gid is None else 0o711, parents=True)
    _vacate(path)
    sock = socket.socket(socket.AF_UNIX)
    try:
        # Nobody can connect before `listen`, so there is no moment with the wrong mode.
        sock.bind(os.fspath(path))
        path.chmod(0o600 if gid is None else 0o660)
        os.chown(path, -1, -1 if gid is None else gid)
        sock.listen(BACKLOG)
    except OSError:
        sock.close()
        raise
    return sock


class Listener:
    def __init__(self, sock: socket.socket, gid: int | None = None, signposted: bool = False) -> None:
        """A sign in the runtime folder lets the commands find a socket that is elsewhere."""
        self._home, self._gid, self._signposted = Path(sock.getsockname()), gid, signposted
        self._sign: Path | None = None
        self._use(sock)
        self._put_up_sign()

    @property
    def displaced(self) -> bool:
        """Whether its path has gone to something else, so that it listens in the runtime folder instead."""
        return self._path != self._home

    def keep(self) -> socket.socket | None:
        """Listen again if the socket's file is gone. Returns the socket that `sock` has replaced, to be closed."""
        former_sock, former_path, was_reachable = self.sock, self._path, self._is_reachable()
        if self.displaced or not was_reachable:
            with suppress(OSError, ConfigError):
                self._use(self._listen_anew(or_elsewhere=not was_reachable))
        self._put_up_sign()
        if self.sock is former_sock:
            return None
        if was_reachable:
            former_path.unlink(missing_ok=True)
        log.warning("kvlift's store had lost its socket, and listens at %r now", str(self._path))
        return former_sock

    def close(self) -> None:
        """A successor may be listening at the path already."""
        with suppress(OSError):
            if self._is_reachable():
                self._path.unlink()
            if self._sign and not self._home.exists():
                self._sign.unlink()
        self.sock.close()

    def _use(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock, self._path = sock, Path(sock.getsockname())
        self._file = _identity(self._path)

    def _is_reachable(self) -> bool:
        return self._file is not None and _identity(self._path) == self._file

    def _listen_anew(self, or_elsewhere: bool) -> socket.socket:
        try:
            return listen(self._home, self._gid)
        except (OSError, ConfigError):
            if not or_elsewhere:
                raise
        return listen(runtime_folder() / socket_name())

    def _put_up_sign(self) -> None:
        """One that a killed store leaves leads nowhere."""
        if not self._signposted:
            return
        with suppress(OSError, ConfigError):
            folder = runtime_folder()
            if not (self._home.suffix == ".sock" and self._home.parent.samefile(folder)):
                self._sign = folder / f"{digest(str(self._home))}.link"
                self._sign.symlink_to(self._home.resolve())


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.lstat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _vacate(path: Path) -> None:
    if not path.is_socket():
        if path.exists():
            raise OSError(errno.EEXIST, "it is not a socket")
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(os.fspath(path)) not in (errno.ECONNREFUSED, errno.ENOENT):
            raise OSError(errno.EADDRINUSE, "another store is listening there")
    path.unlink(missing_ok=True)
