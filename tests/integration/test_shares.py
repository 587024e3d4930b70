"""Tenants' shares of RAM and of the disk, and what very many tenants cost."""

import random
import sys
from hashlib import sha256

import pytest

from kvlift import protocol
from kvlift.core.places import PAGE, PLACE
from kvlift.core.tenants import tenant_of
from kvlift.store import tenant_stats
from kvlift.store.hints import sessions, tables
from kvlift.tiers.disk import DiskTier
from kvlift.units import MIB
from tests.integration.test_hints import BLOCKS, POLICIES, RAM, flood, prompt, tiers
from tests.support.commands import kvlift, reading, report
from tests.support.direct_store import DirectStore, context_of, keys_named
from tests.support.faulty_tier import serving
from tests.support.kv import Pool


@POLICIES
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_flood_leaves_a_quiet_tenant_its_hits_in_each_tier(tmp_path, eviction, share):
    pool = Pool()
    disk = DiskTier(tmp_path, 4 * MIB)
    with serving(disk, RAM, eviction=eviction, tenant_share=share) as store, pool.cache(store=store) as cache:
        flood(cache, 6, first=0, salt="quiet")
        flood(cache, 40, salt="loud")
        if share == 1:
            assert tiers(cache, prompt(5), "quiet") == [0] * 4
            return
        # Half of the RAM holds 15 chunks, and half of the disk all 24.
        pool.assert_restores(cache, prompt(5), pool[BLOCKS], "quiet", "host")
        pool.assert_restores(cache, prompt(0), pool[BLOCKS], "quiet", "disk")
        assert all(all(tiers(cache, prompt(number), "quiet")) for number in range(6))
        stats = cache.stats()
        assert stats.disk_stored_bytes > 0.95 * stats.disk_capacity_bytes

        quiet_id = sha256(b"tenant:quiet").hexdigest()[:12]
        loud, quiet = report("stats", "--store", store)["tenants"]
        assert (quiet["id"], quiet["hit_chunks"], loud["hit_chunks"]) == (quiet_id, 8, 0)
        assert quiet["stored_bytes"]["disk"] == 24 * 17 * PAGE
        assert reading("--store", store)["tenants"] == [loud, quiet]
        assert quiet_id in kvlift("stats", "--store", store)
        assert quiet_id in kvlift("top", "--store", store)


def quiet_hits(eviction, share, floods):
    """A tenant's conversations go on between the prompts of a flood, some of which are longer than the store."""
    store, chance, turns, hits = DirectStore(200, None, eviction, share), random.Random(0), [0] * 8, []
    for step in range(120):
        chat = chance.randrange(8)
        turns[chat] = min(turns[chat] + 1, 8)
        hits.append(store.request(keys_named(chat, turns[chat]), context_of("quiet")))
        for number in range(floods):
            store.request(keys_named((step, number), 250 if step % 40 == 20 else 20), context_of("loud"))
    return hits, store


@POLICIES
def test_each_of_a_quiet_tenants_hits_is_as_without_the_flood(eviction):
    alone, _ = quiet_hits(eviction, 0.5, floods=0)
    flooded, store = quiet_hits(eviction, 0.5, floods=2)
    assert flooded == alone
    assert store.index.free_pages == 0
    assert sum(quiet_hits(eviction, 1.0, floods=2)[0]) < sum(alone)


def test_a_flood_does_not_push_others_out_of_the_learned_policys_history():
    store, quiet = DirectStore(40, tenant_share=0.5), keys_named("quiet", 4)
    store.request(quiet, context_of("quiet"))
    for number in range(100):
        store.request(keys_named(number, 10), context_of("loud"))
    policy = store.tiering._uses._on_use.__self__._host_policy._within_share
    assert policy._history.keys() >= set(quiet)


def calls_for_salts(store, salts):
    """How many functions the store calls for a request and its hints, on average."""
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        use_salts(store, salts)
    finally:
        sys.setprofile(None)
    return len(calls) / len(salts)


def use_salts(store, salts):
    for salt in salts:
        keys, context = keys_named(salt, 1), context_of(str(salt), "chat")
        store.request(keys, context)
        store.request(keys, context)
        store.hint("retain", context.session, context, keys, 60)
        store.hint("invalidate" if salt % 4 == 0 else "release", context.session, context)
        store.request(keys_named(("loud", salt), 2), context_of("loud"))


def test_tables_and_work_do_not_grow_with_the_number_of_salts(monkeypatch):
    """The bounds are lowered, so that 2,000 salts pass them. `benchmarks/tenants.py` runs 100,000."""
    monkeypatch.setattr(tables, "MAX_CUTOFFS", 64)
    monkeypatch.setattr(tables, "MIN_TABLE_BYTES", 32768)
    monkeypatch.setattr(sessions, "MAX_SPARE_KEYS", 0)
    monkeypatch.setattr(tenant_stats, "MAX_COUNTED", 64)
    store = DirectStore(64, None, "lru", tenant_share=0.5)
    use_salts(store, range(300))
    early = calls_for_salts(store, range(300, 400))
    use_salts(store, range(400, 1900))
    assert calls_for_salts(store, range(1900, 2000)) < 1.05 * early

    hints, order = store.hints, store.index.order
    tables_by_name = {
        "shares": order.shares.pages,
        "spared": order._spared_by_tenant,
        "hits": store.tiering.tenants._hit_chunks,
        "owners": hints.owners._keys_by_session,
        "prefixes": hints.latest_prefixes._by_name,
        "deadlines": hints.retentions._deadlines,
        "budgets": hints.retentions._pages._used_by_tenant,
        "ended": hints._ended_retentions,
        "invalidated": hints.invalidator.cutoffs,
    }
    assert {name for name, table in tables_by_name.items() if len(table) > 130} == set()


def test_chunks_that_were_spared_go_when_their_own_tenant_floods():
    store, old = DirectStore(40, None, "lru", tenant_share=0.25), keys_named("old", 4)
    store.request(old, context_of("a"))
    for number in range(20):
        store.request(keys_named(number, 4), context_of("b"))
    assert store.tiers(old) == [1] * 4
    for number in range(20, 24):
        store.request(keys_named(number, 4), context_of("a"))
    assert store.tiers(old) == [0] * 4
    assert store.index.order.shares.pages[tenant_of("a")] > 10


def long_prefix_on_disk(folder):
    """Others fill the RAM, each within its share of 20 chunks. Return the store, and a tenant's 30 keys and context."""
    store = DirectStore(40, DiskTier(folder, 4 * MIB), "lru", tenant_share=0.5)
    keys, context = keys_named("long", 30), context_of("long")
    for part in (keys[:15], keys[15:]):
        store.request(part, context)
        store.settle()
    for salt in ("a", "b", "long"):
        store.request(keys_named(("other", salt), 20), context_of(salt))
        store.settle()
    assert store.tiers(keys) == [2] * 30
    return store, keys, context


def test_a_tenants_lookups_leave_it_room_to_load_and_to_save(tmp_path):
    store, keys, context = long_prefix_on_disk(tmp_path)
    store.send(protocol.PromiseRequest(keys_named(("other", "long"), 20), context))
    store.send(protocol.FetchRequest(keys, None, context))
    store.settle()
    assert keys[0] in store.index.keys
    assert store.start_save(keys_named("new", 2), context)[1] == keys_named("new", 2)


def test_a_prefetch_that_exceeds_the_share_keeps_its_head(tmp_path):
    store, keys, context = long_prefix_on_disk(tmp_path)
    store.hint("prefetch", bytes(16), context, keys)
    store.settle()
    assert store.index.lookup(keys) == bytes([1] * 10 + [0] * 20)


def test_a_hit_that_is_held_whole_does_not_wait_for_room_beyond_the_share(tmp_path):
    store, keys, context = long_prefix_on_disk(tmp_path)
    reply, num_held = protocol.LeaseReply(None), 0
    for _ in keys:
        reply = store.send(protocol.FetchRequest(keys[num_held:], reply.lease, context))
        num_held += len(reply.places) // PLACE.size
        store.settle()
    assert (num_held, reply.gone) == (20, True)
