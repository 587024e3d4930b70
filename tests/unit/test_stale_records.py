"""Wherever a store is killed, no record on disk lies over another chunk's bytes."""

import mmap
import random
import time

import pytest

from kvlift.core.places import PAGE
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.tier import ChunkInfo


def recorded_keys(folder):
    """What a store would find if this one were killed now. Each of a chunk's pages starts with its key."""
    data = (folder / DATA_FILE).read_bytes()
    catalog = DiskCatalog(len(data) // PAGE, (folder / INDEX_FILE).read_bytes()[PAGE:], len(data) // PAGE)
    for key in catalog.entries:
        for start, num_pages in catalog.runs(key):
            assert {data[PAGE * page :][:32] for page in range(start, start + num_pages)} == {key}
    return set(catalog.entries)


@pytest.mark.parametrize("seed", range(3))
def test_writes_and_upkeep_in_any_order(tmp_path, seed):
    rng = random.Random(seed)
    tier = DiskTier(tmp_path, OTHER_FILES + 17 * PAGE)
    writes = {}
    upkeep = None
    for _ in range(400):
        step = rng.choice(["plan a write", "write", "plan or run upkeep"])
        key = bytes([rng.randrange(1, 20)]) * 32
        if step == "plan a write" and key not in tier.keys and key not in writes:
            num_pages = 1 + key[0] % 3
            pages = memoryview(mmap.mmap(-1, PAGE * num_pages))
            pages[:] = key * (len(pages) // 32)
            write = tier.write(key, ChunkInfo(num_pages, 1, time.time(), key[:16]), [pages])
            writes.update({key: write} if write else {})
        elif step == "write" and writes:
            write = writes.pop(rng.choice(sorted(writes)))
            write.run()
            write.end(True)
        elif step == "plan or run upkeep" and upkeep:
            upkeep.run()
            upkeep.end(True)
            upkeep = None
        elif step == "plan or run upkeep":
            upkeep = tier.upkeep(durable=True)
        recorded_keys(tmp_path)
    for operation in filter(None, [upkeep, *writes.values()]):
        operation.run()
        operation.end(True)
    tier.upkeep(durable=True).run()
    assert recorded_keys(tmp_path) == set(tier.keys)
    assert tier._catalog.stale_records.num_removals > 20
