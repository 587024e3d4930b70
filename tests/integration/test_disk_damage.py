"""A folder that is damaged, vanishes or has its store killed gives exact bytes or a miss."""

import os
import random
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvlift
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE, MODELS_FILE
from kvlift.transfer import save_layout
from kvlift.transfer.chunk import FRONT
from kvlift.units import MIB
from tests.support.disk import BLOCKS, CHUNK, TOKENS, bytes_used, stored_before
from tests.support.drives import flip
from tests.support.kv import AXES, Pool, bits, gaussian, keys_of, store_process
from tests.support.waiting import eventually

DAMAGE = {
    "a bit of KV": (lambda folder: flip(folder / DATA_FILE, 2 * CHUNK + 9000), 128),
    "a bit of a key": (lambda folder: flip(folder / DATA_FILE, 2 * CHUNK + 40), 128),
    "a bit of a size": (lambda folder: flip(folder / DATA_FILE, 2 * CHUNK + 15), 128),
    "truncated chunks": (lambda folder: os.truncate(folder / DATA_FILE, 3 * CHUNK - 1), 128),
    "no chunks": (lambda folder: (folder / DATA_FILE).unlink(), 0),
    "no index": (lambda folder: (folder / INDEX_FILE).unlink(), 0),
    "no folder": (shutil.rmtree, 0),
    "a bit of the version": (lambda folder: flip(folder / INDEX_FILE, 8), 384),
    "a random index": (lambda folder: (folder / INDEX_FILE).write_bytes(random.Random(0).randbytes(9999)), 0),
    "random names": (lambda folder: (folder / MODELS_FILE).write_bytes(b"\xc1\xff"), 384),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_gives_exact_bytes_or_a_miss_and_heals(tmp_path, damage):
    """Cases 10 and 25."""
    pool, (spoil, left) = Pool(), DAMAGE[damage]
    start = stored_before(pool, folder := tmp_path / "disk")
    spoil(folder)
    with start() as cache:
        pool.assert_restores(cache, TOKENS, pool[range(left // 16)], tier="disk")
        assert cache.lookup(TOKENS) == left
        assert cache.stats().disk_damaged_chunks == (damage.startswith("a bit") and left < 384)
        cache.save(TOKENS, BLOCKS)
    with start() as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")


def test_a_chunk_of_an_unknown_codec_ends_the_hit_and_is_kept(tmp_path, monkeypatch, caplog):
    def pack_as_a_later_release(magic, version, codec, *other_fields):
        return FRONT.pack(magic, version, 99, *other_fields)

    pool = Pool()
    with pool.cache(disk_path=tmp_path) as cache:
        cache.save(TOKENS[:128], BLOCKS[:8]).result()
        monkeypatch.setattr(save_layout, "FRONT", SimpleNamespace(pack=pack_as_a_later_release))
        cache.save(TOKENS, BLOCKS)
    for _ in range(2):
        with pool.cache(disk_path=tmp_path) as cache:
            pool.assert_restores(cache, TOKENS, pool[range(8)], tier="disk")
            assert cache.stats().errors > 0
            assert cache.lookup(TOKENS) == len(TOKENS)
    assert "upgrade kvlift" in caplog.text


def test_a_folder_that_vanishes_while_in_use_is_filled_again(tmp_path):
    pool, folder = Pool(), tmp_path / "disk"
    with pool.cache(disk_path=folder) as cache:
        cache.save(TOKENS, BLOCKS)
        cache.flush()
        shutil.rmtree(folder)
        eventually((folder / MODELS_FILE).exists)
        pool.assert_restores(cache, TOKENS, pool[BLOCKS])
    with pool.cache(disk_path=folder) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")


def hybrid(device):
    tensors = {name: gaussian((1, 2, 48, 16, 2, 64), device=device, seed=n) for n, name in enumerate(["all", "near"])}
    groups = {
        name: kvlift.Group(tensor, AXES, window=64 if name == "near" else None) for name, tensor in tensors.items()
    }
    return tensors, groups, kvlift.PagedKV(groups)


def test_a_hybrid_whose_store_is_killed_among_its_writes_keeps_what_was_flushed(tmp_path):
    """Case 28's second half."""
    tensors, groups, kv = hybrid("cpu")

    def restored(cache, salt):
        for tensor in tensors.values():
            tensor[:, :, 24:] = 0
        loaded = cache.load(TOKENS, dict.fromkeys(groups, range(24, 48)), salt).result()
        end = loaded.tokens // 16
        for tensor, first in zip(map(bits, tensors.values()), (0, max(0, end - 4)), strict=True):
            assert torch.equal(tensor[:, :, first:end], tensor[:, :, 24 + first : 24 + end])
        return loaded.by_tier

    def a_kill_tears(folder):
        with kvlift.Cache(kv, "m", host_size="8MB", disk_path=folder) as cache:
            cache._worker._session._launcher.start, store = Path("/gone").stat, store_process(cache)
            cache.save(TOKENS, dict.fromkeys(groups, BLOCKS), "flushed").result()
            cache.flush()
            cache.save(TOKENS, dict.fromkeys(groups, BLOCKS), "later").result()
            store.kill()
        with kvlift.Cache(kv, "m", host_size="8MB", disk_path=folder) as cache:
            assert restored(cache, "flushed") == {"disk": 384}
            return restored(cache, "later") != {"disk": 384}

    assert any(a_kill_tears(tmp_path / str(round)) for round in range(20))


def test_a_hybrid_falls_back_to_an_earlier_window_when_a_chunk_is_bad(device, tmp_path):
    """Case 25."""
    tensors, groups, kv = hybrid(device)
    with kvlift.Cache(kv, "m", host_size="1MB", disk_path=tmp_path) as cache:
        cache.save(TOKENS, dict.fromkeys(groups, BLOCKS))
        bad = keys_of(cache, TOKENS, None)[6 * len(groups) - 1]
    flip(tmp_path / DATA_FILE, (tmp_path / DATA_FILE).read_bytes().index(bad) + 5000)
    with kvlift.Cache(kv, "m", host_size="1MB", disk_path=tmp_path) as cache:
        assert cache.load(TOKENS, dict.fromkeys(groups, range(24, 48))).result().by_tier == {"disk": 320}
    for tensor, first in zip(map(bits, tensors.values()), (0, 16), strict=True):
        assert torch.equal(tensor[:, :, first:20], tensor[:, :, 24 + first : 44])


def test_a_store_killed_at_any_moment_keeps_what_was_flushed(tmp_path, monkeypatch):
    """Case 28, fifty times. The quota holds 18 prefixes, and a round saves fewer than 8."""
    pool, chance, quota = Pool(), random.Random(0), 8 * MIB
    flushed, attempted, torn = [], [], set()

    monkeypatch.setattr("kvlift.cache.cache.SAVE_WAIT_SECONDS", 0.05)

    def save(cache, name):
        attempted.append(name)
        return cache.save(TOKENS, range(name % 8, name % 8 + 24), str(name))

    for round in range(0, 500, 10):
        with pool.cache(disk_path=tmp_path, disk_size=quota, host_size="1MB") as cache:
            assert bytes_used(tmp_path) <= quota
            for name in attempted[-8:]:
                hit = cache.lookup(TOKENS, str(name))
                assert hit == 384 or name not in flushed
                target = range(40, 64)
                pool.tensor[:, :, 40:] = 0
                loaded = cache.load(TOKENS, target, str(name)).result().tokens // 16
                assert loaded == 24 or name not in flushed
                torn |= {name} if loaded < 24 else set()
                assert torch.equal(pool[target[:loaded]], pool[range(name % 8, name % 8 + loaded)])
            eventually(lambda: save(cache, round).result().tokens == 384)  # noqa: B023
            cache.flush()
            flushed.append(round)
            store = store_process(cache)
            # This cache gets no new store, so the next one finds the folder as the kill left it.
            cache._worker._session._launcher.start = Path("/gone").stat
            for name in range(round + 1, round + 4):
                save(cache, name)
            time.sleep(chance.uniform(0, 0.008))
            store.kill()
    # The kills did land among the writes.
    assert len(torn) > 5
