"""The order of the object tier's background work."""

import os

import pytest

from kvlift.core.places import PAGE
from kvlift.tiers.clock import clock
from kvlift.tiers.object_store import ObjectOptions, ObjectTier
from kvlift.tiers.tier import ChunkInfo, ClearScope, UpkeepUnfinished
from kvlift.units import MIB

TENANT = b"t" * 16


@pytest.fixture
def tier(tmp_path):
    return ObjectTier(ObjectOptions(f"file://{tmp_path}/objects", MIB), None, MIB, MIB)


def write(tier):
    key = os.urandom(32)
    operation = tier.write(key, ChunkInfo(16, 0, clock.now(), TENANT), [memoryview(bytes(16 * PAGE))])
    assert operation, "writes wait for a sweep"
    operation.run()
    operation.end(True)
    return key


def upkeep_meets_an_invalidation(tier, durable):
    """One round, during which another chunk is erased. Return whether a flush would end with it."""
    operation = tier.upkeep(durable)
    tier.erase([os.urandom(32)], TENANT)
    try:
        operation.run()
    except UpkeepUnfinished:
        operation.end(False)
        return False
    operation.end(True)
    return True


def count_objects(tmp_path):
    return len(list(tmp_path.glob("objects/*/chunks/*/*/*")))


def test_a_flush_ends_although_invalidations_never_stop(tier, tmp_path):
    keys = [write(tier), write(tier)]
    tier.erase(keys[:1])
    assert any(upkeep_meets_an_invalidation(tier, durable=True) for _ in range(5))
    assert count_objects(tmp_path) == 1


def test_a_clear_ends_although_invalidations_never_stop(tier, tmp_path):
    keys = [write(tier), write(tier)]
    tier.erase(keys[:1])
    tier.wipe(ClearScope())
    assert any(upkeep_meets_an_invalidation(tier, durable=True) for _ in range(5))
    assert count_objects(tmp_path) == 0


def test_sweeps_go_on_although_invalidations_never_stop(tier, tmp_path):
    for _ in range(40):
        write(tier)
        upkeep_meets_an_invalidation(tier, durable=False)
    assert 12 <= count_objects(tmp_path) <= 16
