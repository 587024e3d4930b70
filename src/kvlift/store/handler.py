"""What the store does for each request of the protocol. `kvlift.protocol` says what each one means."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from kvlift import protocol
from kvlift.core.places import PAGE, PLACE
from kvlift.store.client_registry import ClientRegistry
from kvlift.store.connection import ClientConnection, QueuedReply
from kvlift.store.entries import StoreLease
from kvlift.store.exclusive import ExclusiveCaching
from kvlift.store.hints import HintManager
from kvlift.store.nodes import NumaAllocator
from kvlift.store.reports import store_contents, store_gauges
from kvlift.store.tiering import TieringManager

SPIN_SECONDS = 0.001
"""After a promise or a lease, a job is back within moments, with its GPU waiting. Polling saves waking up for it."""


class ProtocolViolation(Exception):
    """A client broke the protocol, which costs it the connection."""


class DeferredReply(NamedTuple):
    client: ClientConnection
    queued: QueuedReply
    make_reply: Callable[[], object]


class RequestHandler:
    def __init__(self, tiering: TieringManager, numa_allocator: NumaAllocator | None) -> None:
        self.spin_until = 0.0
        """Until then another request is expected at any moment, so the server should not sleep."""
        self.due_replies: list[DeferredReply] = []
        """The server sends these at the end of its turn."""
        self.next_turn_replies: list[DeferredReply] = []
        """These become due when the server's next turn begins."""
        self.hints = HintManager(tiering)
        self._tiering = tiering
        self._numa_allocator = numa_allocator
        self._registry = ClientRegistry(tiering, numa_allocator)
        self._exclusive = ExclusiveCaching(tiering, self._registry.shares_keys)
        self._lease_ids = count()

    def handle(self, client: ClientConnection, request: protocol.AnyRequest) -> object:
        """Return the reply. None if the request has none, or if it is deferred and has its place in the queue."""
        tiering = self._tiering
        leases = client.leases
        if client.operator_only and not isinstance(request, protocol.OperatorRequest):
            raise ProtocolViolation
        if isinstance(request, protocol.PrepareRequest | protocol.LeaseRequest):
            self.spin_until = time.monotonic() + SPIN_SECONDS
        if self._numa_allocator:
            self._numa_allocator.client_node = client.node
        if isinstance(request, protocol.LookupRequest | protocol.LeaseRequest | protocol.FetchRequest):
            self.hints.on_use(request.keys, request.context)
        match request:
            case protocol.LookupRequest():
                return self._lookup(client, request)
            case protocol.LeaseRequest() | protocol.FetchRequest():
                return self._lease(client, request)
            case protocol.ReserveRequest(lease_id) if lease_id in leases:
                return self._reserve(leases[lease_id], request)
            case protocol.ReleaseRequest(lease_id, loaded, num_used) if lease_id in leases:
                lease = leases.pop(lease_id)
                if num_used is not None:
                    lease.forget_keys_from(num_used)
                tiering.release(lease, loaded)
            case protocol.CommitRequest(lease_id, patient, goes_on) if lease_id in leases:
                lease = leases[lease_id]
                if not goes_on:
                    del leases[lease_id]
                tiering.commit(lease, patient, goes_on)
            case protocol.PrepareRequest(num_bytes):
                tiering.write_ahead_of_eviction(num_bytes // PAGE)
                tiering.index.make_room(num_bytes)
            case protocol.TouchRequest(keys, finished):
                tiering.touch(keys, finished)
                self.hints.on_touch(request)
                self._exclusive.on_touch(request)
            case protocol.DeviceChunksRequest():
                self._exclusive.apply(client, request)
            case protocol.HintRequest():
                num_retained = self.hints.apply(request)
                return num_retained if request.wants_reply else None
            case protocol.PromiseRequest(keys, context, is_renewal):
                tiering.promise(keys, context, is_renewal)
                self.spin_until = time.monotonic() + SPIN_SECONDS
            case protocol.DiscardRequest(key):
                tiering.eraser.discard(key)
            case protocol.GaugesRequest(after_others):
                if not after_others:
                    return store_gauges(tiering, self.hints)
                self._reply_next_turn(client, partial(self._gauges_for_engine, client))
            case protocol.WatchRequest(groups, keys):
                self._reply_next_turn(client, partial(tiering.residency.report, client, groups, keys))
            case protocol.ModelNameRequest():
                self._registry.set_model(client, request)
            case protocol.AdoptRequest(offers):
                return tiering.adopt(offers)
            case protocol.IntroduceRequest():
                self._registry.introduce(client, request)
                self._exclusive.on_introduction()
            case protocol.CountersRequest(counters):
                self._registry.add_counters(client, counters)
            case protocol.ActivityRequest():
                return self._registry.activity()
            case protocol.FlushRequest(leaving):
                self.hints.invalidator.scrub_if_due(at_once=True)
                return tiering.flush(leaving)
            case protocol.FlushStatusRequest(ticket):
                succeeded = tiering.flushes.succeeded(ticket)
                return [] if succeeded is None else [succeeded]
            case protocol.ClearRequest(model, aliases, tenants):
                models = None if model is None else [model, *aliases]
                return tiering.eraser.clear(tiering.eraser.scope_of(models, tenants))
            case protocol.CountUnknownTenantRequest(model, aliases):
                return tiering.eraser.count_unknown_tenant(None if model is None else [model, *aliases])
            case protocol.ContentsRequest():
                return store_contents(tiering, self.hints)
            case _:
                raise ProtocolViolation
        return None

    def forget(self, client: ClientConnection) -> None:
        """Call when a client's connection has ended."""
        self._exclusive.forget(client)
        self._registry.remove(client)
        self._tiering.residency.remove_watcher(client)

    def _lookup(self, client: ClientConnection, request: protocol.LookupRequest) -> bytes | None:
        queued = QueuedReply()

        def reply_with(all_flags: bytes) -> bytes:
            tier_flags = all_flags[: len(request.keys)]
            probe_flags = all_flags[len(request.keys) :]
            self._tiering.residency.on_lookup(request.keys, tier_flags)
            return self._exclusive.on_lookup(client, request.keys, tier_flags) + probe_flags

        def on_answer(tier_flags: bytes) -> None:
            reply = reply_with(tier_flags)
            self.due_replies.append(DeferredReply(client, queued, lambda: reply))

        tier_flags = self._tiering.lookup.start(
            request.keys, request.lookback_chunks, request.context, on_answer, request.probe_spaces
        )
        if tier_flags is None:
            client.queued_replies.append(queued)
            return None
        return reply_with(tier_flags)

    def _gauges_for_engine(self, client: ClientConnection) -> dict[str, int]:
        return store_gauges(self._tiering, self.hints) | {"wants_device_chunks": int(self._exclusive.is_on_for(client))}

    def _lease(
        self, client: ClientConnection, request: protocol.LeaseRequest | protocol.FetchRequest
    ) -> protocol.LeaseReply:
        lease_id = request.extends
        if not client.may_lease(is_new_lease=lease_id is None):
            return protocol.LeaseReply(None)
        if lease_id is None:
            lease_id = next(self._lease_ids)
            client.leases[lease_id] = StoreLease()
        elif lease_id not in client.leases:
            raise ProtocolViolation
        lease = client.leases[lease_id]
        keys = request.keys
        is_gone = False
        if isinstance(request, protocol.FetchRequest):
            places, is_gone = self._tiering.fetch(lease, keys, request.context)
            keys = keys[: len(places) // PLACE.size]
        else:
            places = self._tiering.index.lease(lease, keys)
        prefetched = self._tiering.lookup.prefetched_among(keys)
        lease.prefetched_keys += [keys[position] for position in prefetched]
        dropped = self._tiering.index.on_device.dropped_among(keys)
        return protocol.LeaseReply(lease_id, places, prefetched, is_gone, dropped)

    def _reserve(self, lease: StoreLease, request: protocol.ReserveRequest) -> protocol.ReserveReply:
        if len(request.sizes) != len(request.keys) or len(request.contexts) not in (0, len(request.keys)):
            raise ProtocolViolation
        index = self._tiering.index
        # Each chunk is rounded up by less than a page.
        max_pages = sum(request.sizes) // PAGE + len(request.sizes)
        self._tiering.write_ahead_of_eviction(max_pages)
        places = index.reserve(lease, request.keys, request.sizes, request.kv_bytes, request.contexts)
        contexts = request.contexts[: len(places) // PLACE.size]
        self._tiering.eraser.cancel_cleared_saves(lease, contexts)
        self.hints.on_reserve(lease, request.keys, contexts)
        is_busy = index.num_leases > 1 or index.num_pins > 0
        return protocol.ReserveReply(places, is_busy, self._tiering.spills)

    def _reply_next_turn(self, client: ClientConnection, make_reply: Callable[[], object]) -> None:
        """An engine asks once its ranks have ended a job, and what they sent may have come since this turn began."""
        queued = QueuedReply()
        client.queued_replies.append(queued)
        self.next_turn_replies.append(DeferredReply(client, queued, make_reply))
