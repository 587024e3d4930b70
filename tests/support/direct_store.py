"""A store without its socket and its thread: requests go straight to the handler, so that a run can be repeated."""

import mmap
import struct
import threading
import time
from hashlib import sha256

from kvlift import protocol
from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE, PLACE
from kvlift.core.tenants import session_of, tenant_of
from kvlift.store.connection import ClientConnection
from kvlift.store.handler import RequestHandler
from kvlift.store.hints import HintManager
from kvlift.store.tiering import TieringManager

HEADER = struct.Struct("<12xI16x32s")
"""Each chunk is one page, and holds only its size and its key. Without those it would not come back from disk."""


def context_of(salt, session_id=None):
    tenant = tenant_of(salt)
    return RequestContext.for_request("", tenant, session_of(tenant, session_id))


def keys_named(name, num_chunks):
    return [bytes(16) + sha256(f"{name} {chunk}".encode()).digest()[:16] for chunk in range(num_chunks)]


class DirectStore:
    def __init__(self, num_chunks, disk=None, eviction="learned", tenant_share=1.0, max_age=None):
        self.arena, self.skipped_seconds = mmap.mmap(-1, num_chunks * PAGE), 0.0
        self._woken = threading.Event()
        self.tiering = TieringManager(
            memoryview(self.arena),
            local_tiers=[disk] if disk else [],
            shared_tiers=[],
            write_policies={"disk": "all"},
            max_age=max_age,
            eviction=eviction,
            trace=None,
            wake=self._woken.set,
            numa_allocator=None,
            tenant_share=tenant_share,
        )
        self.index = self.tiering.index
        self._handler = RequestHandler(self.tiering, None)
        self.hints = self._handler.hints = HintManager(self.tiering, lambda: time.monotonic() + self.skipped_seconds)
        self._client = ClientConnection(None, operator_only=False)

    def send(self, request):
        return self._handler.handle(self._client, request)

    def tiers(self, keys):
        """For each chunk: 1 in RAM, 2 on disk, or 0. This is no use of them."""
        return [*self.tiering.lookup.tier_flags(keys)]

    def start_save(self, keys, context):
        """Return the lease, and the keys that have found room."""
        missing = [key for key in keys if key not in self.index.keys]
        lease = self.send(protocol.LeaseRequest(keys, None, context)).lease
        self.send(protocol.PrepareRequest(PAGE * len(missing)))
        reserve = protocol.ReserveRequest(lease, missing, [PAGE] * len(missing), PAGE, [context] * len(missing))
        places = self.send(reserve).places
        for key, place in zip(missing, PLACE.iter_unpack(places), strict=False):
            HEADER.pack_into(self.arena, PAGE * place[0], PAGE, key)
        return lease, missing[: len(places) // PLACE.size]

    def finish_save(self, lease, keys, context):
        self.send(protocol.CommitRequest(lease))
        self.send(protocol.TouchRequest(keys, True, context))

    def request(self, keys, context):
        """One of an engine's requests. Return how many leading chunks it has found in RAM."""
        num_hits = (self.send(protocol.LookupRequest(keys, context)) + b"\0").replace(b"\2", b"\0").index(0)
        lease = self.send(protocol.LeaseRequest(keys[:num_hits], None, context)).lease
        self.send(protocol.ReleaseRequest(lease, loaded=True))
        lease, _ = self.start_save(keys, context)
        self.finish_save(lease, keys, context)
        return num_hits

    def hint(self, action, name, context, keys=(), seconds=0.0):
        return self.send(protocol.HintRequest(action, name, context, [*keys], seconds, wants_reply=True))

    def settle(self):
        """Do all the background work that is due."""
        while True:
            self._woken.clear()
            self.tiering.poll()
            self.hints.poll()
            self.index.zeroer.zero_some()
            if self.index.num_pins or any(tier.has_unerased_bytes for tier in self.tiering.local_tiers):
                self._woken.wait(0.001)
            elif not self.index.zeroer.num_due_blocks and not self.hints.prefetches:
                return
