"""The store's side of one client's connection. No call here waits."""

import socket
import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from kvlift import protocol
from kvlift.store.entries import StoreLease

REQUESTS_PER_TURN = 16
"""One read can hold thousands of requests, and the other clients wait meanwhile."""
MAX_QUEUED_REPLIES = 64
"""So many of a client's lookups can wait for a shared tier at once."""
_READ_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("3i")


@dataclass(eq=False)
class QueuedReply:
    """A reply that isn't known yet, or that waits behind such a one."""

    value: object = None
    """None until it is known."""


class ClientConnection:
    def __init__(self, sock: socket.socket, operator_only: bool) -> None:
        self.sock = sock
        self.operator_only = operator_only
        """It came when the store had all its clients, so it may only look at the store and clear it."""
        self.inbox = bytearray()
        self.outbox = memoryview(b"")
        self.requests_left = REQUESTS_PER_TURN
        """Of its turn. At 0 its inbox may hold more, and its socket is not read."""
        self.leases: dict[int, StoreLease] = {}
        self.node: int | None = None
        """The NUMA node on which its saves are best placed."""
        self.queued_replies: deque[QueuedReply] = deque()
        self.is_hung_up = False
        """The store has hung up on it. Its copies may go on, so its leases stay until it closes its own end."""

    @property
    def awaits_replies(self) -> bool:
        """Whether so many of its replies are queued that its socket is not read."""
        return len(self.queued_replies) >= MAX_QUEUED_REPLIES

    def peer_pid(self) -> int:
        """0 if the store can't see the client's process."""
        credentials = self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, _uid, _gid = _CREDENTIALS.unpack(credentials)
        return int(pid)

    def may_lease(self, is_new_lease: bool) -> bool:
        if is_new_lease and len(self.leases) >= protocol.MAX_LEASES:
            return False
        return sum(len(lease.keys) for lease in self.leases.values()) <= protocol.MAX_LEASED_KEYS

    def begin_turn(self) -> None:
        """Send or receive. Nothing is received until the client has read the replies that were sent."""
        if self.outbox:
            self._flush()
        elif self.requests_left:
            data = self.sock.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            self.inbox += data
        self.requests_left = REQUESTS_PER_TURN

    def next_request(self) -> bytearray | None:
        """The body of the next frame, or None if the turn is over."""
        if not self.requests_left or self.outbox or self.awaits_replies:
            return None
        body = protocol.next_frame(self.inbox)
        if body is not None:
            self.requests_left -= 1
        return body

    def send(self, reply: object) -> None:
        if self.queued_replies:
            self.queued_replies.append(QueuedReply(reply))
            return
        self.outbox = memoryview(protocol.frame(reply))
        self._flush()

    def dequeue_replies(self) -> None:
        """Move the leading replies that are known to the outbox."""
        frames = [bytes(self.outbox)]
        while self.queued_replies and self.queued_replies[0].value is not None:
            frames.append(protocol.frame(self.queued_replies.popleft().value))
        self.outbox = memoryview(b"".join(frames))

    def hang_up(self) -> None:
        self.is_hung_up = True
        self.inbox = bytearray()
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def has_closed(self) -> bool:
        """Whether a client that was hung up on has closed its end. Whatever else it sends is thrown away."""
        try:
            return not self.sock.recv(_READ_BYTES)
        except OSError as error:
            return isinstance(error, ConnectionError)

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            num_sent = self.sock.send(self.outbox)
            self.outbox = self.outbox[num_sent:]
