"""Exclusive caching: a store that adds to an engine's own KV cache. The engine checks every block that it hits."""

import random
from contextlib import ExitStack, closing

import pytest

from kvlift import protocol
from kvlift.core.hints import RequestHints, retention_name
from kvlift.core.places import PAGE
from kvlift.core.residency import IN_RAM, RESTORABLE
from kvlift.core.tenants import tenant_of
from kvlift.scheduler import job_tracker, lookups, second_saves
from kvlift.store import device_chunks, evictor, exclusive
from kvlift.tiers.clock import clock
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.executor import TierExecutor
from kvlift.units import MIB
from tests.support.direct_store import DirectStore, context_of, keys_named
from tests.support.pooled_engine import PooledEngine, Request

CHUNKS, HIT, MAX_AGE = 32, 8, 1000
"""The store and the pool hold 8 prompts each, and a prompt can hit 8 tokens, or 4 chunks."""


def prompt(number):
    return [number] * (HIT + 1)


@pytest.fixture
def start(monkeypatch):
    """Return a function that starts an engine, by default on a new store."""
    real_now = clock.now

    def start_engine(store=None, options=(), **settings):
        store = store or DirectStore(**{"num_chunks": CHUNKS, "max_age": MAX_AGE} | settings)
        monkeypatch.setattr(clock, "now", lambda: real_now() + store.skipped_seconds)
        return stack.enter_context(closing(PooledEngine(store, 2 * CHUNKS + 1, **dict(options))))

    with ExitStack() as stack:
        yield start_engine


def take_turns(engine, num_rounds=1, salt=None):
    """Return the last round's hit ratio. Its prompts fill 1.5 times the pool."""
    for _ in range(num_rounds):
        hits = [engine.serve(prompt(number), context_of(salt, f"chat {number}")) for number in range(12)]
    return sum(hits) / (12 * HIT)


def with_dropped_prompt(engine, salt=None):
    """Return the keys of prompt 10, which only the engine's cache has."""
    assert take_turns(engine, 3, salt) == 1
    keys = engine.keys_of(prompt(10), salt)
    engine.serve(prompt(10), context_of(salt, "chat 10"))
    engine.store.send(protocol.PrepareRequest(PAGE * (engine.store.index.free_pages + len(keys))))
    assert engine.store.index.on_device.dropped.keys() >= set(keys)
    return keys


def push_out_of_pool(engine, salt=None):
    for number in range(8):
        engine.serve(prompt(number), context_of(salt, f"chat {number}"))


def assert_no_marks(store):
    table = store.index.on_device
    assert (table.duplicates, table.dropped) == ({}, {})
    assert set(store.index.order.victims()) == set(store.index.keys)


@pytest.mark.parametrize("eviction", ["learned", "lru"])
def test_prompts_that_fit_only_in_both_hit_and_are_copied_once_a_turn(start, eviction):
    engine = start(eviction=eviction)
    assert take_turns(engine, 3) == 1
    engine.saves.clear()
    assert take_turns(engine, 10) == 1
    assert max(engine.saves.values()) == 10


def test_a_prompt_that_stays_in_the_engines_cache_is_not_saved_again(start):
    engine = start()
    keys = with_dropped_prompt(engine)
    engine.saves.clear()
    for number in range(8):
        assert engine.serve(prompt(number)) == engine.serve(prompt(10)) == HIT
    assert engine.saves.keys().isdisjoint(keys)


@pytest.mark.parametrize("max_passed", [evictor.MAX_PASSED_DROPPED, 1])
def test_a_burst_that_empties_the_arena_costs_no_dropped_chunk_up_to_a_limit(start, monkeypatch, max_passed):
    engine = start(eviction="lru")
    keys = with_dropped_prompt(engine)
    monkeypatch.setattr(evictor, "MAX_PASSED_DROPPED", max_passed)
    engine.store.request(keys_named("the youngest", 1), context_of(None))
    engine.store.send(protocol.PrepareRequest(PAGE * CHUNKS))
    assert not engine.store.index.keys
    push_out_of_pool(engine)
    assert engine.store.tiers(keys) == [chunk < max_passed for chunk in range(4)]


def test_eviction_passes_dropped_chunks_seldom_and_forgets_none_in_vain(monkeypatch):
    store = DirectStore(1024, eviction="lru")
    old_keys, young_keys = keys_named("old", 640), keys_named("young", 1024)
    store.request(old_keys, context_of(None))
    store.index.on_device.add("engine", old_keys)
    store.request(young_keys, context_of(None))
    store.send(protocol.PrepareRequest(PAGE))
    assert store.index.free_pages == 640 // evictor.PASSED_PER_VICTIM

    monkeypatch.setattr(evictor, "MAX_PASSED_DROPPED", 1)
    store.send(protocol.LeaseRequest(young_keys))
    store.send(protocol.PrepareRequest(100 * PAGE))
    assert store.index.on_device.dropped.keys() == set(old_keys)


@pytest.mark.parametrize("case", ["roomy", "never reused", "producer"])
def test_nothing_is_dropped_or_saved_twice(start, case):
    role = "producer" if case == "producer" else "both"
    engine = start(num_chunks=2 * CHUNKS if case == "roomy" else CHUNKS, options={"role": role})
    if case == "never reused":
        for number in range(50):
            engine.serve([0, 0, *prompt(number + 1)])
    else:
        assert take_turns(engine, 3) == (case == "roomy")
    assert max(engine.saves.values()) == (3 if case == "producer" else 1)
    assert_no_marks(engine.store)


def test_second_saves_stop_soon_after_reuse_does(start):
    engine = start()
    take_turns(engine, 3)
    for number in range(100, 160):
        engine.serve(prompt(number))
    assert engine.saves[engine.keys_of(prompt(100))[0]] == 2
    assert {engine.saves[key] for number in range(120, 160) for key in engine.keys_of(prompt(number))} == {1}
    assert_no_marks(engine.store)


@pytest.mark.parametrize("run", ["another run", "run"])
def test_engines_with_the_same_keys_keep_each_others_hits(start, run):
    """Data-parallel ranks are of one run."""
    engine = start()
    other = start(engine.store, {"run": run})
    take_turns(engine, 3)
    assert [other.serve(prompt(number)) for number in range(4, 12)] == [HIT] * 8


def test_an_engine_that_joins_later_stops_the_dropping_but_another_model_does_not(start):
    engine = start()
    start(engine.store, {"run": "another model", "space": b"x" * 16})
    with_dropped_prompt(engine)
    other = start(engine.store, {"run": "another run"})
    assert not engine.store.index.on_device.duplicates
    assert engine.serve(prompt(10)) == other.serve(prompt(10)) == HIT


def test_a_head_reaches_the_disk_and_does_again_after_the_disk_has_lost_it(start, tmp_path, monkeypatch):
    disk = DiskTier(tmp_path, 4 * MIB)
    engine = start(disk=disk)
    keys = with_dropped_prompt(engine)
    assert engine.store.tiers(keys) == [2] * 4
    disk.erase(keys)
    engine.serve(prompt(10))
    assert all(key in disk.keys for key in keys)

    with_dropped_prompt(engine)
    engine.saves.clear()
    engine.serve(prompt(10))
    assert not engine.saves
    # A second lower tier might lack what the first has, and no lookup would tell.
    monkeypatch.setattr(exclusive, "REFRESH_SECONDS", 0)
    engine.client.handler._exclusive._has_several_lower_tiers = True
    engine.serve(prompt(10))
    assert engine.saves.keys() == set(keys)


@pytest.mark.parametrize("since", ["a long time", "another engine has joined"])
def test_a_chunk_that_was_evicted_unsaved_hits_on_the_disk(start, tmp_path, monkeypatch, since):
    engine = start(disk=DiskTier(tmp_path, 4 * MIB))
    keys = with_dropped_prompt(engine)
    if since == "a long time":
        monkeypatch.setattr(exclusive, "REFRESH_SECONDS", 0)
        engine.client.handler._exclusive._has_several_lower_tiers = True
    else:
        start(engine.store, {"run": "another run"})
    engine.evict_unannounced(engine.num_free_blocks)
    assert engine.store.tiers(keys) == [2] * 4
    engine.scheduler.metrics.take()
    assert engine.serve(prompt(10)) == HIT
    assert engine.scheduler.metrics.total("loaded_tokens", "disk") == HIT


def test_a_chunk_that_a_lower_tier_has_yet_to_take_is_not_dropped(start, tmp_path, monkeypatch):
    disk = DiskTier(tmp_path, 4 * MIB)
    engine = start(disk=disk)
    take_turns(engine, 3)
    monkeypatch.setattr(TierExecutor, "is_writable", False)
    for number in (100, 101, 102):
        engine.serve(prompt(number))
    assert engine.store.tiers(engine.keys_of(prompt(100))) == [1] * 4


def test_a_second_save_keeps_the_chunks_age(start):
    engine = start()
    keys = with_dropped_prompt(engine)
    store = engine.store
    store.skipped_seconds = MAX_AGE / 2
    push_out_of_pool(engine)
    assert store.tiers(keys) == [1] * 4
    store.skipped_seconds = MAX_AGE
    store.settle()
    assert store.tiers(keys) == [0] * 4


def erase(store, how, keys):
    session = context_of("salt", "chat 10")
    match how:
        case "clear":
            store.send(protocol.ClearRequest(None))
        case "clear --salt":
            store.send(protocol.ClearRequest(None, tenants=[tenant_of("salt")]))
        case "clear another salt":
            store.send(protocol.ClearRequest(None, tenants=[tenant_of("another")]))
        case "invalidate keys":
            store.hint("invalidate", session.session, session, keys)
        case "invalidate session":
            store.hint("invalidate", session.session, session)
        case "release":
            store.hint("release", session.session, session)
        case "max_age":
            store.skipped_seconds = MAX_AGE
    store.settle()


@pytest.mark.parametrize(
    "how",
    ["clear", "clear --salt", "invalidate keys", "invalidate session", "release", "max_age", "clear another salt"],
)
@pytest.mark.parametrize("during_copy", [False, True])
def test_a_second_save_brings_back_nothing_that_was_erased(start, monkeypatch, how, during_copy):
    engine = start()
    keys = with_dropped_prompt(engine, "salt")
    send, numbers = engine.rank.send, iter(range(8))

    def erase_before_commit(request):
        if isinstance(request, protocol.CommitRequest) and engine.saves[keys[-1]]:
            monkeypatch.setattr(engine.rank, "send", send)
            erase(engine.store, how, keys)
        return send(request)

    engine.saves.clear()
    if during_copy:
        monkeypatch.setattr(engine.rank, "send", erase_before_commit)
    else:
        erase(engine.store, how, keys)
    while not engine.saves[keys[0]]:
        engine.serve(prompt(next(numbers)), context_of("salt"))
    assert engine.store.tiers(keys) == [how == "clear another salt"] * 4
    if how not in ("release", "clear another salt"):
        assert all(engine.store.arena.find(key) < 0 for key in keys)


def test_a_clear_counts_the_chunks_that_were_dropped(start):
    engine = start()
    with_dropped_prompt(engine, "salt")
    assert engine.store.send(protocol.ClearRequest(None, tenants=[tenant_of("salt")])) == 12 * 4


def test_routers_hear_that_a_dropped_chunk_is_in_ram_until_it_cannot_return(start):
    engine = start()
    keys = with_dropped_prompt(engine)
    residency, groups = engine.store.tiering.residency, [[engine.space]]
    assert [*residency.report("watcher", groups, keys).residencies] == [RESTORABLE | IN_RAM] * 4
    engine.reset_prefix_cache()
    report = residency.report("watcher", groups, [])
    assert set(report.keys) >= set(keys)
    assert not any(report.residencies)


def test_a_session_does_not_come_to_own_a_shared_chunk_by_saving_it_again(start):
    engine = start()
    keys = with_dropped_prompt(engine, "salt")
    engine.serve(prompt(10), context_of("salt", "another chat"))
    push_out_of_pool(engine, "salt")
    erase(engine.store, "invalidate session", keys)
    assert engine.store.tiers(keys) == [1] * 4


@pytest.mark.parametrize("after", ["nothing", "clear", "failed save"])
def test_a_dropped_prefix_can_be_retained(start, after):
    engine = start()
    keys = with_dropped_prompt(engine)
    hints = RequestHints(retain_seconds={retention_name(context_of(None), "lease"): 60.0})
    hints.outcomes["retain", "accepted"] = 1
    if after == "clear":
        erase(engine.store, "clear", keys)
    elif after == "failed save":
        engine.fails_saves = True
        engine.serve(prompt(10), hints=hints)
        engine.fails_saves = False
    engine.serve(prompt(10), hints=hints)
    assert engine.store.tiers(keys) == [1] * 4
    for number in range(12):
        engine.serve(prompt(10))
        engine.serve(prompt(number))
        assert engine.store.tiers(keys) == [1] * 4


def test_a_flood_takes_nothing_from_a_tenant_within_its_share(start):
    engine = start(tenant_share=0.5)
    take_turns(engine, 3, "large")
    engine.serve(prompt(0), context_of("small"))
    take_turns(engine, 3, "large")
    keys = engine.keys_of(prompt(0), "small")
    assert max(engine.saves[key] for key in keys) == 2
    assert engine.store.tiers(keys) == [1] * 4


@pytest.mark.parametrize("event", ["exit", "reset", "new keys"])
def test_an_engine_that_loses_its_cache_leaves_no_marks(start, event):
    engine = start()
    with_dropped_prompt(engine)
    assert engine.store.index.on_device.duplicates
    {"exit": engine.close, "reset": engine.reset_prefix_cache, "new keys": lambda: engine.scheduler.reset("new")}[
        event
    ]()
    assert_no_marks(engine.store)


def test_a_chunk_that_was_evicted_unsaved_is_saved_when_it_is_computed_again(start):
    engine = start()
    keys = with_dropped_prompt(engine)
    engine.evict_unannounced(engine.num_free_blocks)
    engine.saves.clear()
    assert engine.serve(prompt(10)) == 0
    assert engine.saves.keys() == set(keys)


def test_a_long_prompt_waits_in_turn_for_second_saves_but_not_for_ever(start, monkeypatch):
    monkeypatch.setattr(second_saves, "MAX_WAIT_SECONDS", 3600)
    monkeypatch.setattr(job_tracker, "LATE_SECONDS", -1)
    engine = start()
    take_turns(engine, 3)
    scheduler = engine.scheduler
    for name, length in [("long", 30), ("short", 2)]:
        scheduler.add_request(name, Request([-1] * length, context_of(None)), length - 1)
    for _ in range(job_tracker.LATE_STEPS + 2):
        assert scheduler.lookup("long", 0, 29) is scheduler.lookup("short", 0, 1) is None
        scheduler.take_jobs(step_tokens=0)
    monkeypatch.setattr(second_saves, "MAX_WAIT_SECONDS", 0)
    assert scheduler.lookup("long", 0, 29) == 0


def test_a_hit_that_second_saves_have_evicted_is_not_offered(start):
    engine = start(eviction="lru")
    take_turns(engine, 3)
    keys = engine.keys_of(prompt(0))
    assert all(engine.store.tiers(keys))
    engine.scheduler.add_request("queued", Request(prompt(0), context_of(None)), HIT)
    for number in range(20, 28):
        engine.serve(prompt(number))
    assert not any(engine.store.tiers(keys))
    while (num_tokens := engine.scheduler.lookup("queued", 0, HIT)) is None:
        engine.step()
    assert num_tokens == 0


def test_a_hit_that_waits_for_its_own_second_saves_is_not_asked_about_again(start):
    engine = start(eviction="lru")
    take_turns(engine, 3)
    engine.margin_blocks = 0
    engine.serve(prompt(20))
    engine.scheduler.metrics.take()
    engine.scheduler.add_request("swapping", Request(prompt(2), context_of(None)), HIT)
    assert engine.scheduler.lookup("swapping", 0, HIT) is None
    engine.drain()
    assert engine.scheduler.lookup("swapping", 0, HIT) == HIT
    assert engine.scheduler.metrics.total("lookups") == 1


def test_a_hit_that_was_promised_again_and_again_is_free_after_its_load(start, monkeypatch):
    engine = start()
    engine.serve(prompt(0))
    engine.reset_prefix_cache()
    monkeypatch.setattr(lookups, "FRESH_SECONDS", 0)
    for name in ("first", "second"):
        engine.scheduler.add_request(name, Request(prompt(0), context_of(None)), HIT)
        assert [engine.scheduler.lookup(name, 0, HIT) for _ in range(3)] == 3 * [HIT]
    for name, promised_chunks in (("first", 4), ("second", 0)):
        engine.scheduler.schedule_load(name, HIT, [engine.allocate(HIT)])
        engine.step()
        assert engine.store.index.promises.num_pages == promised_chunks


def test_making_room_for_a_large_save_does_not_turn_it_off(start):
    engine = start()
    with_dropped_prompt(engine)
    engine.store.send(protocol.PrepareRequest(PAGE * CHUNKS // 2))
    assert engine.store.index.free_pages >= CHUNKS // 2
    assert engine.client.gauges()["wants_device_chunks"]


def test_a_client_cannot_fill_the_stores_tables(start):
    engine = start()
    take_turns(engine, 3)
    engine.client.report_device_chunks("held", keys_named("never saved", 2 * device_chunks.MIN_KEYS))
    table = engine.store.index.on_device
    assert len(table.duplicates) + len(table.dropped) == device_chunks.MIN_KEYS
    engine.close()
    assert_no_marks(engine.store)


@pytest.mark.parametrize("seed", range(4))
def test_conversations_and_faults_in_any_order(start, seed):
    rng = random.Random(seed)
    engine = start(eviction=["learned", "lru"][seed % 2], tenant_share=[1.0, 0.6][seed // 2])
    store, chats, num_dropped = engine.store, {}, 0
    for _ in range(250):
        number = rng.randrange(9)
        tokens = chats.get(number, [0, 0, rng.random()]) + [1] * rng.randrange(1, 5)
        chats[number] = tokens if len(tokens) < 24 else [0, 0, rng.random()]
        engine.fails_saves = rng.random() < 0.05
        engine.serve(tokens, context_of(f"salt {number % 2}", f"chat {number}"))
        match rng.randrange(80):
            case 0:
                engine.reset_prefix_cache()
            case 1 | 2:
                engine.evict_unannounced(rng.randrange(40))
            case 3:
                store.send(protocol.ClearRequest(None, tenants=[tenant_of("salt 0")]))
        dropped = store.index.on_device.dropped
        num_dropped += len(dropped)
        assert sorted(store.index.order.victims()) == sorted([*store.index.keys, *dropped])
        assert not +engine.uses
    assert num_dropped > 250
    engine.close()
    assert_no_marks(store)
