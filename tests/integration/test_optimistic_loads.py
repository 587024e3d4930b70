"""An engine on two hosts, with real stores and async scheduling. `Engine.serve` checks each rank's loaded bytes."""

from contextlib import ExitStack, closing

import pytest

from kvlift.client import BlockingClient, nonblocking
from tests.support.buckets import running_store
from tests.support.simulated_engine import group_spec
from tests.support.tp_engine import BLOCK, CHUNK, FULL, Engine

WITH_WINDOW = [group_spec(CHUNK, BLOCK, reach=48), FULL]


@pytest.fixture
def start(monkeypatch):
    """Return a function that starts an engine, and gives that and a client of the second host's store."""
    monkeypatch.setattr(nonblocking, "SPIN_SECONDS", 0.9)

    def start_engine(specs=(FULL,), recomputes_failed_loads=True, **second_store):
        stores = [stack.enter_context(running_store(**settings)) for settings in ({}, second_store)]
        engine = Engine(stack, 2, stores, specs, recomputes_failed_loads=recomputes_failed_loads)
        engine.has_async_scheduling = True
        engine.stores = stores
        return engine, stack.enter_context(closing(BlockingClient.connect(stores[1])))

    with ExitStack() as stack:
        yield start_engine


def failures(engine):
    return [engine.scheduler.metrics.total(name) for name in ("failed_optimistic_loads", "failed_loads")]


def evict(engine, host, chunk, rank=1):
    host.discard(engine.key_of(rank, chunk))
    host.gauges()


@pytest.mark.parametrize("specs", [[FULL], WITH_WINDOW], ids=["full", "window"])
def test_no_hit_waits_for_a_step(start, specs):
    engine, _ = start(specs)
    engine.serve(4)
    assert (engine.serve(6), engine.steps_waited) == ({"host": 4}, [0])
    assert (engine.serve(8, local_tokens=6 * CHUNK), engine.steps_waited) == ({}, [0])
    assert (engine.serve(8), engine.steps_waited) == ({"host": 8}, [0])
    assert failures(engine) == [0, 0]
    assert not engine.scheduler.metrics.total("missed_tokens", "incomplete")


def test_an_engine_that_would_fail_the_request_waits_for_all_hosts(start):
    engine, second_host = start(recomputes_failed_loads=False)
    engine.serve(4)
    evict(engine, second_host, 2)
    assert (engine.serve(4), engine.steps_waited) == ({"host": 2}, [2])


@pytest.mark.parametrize(("gap", "hit"), [(0, {}), (2, {"host": 2})])
def test_the_second_load_takes_what_all_hosts_have_and_the_rest_is_saved_again(start, gap, hit):
    engine, second_host = start()
    engine.serve(4)
    evict(engine, second_host, gap)
    assert engine.serve(4, num_tries=2) == hit
    assert engine.scheduler.metrics.total("lookups") == 2
    assert engine.serve(4) == {"host": 4}
    assert failures(engine) == [1, 0]


def test_an_optimistic_load_uses_up_neither_of_a_requests_two_tries(start):
    engine, second_host = start()
    engine.serve(4)
    gaps = [3, 2]
    hit = engine.serve(4, num_tries=3, before_load=lambda: gaps and evict(engine, second_host, gaps.pop(0)))
    assert (hit, failures(engine)) == ({"host": 2}, [1, 1])


def test_a_chunk_that_the_first_host_loses_after_its_answer_fails_one_load(start):
    engine, _ = start()
    engine.serve(4)
    with closing(BlockingClient.connect(engine.stores[0])) as first_host:
        hit = engine.serve(4, num_tries=2, before_load=lambda: evict(engine, first_host, 2, rank=0))
    assert (hit, failures(engine)) == ({"host": 2}, [0, 1])


def test_a_request_that_loads_nothing_saves_what_another_host_turns_out_to_lack(start):
    engine, second_host = start()
    engine.serve(4)
    evict(engine, second_host, 1)
    assert (engine.serve(5, local_tokens=4 * CHUNK), engine.steps_waited) == ({}, [0])
    assert engine.serve(5) == {"host": 5}


def test_a_hit_counts_for_the_slowest_tier_of_any_host(start, tmp_path):
    engine, _ = start(host_size="1MB", disk_path=tmp_path, disk_size="64MB", eviction="lru")
    for seed in range(8):
        engine.serve(8, seed)
    assert engine.serve(8)
    loaded_tokens = [engine.scheduler.metrics.total("loaded_tokens", tier) for tier in ("host", "disk")]
    assert (loaded_tokens, failures(engine)) == ([0, 8 * CHUNK], [0, 0])
