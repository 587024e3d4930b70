"""The store's event loop. One thread, and no call that waits for any one client."""

import os
import selectors
import socket
import time
from itertools import count

import msgspec

from kvlift.store import protocol
from kvlift.store.index import Hold, Index
from kvlift.store.protocol import (
    Changes,
    Commit,
    Discard,
    Expect,
    Lease,
    Probe,
    Promise,
    Release,
    Report,
    Request,
    Reserve,
    Touch,
)

# A job that takes a lease is back within moments, with the link waiting. Polling saves waking up for it.
ALERT_SECONDS = 0.001

_decode = msgspec.msgpack.Decoder(Request).decode


class _Violation(Exception):
    """A client broke the protocol, which costs it the connection."""


class _Client:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.inbox = bytearray()
        self.outbox = memoryview(b"")
        self.holds: dict[int, Hold] = {}


class Server:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Anonymous, so the memory goes back to the system with its last user, however that one ends.
        self._memory = os.memfd_create("kvlift-arena")
        os.ftruncate(self._memory, capacity)
        self._index = Index(capacity, time.monotonic, self._note_eviction)
        self._evicted: dict[_Client, list[bytes]] = {}
        self._lease_ids = count()
        self._alert_until = 0.0
        self._selector = selectors.DefaultSelector()

    def serve(self, listener: socket.socket, owner: socket.socket, outlive_owner: bool = False) -> None:
        """Answer `owner`, and whoever connects to `listener`, until `owner` disconnects or else the last of them."""
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._admit(owner)
        while len(self._selector.get_map()) > 1 if outlive_owner else owner.fileno() >= 0:
            if not (events := self._selector.select(0 if time.monotonic() < self._alert_until else None)):
                os.sched_yield()
            # Commits first: by now their clients may have told others to look.
            for ready, _ in sorted(events, key=lambda event: not (event[0].data and event[0].data.holds)):
                if ready.data is None:
                    self._accept(listener)
                else:
                    self._attend(ready.data)

    def _accept(self, listener: socket.socket) -> None:
        try:
            self._admit(listener.accept()[0])
        except OSError:
            # Out of descriptors, most likely. The newcomer stays in the queue, so don't spin on it.
            time.sleep(ALERT_SECONDS)

    def _admit(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        try:
            if len(self._selector.get_map()) > protocol.MAX_CLIENTS:
                raise _Violation
            welcome = protocol.frame(protocol.Welcome(protocol.VERSION, self._capacity))
            socket.send_fds(sock, [welcome], [self._memory])
        except (OSError, _Violation):
            sock.close()
        else:
            self._selector.register(sock, selectors.EVENT_READ, _Client(sock))

    def _attend(self, client: _Client) -> None:
        # A client that owes us a read is not listened to, so its backlog is one answer at most.
        try:
            if client.outbox:
                self._flush(client)
            elif data := client.sock.recv(1 << 16):
                client.inbox += data
            else:
                raise ConnectionResetError
            while not client.outbox and (body := protocol.next_frame(client.inbox)) is not None:
                if (answer := self._answer(client, _decode(body))) is not None:
                    client.outbox = memoryview(protocol.frame(answer))
                    self._flush(client)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError, _Violation):
            self._drop(client)
        else:
            self._selector.modify(client.sock, selectors.EVENT_WRITE if client.outbox else selectors.EVENT_READ, client)

    def _answer(self, client: _Client, request: Request) -> object:
        index = self._index
        if isinstance(request, Expect | Lease):
            self._alert_until = time.monotonic() + ALERT_SECONDS
        match request:
            case Probe(keys):
                return index.probe(keys)
            case Lease(keys, None) if len(client.holds) < protocol.MAX_LEASES:
                lease = next(self._lease_ids)
                return protocol.Leased(lease, index.lease(client.holds.setdefault(lease, Hold()), keys))
            case Lease(keys, int(lease)) if lease in client.holds:
                return protocol.Leased(lease, index.lease(client.holds[lease], keys))
            case Reserve(lease, keys, sizes, kv_bytes) if lease in client.holds and len(keys) == len(sizes):
                places = index.reserve(client.holds[lease], keys, sizes, kv_bytes)
                return protocol.Reserved(places, busy=index.leases > 1)
            case Report():
                return index.report()
            case Changes(evictions):
                evicted = self._evicted.pop(client, None)
                if evictions:
                    self._evicted[client] = []
                return protocol.Changed(index.report(), evicted)
            case Touch(keys):
                index.touch(keys)
            case Promise(keys):
                index.promise(keys)
            case Release(lease) if lease in client.holds:
                index.release(client.holds.pop(lease), commit=False)
            case Commit(lease) if lease in client.holds:
                index.release(client.holds.pop(lease), commit=True)
            case Discard(key):
                index.discard(key)
            case Expect(room):
                index.make_room(room)
            case _:
                raise _Violation
        return None

    def _note_eviction(self, key: bytes) -> None:
        for client, keys in [*self._evicted.items()]:
            keys.append(key)
            if len(keys) > protocol.MAX_KEYS:
                del self._evicted[client]

    def _flush(self, client: _Client) -> None:
        try:
            client.outbox = client.outbox[client.sock.send(client.outbox) :]
        except BlockingIOError:
            return

    def _drop(self, client: _Client) -> None:
        for hold in client.holds.values():
            self._index.release(hold, commit=False)
        self._evicted.pop(client, None)
        self._selector.unregister(client.sock)
        client.sock.close()
