"""Whatever becomes of a connection, pages that a copy still uses go to nobody else."""

import threading
from contextlib import closing

import pytest
import torch

from kvlift import protocol
from kvlift.client import BlockingClient
from kvlift.core.context import NO_REQUEST
from kvlift.core.places import PAGE
from kvlift.protocol import ReleaseRequest
from kvlift.store import server
from kvlift.transfer.cpu import CpuMover
from kvlift.units import MIB
from tests.support.faulty_tier import serving
from tests.support.kv import Pool, client_of
from tests.support.waiting import eventually

TOKENS, KEY = range(256), bytes(32)


def hang_up(store):
    store.send(ReleaseRequest(-1))
    eventually(lambda: store.has_hung_up)


@pytest.mark.parametrize("mishap", ["MAX_LEASES", "MAX_LEASED_KEYS", "hang-up"])
def test_a_load_under_way_keeps_its_pages(monkeypatch, mishap):
    ours, theirs, go_on, load = Pool(), Pool(seed=1), threading.Event(), CpuMover._load
    with serving(None, MIB) as path, ours.cache(store=path) as cache, theirs.cache("other", store=path) as other:
        cache.save(TOKENS, range(16)).result()
        monkeypatch.setattr(CpuMover, "_load", lambda *arguments: (go_on.wait(), load(*arguments)))
        loading = cache.load(TOKENS, range(16, 32))
        try:
            if mishap == "hang-up":
                hang_up(client_of(cache))
            else:
                with monkeypatch.context() as patch:
                    patch.setattr(protocol, mishap, 1)
                    assert cache.load(TOKENS, range(32, 48)).tokens == 0
            for salt in "abcd":
                assert other.save(TOKENS, range(16), salt).result().tokens
        finally:
            go_on.set()
        assert loading.result().by_tier == {"host": 256}
        assert torch.equal(ours[range(16, 32)], ours[range(16)])
        eventually(lambda: not other.stats().leases)
        assert cache.stats().errors == 1


@pytest.mark.parametrize("mishap", ["hang-up", "killed"])
def test_room_that_a_save_may_still_write_to_stays_reserved(monkeypatch, mishap):
    monkeypatch.setattr(server, "QUARANTINE_SECONDS", 600 if mishap == "killed" else 0)

    def reserve_all(store):
        holding = store.lease(NO_REQUEST)
        holding.add([KEY])
        return holding.reserve([KEY], [16 * PAGE], 1, lambda: None)[0]

    with serving(None, 16 * PAGE) as path, closing(BlockingClient.connect(path)) as other:
        saver = BlockingClient.connect(path)
        assert reserve_all(saver)
        hang_up(saver) if mishap == "hang-up" else saver.close()
        for _ in range(3):
            assert not reserve_all(other)
        if mishap == "hang-up":
            saver.close()
            eventually(lambda: not other.gauges()["stored_bytes"])
