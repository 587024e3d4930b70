"""Retain, release, invalidate and prefetch, through `Cache` and a real store."""

import threading

import pytest

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.core.tenants import tenant_of
from kvlift.errors import UsageError
from kvlift.store.entries import StoreLease
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import RECORD
from kvlift.units import MIB
from tests.integration.test_erasure import readable
from tests.support.buckets import host_with
from tests.support.direct_store import DirectStore, context_of, keys_named
from tests.support.faulty_tier import FaultyTier, serving
from tests.support.kv import Pool, client_of, keys_of, marked_pool
from tests.support.waiting import eventually

TOKENS, BLOCKS = range(256), range(16)
RAM = 2 * MIB
"""30 chunks, of which `TOKENS` has 4."""
POLICIES = pytest.mark.parametrize("eviction", ["learned", "lru"])


def prompt(number, num_tokens=256):
    return range(1000 * number, 1000 * number + num_tokens)


def flood(cache, num_prompts, first=100, salt=None):
    for number in range(first, first + num_prompts):
        assert cache.save(prompt(number), BLOCKS, salt).result().tokens == 256
        cache.flush()


def tiers(cache, tokens, salt=None):
    """For each chunk: 1 in RAM, 2 on disk, or 0. Unlike a lookup, this is no use of them."""
    return [*client_of(cache).lookup(keys_of(cache, tokens, salt), RequestContext())]


@POLICIES
@pytest.mark.parametrize("end", ["release", "time", "clear"])
def test_a_retained_prefix_survives_a_flood_until_its_retention_ends(eviction, end):
    pool = Pool()
    with serving(None, RAM, eviction=eviction) as store, pool.cache(store=store) as cache:
        cache.save(TOKENS, BLOCKS).result()
        assert cache.retain(TOKENS, salt="another") == 0
        assert cache.retain(TOKENS, seconds=0.01 if end == "time" else 1e9) == 256
        if end != "time":
            cache.retain(TOKENS, seconds=0.01)
            cache.release(TOKENS, salt="another")
            flood(cache, 38)
            pool.assert_restores(cache, TOKENS, pool[BLOCKS])
        if end == "release":
            cache.release(TOKENS)
        if end == "clear":
            client_of(cache).clear(None)
            cache.save(TOKENS, BLOCKS).result()
        eventually(lambda: not cache.stats().retained_bytes)
        flood(cache, 20, first=200)
        assert cache.lookup(TOKENS) == 0


def test_retention_leaves_room_for_other_tenants_and_for_saves():
    pool = Pool()
    with serving(None, RAM) as store, pool.cache(store=store) as cache:
        kept = {"greedy": [], "modest": []}
        for salt, tokens in kept.items():
            for number in range(5):
                assert cache.save(prompt(number), BLOCKS, salt).result().tokens == 256
                tokens.append(cache.retain(prompt(number), salt=salt))
        assert kept == {"greedy": [256, 256, 256, 0, 0], "modest": [192, 0, 0, 0, 0]}
        assert cache.stats().retained_bytes <= RAM // 2
        assert cache.stats().retain_refused_chunks == 25
        # Lookups hold all that they can, too.
        for number in range(5):
            cache.lookup(prompt(number), "modest")
        flood(cache, 3)


def test_max_age_beats_retention():
    with serving(None, RAM, max_age=0.3) as store, Pool().cache(store=store) as cache:
        eventually(lambda: cache.save(TOKENS, BLOCKS).result() and cache.retain(TOKENS))
        eventually(lambda: not cache.stats().chunks)
        assert cache.stats().retained_bytes == 0


@POLICIES
def test_a_released_prefix_goes_first_from_each_tier_but_not_what_another_retains(tmp_path, eviction):
    disk = DiskTier(tmp_path, OTHER_FILES + RAM // PAGE * (PAGE + RECORD.size))
    with serving(disk, RAM, eviction=eviction) as store, Pool().cache(store=store) as cache:
        flood(cache, 6)
        cache.save(TOKENS, BLOCKS).result()
        cache.flush()
        cache.retain(TOKENS[:64])
        cache.release(TOKENS)
        cache.flush()
        flood(cache, 1, first=200)
        assert tiers(cache, prompt(100)) == [1, 1, 1, 1]
        assert tiers(cache, TOKENS) == [1, 1, 0, 0]
        assert cache.stats().disk_chunks == 30


@pytest.mark.parametrize("hint", ["prefetch", "retain"])
def test_a_prefix_of_several_windows_comes_up_from_disk(tmp_path, hint):
    pool, tokens, blocks = Pool(blocks=96), range(768), range(48)
    with serving(DiskTier(tmp_path, 16 * MIB), RAM) as store, pool.cache(store=store) as cache:
        cache.save(tokens, blocks).result()
        flood(cache, 10)
        assert tiers(cache, tokens) == [2] * 12
        assert getattr(cache, hint)(tokens) == 768
        eventually(lambda: not cache.stats().open_prefetches)
        assert cache.stats().promised_bytes == 0
        if hint == "retain":
            flood(cache, 10, first=200)
        pool.assert_restores(cache, tokens, pool[blocks], tier="host")


def test_an_invalidated_prefix_leaves_no_byte_and_the_others_stay(tmp_path):
    pool, secret = Pool(), marked_pool()
    with serving(DiskTier(tmp_path, 8 * MIB), RAM) as store, pool.cache(store=store) as cache:
        cache.save(TOKENS, BLOCKS, "theirs").result()
        with secret.cache(store=store) as saver:
            # The first call also destroys all that is left in free pages. The second must do without that.
            for tokens in (prompt(1), TOKENS):
                saver.save(tokens, BLOCKS).result()
                saver.flush()
                saver.retain(tokens)
                assert all(readable(store, tmp_path))
                assert cache.invalidate(tokens)
                assert cache.lookup(tokens) == cache.stats().retained_bytes == 0
                eventually(lambda: readable(store, tmp_path) == (0, 0), 5)
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], "theirs")
        cache.save(TOKENS, BLOCKS).result()
        pool.assert_restores(cache, TOKENS, pool[BLOCKS])


@pytest.mark.parametrize("stage", ["queued", "reserved", "writing to disk"])
def test_a_save_in_flight_does_not_bring_an_invalidated_prefix_back(tmp_path, stage):
    disk, may_write = FaultyTier(tmp_path), threading.Event()
    disk.faults["write"] = may_write.wait
    with serving(disk, RAM) as store, marked_pool().cache(store=store) as cache:
        keys = keys_of(cache, TOKENS)
        lease = client_of(cache).lease(RequestContext.for_request("", tenant_of(None)))
        lease.add(keys)
        if stage == "reserved":
            lease.reserve(keys, [4096] * 4, 1, lambda: None)
        if stage == "writing to disk":
            cache.save(TOKENS, BLOCKS).result()
            eventually(lambda: disk.unfinished)
        cache.invalidate(TOKENS)
        if stage == "queued":
            lease.reserve(keys, [4096] * 4, 1, lambda: None)
        lease.commit()
        may_write.set()
        cache.flush()
        assert tiers(cache, TOKENS) == [0] * 4
        eventually(lambda: readable(store, tmp_path) == (0, 0), 5)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "60", None, True])
def test_a_bad_time_is_refused(seconds):
    with serving(None, RAM) as store, Pool().cache(store=store) as cache, pytest.raises(UsageError, match="seconds"):
        cache.retain(TOKENS, seconds)


def test_a_hint_overtakes_the_requests_of_its_session_that_began_before_it():
    store, keys = DirectStore(24), keys_named("chat", 3)
    slow, later = context_of(None, "chat"), context_of(None, "chat")
    store.hint("invalidate", later.session, later)
    store.request(keys, slow)
    assert store.tiers(keys) == [0] * 3
    store.request(keys, later)
    assert store.hint("retain", slow.session, slow, keys, 60) == 0
    assert store.hint("retain", later.session, later, keys, 60) == 3
    store.hint("release", slow.session, slow)
    assert store.hints.retentions.num_pages == 3


def test_retained_chunks_make_way_for_a_large_one_that_fits_nowhere_between_them():
    store, keys, context = DirectStore(64), keys_named("small", 64), context_of(None)
    store.request(keys, context)
    assert store.hint("retain", bytes(16), context, keys[::3], 60) == 22
    store.index.lease(lease := StoreLease(), [bytes(32)])
    assert store.index.reserve(lease, [bytes(32)], [12 * PAGE], 1)
    assert 0 < store.hints.retentions.num_pages < 22


def test_another_host_prefetches_from_a_shared_tier_and_invalidates_there(tmp_path):
    pool, url = Pool(), f"file://{tmp_path}"
    with host_with(pool, object_url=url) as saver, host_with(pool, object_url=url) as other:
        for salt in ("a", "b"):
            saver.save(TOKENS, BLOCKS, salt).result()
        saver.flush()
        assert other.prefetch(TOKENS, "a") == 256
        eventually(lambda: not other.stats().open_prefetches)
        pool.assert_restores(other, TOKENS, pool[BLOCKS], "a", tier="host")
        # This host has never seen these.
        other.invalidate(TOKENS, "b")
        other.flush()
    with host_with(pool, object_url=url) as newcomer:
        assert [newcomer.lookup(TOKENS, salt) for salt in ("a", "b")] == [256, 0]
        assert len([path for path in tmp_path.rglob("*") if "/chunks/" in str(path) and path.is_file()]) == 4


def test_a_session_owns_only_its_latest_chunks(monkeypatch):
    monkeypatch.setattr("kvlift.store.hints.sessions.MAX_KEYS_PER_SESSION", 3)
    store = DirectStore(16)
    context = context_of("acme", "chat")
    keys = keys_named(1, 5)
    store.request(keys, context)
    store.hint("invalidate", context.session, context_of("acme", "chat"))
    assert [*store.tiers(keys)] == [1, 1, 0, 0, 0]
