"""One engine across two hosts, each with a store of its own."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from sglang.srt import server_args
from sglang.srt.entrypoints.engine import _calculate_rank_ranges
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.runtime_context import get_context

from kvlift import ConfigError
from kvlift.engines.sglang import patches
from kvlift.engines.sglang.checks import refuse_unservable_engine
from kvlift.engines.sglang.hosts import attention_ranks_on_host, is_first_rank_on_host, num_ranks_on_host
from kvlift.engines.sglang.page_hashes import digests_of
from kvlift.protocol import DiscardRequest
from kvlift.transfer.chunk import FRONT
from tests.real_sglang.client import connect, kill_store, report, stored_chunks, zero_store
from tests.real_sglang.hosts import MultiHostServer, two_hosts
from tests.real_sglang.on_cpu import replicate_heads
from tests.real_sglang.server import HICACHE, Server
from tests.real_sglang.test_engines import TINY, assert_close, assert_exact_hit, write_model
from tests.real_sglang.test_hints import SHORT, hints
from tests.support.engines import stores
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

HIT = 384
PROMPT = tokens(HIT + 10)
SHORTER_HIT = 320
"""The storage backend loads nothing under 256 tokens."""
BOTH_CLASSES = pytest.mark.parametrize("hicache_flags", [[], HICACHE], ids=["linker", "storage"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two checkpoints of one shape."""
    return tuple(write_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1))


def chunks_in_hit(hicache_flags):
    return HIT // (16 if hicache_flags else 64)


def saved_reference(server, prompt, **options):
    """The scored answer after a hit in SGLang's own cache, once all hosts have saved the prompt."""
    reference = server.reference(prompt, HIT, **options)
    server.flush()
    return reference


def evict_chunk_ending_at(prompt, num_tokens):
    page_hashes = get_hash_str(prompt[:num_tokens], page_size=16)
    (digest,) = digests_of(page_hashes[-1:], "")
    keys = {FRONT.unpack_from(chunk)[5] for chunk in stored_chunks()}
    (key,) = (key for key in keys if key.endswith(digest))
    with connect() as store:
        store.send(DiscardRequest(key))
        store.flush()


def assert_recomputed(server, prompt, reference):
    server.flush()
    answer = server.answer(prompt)
    assert answer.cached == 0
    assert_close(answer.scored, reference)


def assert_each_hosts_kv_is_loaded(server, num_chunks):
    for host in server.hosts:
        prompt = tokens(len(PROMPT), seed=10 + host.node_rank)
        reference = saved_reference(server, prompt)
        assert server.replay(prompt, "host", HIT) == reference
        host.run(zero_store)
        assert server.replay(prompt, "host", HIT) != reference
    for metric in ("chunks", "saved_chunks[raw]"):
        server.wait_for(metric, [2 * num_chunks] * 2)


def assert_a_chunk_that_one_host_lacks_ends_the_hit(server, chunk_tokens):
    # SGLang's own cache has only the shorter prefix, so this answer is computed in the same steps.
    reference = server.reference(PROMPT, SHORTER_HIT)
    for host in server.hosts:
        server.flush()
        host.run(evict_chunk_ending_at, PROMPT, SHORTER_HIT + chunk_tokens)
        assert server.replay(PROMPT, "host", SHORTER_HIT) == reference
    # The host has saved the chunk again.
    assert_close(server.replay(PROMPT, "host", HIT), reference)


def assert_a_frozen_or_killed_store_costs_a_recompute(server):
    follower = server.hosts[1]
    prompt = tokens(len(PROMPT), seed=20)
    reference = saved_reference(server, prompt)
    (store,) = follower.run(stores)
    store.suspend()
    try:
        assert_recomputed(server, prompt, reference)
        server.flush()
    finally:
        store.resume()
    server.wait_for("reconnects", [0, 1])
    assert server.replay(prompt, "host", HIT) == reference

    follower.run(kill_store)
    assert_recomputed(server, prompt, reference)
    server.wait_for("reconnects", [0, 2])
    # That request may have ended before there was a new store to save it.
    prompt = tokens(len(PROMPT), seed=21)
    reference = saved_reference(server, prompt)
    assert server.replay(prompt, "host", HIT) == reference
    server.wait_for("errors", [0, 2])


def assert_an_update_on_one_host_changes_all_hosts_keys(server, models):
    prompt = tokens(len(PROMPT), seed=30)
    original = saved_reference(server, prompt)
    for host, model in zip(server.hosts, models, strict=True):
        host.link("update", model)
    server.post("update_weights_from_disk", model_path="update")
    updated = saved_reference(server, prompt)
    assert server.replay(prompt, "host", HIT) == updated != original
    server.flush()
    server.post("update_weights_from_disk", model_path="model")
    assert server.replay(prompt, "host", HIT) == original


def assert_hints_reach_each_host(server):
    def gauge(name):
        return [host.run(report)[name] for host in server.hosts]

    prompt = tokens(len(PROMPT), seed=40)
    server.answer(prompt, session_id="chat", kv_hints=hints(("retain", {"ttl_s": 600})))
    eventually(lambda: all(gauge("retained_bytes")), seconds=10)
    server.answer(SHORT, session_id="chat", kv_hints=hints(("release", {})))
    eventually(lambda: gauge("retained_bytes") == [0, 0], seconds=10)
    remaining_chunks = [num_chunks - chunks_in_hit([]) for num_chunks in gauge("chunks")]
    server.answer(SHORT, session_id="chat", kv_hints=hints(("invalidate", {"lease_id": "chat"})))
    eventually(lambda: gauge("chunks") == remaining_chunks, seconds=10)
    server.wait_for("hints[release][accepted]", [1, 0])


def assert_a_hit_that_only_one_host_has_is_unlocked(server):
    first, follower = server.hosts
    server.flush()
    follower.run(evict_chunk_ending_at, PROMPT, 64)
    # No save follows this request.
    assert server.answer(PROMPT, kv_hints=hints(("invalidate", {"scope": "request"}))).cached == 0
    eventually(lambda: not first.run(report)["leases"], seconds=10)


@BOTH_CLASSES
def test_a_hit_is_what_every_host_can_restore(models, hicache_flags):
    """One engine for all, since it takes long to start."""
    with MultiHostServer(two_hosts(models[0]), *TINY, "--tp", 2, *hicache_flags) as server:
        assert server.addresses() == {"127.0.0.1"}
        assert_each_hosts_kv_is_loaded(server, chunks_in_hit(hicache_flags))
        assert_a_chunk_that_one_host_lacks_ends_the_hit(server, chunk_tokens=16 if hicache_flags else 64)
        if not hicache_flags:
            assert server.metrics()["missed_tokens[incomplete]"] == 2 * (HIT - SHORTER_HIT)
            assert_hints_reach_each_host(server)
            assert_a_hit_that_only_one_host_has_is_unlocked(server)
        assert_an_update_on_one_host_changes_all_hosts_keys(server, models)
        assert_a_frozen_or_killed_store_costs_a_recompute(server)
        if not hicache_flags:
            assert server.metrics()["missed_tokens[store_down]"] >= HIT


def wait_until_on_disk(hosts, num_chunks):
    eventually(lambda: [host.run(report)["disk_chunks"] for host in hosts] == [num_chunks] * len(hosts))


@pytest.mark.each_release
@BOTH_CLASSES
def test_each_host_keeps_mla_on_its_disk(tmp_path, hicache_flags):
    hosts = two_hosts(write_model(tmp_path, "deepseek_v2"))
    flags = [*TINY, "--tp", 2, *hicache_flags]
    with MultiHostServer(hosts, *flags, disk_path="disk") as server:
        reference = saved_reference(server, PROMPT)
        wait_until_on_disk(hosts, chunks_in_hit(hicache_flags))
    with MultiHostServer(hosts, *flags, disk_path="disk") as restarted:
        assert restarted.replay(PROMPT, "disk", HIT) == reference
        assert all(host.run(report)["disk_read_bytes"] for host in hosts)
        hosts[1].run(zero_store)
        assert restarted.replay(PROMPT, "host", HIT) != reference


def test_kv_that_another_host_computed_with_other_weights_is_not_loaded(models):
    hosts = two_hosts(models[0])
    hosts[1].link("model", models[1])
    with MultiHostServer(hosts, *TINY, "--tp", 2, disk_path="disk") as mixed:
        of_mixed_weights = saved_reference(mixed, PROMPT)
        wait_until_on_disk(hosts, chunks_in_hit([]))
    hosts[1].link("model", models[0])
    with MultiHostServer(hosts, *TINY, "--tp", 2, disk_path="disk") as server:
        reference = saved_reference(server, PROMPT)
        assert server.replay(PROMPT, "host", HIT) == reference != of_mixed_weights
    assert "kvlift: the hosts differ in weights," in mixed.nodes[0].log
    assert "the hosts differ" not in server.nodes[0].log


def test_a_kv_head_that_four_ranks_have_is_stored_once_on_each_host(tmp_path):
    hosts = two_hosts(write_model(tmp_path, num_key_value_heads=1))
    with MultiHostServer(hosts, *TINY, "--tp", 4, inside=replicate_heads) as server:
        assert_each_hosts_kv_is_loaded(server, chunks_in_hit([]))


def test_the_storage_backend_stores_a_kv_head_that_two_ranks_have_once(tmp_path):
    model = write_model(tmp_path, num_key_value_heads=1)
    with Server(model, *TINY, "--tp", 2, *HICACHE, inside=replicate_heads) as server:
        assert_exact_hit(server, PROMPT, HIT)
        assert server.metrics()["saved_chunks[raw]"] == report()["chunks"] == chunks_in_hit(HICACHE)


def hide_flushes_from_the_weight_check():
    """With pipeline stages a flush counts as an update. The tests use one only to empty SGLang's own cache."""
    patches._check_weights_unless_updating = lambda: None


def test_the_storage_backend_with_a_pipeline_stage_on_each_host(models):
    flags = [*TINY, "--pp-size", 2, *HICACHE]
    with MultiHostServer(two_hosts(models[0]), *flags, inside=hide_flushes_from_the_weight_check) as server:
        assert server.addresses() == {"127.0.0.1"}
        assert_each_hosts_kv_is_loaded(server, chunks_in_hit(HICACHE))
        assert_a_chunk_that_one_host_lacks_ends_the_hit(server, chunk_tokens=16)


def skip_the_check_for_free_ports():
    """Each host checks the ports that only the first one listens on, and here they have one address."""
    server_args.wait_port_available = lambda *_: True


@pytest.mark.fleet
def test_with_data_parallel_attention_each_host_hits_what_it_has_saved(tmp_path):
    hosts = two_hosts(write_model(tmp_path, "deepseek_v2"))
    # SGLang listens on some ports after this one, which are all free in this test's network namespace.
    flags = [*TINY, "--tp", 2, "--attn-dp-size", 2, "--dist-init-addr", "127.0.0.1:19000"]
    with MultiHostServer(hosts, *flags, inside=skip_the_check_for_free_ports) as server:
        reference = saved_reference(server, PROMPT, routed_dp_rank=1)
        assert [host.run(report)["chunks"] for host in hosts] == [0, chunks_in_hit([])]
        server.miss(PROMPT, routed_dp_rank=0)
        assert server.replay(PROMPT, "host", HIT, routed_dp_rank=1) == reference
        hosts[1].run(zero_store)
        assert server.replay(PROMPT, "host", HIT, routed_dp_rank=1) != reference
        assert server.replay(PROMPT, "host", HIT, routed_dp_rank=0) == reference


@pytest.mark.each_release
@pytest.mark.parametrize(
    ("nnodes", "tp_size", "pp_size", "attn_dp_size"),
    [(1, 4, 2, 1), (2, 8, 1, 1), (2, 8, 1, 4), (4, 8, 1, 2), (2, 4, 4, 1), (4, 4, 2, 1), (2, 6, 1, 3)],
)
def test_each_rank_is_on_the_host_that_sglang_puts_it_on(monkeypatch, nnodes, tp_size, pp_size, attn_dp_size):
    attn_tp_size = tp_size // attn_dp_size
    with get_context().override_server_args(device="cpu", nnodes=nnodes, tp_size=tp_size, pp_size=pp_size):
        for node_rank in range(nnodes):
            pp_ranks, tp_ranks, *_ = _calculate_rank_ranges(node_rank)
            assert num_ranks_on_host() == len(pp_ranks) * len(tp_ranks)
            for pp_rank in pp_ranks:
                for tp_rank in tp_ranks:
                    dp_rank, attn_tp_rank = divmod(tp_rank, attn_tp_size)
                    in_same_group = [other % attn_tp_size for other in tp_ranks if other // attn_tp_size == dp_rank]
                    parallel = SimpleNamespace(tp_rank=tp_rank, pp_rank=pp_rank, dp_rank=dp_rank)
                    parallel.attn_tp_rank = attn_tp_rank
                    parallel.attn_tp_size = attn_tp_size
                    monkeypatch.setattr("kvlift.engines.sglang.hosts.get_parallel", Mock(return_value=parallel))
                    assert [*attention_ranks_on_host()] == in_same_group
                    assert is_first_rank_on_host() == ((pp_rank, tp_rank) == (pp_ranks[0], tp_ranks[0]))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"attn_cp_size": 2}, "context parallelism across hosts"),
        ({"elastic_ep_backend": "mooncake"}, "--elastic-ep-backend across hosts"),
        ({"use_ray": True}, "runs on Ray"),
    ],
)
def test_what_has_not_run_across_hosts_is_refused(monkeypatch, arguments, error):
    monkeypatch.setenv("SGLANG_RUN_ID", "sglang-run-1-1")
    engine = get_context().override_server_args(device="cpu", nnodes=2, tp_size=2, **arguments)
    with engine, pytest.raises(ConfigError, match=error):
        refuse_unservable_engine()
