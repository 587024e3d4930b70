"""Engines of several tensor-parallel sizes on real stores. `Engine.serve` checks each rank's bytes after a load."""

from contextlib import ExitStack, closing
from unittest.mock import Mock

import pytest

from kvlift.client import BlockingClient
from kvlift.store.names import MAX_MODELS
from tests.support.buckets import running_store
from tests.support.simulated_engine import group_spec
from tests.support.tp_engine import BLOCK, CHUNK, FULL, Engine


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def gauges(store):
    with closing(BlockingClient.connect(store)) as client:
        return client.gauges()


@pytest.mark.parametrize("specs", [[FULL], [group_spec(CHUNK, BLOCK, reach=48), FULL]], ids=["full", "window"])
def test_two_sizes_take_turns_in_one_conversation(stack, device, specs):
    store = stack.enter_context(running_store())
    prefill = Engine(stack, 2, [store], specs, device)
    decode = Engine(stack, 1, [store], specs, device)
    assert prefill.serve(3) == {}
    assert decode.serve(4) == {"host": 3}
    assert prefill.serve(7) == {"host": 4}
    assert decode.serve(8, local_tokens=CHUNK + BLOCK) == {"host": 5.5}
    assert prefill.serve(8, local_tokens=7 * CHUNK + BLOCK) == {"host": 0.5}


def test_only_a_size_that_has_more_is_asked_and_the_longest_is_taken(stack):
    store = stack.enter_context(running_store())
    engines = {tp_size: Engine(stack, tp_size, [store]) for tp_size in (1, 2, 8)}
    engines[1].serve(2)
    engines[8].serve(5)
    engine = engines[2]
    engine.client.start_lookup = start_lookup = Mock(wraps=engine.client.start_lookup)
    for num_chunks, seed, hit, num_lookups in [(6, 1, 0, 1), (6, 0, 5, 3), (8, 0, 6, 1)]:
        start_lookup.reset_mock()
        assert engine.serve(num_chunks, seed).get("host", 0) == hit
        assert start_lookup.call_count == num_lookups


def test_a_hit_from_disk(stack, tmp_path):
    store = stack.enter_context(running_store(host_size="1MB", disk_path=tmp_path, disk_size="64MB", eviction="lru"))
    saver = Engine(stack, 2, [store])
    for seed in range(6):
        saver.serve(8, seed)
    assert Engine(stack, 1, [store]).serve(8) == {"disk": 8}


def test_a_hit_from_the_object_tier_on_a_host_that_has_nothing(tmp_path):
    for tp_size, num_chunks, hit in [(1, 2, {}), (2, 5, {"object": 2}), (1, 6, {"object": 5})]:
        with running_store(object_url=f"file://{tmp_path}") as store, ExitStack() as stack:
            assert Engine(stack, tp_size, [store]).serve(num_chunks) == hit


def test_on_two_hosts_each_must_have_the_shards_with_its_heads(stack):
    stores = [stack.enter_context(running_store()) for _ in range(2)]
    Engine(stack, 1, stores[:1]).serve(4, seed=1)
    Engine(stack, 4, stores).serve(3)
    engine = Engine(stack, 2, stores)
    assert engine.serve(4) == {"host": 3}
    assert engine.serve(4, seed=1) == {}


def test_a_tail_that_has_gone_since_the_lookup_fails_the_whole_load(stack):
    store = stack.enter_context(running_store())
    other = Engine(stack, 2, [store])
    engine = Engine(stack, 1, [store])
    engine.serve(2)
    other.serve(4)

    def lose_last_chunk():
        key = engine.scheduler._requests["request"].other_size_hit.prefix.keys(4)[-1]
        with closing(BlockingClient.connect(store)) as client:
            client.discard(key)
            client.flush()

    assert engine.serve(4, before_load=lose_last_chunk) is None
    assert engine.serve(4) == {"host": 3}


def test_a_use_by_another_size_keeps_the_whole_prefix_from_eviction(stack):
    """The engine loads only the last chunk. The prompt saved after it is evicted first all the same."""
    store = stack.enter_context(running_store(host_size="1MB", eviction="lru"))
    saver = Engine(stack, 1, [store])
    engine = Engine(stack, 2, [store])
    engine.serve(3)
    saver.serve(4)
    saver.serve(8, seed=1)
    assert engine.serve(4) == {"host": 4}
    num_saved = gauges(store)["chunks"]
    while num_saved < gauges(store)["chunks"] + 3:
        saver.serve(1, seed=num_saved)
        num_saved += 1
    saver.client.start_lookup = start_lookup = Mock(wraps=saver.client.start_lookup)
    assert saver.serve(4) == {"host": 4}
    assert start_lookup.call_count == 1


def test_a_clear_finds_an_engine_that_had_saved_nothing_when_the_table_of_names_filled_up(stack):
    """Each rank names the spaces of all sizes, so a few dozen models fill that table."""
    store = stack.enter_context(running_store())
    engine = Engine(stack, 2, [store])
    with closing(BlockingClient.connect(store)) as client:
        client.name_model([number.to_bytes(16) for number in range(MAX_MODELS // 2)], "earlier")
        client.name_model([number.to_bytes(16) for number in range(MAX_MODELS // 2, MAX_MODELS)], "later")
        client.flush()
        engine.serve(3)
        assert client.clear("model") == 3 * len(engine.ranks)
