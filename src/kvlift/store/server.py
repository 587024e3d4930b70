"""The store's event loop. One thread, and no call that waits for any one client."""

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

import msgspec

from kvlift import protocol
from kvlift.core.keys import MAX_KEYS
from kvlift.core.places import PAGE, PLACE
from kvlift.core.status import StoreChanges
from kvlift.host.mapping import map_shared
from kvlift.store.config import StoreConfig
from kvlift.store.holds import Hold
from kvlift.store.listener import Listener
from kvlift.store.nodes import SplitArena
from kvlift.store.observatory import Observatory
from kvlift.store.peer import Peer
from kvlift.store.reports import report, survey
from kvlift.store.tiering import TICK_SECONDS, TieringManager
from kvlift.tiers.tier import LocalTier

# A job that takes a lease is back within moments, with the link waiting. Polling saves waking up for it.
ALERT_SECONDS = 0.001
WATCH_SECONDS = 1.0
QUARANTINE_SECONDS = 2.0
"""A killed client's socket can close before its GPU has stopped writing, so its reservations stay this much longer."""

_decode = msgspec.msgpack.Decoder(protocol.AnyRequest).decode


class _Violation(Exception):
    """A client broke the protocol, which costs it the connection."""


class Server:
    def __init__(self, blueprint: StoreConfig, tiers: Sequence[LocalTier]) -> None:
        self._capacity = blueprint.capacity
        # Anonymous, so the memory goes back to the system with its last user, however that one ends.
        self._memory = os.memfd_create("kvlift-arena")
        os.ftruncate(self._memory, self._capacity)
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake = partial(os.eventfd_write, self._bell, 1)
        arena = map_shared(self._memory, self._capacity)
        self._split = SplitArena.over(blueprint.nodes, arena)
        self._recording = blueprint.open_recording()
        cluster = blueprint.join_cluster(self._memory, arena)
        self._levels = TieringManager(
            arena,
            tiers,
            cluster,
            blueprint.write_policies,
            blueprint.max_age,
            blueprint.eviction,
            self._recording,
            self._wake,
            self._note_eviction,
            self._split,
        )
        self._observatory = Observatory(self._levels, self._split)
        self._clients: set[Peer] = set()
        self._evicted: dict[Peer, list[bytes]] = {}
        self._resuming: list[tuple[Peer, Callable[[], object]]] = []
        self._next_turn: list[tuple[Peer, Callable[[], object]]] = []
        self._quarantine: deque[tuple[float, Hold]] = deque()
        self._lease_ids = count()
        self._alert_until = 0.0
        self._stopping = False
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)

    def serve(self, listener: Listener, owner: socket.socket | None = None, outlive_owner: bool = False) -> bool:
        """Answer until `stop`, or until an `owner` disconnects, or else the last client. Returns whether it flushed."""
        self._selector.register(listener.sock, selectors.EVENT_READ)
        if owner:
            self._admit(owner)
        watched = time.monotonic()
        try:
            while not self._stopping and (not owner or (self._clients if outlive_owner else owner.fileno() >= 0)):
                self._turn()
                if time.monotonic() >= watched + WATCH_SECONDS:
                    watched = time.monotonic()
                    self._keep_listening(listener)
                    # One of its engine's ranks has started another, and the rest must follow.
                    self._stopping |= outlive_owner and listener.displaced
        finally:
            self._selector.unregister(listener.sock)
            listener.close()
        for client in self._clients:
            # Their leases stay, since their copies may go on.
            if not client.parked:
                self._selector.unregister(client.sock)
            client.sock.close()
        self._clients.clear()
        ticket = self._levels.flush(leaving=True)
        if self._recording:
            self._recording.close()
        self._wake()
        while (flushed := self._levels.flushes.worked(ticket)) is None:
            self._turn()
        return flushed

    def stop(self) -> None:
        """For a signal's handler, or another thread."""
        self._stopping = True
        self._wake()

    def _turn(self) -> None:
        self._resuming += self._next_turn
        self._next_turn.clear()
        sweeper = self._levels.index.sweeper
        alert = self._resuming or sweeper.due_blocks or time.monotonic() < self._alert_until
        tick = self._levels.tick or (TICK_SECONDS if self._quarantine else WATCH_SECONDS)
        if not ((events := self._selector.select(0 if alert else tick)) or self._resuming):
            os.sched_yield()
        while self._quarantine and self._quarantine[0][0] < time.monotonic():
            self._levels.index.release(self._quarantine.popleft()[1], commit=False)
        # Commits first: by now their clients may have told others to look.
        for ready, _ in sorted(events, key=lambda event: not (event[0].data and event[0].data.holds)):
            if ready.data:
                self._attend(ready.data)
            elif isinstance(ready.fileobj, socket.socket):
                self._accept(ready.fileobj)
            else:
                with suppress(BlockingIOError):
                    os.eventfd_read(self._bell)
        sweeper.take_turn()
        if self._levels.tick:
            self._levels.pump()
        while self._resuming:
            self._resume(*self._resuming.pop())

    def _keep_listening(self, listener: Listener) -> None:
        if former := listener.keep():
            self._selector.unregister(former)
            former.close()
            self._selector.register(listener.sock, selectors.EVENT_READ)

    def _accept(self, listener: socket.socket) -> None:
        try:
            self._admit(listener.accept()[0])
        except OSError:
            # Out of descriptors, most likely. The newcomer stays in the queue, so don't spin on it.
            time.sleep(ALERT_SECONDS)

    def _admit(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        try:
            operators = sum(client.operator_only for client in self._clients)
            full = len(self._clients) - operators >= protocol.MAX_CLIENTS
            if full and operators >= protocol.MAX_OPERATORS:
                raise _Violation
            welcome = protocol.Welcome(
                protocol.VERSION,
                self._capacity,
                [*self._levels.cascades],
                self._levels.problems,
                full=full,
            )
            socket.send_fds(sock, [protocol.frame(welcome)], [self._memory])
        except (OSError, _Violation):
            sock.close()
        else:
            self._clients.add(client := Peer(sock, operator_only=full))
            self._selector.register(sock, selectors.EVENT_READ, client)

    def _attend(self, client: Peer) -> None:
        if client.dismissed:
            if client.has_closed():
                self._drop(client)
            return
        try:
            client.begin_turn()
            while (body := client.next_request()) is not None:
                if (answer := self._answer(client, _decode(body))) is not None:
                    client.send(answer)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError, _Violation):
            self._dismiss(client)
            return
        if client.parked:
            self._selector.unregister(client.sock)
        else:
            goes_on = client.outbox or not client.turn
            self._selector.modify(client.sock, selectors.EVENT_WRITE if goes_on else selectors.EVENT_READ, client)

    def _resume(self, client: Peer, answer: Callable[[], object]) -> None:
        if client in self._clients:
            client.parked, client.outbox = False, memoryview(protocol.frame(answer()))
            self._selector.register(client.sock, selectors.EVENT_WRITE, client)

    def _answer(self, client: Peer, request: protocol.AnyRequest) -> object:
        levels, index, holds = self._levels, self._levels.index, client.holds
        if client.operator_only and not isinstance(request, protocol.OperatorRequest):
            raise _Violation
        if isinstance(request, protocol.PrepareRequest | protocol.LeaseRequest):
            self._alert_until = time.monotonic() + ALERT_SECONDS
        if self._split:
            self._split.home = client.node
        match request:
            case protocol.LookupRequest(keys):
                probe = partial(levels.probe, keys)
                client.parked = levels.look_further(keys, partial(self._resuming.append, (client, probe)))
                return None if client.parked else probe()
            case protocol.LeaseRequest() | protocol.FetchRequest():
                return self._lease(client, request)
            case protocol.ReserveRequest(lease, keys, sizes, kv_bytes) if lease in holds and len(keys) == len(sizes):
                levels.expect(sum(sizes) // PAGE + len(sizes))
                places = index.reserve(holds[lease], keys, sizes, kv_bytes)
                return protocol.ReserveReply(places, index.leases > 1 or index.pins > 0, levels.spills)
            case protocol.ReleaseRequest(lease, loaded) if lease in holds:
                levels.end_load(holds.pop(lease), loaded)
            case protocol.CommitRequest(lease, patient, goes_on) if lease in holds:
                levels.commit(holds[lease] if goes_on else holds.pop(lease), patient, goes_on)
            case protocol.PrepareRequest(room):
                levels.expect(room // PAGE)
                index.make_room(room)
            case protocol.TouchRequest(keys, ends):
                levels.touch(keys, ends)
            case protocol.PromiseRequest(keys, context):
                levels.promise(keys, context)
            case protocol.DiscardRequest(key):
                levels.discard(key)
            case protocol.GaugesRequest():
                return report(levels)
            case protocol.ChangesRequest(evictions):
                # An idle engine asks no more, so first hear the releases that its workers sent since this turn began.
                client.parked = True
                self._next_turn.append((client, partial(self._changes, client, evictions)))
            case protocol.ModelNameRequest():
                self._observatory.name(client.sock, holds, request)
            case protocol.AdoptRequest(offers):
                return levels.adopt(offers)
            case protocol.IntroduceRequest():
                client.node = request.node
                self._observatory.introduce(client.sock, holds, request)
            case protocol.CountersRequest(news):
                self._observatory.account(client.sock, news)
            case protocol.ActivityRequest():
                return self._observatory.observe()
            case protocol.FlushRequest(leaving):
                return levels.flush(leaving)
            case protocol.FlushStatusRequest(ticket):
                return [] if (worked := levels.flushes.worked(ticket)) is None else [worked]
            case protocol.ClearRequest(model, aliases):
                return levels.clear(None if model is None else [model, *aliases])
            case protocol.ContentsRequest():
                return survey(levels)
            case _:
                raise _Violation
        return None

    def _lease(self, client: Peer, request: protocol.LeaseRequest | protocol.FetchRequest) -> protocol.LeaseReply:
        lease_id = request.extends
        if not client.may_lease(anew=lease_id is None):
            return protocol.LeaseReply(None)
        if lease_id is None:
            lease_id = next(self._lease_ids)
            client.holds[lease_id] = Hold()
        elif lease_id not in client.holds:
            raise _Violation
        keys = request.keys
        gone = False
        if isinstance(request, protocol.FetchRequest):
            places, gone = self._levels.fetch(client.holds[lease_id], keys, request.context)
            keys = keys[: len(places) // PLACE.size]
        else:
            places = self._levels.index.lease(client.holds[lease_id], keys)
        prefetched = self._levels.prefetched_among(keys)
        client.holds[lease_id].prefetched_keys += [keys[index] for index in prefetched]
        return protocol.LeaseReply(lease_id, places, prefetched, gone)

    def _changes(self, client: Peer, evictions: bool) -> StoreChanges:
        evicted = self._evicted.pop(client, None)
        if evictions:
            self._evicted[client] = []
        return StoreChanges(report(self._levels), evicted)

    def _note_eviction(self, key: bytes) -> None:
        for client, keys in [*self._evicted.items()]:
            keys.append(key)
            if len(keys) > MAX_KEYS:
                del self._evicted[client]

    def _dismiss(self, client: Peer) -> None:
        client.hang_up()
        if not client.holds or client.has_closed():
            self._drop(client)
        else:
            self._selector.modify(client.sock, selectors.EVENT_READ, client)

    def _drop(self, client: Peer) -> None:
        for hold in client.holds.values():
            if hold.reserved:
                self._quarantine.append((time.monotonic() + QUARANTINE_SECONDS, hold))
            else:
                self._levels.index.release(hold, commit=False)
        self._clients.remove(client)
        self._observatory.leave(client.sock)
        self._evicted.pop(client, None)
        self._selector.unregister(client.sock)
        client.sock.close()
