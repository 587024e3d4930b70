"""Saving to the disk tier and loading from it through a `Cache`, with real files and a real store."""

import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvlift
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE, MODELS_FILE
from kvlift.transfer.cpu import CpuMover
from kvlift.units import KIB
from tests.support.disk import BLOCKS, TOKENS, stored_before
from tests.support.kv import Pool, store_process
from tests.support.waiting import eventually


@pytest.mark.parametrize("packing", ["off", "on"])
def test_a_prefix_is_there_after_a_restart_and_is_then_in_host_memory(pool, tmp_path, packing):
    folder = tmp_path / "new" / "földer, with a comma"
    with stored_before(pool, [folder], packing=packing)() as cache:
        assert cache.lookup(TOKENS) == 384
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="host")
        assert cache.lookup(TOKENS, "another salt") == 0
        stats = cache.stats()
        assert stats.disk_read_bytes == stats.disk_stored_bytes == stats.stored_bytes
        assert (stats.disk_written_bytes, stats.kv_bytes, stats.loaded_tokens) == (0, 6 * 64 * KIB, 768)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {folder.name: 0o700, DATA_FILE: 0o600, INDEX_FILE: 0o600, MODELS_FILE: 0o600}
    with pool.cache("another model", disk_path=[folder]) as cache:
        assert cache.lookup(TOKENS) == 0


def test_a_load_says_how_much_each_tier_served(pool, tmp_path):
    with stored_before(pool, tmp_path)() as cache:
        cache.load(TOKENS[:128], range(32, 40)).result()
        loading = cache.load(TOKENS, range(32, 56), layers=range(2))
        loading.wait_layer(0)
        assert torch.equal(pool[range(32, 56)], pool[BLOCKS])
        assert (loading.tokens, loading.result().by_tier) == (384, {"host": 128, "disk": 256})


@pytest.mark.parametrize(("heads", "host_size"), [(2, "1MB"), (128, "9MB")])
def test_a_prefix_far_larger_than_host_memory_is_saved_and_loaded_whole(device, tmp_path, heads, host_size):
    blocks = 400 if heads == 2 else 32
    pool, tokens = Pool(device, blocks=2 * blocks, heads=heads), range(16 * blocks)
    with pool.cache(disk_path=tmp_path, host_size=host_size) as cache:
        assert cache.save(tokens, range(blocks)).result().tokens == len(tokens)
        for _ in range(2):
            pool.tensor[:, :, blocks:] = 0
            loaded = cache.load(tokens, range(blocks, 2 * blocks)).result()
            assert loaded.tokens == len(tokens) < 2 * loaded.by_tier["disk"]
            assert torch.equal(pool[range(blocks, 2 * blocks)], pool[range(blocks)])
        assert (cache.stats().dropped_chunks, cache.stats().leases) == (0, 0)


def test_a_save_that_spills_does_not_stage_its_rest_again_and_again(tmp_path, monkeypatch):
    staged, stage = [], CpuMover.stage
    monkeypatch.setattr(CpuMover, "stage", lambda *arguments: staged.append(len(arguments[2])) or stage(*arguments))
    with Pool(blocks=1600).cache(disk_path=tmp_path, host_size="1MB") as cache:
        assert cache.save(range(25600), range(1600)).result().tokens == 25600
    assert 400 < sum(staged) < 8 * 400


def test_loads_and_saves_at_once_through_a_tiny_arena(tmp_path):
    pool = Pool(blocks=500)
    with pool.cache(disk_path=tmp_path, host_size="1MB") as cache:

        def user(number):
            for turn in range(3):
                salt, target = f"{number} {turn}", range(100 * number, 100 * number + 100)
                assert cache.save(range(1600), range(100), salt).result().tokens == 1600
                pool.tensor[:, :, target.start : target.stop] = 0
                assert cache.load(range(1600), target, salt).result().tokens == 1600
                assert torch.equal(pool[target], pool[range(100)])

        with ThreadPoolExecutor(4) as users:
            list(users.map(user, range(1, 5)))


@pytest.mark.parametrize("writes", ["hit", "evicted"])
def test_a_sparing_policy_keeps_up_with_prefixes_nearly_as_large_as_ram(tmp_path, writes):
    pool = Pool(blocks=112)
    with pool.cache(disk_path=tmp_path, disk_writes=writes, host_size="1MB") as cache:
        for salt in "abc":
            assert cache.save(range(896), range(56), salt).result().tokens == 896
            if writes == "hit":
                cache.load(range(896), range(56, 112), salt).result()
                cache.flush()
    with pool.cache(disk_path=tmp_path) as cache:
        for salt in "abc":
            pool.assert_restores(cache, range(896), pool[range(56)], salt, tier="disk")


def test_a_second_store_says_who_has_the_folder_and_takes_over_when_it_is_free(tmp_path, caplog):
    pool = Pool()
    first = pool.cache(disk_path=tmp_path)
    first.save(TOKENS, BLOCKS, "first")
    with pool.cache(disk_path=tmp_path) as second:
        assert f"process {store_process(first).pid} on" in caplog.text
        second.save(TOKENS, BLOCKS, "second")
        second.flush()
        pool.assert_restores(second, TOKENS, pool[BLOCKS], "second")
        assert second.lookup(TOKENS, "first") == 0
        first.close()
        eventually(lambda: second.lookup(TOKENS, "first"))
    with pool.cache(disk_path=tmp_path) as third:
        for salt in ("first", "second"):
            pool.assert_restores(third, TOKENS, pool[BLOCKS], salt, tier="disk")


@pytest.mark.parametrize(
    ("writes", "counts"), [("all", (6, 6, 24, 24)), ("hit", (0, 6, 6, 6)), ("evicted", (0, 6, 17, 24))]
)
def test_what_each_policy_writes(tmp_path, writes, counts):
    pool, found = Pool(), []

    def count(cache):
        cache.flush()
        found.append(cache.stats().disk_chunks)

    with pool.cache(disk_path=tmp_path, disk_writes=writes, host_size="1MB") as cache:
        cache.save(TOKENS, BLOCKS)
        count(cache)
        cache.load(TOKENS, range(32, 56)).result()
        count(cache)
        for salt in "abc":
            cache.save(TOKENS, BLOCKS, salt)
            cache.flush()
        count(cache)
    with pool.cache(disk_path=tmp_path) as cache:
        count(cache)
    assert (found[:2], found[3]) == ([*counts[:2]], counts[3])
    assert found[2] == counts[2] or (writes == "evicted" and 9 <= found[2] < 24)


def test_old_kv_leaves_ram_and_disk_even_if_it_is_used_or_the_store_was_down(tmp_path):
    pool, marker = Pool(), bytes(range(100))
    pool.tensor.view(torch.uint8)[0, 0, 0, 0, 0, :100] = torch.tensor([*marker])
    stored_before(pool, tmp_path)
    assert marker in (tmp_path / DATA_FILE).read_bytes()
    time.sleep(1)
    with pool.cache(disk_path=tmp_path, max_age="1s") as cache:
        assert cache.lookup(TOKENS) == 0
        assert cache.save(TOKENS, BLOCKS).result().tokens == 384
        eventually(lambda: not cache.load(TOKENS, range(32, 56)).result().tokens)
        cache.flush()
        assert (cache.stats().chunks, cache.stats().disk_chunks) == (0, 0)
    assert marker not in (tmp_path / DATA_FILE).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disk_size": "1GB"}, "needs a disk_path"),
        ({"disk_path": "x", "disk_size": 500}, "with its unit"),
        ({"disk_path": "x,./x"}, "different folders"),
        ({"disk_path": "x,y", "disk_size": "9MB"}, "for each folder"),
        ({"disk_path": __file__}, "is not a folder"),
        ({"disk_writes": "some"}, '"all", "hit" or "evicted"'),
        ({"max_age": "soon"}, '"7d"'),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(kvlift.ConfigError, match=message):
        Pool().cache(**settings)
