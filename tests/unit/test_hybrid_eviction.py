"""Eviction for models with sliding windows or recurrent state."""

import random
from itertools import count, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.prefix import PrefixKeys
from kvlift.eviction import EvictionOrder, PrefixTTLs, WindowPolicy, WindowSpaces, learned
from kvlift.eviction.learned import LearnedPolicy
from tests.support.hybrid_replay import LAYOUTS, hybrid_hit_ratio
from tests.unit.test_eviction import prompts

FULL = GroupShard(group_id=0, spec=KVGroupSpec(1, 1), space=b"f" * 16)
WINDOW = GroupShard(group_id=1, spec=KVGroupSpec(1, 1, 3), space=b"w" * 16)


def prefix_of(blocks, shards=(FULL, WINDOW)):
    return PrefixKeys(shards, [block.to_bytes(16) for block in blocks])


def use_of(blocks):
    return prefix_of(blocks).needed_keys(len(blocks))


def gain_over_lru(trace, layout_name, num_pages, **options):
    layout = LAYOUTS[layout_name]
    lru_ratio = hybrid_hit_ratio(trace, layout, num_pages, "lru", **options)
    return hybrid_hit_ratio(trace, layout, num_pages, "learned", **options) - lru_ratio


def test_windows_in_the_middle_of_a_conversation_make_way_for_more_conversations():
    assert gain_over_lru(prompts("chat", seconds=200), "window", 2000) > 0.1


def test_so_they_do_in_a_large_store_of_several_ranks_that_samples_its_keys(monkeypatch):
    monkeypatch.setattr(learned, "MAX_HISTORY_KEYS", 4000)
    trace = [[2 * block + half for block in prompt for half in range(2)] for prompt in prompts("chat", seconds=120)]
    assert gain_over_lru(trace, "window", 4000, num_ranks=2) > 0.03


def test_a_store_that_samples_its_keys_keeps_the_states_between_its_samples(monkeypatch):
    monkeypatch.setattr(learned, "MAX_HISTORY_KEYS", 4000)
    assert gain_over_lru(prompts("chat", seconds=300), "state", 3000) > -0.005


def test_a_model_with_recurrent_state_keeps_its_popular_documents():
    assert gain_over_lru(prompts("rag", seconds=300, documents=150, max_per_prompt=1), "state", 500) > 0.02


def test_windows_in_the_middle_stay_if_hits_end_there():
    rng = random.Random(0)
    block_ids = count()
    documents = [[*islice(block_ids, 24)] for _ in range(120)]
    trace = []
    for number in range(12, len(documents)):
        earlier = documents[number - 12]
        trace += [documents[number], [*earlier[: rng.randint(13, 20)], next(block_ids)]]
    assert hybrid_hit_ratio(trace, LAYOUTS["window"], 4000, "lru") > 0.3
    assert gain_over_lru(trace, "window", 4000) > -0.005


def test_a_window_is_told_from_full_attention_even_when_it_covers_the_prefix():
    spaces = WindowSpaces()
    assert spaces.split(use_of([1, 2])) is None
    for blocks in (range(8), range(2)):
        hybrid = spaces.split(use_of(blocks))
        assert hybrid.full_keys == prefix_of(blocks, [FULL]).keys(len(blocks))
        assert hybrid.lookbacks == {WINDOW.space: 3}
    # A `Cache` names every chunk of every group.
    assert spaces.split(prefix_of(range(8)).keys(8)) is None


def test_a_prefix_whose_windows_would_have_too_many_keys_is_not_split():
    windows = [space.to_bytes(16) + (999).to_bytes(16) for space in range(300)]
    full_keys = prefix_of(range(1000), [FULL]).keys(1000)
    assert WindowSpaces().split(full_keys + windows[:200])
    assert WindowSpaces().split(full_keys + windows) is None


@pytest.mark.parametrize("use_ttls", [True, False])
def test_a_halved_ttl_runs_out_sooner_but_replaces_no_other(use_ttls):
    order = EvictionOrder()
    order.touch([1, 2])
    order.apply_ttls([1, 2], PrefixTTLs(1, 8, [(2, 8)], use_ttls))
    order.touch([3, 4])
    order.apply_ttls([4, 1, 3], PrefixTTLs(2, 8, [(1, 8), (2, 8)], use_ttls, halvings=[0, 2]))
    assert [*order.victims()] == [3, 2, 1, 4]


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 40), unique=True, min_size=4, max_size=12), max_size=40), st.integers(1, 10**6))
def test_every_key_gets_one_ttl_and_no_window_outlasts_its_full_attention(requests, capacity):
    spaces = WindowSpaces()
    policy = LearnedPolicy()
    windows = WindowPolicy(set(prefix_of(range(41)).keys(41)))
    for blocks in requests:
        hybrid = spaces.split(use_of(blocks))
        full_ttls = policy.assign_ttls(hybrid.full_keys, capacity)
        keys, prefix_ttls = windows.add_windows(hybrid, full_ttls, full_ttls.overlap)
        runs = zip(prefix_ttls.ttls, prefix_ttls.halvings, strict=True)
        key_ttls = [ttl / 2**halvings for (num_keys, ttl), halvings in runs for _ in range(num_keys)]
        ttl_by_key = dict(zip(keys, key_ttls, strict=True))
        assert sorted(keys) == sorted(prefix_of(blocks).keys(len(blocks)))
        assert all(ttl_by_key[WINDOW.space + key[16:]] <= ttl_by_key[key] for key in hybrid.full_keys)
