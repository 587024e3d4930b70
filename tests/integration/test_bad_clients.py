"""Clients that keep to the protocol's form, but not to its sense. `test_store.py` has those that send rubbish."""

import socket
from contextlib import ExitStack, closing, suppress

import pytest

from kvlift import protocol
from kvlift.client import BlockingClient, StoreDown
from kvlift.core.keys import MAX_KEYS
from kvlift.core.places import PAGE
from kvlift.protocol import (
    CommitRequest,
    FlushRequest,
    GaugesRequest,
    LeaseReply,
    LeaseRequest,
    LookupRequest,
    ReserveReply,
    ReserveRequest,
)
from kvlift.store import server
from kvlift.store.config import StoreConfig
from kvlift.tiers.disk import DiskTier
from kvlift.units import MIB
from tests.fuzz.frames import InlineClient
from tests.support.faulty_tier import serving
from tests.support.kv import Pool
from tests.support.waiting import eventually

KEY = bytes(32)


@pytest.fixture
def connect(tmp_path):
    """Afterwards, a cache that was there all along must have lost nothing."""
    pool = Pool()
    with serving(DiskTier(tmp_path, 8 * MIB), MIB) as path, pool.cache(store=path) as cache, ExitStack() as stack:
        cache.save(range(256), range(16)).result()
        yield lambda: stack.enter_context(closing(BlockingClient.connect(path)))
        cache.flush()
        pool.assert_restores(cache, range(256), pool[range(16)])
        stack.close()
        eventually(lambda: not cache.stats().leases)
        assert cache.stats().errors == cache.stats().disk_errors == 0


def test_a_size_that_no_record_can_hold_is_refused(connect):
    """Found by fuzzing: it ended the store, once the chunk had been written to disk."""
    bad = connect()
    lease = bad.ask(LeaseRequest([KEY]), LeaseReply).lease
    with suppress(StoreDown):
        bad.ask(ReserveRequest(lease, [KEY], [PAGE], 1 << 32), ReserveReply)
        bad.send(CommitRequest(lease))
        bad.flush(within=5)
    assert connect().ask(LookupRequest([KEY]), bytes) == b"\0"


def test_one_key_too_many_is_refused(connect):
    assert len(connect().ask(LookupRequest([KEY] * MAX_KEYS), bytes)) == MAX_KEYS
    with pytest.raises(StoreDown, match="closed the connection"):
        connect().ask(LookupRequest([KEY] * (MAX_KEYS + 1)), bytes)


@pytest.mark.parametrize("extends", [False, True], ids=["many leases", "one lease"])
def test_a_client_cannot_lease_keys_without_end(connect, monkeypatch, extends):
    monkeypatch.setattr(protocol, "MAX_LEASED_KEYS", 1000)
    bad, lease = connect(), None
    for _ in range(2):
        lease = bad.ask(LeaseRequest([KEY] * 1000, lease if extends else None), LeaseReply).lease
    assert bad.ask(LeaseRequest([KEY], lease if extends else None), LeaseReply).lease is None
    assert bad.gauges()["leases"] == (1 if extends else 2)


def test_nor_open_leases_without_end(connect, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_LEASES", 3)
    bad = connect()
    assert len({bad.ask(LeaseRequest([]), LeaseReply).lease for _ in range(3)}) == 3
    assert bad.ask(LeaseRequest([]), LeaseReply).lease is None


def test_a_lease_of_another_client_cannot_be_ended(connect):
    good, bad = connect(), connect()
    bad.send(CommitRequest(good.ask(LeaseRequest([KEY]), LeaseReply).lease))
    eventually(lambda: bad.has_hung_up)
    assert good.gauges()["leases"] == 1


def test_half_a_frame_holds_up_nobody(connect):
    connect()._sock.sendall(protocol.LENGTH.pack(protocol.MAX_FRAME) + bytes(100_000))
    assert connect().ask(LookupRequest([KEY]), bytes) == b"\0"


def test_the_store_stops_reading_from_a_client_that_has(connect):
    """So its answers can't pile up in the store's memory."""
    sock, requests, sent = connect()._sock, protocol.frame(GaugesRequest()) * 1000, 0
    room = sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    sock.settimeout(0.3)
    with suppress(TimeoutError):
        while sent < 8 * room:
            sock.sendall(requests)
            sent += len(requests)
    assert sent < 4 * room


def test_a_flood_of_requests_takes_turns_with_the_others():
    """Tickets count the flushes that were served."""
    store = server.StoreServer(StoreConfig(MIB), [])
    with closing(InlineClient(store)) as bad, closing(InlineClient(store)) as good:
        bad.send(protocol.frame(FlushRequest()) * 200)
        assert good.ask(FlushRequest(), int) < 64
        tickets = [bad.answer(int) for _ in range(200)]
        assert tickets == sorted({*tickets})
        assert tickets[-1] == 201
