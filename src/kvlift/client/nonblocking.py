"""The store's client for an engine's scheduler, which must never wait for the store."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvlift import protocol
from kvlift.client.base import StoreClient, StoreDown, check_welcome, store_has_hung_up
from kvlift.core.context import RequestContext
from kvlift.core.residency import ResidencyReport
from kvlift.errors import ConfigError

SILENCE_SECONDS = 1.0
"""A store that owes a reply for this long counts as down, until it speaks again."""
SPIN_SECONDS = 0.002
"""How long a new lookup is waited for. Asking again later costs the request a whole step of the engine."""
RETRY_SECONDS = 0.1
MAX_BACKLOG = 2 * protocol.MAX_FRAME
_READ_BYTES = 1 << 16


@dataclass(eq=False)
class PendingLookup:
    """Give it to `NonBlockingClient.poll_lookup`."""

    started: float = field(default_factory=time.monotonic)
    tier_flags: bytes | None = None

    def resolve(self, tier_flags: bytes) -> None:
        self.tier_flags = tier_flags


class _DueReply(NamedTuple):
    reply_type: type
    deliver: Callable[[Any], None]


class NonBlockingClient(StoreClient):
    """For one thread. It never raises, and connects again by itself. While the store is down, requests are dropped."""

    def __init__(self, path: Path) -> None:
        self.lower_tiers: list[str] = []
        self.reports: deque[ResidencyReport] = deque()
        """The replies to `watch`, for the caller to remove."""
        self._path = path
        self._sock: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._due_replies: deque[_DueReply] = deque()
        self._gauges: list[dict[str, int]] = []
        self._introduction: protocol.IntroduceRequest | None = None
        self._socket_was_full = False
        self._last_heard = -float("inf")
        self._last_connect = -float("inf")
        self.poll()

    @property
    def is_connected(self) -> bool:
        return self._sock is not None

    @property
    def is_up(self) -> bool:
        # The silence may be ours: a reply lies unread for as long as the engine's step takes.
        if self._is_overdue:
            self.poll()
        return self._sock is not None and not self._is_overdue

    @property
    def has_pending_io(self) -> bool:
        """Whether a reply is on its way, or something is yet to be sent."""
        can_send_more = self._outbox and not self._socket_was_full
        return self.is_up and bool(self._due_replies or can_send_more)

    def send(self, request: protocol.AnyRequest) -> None:
        """It goes out with the next `poll`, so that many requests share one system call."""
        self._enqueue(request)
        if isinstance(request, protocol.IntroduceRequest):
            self._introduction = request

    def start_lookup(
        self,
        keys: list[bytes],
        context: RequestContext,
        lookback_chunks: Sequence[int] = (0,),
        probe_spaces: Sequence[bytes] = (),
    ) -> PendingLookup:
        self._replace_dead_connection()
        lookup = PendingLookup()
        request = protocol.LookupRequest(keys, context, [*lookback_chunks], [*probe_spaces])
        if not self._ask(request, _DueReply(bytes, lookup.resolve)):
            lookup.resolve(b"")
        return lookup

    def poll_lookup(self, lookup: PendingLookup) -> bytes | None:
        """A tier flag for each key and probe. None if the reply has not come yet, and empty if it won't."""
        while lookup.tier_flags is None:
            self.poll()
            if lookup.tier_flags is None and not self.has_pending_io:
                return b""
            if time.monotonic() > lookup.started + SPIN_SECONDS:
                break
            os.sched_yield()
        return lookup.tier_flags

    def request_gauges(self) -> None:
        """`take_gauges` has the reply later."""
        self._ask(protocol.GaugesRequest(after_others=True), _DueReply(dict[str, int], self._gauges.append))

    def take_gauges(self) -> list[dict[str, int]]:
        gauges = self._gauges.copy()
        self._gauges.clear()
        return gauges

    def watch(self, groups: list[list[bytes]], keys: list[bytes]) -> None:
        """Send a `protocol.WatchRequest`. The reply is added to `reports` later."""
        self._ask(protocol.WatchRequest(groups, keys), _DueReply(ResidencyReport, self.reports.append))

    def poll(self) -> None:
        """Send and receive what can be without waiting. Call it at every step of the engine."""
        if self._sock is not None and not (self._due_replies or self._outbox):
            return
        try:
            if self._sock is None and time.monotonic() > self._last_connect + RETRY_SECONDS:
                self._connect()
            while self._sock is not None:
                self._write(self._sock)
                if not self._read(self._sock):
                    break
        except (OSError, msgspec.DecodeError, StoreDown, ConfigError):
            # The ranks connect to the same store, and log why it can't be used.
            self.close()

    def close(self) -> None:
        if self._sock is not None:
            self._sock.close()
            self._sock = None
        for due in self._due_replies:
            if due.reply_type is bytes:
                due.deliver(b"")
        self._due_replies.clear()
        self._inbox = bytearray()
        self._outbox = bytearray()

    @property
    def _is_overdue(self) -> bool:
        return bool(self._due_replies) and time.monotonic() - self._last_heard > SILENCE_SECONDS

    def _replace_dead_connection(self) -> None:
        """An idle engine doesn't notice that its store has been restarted, and its next lookup would be lost."""
        if self._sock is None or self._due_replies:
            return
        if store_has_hung_up(self._sock):
            self.close()
            self.poll()

    def _connect(self) -> None:
        self._last_connect = self._last_heard = time.monotonic()
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._sock.connect(os.fspath(self._path))
        # A plain read drops the arena's descriptor that comes with the welcome.
        self._due_replies.append(_DueReply(protocol.Welcome, self._accept_welcome))
        if self._introduction:
            self._outbox += protocol.frame(self._introduction)

    def _accept_welcome(self, welcome: protocol.Welcome) -> None:
        check_welcome(welcome)
        if welcome.full:
            raise StoreDown("it has too many clients")
        self.lower_tiers = welcome.lower_tiers

    def _enqueue(self, request: protocol.AnyRequest) -> bool:
        """Return False if the request was dropped."""
        if not self.is_up:
            self.poll()
        if not self.is_up or len(self._outbox) > MAX_BACKLOG:
            return False
        self._outbox += protocol.frame(request)
        return True

    def _ask(self, request: protocol.AnyRequest, reply: _DueReply) -> bool:
        """Send a request now. Return False if it was dropped."""
        if not self._enqueue(request):
            return False
        if not self._due_replies:
            self._last_heard = time.monotonic()
        self._due_replies.append(reply)
        self.poll()
        # A long prompt's keys are more than the socket takes, and the next chance may be a slow step away.
        while self._outbox and time.monotonic() < self._last_heard + SPIN_SECONDS:
            os.sched_yield()
            self.poll()
        return True

    def _write(self, sock: socket.socket) -> None:
        if not self._outbox:
            return
        with suppress(BlockingIOError):
            num_sent = sock.send(self._outbox, socket.MSG_NOSIGNAL)
            del self._outbox[:num_sent]
            # Only a store that reads makes room in a socket that was full.
            if self._socket_was_full:
                self._last_heard = time.monotonic()
        self._socket_was_full = bool(self._outbox)

    def _read(self, sock: socket.socket) -> bool:
        """Deliver the replies that have come. Return whether there were any bytes to read."""
        if not self._due_replies:
            return False
        try:
            data = sock.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            raise StoreDown("it closed the connection")
        self._last_heard = time.monotonic()
        self._inbox += data
        while (body := protocol.next_frame(self._inbox)) is not None:
            if not self._due_replies:
                raise StoreDown("it sent a reply to no request")
            due = self._due_replies[0]
            due.deliver(msgspec.msgpack.decode(body, type=due.reply_type))
            self._due_replies.popleft()
        return True
