"""The transport of `BlockingClient`: one socket to a store, and the arena that comes with it."""

import ctypes
import os
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from kvlift import protocol
from kvlift.client import spinning
from kvlift.client.base import StoreDown, check_welcome, store_has_hung_up
from kvlift.errors import ConfigError
from kvlift.host.mapping import map_shared

DEADLINE_SECONDS = 5.0

T = TypeVar("T")

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """Safe to use from several threads.

    After one failure every call raises `StoreDown` at once, but the socket stays open until `close`:
    leases end with it, and a copy that is under way may still depend on one.
    """

    def __init__(self, sock: socket.socket, welcome_seconds: float = DEADLINE_SECONDS) -> None:
        """Wait for the store's welcome on a connected socket."""
        self.failure: str | None = None
        """Why the connection can't be used any more."""
        self._sock = sock
        self._lock = threading.Lock()
        self._in_call = False
        self._buffer = ctypes.create_string_buffer(spinning.READ_BYTES)
        self._arena_fd: int | None = None
        _connections.add(self)
        try:
            sock.settimeout(welcome_seconds)
            welcome = self._call(self._receive_welcome)
            check_welcome(welcome)
            if self._arena_fd is None:
                raise StoreDown("it is not a kvlift store")
            sock.settimeout(DEADLINE_SECONDS)
        except (StoreDown, ConfigError):
            self.close()
            raise
        self.capacity: int = welcome.capacity
        self.lower_tiers: list[str] = welcome.lower_tiers
        self.problems: list[str] = welcome.problems
        self.key_problems: list[str] = welcome.key_problems
        self.is_full: bool = welcome.full
        """The store has all the clients that it takes, so this one may only look at it and clear it."""

    @classmethod
    def connect(cls, path: Path, seconds: float = DEADLINE_SECONDS) -> Self:
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(seconds)
        try:
            sock.connect(os.fspath(path))
        except OSError as error:
            sock.close()
            raise StoreDown(error.strerror or error) from error
        return cls(sock, seconds)

    def set_deadline(self, seconds: float) -> None:
        self._sock.settimeout(seconds)

    def map_arena(self) -> memoryview:
        assert self._arena_fd is not None
        return self._call(partial(map_shared, self._arena_fd, self.capacity))

    @property
    def untouched_bytes(self) -> int:
        """The part of the arena that the system has not had to provide yet."""
        assert self._arena_fd is not None
        return max(0, self.capacity - os.fstat(self._arena_fd).st_blocks * 512)

    @property
    def has_hung_up(self) -> bool:
        return store_has_hung_up(self._sock)

    def ask(
        self,
        request: protocol.AnyRequest,
        reply_type: type[T],
        meanwhile: Callable[[], object] | None = None,
        spin: bool = True,
    ) -> T:
        """Send a request, call `meanwhile`, and wait for the reply.

        To `spin` keeps the GIL while waiting, which is good for this thread and bad for every other.
        """

        def exchange() -> T:
            spinning.send(self._sock, protocol.frame(request))
            if meanwhile:
                meanwhile()
            return self._receive(bytearray(), reply_type, spin)

        return self._call(exchange)

    def send(self, request: protocol.AnyRequest) -> None:
        self._call(partial(spinning.send, self._sock, protocol.frame(request)))

    def close(self) -> None:
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        self.failure = "the connection is closed"
        self._sock.close()
        if self._arena_fd is not None:
            os.close(self._arena_fd)
            self._arena_fd = None

    def _call(self, use_socket: Callable[[], T]) -> T:
        with self._lock:
            # Any exception, Ctrl-C too, leaves `_in_call` set. The next reply would then be to the wrong request.
            if self._in_call and not self.failure:
                self.failure = "a call was interrupted"
            if self.failure:
                raise StoreDown(self.failure)
            self._in_call = True
            try:
                result = use_socket()
            except (OSError, msgspec.DecodeError, StoreDown) as error:
                self.failure = "it missed its deadline" if isinstance(error, TimeoutError) else str(error)
                raise StoreDown(self.failure) from error
            self._in_call = False
            return result

    def _receive_welcome(self) -> protocol.Welcome:
        length, descriptors, _, _ = socket.recv_fds(self._sock, protocol.LENGTH.size, 1)
        if len(length) < protocol.LENGTH.size:
            raise StoreDown("it is not a kvlift store, has too many clients, or has exited")
        if descriptors:
            self._arena_fd = descriptors[0]
            os.set_inheritable(self._arena_fd, False)
        return self._receive(bytearray(length), protocol.Welcome)

    def _receive(self, inbox: bytearray, reply_type: type[T], spin: bool = True) -> T:
        """Read the rest of the frame that `inbox` has the start of. Only one reply is ever due."""
        while (body := protocol.next_frame(inbox)) is None:
            data = spinning.receive(self._sock, self._buffer) if spin else self._sock.recv(spinning.READ_BYTES)
            if not data:
                raise StoreDown("it closed the connection")
            inbox += data
        return msgspec.msgpack.decode(body, type=reply_type)


def _disown_after_fork() -> None:
    # The store takes an open connection for a live client. A child's copy would keep a dead parent's leases.
    for connection in _connections:
        connection._close_descriptors()


os.register_at_fork(after_in_child=_disown_after_fork)
