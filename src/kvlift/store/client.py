"""One connection to a store, and the mapping of its arena."""

import ctypes
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from kvlift.errors import ConfigError
from kvlift.store import protocol, spinning
from kvlift.store.mapping import map_shared
from kvlift.store.protocol import LENGTH, PLACE, Place

DEADLINE_SECONDS = 5.0
POLL_SECONDS = 0.002

T = TypeVar("T")

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class StoreDown(Exception):
    """The store died, missed a deadline or can't be understood."""


class LeaseRefused(Exception):
    """This client holds as much as the store allows. The connection and its other leases are unharmed."""

    def __init__(self) -> None:
        super().__init__("too many chunks are being loaded or saved at once")


class Connection:
    """Safe to use from several threads.

    After one failure every call raises `StoreDown` at once, but the socket stays open until `close`:
    leases end with it, and a copy that is under way may still depend on one.
    """

    def __init__(self, sock: socket.socket, welcome_within: float = DEADLINE_SECONDS) -> None:
        self._sock = sock
        self._lock = threading.Lock()
        self._buffer = ctypes.create_string_buffer(spinning.READ_BYTES)
        self._failure: str | None = None
        self._memory: int | None = None
        _connections.add(self)
        try:
            sock.settimeout(welcome_within)
            self.welcome = self._guarded(self._greet)
            self.capacity = self.welcome.capacity
            sock.settimeout(DEADLINE_SECONDS)
        except (StoreDown, ConfigError):
            self.close()
            raise

    @classmethod
    def to(cls, path: Path, within: float = DEADLINE_SECONDS) -> "Connection":
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(within)
        try:
            sock.connect(os.fspath(path))
        except OSError as error:
            sock.close()
            raise StoreDown(error.strerror or error) from error
        return cls(sock, within)

    def set_deadline(self, seconds: float) -> None:
        self._sock.settimeout(seconds)

    def map(self) -> memoryview:
        assert self._memory is not None
        return self._guarded(partial(map_shared, self._memory, self.capacity))

    @property
    def untouched(self) -> int:
        """Bytes of the arena that the system has not had to provide yet."""
        assert self._memory is not None
        return max(0, self.capacity - os.fstat(self._memory).st_blocks * 512)

    @property
    def hung_up(self) -> bool:
        watch = select.poll()
        watch.register(self._sock, select.POLLRDHUP)
        return bool(watch.poll(0))

    def ask(
        self,
        request: protocol.Request,
        answer: type[T],
        meanwhile: Callable[[], object] | None = None,
        spin: bool = True,
    ) -> T:
        def exchange() -> T:
            spinning.send(self._sock, protocol.frame(request))
            if meanwhile:
                meanwhile()
            return self._receive(b"", answer, spin)

        return self._guarded(exchange)

    def tell(self, request: protocol.Request) -> None:
        self._guarded(lambda: spinning.send(self._sock, protocol.frame(request)))

    def flush(self, leaving: bool = False, within: float = float("inf")) -> bool:
        """Wait until the lower tiers have all that was committed. They have deadlines, so this ends."""
        deadline, ticket = time.monotonic() + within, self.ask(protocol.Flush(leaving), int)
        while not (worked := self.ask(protocol.Flushed(ticket), list[bool])) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return worked == [True]

    def close(self) -> None:
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._let_go()

    def _let_go(self) -> None:
        self._failure = "the connection is closed"
        self._sock.close()
        if self._memory is not None:
            os.close(self._memory)
            self._memory = None

    def _guarded(self, call: Callable[[], T]) -> T:
        with self._lock:
            if self._failure:
                raise StoreDown(self._failure)
            # Left in place by any exception, Ctrl-C too: the next answer would be to this question.
            self._failure = "a call was interrupted"
            try:
                result = call()
            except (OSError, msgspec.DecodeError, StoreDown) as error:
                self._failure = "it missed its deadline" if isinstance(error, TimeoutError) else str(error)
                raise StoreDown(self._failure) from error
            self._failure = None
            return result

    def _greet(self) -> protocol.Welcome:
        length, descriptors, _, _ = socket.recv_fds(self._sock, LENGTH.size, 1)
        if len(length) < LENGTH.size:
            raise StoreDown("it is not a kvlift store, has too many clients, or has exited")
        if descriptors:
            self._memory = descriptors[0]
            os.set_inheritable(self._memory, False)
        welcome = self._receive(length, protocol.Welcome)
        if welcome.version not in (protocol.VERSION, protocol.CLUSTERED):
            raise StoreDown(f"it speaks protocol {welcome.version}, and this kvlift {protocol.VERSION}")
        if welcome.refusal:
            raise ConfigError(welcome.refusal)
        if not descriptors:
            raise StoreDown("it is not a kvlift store")
        return welcome

    def _receive(self, start: bytes, kind: type[T], spin: bool = True) -> T:
        """The next frame, of which `start` has been read. Only one answer is ever due, so it can't overshoot."""
        data = bytearray(start)
        while len(data) < LENGTH.size or len(data) < LENGTH.size + LENGTH.unpack_from(data)[0]:
            if not (
                more := spinning.receive(self._sock, self._buffer) if spin else self._sock.recv(spinning.READ_BYTES)
            ):
                raise StoreDown("it closed the connection")
            data += more
            if len(data) > protocol.MAX_FRAME:
                raise StoreDown("it sent too large a frame")
        return msgspec.msgpack.decode(data[LENGTH.size :], type=kind)


class Holding:
    """One lease, which grows with a job. Leaving the context releases it, unless it was committed."""

    def __init__(self, store: Connection, spin: bool = True) -> None:
        """Spinning keeps the GIL, which is good for this job and bad for every other thread."""
        self._store, self._spin = store, spin
        self._lease: int | None = None

    def add(self, keys: list[bytes]) -> list[Place | None]:
        """Hold those of these chunks that are stored, and return their places."""
        if not keys:
            return []
        leased = self._store.ask(protocol.Lease(keys, self._lease), protocol.Leased, spin=self._spin)
        if leased.lease is None:
            raise LeaseRefused
        self._lease = leased.lease
        return [place if place[1] else None for place in PLACE.iter_unpack(leased.places)]

    def fetch(self, keys: list[bytes], request: str = "") -> tuple[list[Place], list[str], bool]:
        """Hold the leading chunks that have come up to host memory. For a new holding only."""
        fetched = self._store.ask(protocol.Fetch(keys, protocol.label(request)), protocol.Fetched, spin=self._spin)
        if fetched.lease is None:
            raise LeaseRefused
        self._lease = fetched.lease
        return [*PLACE.iter_unpack(fetched.places)], fetched.tiers, fetched.gone

    def expect(self, room: int) -> None:
        self._store.tell(protocol.Expect(room))

    def reserve(
        self, keys: list[bytes], sizes: list[int], kv_bytes: int, meanwhile: Callable[[], object]
    ) -> tuple[list[Place], protocol.Reserved]:
        """Room for some leading chunks among those added."""
        assert self._lease is not None
        reserved = self._store.ask(
            protocol.Reserve(self._lease, keys, sizes, kv_bytes), protocol.Reserved, meanwhile, self._spin
        )
        return [*PLACE.iter_unpack(reserved.places)], reserved

    def commit(self, patient: bool = False, goes_on: bool = False) -> None:
        if (lease := self._lease) is not None:
            self._lease = lease if goes_on else None
            self._store.tell(protocol.Commit(lease, patient, goes_on))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A store that is down needs no telling, and the next call to it will find out.
        if self._lease is not None:
            with suppress(StoreDown):
                self._store.tell(protocol.Release(self._lease))


def _disown_after_fork() -> None:
    # Liveness is the connection, so a child's copy of it would keep a dead parent's store and leases alive.
    for connection in _connections:
        connection._let_go()


os.register_at_fork(after_in_child=_disown_after_fork)
