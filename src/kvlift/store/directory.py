"""The store as an engine's scheduler sees it: keys only, and no call that waits for it."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from kvlift.namespaces import Origin
from kvlift.store import protocol
from kvlift.store.protocol import Changed

SILENCE_SECONDS = 1.0
"""A store that owes an answer for this long counts as down, until it speaks again."""
# Asking later costs the request a whole step, so a fresh question is worth a moment.
SPIN_SECONDS = 0.002
RETRY_SECONDS = 0.1
MAX_BACKLOG = 2 * protocol.MAX_FRAME


@dataclass(eq=False)
class Question:
    asked: float = field(default_factory=time.monotonic)
    flags: bytes | None = None


class StoreDirectory:
    """For one thread. It connects, and connects again, in passing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._sock: socket.socket | None = None
        self._inbox, self._outbox = bytearray(), bytearray()
        self._due: deque[tuple[type, Callable[[Any], None]]] = deque()
        self._changes: list[Changed] = []
        self._was_full = self._observed = self.clustered = False
        self._introduction: protocol.Introduce | None = None
        self._heard = self._tried = -float("inf")
        self.poll()

    @property
    def up(self) -> bool:
        # The silence may be ours: an answer lies unread for as long as the engine's step takes.
        if self._overdue:
            self.poll()
        return self._sock is not None and not self._overdue

    @property
    def waiting(self) -> bool:
        """Whether an answer is on its way, or something is yet to be sent."""
        return self.up and bool(self._due or (self._outbox and not self._was_full))

    def ask(self, keys: list[bytes]) -> Question:
        question = Question()
        self._send(protocol.Probe(keys), bytes, partial(setattr, question, "flags"))
        return question

    def answer(self, question: Question) -> bytes | None:
        while question.flags is None:
            self.poll()
            if question.flags is None and not self.waiting:
                return b""
            if time.monotonic() > question.asked + SPIN_SECONDS:
                break
            os.sched_yield()
        return question.flags

    def promise(self, keys: list[bytes], request: str) -> None:
        self._send(protocol.Promise(keys, protocol.label(request)))

    def touch(self, keys: list[bytes], ends: bool | None = None) -> None:
        self._send(protocol.Touch(keys, ends))

    def introduce(self, origin: Origin) -> None:
        """To this store and to any that follows it."""
        self._introduction = protocol.Introduce.of(origin, "scheduler")
        if self._observed:
            self._send(self._introduction)

    def account(self, take_news: Callable[[], dict[str, float]]) -> None:
        """What was missed for want of a store is kept for the next."""
        if self._observed and self.up and (news := take_news()):
            self._send(protocol.Account(news))

    def ask_changes(self, evictions: bool) -> None:
        self._send(protocol.Changes(evictions), Changed, self._changes.append)

    def take_changes(self) -> list[Changed]:
        taken, self._changes[:] = self._changes[:], []
        return taken

    def poll(self) -> None:
        """Call at every step. Promises and touches wait for it, so that many share one system call."""
        if self._sock is not None and not (self._due or self._outbox):
            return
        try:
            if self._sock is None and time.monotonic() > self._tried + RETRY_SECONDS:
                self._connect()
            while self._sock is not None and self._exchange(self._sock):
                self._heard = time.monotonic()
        except (OSError, msgspec.DecodeError, IndexError):
            self.close()

    def close(self) -> None:
        if self._sock is not None:
            self._sock.close()
        self._sock, self._observed = None, False
        for kind, deliver in self._due:
            if kind is bytes:
                deliver(b"")
        self._due.clear()
        self._inbox, self._outbox = bytearray(), bytearray()

    @property
    def _overdue(self) -> bool:
        return bool(self._due) and time.monotonic() - self._heard > SILENCE_SECONDS

    def _connect(self) -> None:
        self._tried = self._heard = time.monotonic()
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._sock.connect(os.fspath(self._path))
        # A plain read drops the arena's descriptor that comes with the welcome.
        self._due.append((protocol.Welcome, self._check))

    def _check(self, welcome: protocol.Welcome) -> None:
        if welcome.version not in (protocol.VERSION, protocol.CLUSTERED) or welcome.full:
            raise ConnectionError
        self.clustered, self._observed = welcome.version == protocol.CLUSTERED, welcome.observes
        if self._observed and self._introduction:
            self._outbox += protocol.frame(self._introduction)

    def _send(self, request: protocol.Request, kind: type | None = None, deliver: Any = None) -> None:
        if not self.up:
            self.poll()
        if not self.up or len(self._outbox) > MAX_BACKLOG:
            if kind is bytes:
                deliver(b"")
            return
        self._outbox += protocol.frame(request)
        if not kind:
            return
        if not self._due:
            self._heard = time.monotonic()
        self._due.append((kind, deliver))
        self.poll()
        # A long prompt's keys are more than the socket takes, and the next chance may be a slow step away.
        while self._outbox and time.monotonic() < self._heard + SPIN_SECONDS:
            os.sched_yield()
            self.poll()

    def _exchange(self, sock: socket.socket) -> bool:
        """Send and receive what can be without waiting. True if something came."""
        if self._outbox:
            with suppress(BlockingIOError):
                del self._outbox[: sock.send(self._outbox, socket.MSG_NOSIGNAL)]
                # Only a store that reads makes room in a socket that was full.
                self._heard = time.monotonic() if self._was_full else self._heard
            self._was_full = bool(self._outbox)
        if not self._due:
            return False
        try:
            data = sock.recv(1 << 16)
        except BlockingIOError:
            return False
        if not data:
            raise ConnectionResetError
        self._inbox += data
        while (body := protocol.next_frame(self._inbox)) is not None:
            kind, deliver = self._due[0]
            deliver(msgspec.msgpack.decode(body, type=kind))
            self._due.popleft()
        return True
