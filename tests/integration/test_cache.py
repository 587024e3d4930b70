"""`Cache` with its real store, as a program uses it."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvlift
from kvlift import ConfigError, Group, Hashes, LayoutError, PagedKV, UsageError
from kvlift.client import BlockingClient
from kvlift.core import keys
from kvlift.protocol import LeaseReply, LeaseRequest, ReleaseRequest
from kvlift.transfer.cpu import CpuMover
from kvlift.worker import prefix_load
from tests.support.kv import AXES, Pool, bits, client_of, gaussian, keys_of
from tests.support.waiting import eventually

TOKENS = list(range(1000, 1256))


@pytest.mark.parametrize("packing", ["off", "on"])
def test_whole_chunks_come_back_from_the_host(pool, packing):
    with pool.cache(packing=packing) as cache:
        assert cache.lookup(TOKENS) == 0
        assert cache.save(TOKENS[:200], range(13)).result().tokens == 192
        assert [cache.lookup(TOKENS[:n]) for n in (0, 63, 64, 191, 192, 256)] == [0, 0, 64, 128, 192, 192]
        pool.assert_restores(cache, TOKENS, pool[range(12)])
        pool.assert_restores(cache, [*TOKENS[:100], 7, *TOKENS[101:]], pool[range(4)])
        pool.assert_restores(cache, [7, *TOKENS[1:]], pool[[]])
        stats = cache.stats()
    assert (stats.saved_chunks, stats.chunks, stats.loaded_tokens, stats.leases) == (3, 3, 256, 0)
    assert stats.kv_bytes == 3 * 65536
    assert (stats.stored_bytes < stats.kv_bytes) == (stats.raw_chunks == 0) == (packing == "on")


def test_packing_is_on_by_default_for_the_gpu_alone(pool, device):
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        assert cache.stats().raw_chunks == (0 if device == "cuda" else 4)


def test_one_prefix_can_be_part_raw_and_part_packed_and_saved_by_either_device(pool):
    other = Pool("cpu")
    with other.cache(packing="off") as raw, pool.cache(packing="on", store=raw.store) as packed:
        raw.save(TOKENS[:128], range(8)).result()
        packed.save(TOKENS, range(16)).result()
        assert (packed.stats().saved_chunks, packed.stats().raw_chunks) == (2, 0)
        pool.assert_restores(packed, TOKENS, pool[range(16)])
        other.assert_restores(raw, TOKENS, pool[range(16)])


def test_tokens_and_blocks_may_be_lists_arrays_or_tensors(pool, device):
    with pool.cache() as cache:
        cache.save(np.array(TOKENS, np.int32), torch.arange(16, device=device)).result()
        pool.assert_restores(cache, torch.tensor(TOKENS, device=device), pool[range(16)])
        assert cache.lookup(tuple(TOKENS)) == cache.lookup(np.array(TOKENS, np.uint16)) == 256
        assert cache.save([], []).result().tokens == cache.load(np.array([]), []).result().tokens == 0


def test_salts_and_models_are_kept_apart(pool):
    with pool.cache(model="c") as cache, pool.cache(model="bc", store=cache.store) as other:
        for salt in ("ab", "../../a/b\n"):
            cache.save(TOKENS, range(16), salt).result()
            pool.assert_restores(cache, TOKENS, pool[range(16)], salt)
        assert [cache.lookup(TOKENS, salt) for salt in (None, "", "a", "b", "null")] == [0] * 5
        assert other.lookup(TOKENS, "a") == other.lookup(TOKENS, "ab") == 0
        assert sorted(path.suffix for path in cache.store.parent.iterdir()) == [".lock", ".sock"]


def test_an_engines_hashes_stand_in_for_tokens(pool):
    hashes = [bytes([n]) * 32 for n in range(16)]
    with pool.cache() as cache:
        cache.save(Hashes(hashes, 16), range(16)).result()
        assert cache.lookup(Hashes([*hashes[:9], b"other", *hashes[10:]], 16)) == 128
        assert cache.lookup(Hashes(hashes, 16), "salt") == cache.lookup(Hashes(hashes, 32)) == 0
        assert cache.load(Hashes(hashes, 16), range(16, 32)).result().by_tier == {"host": 256}
        assert torch.equal(pool[range(16, 32)], pool[range(16)])
        with pytest.raises(UsageError, match="must divide"):
            cache.lookup(Hashes(hashes, 48))


def test_a_job_may_name_other_tensors_of_the_same_geometry(any_mover, monkeypatch):
    mover, device = any_mover
    monkeypatch.setattr(kvlift.worker.worker, "mover_for", lambda *_: mover)
    monkeypatch.setattr(mover, "close", lambda: None)
    pool = Pool(device)
    other = torch.zeros(2, 2, 2, 4, 64, 64, dtype=torch.bfloat16, device=device)
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        loaded = cache.load(TOKENS, range(4), kv=PagedKV(other, "kv head block token dim")).result()
        assert loaded.by_tier == {"host": 256}
        assert torch.equal(bits(other).flatten(3, 4).transpose(2, 3).cpu(), pool[range(16)].flatten(2, 3))
        cache.save(TOKENS, range(4), "salt", kv=PagedKV(other, "kv head block token dim")).result()
        pool.assert_restores(cache, TOKENS, pool[range(16)], "salt")
        with pytest.raises(LayoutError, match="heads and widths"):
            cache.load(TOKENS, range(4), kv=PagedKV(other[:, :, :1], "kv head block token dim"))


def test_a_hit_is_as_long_as_every_group_can_restore(device):
    full, window = gaussian((2, 1, 2, 64, 16, 1, 64), device=device)
    states = gaussian((1, 16, 1000), torch.float32, device)
    kv = PagedKV(
        {
            "full": Group(full, AXES),
            "window": Group(window, AXES, window=80),
            "state": Group(states, "block opaque:gdn", state=True, block_size=64),
        }
    )
    tokens = range(512)
    with kvlift.Cache(kv, "m", host_size="8MB") as cache:
        blocks = {"full": range(32), "window": [-1] * 7 + [*range(7, 32)], "state": [-1] * 8}
        assert cache.save(tokens, blocks).result().tokens == 0
        assert cache.save(tokens, blocks | {"state": [-1, 1, -1, 3, -1, -1, -1, -1]}).result().tokens == 256
        assert cache.lookup(tokens[:255]) == 0, "the state at 128 is stored, but its window is not"

        expected = full.clone(), window.clone(), states.clone()
        expected[0][:, :, 32:48], expected[1][:, :, 43:48], expected[2][:, 11] = (
            full[:, :, :16],
            window[:, :, 11:16],
            states[:, 3],
        )
        target = {"full": range(32, 64), "window": [-1] * 11 + [*range(43, 64)], "state": range(8, 16)}
        assert cache.load(tokens, target | {"window": [-1] * 12 + [*range(44, 64)]}).result().tokens == 0
        assert cache.load(tokens, target).result().by_tier == {"host": 256}
        assert all(map(torch.equal, (full, window, states), expected))


def test_layers_arrive_by_the_models_numbers_across_groups(device):
    tensor = gaussian((4, 2, 8, 16, 1, 64), device=device)
    kv = PagedKV({"a": Group(tensor[::2], AXES, layer_ids=[0, 2]), "b": Group(tensor[1::2], AXES, layer_ids=[1, 3])})
    tensor[:, :, 4:] = 0
    with kvlift.Cache(kv, "m", host_size="8MB") as cache:
        cache.save(range(64), dict.fromkeys("ab", range(4))).result()
        loading = cache.load(range(64), dict.fromkeys("ab", range(4, 8)), layers=range(1, 3))
        assert loading.tokens == 64
        for layer in (1, 2):
            loading.wait_layer(layer)
            assert torch.equal(tensor[layer, :, 4:], tensor[layer, :, :4])
        assert loading.result().by_tier == {"host": 64}
        assert not tensor[[0, 3], :, 4:].any()
        with pytest.raises(UsageError, match="not among those loaded"):
            loading.wait_layer(0)
        with pytest.raises(UsageError, match=r"part of range\(0, 4\)"):
            cache.load(range(64), dict.fromkeys("ab", range(4, 8)), layers=range(5))


def test_eviction_takes_the_oldest_prefix_and_its_tail_first(pool):
    with pool.cache(host_size="1MB", packing="off") as cache:  # 15 chunks
        for salt in "abc":
            cache.save(TOKENS, range(16), salt).result()
        cache.load(TOKENS, range(16, 32), "a").result()
        cache.save(TOKENS, range(16), "d").result()
        cache.save(TOKENS[:64], range(4), "e").result()
        assert [cache.lookup(TOKENS, salt) for salt in "abcde"] == [256, 128, 256, 256, 64]
        pool.assert_restores(cache, TOKENS, pool[range(8)], "b")


def test_a_prefix_larger_than_the_store_keeps_its_head(device):
    pool = Pool(device, blocks=160)
    with pool.cache(host_size="1MB", packing="off") as cache:
        cache.save(range(640), range(40)).result()
        assert cache.save(range(1280), range(80)).result().tokens == 960
        assert cache.stats().dropped_chunks == 5
        pool.assert_restores(cache, range(1280), pool[range(60)])


def test_a_hit_outlasts_a_whole_store_of_new_saves(pool):
    """Case 22."""
    with pool.cache(host_size="1MB") as cache:
        cache.save(TOKENS, range(16)).result()
        assert cache.lookup(TOKENS) == cache.lookup(TOKENS) == 256
        # Neither the other lookup's load nor a save uses up our promise.
        cache.load(TOKENS, range(32, 48)).result()
        cache.save(TOKENS, range(16)).result()
        for job in [cache.save(TOKENS, range(16, 32), str(salt)) for salt in range(12)]:
            assert job.result().tokens == 256
        assert cache.lookup(TOKENS, "0") == 0
        pool.assert_restores(cache, TOKENS, pool[range(16)])


def test_a_save_waits_for_room_that_another_copy_holds(pool):
    with pool.cache(host_size="1MB", packing="off") as cache:
        cache.save(range(960), range(60)).result()
        reader = BlockingClient.connect(cache.store)
        leased = reader.ask(LeaseRequest(keys_of(cache, range(960), None)[:15]), LeaseReply)
        job = cache.save(TOKENS, range(16))
        eventually(lambda: cache.stats().leases == 2)
        assert not job.done()
        reader.send(ReleaseRequest(leased.lease))
        assert job.result().tokens == 256
        reader.close()


def test_threads_share_one_cache_under_eviction(device):
    pool = Pool(device, blocks=8 * 32)

    def work(thread):
        source, target, hits = range(32 * thread, 32 * thread + 16), range(32 * thread + 16, 32 * thread + 32), 0
        for turn in range(25):
            pool.tensor[:, :, target.start : target.stop] = 0
            cache.save(TOKENS, source, f"{thread} {turn}").result()
            blocks = cache.load(TOKENS, target, f"{thread} {turn}").result().by_tier.get("host", 0) // 16
            assert torch.equal(pool[target[:blocks]], pool[source[:blocks]])
            assert not pool[target[blocks:]].any()
            hits += blocks
        return hits

    with pool.cache(host_size="2MB", packing="on") as cache, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))
        assert (cache.stats().leases, cache.stats().errors) == (0, 0)


@pytest.mark.parametrize("call", ["save", "load"])
@pytest.mark.parametrize(
    ("tokens", "blocks", "problem"),
    [
        (TOKENS, [*range(15), 64], "block id 64 is out of range: blocks must be from 0 to 63"),
        (TOKENS, [-1, *range(15)], "block id -1 is out of range"),
        (TOKENS, [*range(15), 2**32 + 20], "out of range"),
        (TOKENS, [*range(15), 3], "block id 3 is repeated"),
        (TOKENS, range(15), "too few blocks: 256 tokens need 16 blocks of 16, but got 15"),
        (TOKENS, [0.5] * 16, "blocks must be a flat sequence of integers"),
        (TOKENS, {"other": range(16)}, "must map each of the groups"),
        ([-100] * 64, range(4), "tokens must be from 0"),
        ("some text", range(4), "tokens must be a flat sequence"),
        (torch.tensor([TOKENS]), range(16), r"shape \(1, 256\)"),
        (np.broadcast_to(1, 2**40), range(16), "a prefix may have 16,777,216 tokens"),
    ],
)
def test_bad_arguments_get_one_clear_error_and_write_nothing(call, tokens, blocks, problem):
    pool = Pool()
    with pool.cache() as cache:
        cache.save(TOKENS[:128], range(32, 40)).result()
        before = pool[range(64)]
        with pytest.raises(UsageError, match=problem):
            getattr(cache, call)(tokens, blocks)
        assert cache.stats().chunks == 2
    assert torch.equal(pool[range(64)], before)


def test_close_finishes_jobs_and_refuses_new_ones(pool):
    cache = pool.cache()
    job = cache.save(TOKENS, range(16))
    assert not job.cancel()
    cache.close()
    cache.close()
    assert job.result(0).tokens == 256
    assert cache.stats().saved_chunks == 4
    for call in (
        lambda: cache.lookup(TOKENS),
        lambda: cache.load(TOKENS, range(16)),
        lambda: cache.save(TOKENS, range(16)),
        cache.flush,
    ):
        with pytest.raises(UsageError, match="closed"):
            call()


def test_flush_waits_for_earlier_saves(pool):
    with pool.cache() as cache:
        jobs = [cache.save(TOKENS, range(16), str(salt)) for salt in range(10)]
        cache.flush()
        assert all(job.done() for job in jobs)


def test_one_line_at_start_gives_the_capacity(caplog):
    with Pool().cache(host_size="1MB"):
        assert caplog.record_tuples == [("kvlift", logging.INFO, "kvlift: 1.00 MiB of host memory holds 960 tokens")]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"host_sise": "1GB"}, "host_size"),
        ({"host_size": "1000TB"}, "host_size"),
        ({"host_size": "1MB", "chunk_tokens": 1024}, "raise host_size or lower chunk_tokens"),
        ({"store": "/nonexistent/store.sock"}, "store: can't use '/nonexistent/store.sock'"),
    ],
)
def test_bad_settings_fail_at_start(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        Pool().cache(**settings)


@pytest.mark.parametrize("stored", [1, 2, 7, 13, 16])
def test_a_job_in_many_parts_gives_what_one_part_would(pool, monkeypatch, stored):
    monkeypatch.setattr("kvlift.worker.prefix_load.HEAD_BYTES", 1)
    monkeypatch.setattr("kvlift.worker.saving.RAW_HEAD_BYTES", 1)
    monkeypatch.setattr("kvlift.worker.saving.PACKED_HEAD_BYTES", 1)
    pool = Pool(pool.tensor.device, blocks=128)
    with pool.cache() as cache:
        cache.save(range(64 * (stored // 2)), range(64)).result()
        assert cache.save(range(64 * stored), range(64)).result().tokens == 64 * stored
        assert cache.stats().saved_chunks == stored
        pool.assert_restores(cache, range(1024), pool[range(4 * stored)])


def test_jobs_that_nobody_waits_for_finish_by_themselves(pool):
    with pool.cache() as cache:
        eventually(cache.save(TOKENS, range(16)).done)
        eventually((loading := cache.load(TOKENS, range(16, 32))).done)
        assert loading.result(0).by_tier == {"host": 256}
        assert torch.equal(pool[range(16, 32)], pool[range(16)])


def test_stats_pass_over_gauges_that_they_do_not_know(monkeypatch):
    pool = Pool()
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        gauges = client_of(cache).gauges() | {"tape_chunks": 1}
        monkeypatch.setattr(client_of(cache), "gauges", lambda: gauges)
        assert cache.stats().chunks == 4


def test_a_hit_in_host_memory_starts_before_its_tail_is_hashed_even_with_a_disk(monkeypatch, tmp_path):
    pool, events = Pool(), []
    with pool.cache(disk_path=tmp_path) as cache:
        cache.save(TOKENS, range(16)).result()
        token_digests, load = keys.token_digests, CpuMover.load
        monkeypatch.setattr(
            keys, "token_digests", lambda *given: (events.append("hash") or d for d in token_digests(*given))
        )
        monkeypatch.setattr(CpuMover, "load", lambda *given: events.append("copy") or load(*given))
        monkeypatch.setattr(prefix_load, "HEAD_BYTES", 1)
        pool.assert_restores(cache, TOKENS, pool[range(16)])
    assert events == ["hash", "copy", "hash", "hash", "copy", "hash", "copy"]


@pytest.mark.parametrize("layers", [range(2), range(1), range(1, 2)], ids=str)
def test_a_load_by_layer_with_a_head_fills_those_layers_and_no_others(layers, monkeypatch):
    monkeypatch.setattr("kvlift.worker.prefix_load.HEAD_BYTES", 1)
    monkeypatch.setattr("kvlift.worker.prefix_load.MIN_CHUNKS_WITH_HEAD", 0)
    pool = Pool(blocks=128)
    with pool.cache() as cache:
        cache.save(range(1024), range(64)).result()
        pool.tensor[:, :, 64:] = 0
        loading = cache.load(range(1024), range(64, 128), layers=layers)
        assert loading.result().by_tier == {"host": 1024}
    assert len(loading._transfers) == 2
    for layer, (saved, loaded) in enumerate(zip(pool[range(64)], pool[range(64, 128)], strict=True)):
        assert loaded.equal(saved * (layer in layers))
