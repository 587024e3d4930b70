"""A folder's records: whatever they hold, and however many there are."""

import gc
import os
import random
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from kvlift.core.places import PAGE
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.records import RECORD
from kvlift.tiers.tier import ChunkInfo
from kvlift.units import GIB

PAGES = 40


def key(number):
    return number.to_bytes(32)


def split(runs, num_runs):
    """The same pages, in more runs."""
    start, num_pages = runs[-1]
    if len(runs) >= num_runs or num_pages == 1:
        return runs
    return split([*runs[:-1], (start, 1), (start + 1, num_pages - 1)], num_runs)


def assert_sound(catalog):
    pages = [
        page for stored in catalog.entries for start, n in catalog.runs(stored) for page in range(start, start + n)
    ]
    erased = sum(n for _, n in catalog.runs_to_destroy)
    assert len(pages) == len({*pages}) == PAGES - catalog.allocator.free_pages - erased == catalog.tally.pages.total()
    assert all(0 <= page < PAGES for page in pages)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9), st.integers(1, 4), st.booleans())), st.data())
def test_records_give_the_catalog_back_and_a_crash_or_damage_leaves_it_sound(steps, data):
    catalog, table, lossy = DiskCatalog(PAGES, b"", 0), bytearray(PAGES * RECORD.size), bytearray(PAGES * RECORD.size)
    catalog.max_slots = data.draw(st.none() | st.integers(0, 6))
    for number, pages, num_runs, reaches_the_disk in steps:
        if not pages:
            catalog.erase([key(number)])
        elif runs := catalog.allocate(pages):
            catalog.add(key(number), ChunkInfo(pages, number, 1.5, bytes([number % 3]) * 16), split(runs, num_runs))
        assert_sound(catalog)
        for slot, record in catalog.unsaved_records.items():
            for target in (table, lossy)[: 1 + reaches_the_disk]:
                target[slot * RECORD.size : (slot + 1) * RECORD.size] = record
        assert catalog.max_slots is None or all(slot < catalog.max_slots for slot in catalog.unsaved_records)
        catalog.unsaved_records.clear()
    assert DiskCatalog(PAGES, bytes(table), PAGES).entries == catalog.entries

    num_slots = data.draw(st.integers(0, 6))
    catalog.limit_slots(num_slots)
    for slot, record in catalog.unsaved_records.items():
        table[slot * RECORD.size : (slot + 1) * RECORD.size] = record
    assert DiskCatalog(PAGES, bytes(table[: num_slots * RECORD.size]), PAGES).entries == catalog.entries

    lossy[data.draw(st.integers(0, 400))] ^= data.draw(st.integers(0, 255))
    assert_sound(
        DiskCatalog(PAGES, bytes(lossy[: data.draw(st.integers(0, len(lossy)))]), data.draw(st.integers(0, PAGES)))
    )


def test_after_a_restart_a_chat_still_loses_its_tail_first(step_clock):
    catalog = DiskCatalog(10, b"", 0)
    for turn in range(10):
        step_clock(120)
        catalog.add(key(turn + 1), ChunkInfo(1, 1, 120.0 * turn), catalog.allocate(1))
        catalog.touch([key(n + 1) for n in range(turn + 1)])
    again = DiskCatalog(10, b"".join(catalog.unsaved_records[slot] for slot in range(10)), 10)
    for _ in range(3):
        again.allocate(1)
    assert sorted(again.entries) == [key(n + 1) for n in range(7)]


def test_a_large_chunk_among_shuffled_small_ones_evicts_little():
    catalog = DiskCatalog(pages := 32_000, b"", 0)
    for number in range(pages // 17):
        catalog.add(key(number), ChunkInfo(17, 1, 0), catalog.allocate(17))
    catalog.touch(random.Random(0).sample([*catalog.entries], len(catalog.entries)))
    assert catalog.allocate(2048)
    assert catalog.allocator.free_pages < 0.2 * pages


def test_40_000_chunks_are_three_files_and_few_bytes_of_memory(tmp_path):
    """Case 29. Only their records are written; `benchmarks/disk_index.py` times a million."""
    tier = DiskTier(tmp_path, GIB)
    for number in range(count := 40_000):
        tier.write(key(number), ChunkInfo(1, 1, 0.0), []).end(True)
    tier.set_model_names({bytes(16): "model"})
    tier.upkeep(durable=False).run()
    os.truncate(tmp_path / "kvlift.chunks", count * PAGE)
    del tier
    gc.collect()
    tracemalloc.start()
    try:
        tier = DiskTier(tmp_path, GIB)
        memory, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(tier.keys), len([*tmp_path.iterdir()])) == (count, 3)
    assert memory < 300 * count
