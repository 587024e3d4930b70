"""The store's event loop. One thread, and no call that waits for any one client."""

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from kvlift import protocol
from kvlift.host.mapping import map_shared
from kvlift.store.config import StoreConfig
from kvlift.store.connection import ClientConnection
from kvlift.store.entries import StoreLease
from kvlift.store.handler import DeferredReply, ProtocolViolation, RequestHandler
from kvlift.store.listener import StoreListener
from kvlift.store.nodes import NumaAllocator
from kvlift.store.tiering import TICK_SECONDS, TieringManager
from kvlift.tiers.tier import LocalTier

WATCH_SECONDS = 1.0
"""The store checks this often that its socket's file is still there."""
QUARANTINE_SECONDS = 2.0
"""A killed client's socket can close before its GPU has stopped writing, so its reservations stay this much longer."""
ACCEPT_RETRY_SECONDS = 0.001

_decode = msgspec.msgpack.Decoder(protocol.AnyRequest).decode


class StoreServer:
    """It owns the arena and the clients' sockets, and passes each request to a `RequestHandler`."""

    def __init__(self, config: StoreConfig, tiers: Sequence[LocalTier]) -> None:
        self._capacity = config.capacity
        # Anonymous, so the memory goes back to the system with its last user, however that one ends.
        self._arena_fd = os.memfd_create("kvlift-arena")
        os.ftruncate(self._arena_fd, self._capacity)
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake = partial(os.eventfd_write, self._wake_fd, 1)
        arena = map_shared(self._arena_fd, self._capacity)
        numa_allocator = NumaAllocator.split(config.nodes, arena)
        self._trace = config.open_trace()
        self._tiering = TieringManager(
            arena,
            local_tiers=tiers,
            shared_tiers=config.open_shared_tiers(self._arena_fd, arena),
            write_policies=config.write_policies,
            max_age=config.max_age,
            eviction=config.eviction,
            trace=self._trace,
            wake=self._wake,
            numa_allocator=numa_allocator,
            tenant_share=config.tenant_share,
        )
        self._handler = RequestHandler(self._tiering, numa_allocator)
        self._clients: set[ClientConnection] = set()
        self._quarantine: deque[tuple[float, StoreLease]] = deque()
        """The leases of clients that have gone, each with the time at which it is released."""
        self._is_stopping = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._wake_fd, selectors.EVENT_READ)

    @property
    def problems(self) -> list[str]:
        """A sentence for each tier that can't be used. Ask before `serve`, or on its thread."""
        return self._tiering.problems

    def serve(self, listener: StoreListener, owner: socket.socket | None = None, outlive_owner: bool = False) -> bool:
        """Answer requests until `stop` is called, then flush the lower tiers and return whether that worked.

        A store with an `owner` also ends when that client leaves, or with `outlive_owner` when its last client does.
        """
        self._selector.register(listener.sock, selectors.EVENT_READ)
        if owner:
            self._admit(owner)
        watched_at = time.monotonic()
        try:
            while self._is_wanted(owner, outlive_owner):
                self._turn()
                if time.monotonic() < watched_at + WATCH_SECONDS:
                    continue
                watched_at = time.monotonic()
                self._restore_listener(listener)
                if outlive_owner and listener.is_displaced:
                    # One of its engine's ranks has started another store, and the rest must follow.
                    self._is_stopping = True
        finally:
            self._selector.unregister(listener.sock)
            listener.close()
        return self._shut_down()

    def stop(self) -> None:
        """Make `serve` return. A signal's handler or another thread may call this."""
        self._is_stopping = True
        self._wake()

    def _is_wanted(self, owner: socket.socket | None, outlive_owner: bool) -> bool:
        if self._is_stopping:
            return False
        if not owner:
            return True
        if outlive_owner:
            return bool(self._clients)
        return owner.fileno() >= 0

    def _shut_down(self) -> bool:
        for client in self._clients:
            # Their leases stay, since their copies may go on.
            if client.sock in self._selector.get_map():
                self._selector.unregister(client.sock)
            client.sock.close()
        self._clients.clear()
        self._handler.hints.invalidator.scrub_if_due(at_once=True)
        ticket = self._tiering.flush(leaving=True)
        if self._trace:
            self._trace.close()
        self._wake()
        while (succeeded := self._tiering.flushes.succeeded(ticket)) is None:
            self._turn()
        return succeeded

    def _turn(self) -> None:
        """Wait for events, serve each client that is ready, and then do the store's background work."""
        due_replies = self._handler.due_replies
        due_replies += self._handler.next_turn_replies
        self._handler.next_turn_replies.clear()
        events = self._selector.select(self._sleep_seconds())
        if not events and not due_replies:
            os.sched_yield()
        while self._quarantine and self._quarantine[0][0] < time.monotonic():
            _, lease = self._quarantine.popleft()
            self._tiering.index.release(lease, commit=False)
        # Commits first: by now their clients may have told others to look.
        events.sort(key=_holds_no_lease)
        for ready, _ in events:
            if ready.data:
                self._serve_client(ready.data)
            elif isinstance(ready.fileobj, socket.socket):
                self._accept(ready.fileobj)
            else:
                with suppress(BlockingIOError):
                    os.eventfd_read(self._wake_fd)
        self._tiering.index.zeroer.zero_some()
        if self._tiering.tick_seconds:
            self._tiering.poll()
        self._handler.hints.poll()
        while due_replies:
            self._send_deferred(due_replies.pop(0))

    def _sleep_seconds(self) -> float:
        has_work = self._handler.due_replies or self._tiering.index.zeroer.num_due_blocks
        if has_work or time.monotonic() < self._handler.spin_until:
            return 0
        if self._tiering.tick_seconds:
            return self._tiering.tick_seconds
        return TICK_SECONDS if self._quarantine else WATCH_SECONDS

    def _restore_listener(self, listener: StoreListener) -> None:
        former_sock = listener.restore()
        if former_sock:
            self._selector.unregister(former_sock)
            former_sock.close()
            self._selector.register(listener.sock, selectors.EVENT_READ)

    def _accept(self, listening_sock: socket.socket) -> None:
        try:
            sock, _ = listening_sock.accept()
            self._admit(sock)
        except OSError:
            # Out of descriptors, most likely. The newcomer stays in the queue, so don't spin on it.
            time.sleep(ACCEPT_RETRY_SECONDS)

    def _admit(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        num_operators = sum(client.operator_only for client in self._clients)
        is_full = len(self._clients) - num_operators >= protocol.MAX_CLIENTS
        if is_full and num_operators >= protocol.MAX_OPERATORS:
            sock.close()
            return
        welcome = protocol.Welcome(
            protocol.VERSION,
            capacity=self._capacity,
            lower_tiers=list(self._tiering.writers),
            problems=self._tiering.problems,
            key_problems=[tier.problem for tier in self._tiering.local_tiers if tier.is_locked and tier.problem],
            full=is_full,
        )
        try:
            socket.send_fds(sock, [protocol.frame(welcome)], [self._arena_fd])
        except OSError:
            sock.close()
            return
        client = ClientConnection(sock, operator_only=is_full)
        self._clients.add(client)
        self._selector.register(sock, selectors.EVENT_READ, client)

    def _serve_client(self, client: ClientConnection) -> None:
        if client.is_hung_up:
            if client.has_closed():
                self._drop(client)
            return
        try:
            client.begin_turn()
            while (body := client.next_request()) is not None:
                reply = self._handler.handle(client, _decode(body))
                if reply is not None:
                    client.send(reply)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError, ProtocolViolation):
            self._hang_up(client)
            return
        self._watch(client)

    def _watch(self, client: ClientConnection) -> None:
        """Have the selector wake the store for the client's next turn."""
        is_registered = client.sock in self._selector.get_map()
        if client.awaits_replies and not client.outbox:
            if is_registered:
                self._selector.unregister(client.sock)
            return
        # A socket is writable at once, so a client whose inbox holds more requests gets its next turn too.
        has_work = client.outbox or not client.requests_left
        events = selectors.EVENT_WRITE if has_work else selectors.EVENT_READ
        if is_registered:
            self._selector.modify(client.sock, events, client)
        else:
            self._selector.register(client.sock, events, client)

    def _send_deferred(self, deferred: DeferredReply) -> None:
        client = deferred.client
        if client not in self._clients or client.is_hung_up:
            return
        deferred.queued.value = deferred.make_reply()
        client.dequeue_replies()
        self._watch(client)

    def _hang_up(self, client: ClientConnection) -> None:
        client.hang_up()
        if not client.leases or client.has_closed():
            self._drop(client)
        else:
            self._selector.modify(client.sock, selectors.EVENT_READ, client)

    def _drop(self, client: ClientConnection) -> None:
        for lease in client.leases.values():
            if lease.reserved:
                self._quarantine.append((time.monotonic() + QUARANTINE_SECONDS, lease))
            else:
                self._tiering.index.release(lease, commit=False)
        self._clients.remove(client)
        self._handler.forget(client)
        self._selector.unregister(client.sock)
        client.sock.close()


def _holds_no_lease(event: tuple[selectors.SelectorKey, int]) -> bool:
    client = event[0].data
    return not client or not client.leases
