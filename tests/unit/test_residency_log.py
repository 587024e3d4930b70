"""What a store remembers of shared tiers, for routers."""

import time

import pytest

from kvlift.core.keys import KEY_BYTES, SPACE_BYTES
from kvlift.core.residency import BELOW_RAM, RESTORABLE
from kvlift.store.index import HostIndex
from kvlift.store.residency_log import ResidencyLog
from kvlift.tiers.object_store import ObjectOptions, ObjectTier
from kvlift.units import MIB

SPACE = bytes(SPACE_BYTES)


@pytest.mark.parametrize(("arena_size", "num_kept"), [(4 * MIB, 1024), (36 * MIB, 9216), (64 * MIB, 10_000)])
def test_a_small_store_remembers_only_the_latest_chunks_of_a_shared_tier(tmp_path, arena_size, num_kept):
    """A pool evicts without a word, so in the soak a store of 4 MiB grew by more than that in minutes."""
    tier = ObjectTier(ObjectOptions(f"file://{tmp_path}/objects", MIB), None, arena_size, MIB)
    residency = ResidencyLog(HostIndex(arena_size, time.monotonic), [], [tier])
    residency.report("engine", [[SPACE]], [])
    keys = [number.to_bytes(KEY_BYTES) for number in range(10_000)]
    for key in keys:
        tier.on_change(key, True)
    report = residency.report("engine", [[SPACE]], keys)
    assert report.residencies == bytes(len(keys) - num_kept) + bytes([RESTORABLE | BELOW_RAM]) * num_kept
