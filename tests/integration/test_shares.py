"""Tenants' shares of RAM and of the disk, and what very many tenants cost."""

import random
import sys
from hashlib import sha256

import pytest

from kvlift.core.places import PAGE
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
    monkeypatch.setattr(tables, "MIB", 8192)
    monkeypatch.setattr(sessions, "SPARE_OWNED_KEYS", 0)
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
