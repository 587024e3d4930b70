"""The store's side of one client's connection. No call here waits."""

import socket
from contextlib import suppress

from kvlift import protocol
from kvlift.store.holds import Hold

# One read can hold thousands, and the other clients wait meanwhile.
REQUESTS_A_TURN = 16
_READ_BYTES = 1 << 16


class Peer:
    def __init__(self, sock: socket.socket, operator_only: bool) -> None:
        self.sock = sock
        self.operator_only = operator_only
        """It came when the store had all its clients, so it may only look at the store and clear it."""
        self.inbox = bytearray()
        self.outbox = memoryview(b"")
        self.turn = REQUESTS_A_TURN
        """The requests left of its turn. At 0 its inbox may hold more, and it is not listened to."""
        self.holds: dict[int, Hold] = {}
        self.node: int | None = None
        self.parked = False
        """Its answer has been put off, and it is not listened to meanwhile."""
        self.dismissed = False
        """It has been hung up on. Its copies may go on, so its leases stay until it closes its own end."""

    def may_lease(self, anew: bool) -> bool:
        if anew and len(self.holds) >= protocol.MAX_LEASES:
            return False
        return sum(len(hold.keys) for hold in self.holds.values()) <= protocol.MAX_LEASED_KEYS

    def begin_turn(self) -> None:
        """A client that owes us a read is not listened to, so its backlog is one answer at most."""
        if self.outbox:
            self._flush()
        elif self.turn:
            if not (data := self.sock.recv(_READ_BYTES)):
                raise ConnectionResetError
            self.inbox += data
        self.turn = REQUESTS_A_TURN

    def next_request(self) -> bytearray | None:
        if not self.turn or self.outbox or self.parked or (body := protocol.next_frame(self.inbox)) is None:
            return None
        self.turn -= 1
        return body

    def send(self, answer: object) -> None:
        self.outbox = memoryview(protocol.frame(answer))
        self._flush()

    def hang_up(self) -> None:
        self.dismissed, self.inbox = True, bytearray()
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def has_closed(self) -> bool:
        """For one that is dismissed. Whatever else it sends is thrown away."""
        try:
            return not self.sock.recv(_READ_BYTES)
        except OSError as error:
            return isinstance(error, ConnectionError)

    def _flush(self) -> None:
        with suppress(BlockingIOError):
            self.outbox = self.outbox[self.sock.send(self.outbox) :]
