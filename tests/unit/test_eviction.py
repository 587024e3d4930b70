"""The order of eviction, and what the default policy learns."""

import gc
import random
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.workloads import generate
from kvlift.eviction import EvictionOrder, PrefixTTLs, learned
from kvlift.eviction.learned import LearnedPolicy
from kvlift.tools.plan.replay import replay
from tests.support.trace_replay import keyed, planned

KEYS = st.lists(st.integers(0, 9), unique=True, max_size=6)


def prompts(name, seed=0, **parameters):
    return [prompt for _, prompt in generate(name, seed, **parameters)]


@given(st.lists(st.tuples(st.sampled_from(["touch", "apply_ttls", "forget"]), KEYS, st.integers(1, 9)), max_size=30))
def test_victims_come_by_the_fraction_of_their_ttl_that_is_spent(calls):
    order, model, now = EvictionOrder(), {}, 0
    for call, keys, ttl in calls:
        if call == "touch":
            order.touch(keys)
            model |= dict.fromkeys(keys, (now, 4))
        elif call == "apply_ttls":
            order.apply_ttls(keys, PrefixTTLs(now := now + 1, 4, [(1, 2 * ttl), (len(keys) - 1, ttl)] * bool(keys)))
            model |= {key: (now, ttl * (1 + (key == keys[0]))) for key in keys if key in model}
        for key in model.keys() & keys if call == "forget" else ():
            order.forget(key)
            del model[key]
        spent = [(now + 1 - model[key][0]) / model[key][1] for key in order.victims()]
        assert sorted(order.victims()) == sorted(model)
        assert spent == sorted(spent, reverse=True)


def test_a_prefix_goes_tail_first_and_a_touch_undoes_its_ttls():
    order = EvictionOrder()
    order.touch([1, 2])
    order.touch([3, 4, 5])
    order.apply_ttls([3, 4, 5], PrefixTTLs(1, 10, [(1, 20), (2, 1)]))
    assert [*order.victims()] == [5, 4, 2, 1, 3]
    order.touch([3, 4, 5])
    assert [*order.victims()] == [2, 1, 5, 4, 3]


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=8), max_size=120), st.integers(1, 12))
def test_any_keys_in_any_order_get_ttls_that_never_rise_towards_the_tail(requests, capacity):
    policy = LearnedPolicy()
    for prefix in keyed(requests):
        if ttls := policy.assign_ttls(prefix, capacity).ttls:
            assert sum(keys for keys, _ in ttls) == len(prefix)
            assert all(head >= tail >= 1 for (_, head), (_, tail) in pairwise(ttls))
    assert sum(policy._tracker.waiting_keys.values()) == len(policy._history) <= learned.HISTORY_CAPACITIES * capacity


def test_it_keeps_what_is_reused_and_follows_a_reversal():
    trace = prompts("reversing", seconds=1600)
    ours, lru = ([*replay(keyed(trace), 800, policy)] for policy in ("learned", "lru"))
    quarter = len(trace) // 4
    assert sum(ours[quarter : 2 * quarter]) > 1.3 * sum(lru[quarter : 2 * quarter])
    assert sum(ours[3 * quarter :]) > 1.3 * sum(lru[3 * quarter :])


@pytest.mark.parametrize(
    ("name", "parameters", "capacity"),
    [
        ("agents", {"seconds": 900}, 1200),
        ("rag", {"seconds": 500}, 1000),
        ("scans", {"seconds": 600, "every": 200}, 1500),
        ("shifting", {"seconds": 300}, 1000),
    ],
)
def test_it_is_never_half_a_point_below_lru(name, parameters, capacity):
    trace = prompts(name, **parameters)
    assert planned(trace, capacity) > planned(trace, capacity, "lru") - 0.005


def test_with_room_for_all_it_gives_no_ttls():
    policy = LearnedPolicy()
    assert not any(policy.assign_ttls(prefix, 10**5).ttls for prefix in keyed(prompts("chat", seconds=300)))


def test_it_gives_way_to_lru_when_it_does_worse(monkeypatch):
    def backwards(*arguments):
        ttls = yield from fit_ttls(*arguments)
        return {reuse_class: max(1, 1000 // ttl) for reuse_class, ttl in ttls.items()}

    fit_ttls = learned.fit_ttls
    trace = prompts("reversing", seconds=1000)
    monkeypatch.setattr(learned, "fit_ttls", backwards)
    lru = planned(trace, 1500, "lru")
    assert planned(trace, 1500) > lru - 0.005
    monkeypatch.setattr(learned, "PrefixTTLs", lambda *fields, use_ttls=None: PrefixTTLs(*fields))
    assert planned(trace, 1500) < lru - 0.03


def test_groups_and_shards_of_a_chunk_get_one_ttl():
    one, three = LearnedPolicy(), LearnedPolicy()
    for prompt in prompts("scans", seconds=400, every=100):
        alone = one.assign_ttls([block.to_bytes(32) for block in prompt], 500)
        keys = [bytes([shard] * 16) + block.to_bytes(16) for block in prompt for shard in range(3)]
        ttls = three.assign_ttls(keys, 1500).ttls
        assert all(size % 3 == 0 for size, _ in ttls)
    assert alone.ttls
    assert ttls


def test_a_large_store_learns_from_a_sample_of_its_keys(monkeypatch):
    monkeypatch.setattr(learned, "MAX_HISTORY_KEYS", 8000)
    trace = [[4 * block + part for block in prompt for part in range(4)] for prompt in prompts("rag", seconds=500)]
    assert planned(trace, 2000) > planned(trace, 2000, "lru") + 0.04


def test_a_capacity_that_wavers_does_not_change_the_sample():
    policy, strides = LearnedPolicy(), []
    for stride in (2.4, 2.6, 2.4, 2.6, 9):
        policy.assign_ttls([bytes(32)], int(stride * learned.MAX_HISTORY_KEYS / learned.HISTORY_CAPACITIES))
        strides.append(policy._sample_stride)
    assert strides == [2, 2, 2, 2, 9]


def test_a_short_lived_branch_does_not_cut_short_the_head_of_a_long_lived_one(monkeypatch):
    monkeypatch.setattr(learned, "FIT_STEPS_PER_REQUEST", 0)
    policy, (first, branch) = LearnedPolicy(), keyed([range(8), [0, 1, 100]])
    policy._class_ttls = dict.fromkeys(product(range(8), repeat=3), 500)
    policy.assign_ttls(first, 100)
    policy._class_ttls = dict.fromkeys(policy._class_ttls, 2)
    (size, head), (_, tail) = policy.assign_ttls(branch, 100).ttls
    assert size == 2
    assert tail < 10 < 499 <= head


def test_its_memory_is_bounded_and_hidden_from_the_garbage_collector():
    policy, order, chance = LearnedPolicy(), EvictionOrder(), random.Random(0)
    gc.collect()
    before = len(gc.get_objects())
    for _ in range(6000):
        order.touch(prefix := [chance.randbytes(32)])
        order.apply_ttls(prefix, policy.assign_ttls(prefix, 200))
    gc.collect()
    assert len(policy._last_uses) <= len(policy._history) <= learned.HISTORY_CAPACITIES * 200
    assert len(gc.get_objects()) - before < 300
