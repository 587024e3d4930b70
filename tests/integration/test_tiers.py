"""What any tier's faults may cost: hits and a counter, but no wrong byte and no long wait."""

import threading
from contextlib import ExitStack

import pytest

from kvlift.tiers import executor, operation_queue
from kvlift.units import MIB
from kvlift.worker import prefix_load
from tests.support.faulty_tier import FaultyTier, failing, serving, slow
from tests.support.kv import Pool
from tests.support.waiting import eventually

TOKENS = range(256)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """A cache whose RAM holds 15 chunks, with one prefix that is on disk alone."""
    monkeypatch.setattr(executor, "DEADLINE_SECONDS", 1)
    monkeypatch.setattr(operation_queue, "OPEN_SECONDS", 0.5)
    monkeypatch.setattr(prefix_load, "STALL_SECONDS", 3)
    pool, tier = Pool(blocks=128), FaultyTier(tmp_path)
    with ExitStack() as stack:
        cache = stack.enter_context(pool.cache(store=stack.enter_context(serving(tier, MIB))))
        cache.save(TOKENS, range(16)).result()
        push_out(cache)
        yield pool, cache, tier
        tier.faults.clear()


def push_out(cache, salt="filler"):
    assert cache.save(range(960), range(60), salt).result().tokens == 960
    cache.flush()


def test_failing_writes_leave_ram_and_reads_working_and_are_made_up_for(rig):
    pool, cache, tier = rig
    tier.faults["write"] = failing
    for salt in "abc":
        cache.save(TOKENS, range(16), salt).result()
        cache.flush()
        pool.assert_restores(cache, TOKENS, pool[range(16)], salt)
    # The breaker has spared it most of them.
    assert operation_queue.FAILURES_TO_OPEN <= cache.stats().disk_errors < 12 <= cache.stats().disk_skipped_chunks
    pool.assert_restores(cache, TOKENS, pool[range(16)], tier="disk")

    tier.faults.clear()
    eventually(lambda: cache.stats().disk_chunks > 19 + 4)
    cache.flush()
    push_out(cache, "again")
    pool.assert_restores(cache, TOKENS, pool[range(16)], "c", tier="disk")


def test_a_read_that_fails_is_tried_once(rig):
    pool, cache, tier = rig
    tier.faults["read"] = failing
    assert cache.load(TOKENS, range(16, 32)).result().tokens == 0
    eventually(lambda: not cache.stats().prefetching_bytes)
    errors = cache.stats().disk_errors
    assert cache.lookup(TOKENS) == 0
    assert cache.stats().disk_errors == errors > 0
    cache.save(TOKENS, range(16)).result()
    pool.assert_restores(cache, TOKENS, pool[range(16)])


def test_memory_that_a_stuck_read_may_still_write_is_not_reused(rig, monkeypatch):
    pool, cache, tier = rig
    # Reads stay paused, or a prefetch could evict the prefix that is checked.
    monkeypatch.setattr(operation_queue, "OPEN_SECONDS", 600)
    tier.faults["read"] = (go_on := threading.Event()).wait
    assert cache.load(TOKENS, range(16, 32)).result().tokens == 0
    assert cache.lookup(TOKENS) == 0
    cache.save(range(640), range(20, 60), "new").result()
    cache.flush()
    assert tier.unfinished
    go_on.set()
    eventually(lambda: not tier.unfinished)
    pool.assert_restores(cache, range(640), pool[range(20, 60)], "new")


def test_a_disk_is_read_again_once_its_stuck_reads_end(rig):
    pool, cache, tier = rig
    tier.faults["read"] = (go_on := threading.Event()).wait
    assert cache.load(TOKENS, range(16, 32)).result().tokens == 0
    go_on.set()
    eventually(lambda: not tier.unfinished and cache.lookup(TOKENS) == 256)
    pool.assert_restores(cache, TOKENS, pool[range(16)], tier="disk")


def test_memory_that_a_write_still_reads_is_not_reused(rig):
    pool, cache, tier = rig
    tier.faults["write"] = slow(0.1)
    for number in range(10):
        cache.save(TOKENS, range(number, number + 16), str(number)).result()
    tier.faults.clear()
    push_out(cache, "again")
    for number in range(10):
        pool.assert_restores(cache, TOKENS, pool[range(number, number + 16)], str(number), tier="disk")


def test_a_stuck_disk_holds_up_no_flush_for_long(rig):
    pool, cache, tier = rig
    tier.faults["write"] = (go_on := threading.Event()).wait
    cache.save(TOKENS, range(16), "new").result()
    cache.flush()
    assert cache.stats().disk_errors == 4
    pool.assert_restores(cache, TOKENS, pool[range(16)], "new")
    go_on.set()


def test_a_disk_whose_every_thread_is_stuck_stays_out_of_use(rig, monkeypatch):
    _, cache, tier = rig
    monkeypatch.setattr(operation_queue, "OPEN_SECONDS", 0)
    tier.faults["write"] = (go_on := threading.Event()).wait
    try:
        cache.save(range(512), range(32), "stuck").result()
        cache.flush()
        errors = cache.stats().disk_errors
        cache.save(TOKENS, range(16), "later").result()
        cache.flush()
        assert cache.stats().disk_errors == errors == 8
    finally:
        tier.faults.clear()
        go_on.set()
    eventually(lambda: cache.stats().disk_chunks == 19 + 8 + 4)


def test_lookups_that_never_become_loads_use_nothing_up(rig):
    """Case 23."""
    pool, cache, tier = rig
    for number in range(12):
        cache.save(TOKENS, range(16), str(number)).result()
    push_out(cache, "again")
    tier.faults["read"] = slow(0.02)
    for number in range(12):
        assert cache.lookup(TOKENS, str(number)) == 256
        eventually(lambda: not cache.stats().prefetching_bytes)
    assert cache.stats().disk_read_bytes >= 10 * 3 * 68 * 1024
    pool.assert_restores(cache, TOKENS, pool[range(16)], tier="disk")
