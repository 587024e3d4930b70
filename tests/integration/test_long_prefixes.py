"""Long prefixes, by counting the keys that are gone through. `benchmarks/scale.py` has the times."""

from contextlib import closing

import pytest

from kvlift.client import BlockingClient
from kvlift.core.places import PAGE
from kvlift.protocol import CommitRequest, LeaseReply, LeaseRequest, LookupRequest, ReserveReply, ReserveRequest
from kvlift.store.index import HostIndex
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import RECORD
from kvlift.units import MIB
from tests.support.faulty_tier import serving
from tests.support.simulated_engine import Engine, group_spec

CHUNKS = 400
KEYS = [number.to_bytes(32) for number in range(CHUNKS)]


@pytest.mark.parametrize("room", [CHUNKS, 100])
def test_a_save_that_spills_chunk_by_chunk_is_linear_and_the_disk_keeps_its_head(tmp_path, monkeypatch, room):
    touched, touch = [], HostIndex.touch
    monkeypatch.setattr(HostIndex, "touch", lambda index, keys: touched.extend(keys) or touch(index, keys))
    tier = DiskTier(tmp_path, OTHER_FILES + room * (PAGE + RECORD.size))
    with serving(tier, 2 * MIB) as path, closing(BlockingClient.connect(path)) as store:
        lease = None
        for key in KEYS:
            lease = store.ask(LeaseRequest([key], lease), LeaseReply).lease
            assert store.ask(ReserveRequest(lease, [key], [PAGE], PAGE), ReserveReply).places
            store.send(CommitRequest(lease, patient=True, goes_on=True))
        assert store.flush()
        assert sorted(tier.keys) == KEYS[:room]
        assert all(store.ask(LookupRequest(KEYS), bytes))
    assert len(touched) < 20 * CHUNKS


def test_a_prompt_of_many_steps_is_linear():
    engine, touched = Engine([group_spec(1, 1)]), []
    engine.store.touch = lambda keys, *_, **__: touched.append(len(keys))
    engine.serve([0] * 200, step=1)
    assert touched[-1] == 200
    assert sum(touched) < 20 * 200
