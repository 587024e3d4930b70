"""The disk tier through a `Cache`, with real files and a real store."""

import os
import random
import shutil
import stat
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import kvlift
from kvlift.tiers.disk.files import DATA, HEADER, INDEX, MAGIC, MODELS
from kvlift.transfer.cpu import CpuMover
from kvlift.units import KIB, MIB
from tests.support import ROOT
from tests.support.drives import small_file_system
from tests.support.kv import AXES, Pool, bits, client_of, eventually, gaussian, keys_of, store_process

TOKENS, BLOCKS = range(384), range(24)
CHUNK = 68 * KIB
FIXTURE = ROOT / "tests/support/stored/format-1"


def used(folder):
    return sum(max(own.st_size, 512 * own.st_blocks) for own in map(Path.stat, folder.iterdir()))


def stored_before(pool, folder, **settings):
    with pool.cache(disk_path=folder, **settings) as cache:
        cache.save(TOKENS, BLOCKS)
    return lambda: pool.cache(disk_path=folder, **settings)


@pytest.mark.parametrize("packing", ["off", "on"])
def test_a_prefix_is_there_after_a_restart_and_is_then_promoted(pool, tmp_path, packing):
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
    assert modes == {folder.name: 0o700, DATA: 0o600, INDEX: 0o600, MODELS: 0o600}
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
    monkeypatch.setattr(CpuMover, "stage", lambda *own: staged.append(len(own[2])) or stage(*own))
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


def hybrid(device):
    tensors = {name: gaussian((1, 2, 48, 16, 2, 64), device=device, seed=n) for n, name in enumerate(["all", "near"])}
    groups = {name: kvlift.Group(own, AXES, window=64 if name == "near" else None) for name, own in tensors.items()}
    return tensors, groups, kvlift.PagedKV(groups)


def test_a_hybrid_whose_store_is_killed_among_its_writes_keeps_what_was_flushed(tmp_path):
    """Case 28's second half."""
    tensors, groups, kv = hybrid("cpu")

    def restored(cache, salt):
        for own in tensors.values():
            own[:, :, 24:] = 0
        loaded = cache.load(TOKENS, dict.fromkeys(groups, range(24, 48)), salt).result()
        end = loaded.tokens // 16
        for own, first in zip(map(bits, tensors.values()), (0, max(0, end - 4)), strict=True):
            assert torch.equal(own[:, :, first:end], own[:, :, 24 + first : 24 + end])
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
    flip(tmp_path / DATA, (tmp_path / DATA).read_bytes().index(bad) + 5000)
    with kvlift.Cache(kv, "m", host_size="1MB", disk_path=tmp_path) as cache:
        assert cache.load(TOKENS, dict.fromkeys(groups, range(24, 48))).result().by_tier == {"disk": 320}
    for own, first in zip(map(bits, tensors.values()), (0, 16), strict=True):
        assert torch.equal(own[:, :, first:20], own[:, :, 24 + first : 44])


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 4]), offset)


DAMAGE = {
    "a bit of KV": (lambda folder: flip(folder / DATA, 2 * CHUNK + 9000), 128),
    "a bit of a key": (lambda folder: flip(folder / DATA, 2 * CHUNK + 40), 128),
    "a bit of a size": (lambda folder: flip(folder / DATA, 2 * CHUNK + 15), 128),
    "truncated chunks": (lambda folder: os.truncate(folder / DATA, 3 * CHUNK - 1), 128),
    "no chunks": (lambda folder: (folder / DATA).unlink(), 0),
    "no index": (lambda folder: (folder / INDEX).unlink(), 0),
    "no folder": (shutil.rmtree, 0),
    "a bit of the version": (lambda folder: flip(folder / INDEX, 8), 384),
    "a random index": (lambda folder: (folder / INDEX).write_bytes(random.Random(0).randbytes(9999)), 0),
    "random names": (lambda folder: (folder / MODELS).write_bytes(b"\xc1\xff"), 384),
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


def test_a_folder_that_vanishes_while_in_use_is_filled_again(tmp_path):
    pool, folder = Pool(), tmp_path / "disk"
    with pool.cache(disk_path=folder) as cache:
        cache.save(TOKENS, BLOCKS)
        cache.flush()
        shutil.rmtree(folder)
        eventually((folder / MODELS).exists)
        pool.assert_restores(cache, TOKENS, pool[BLOCKS])
    with pool.cache(disk_path=folder) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")


@pytest.mark.parametrize("options", ["size=1m", "ro"])
def test_a_full_or_read_only_disk_costs_only_hits(tmp_path, caplog, options):
    pool = Pool()
    with small_file_system(tmp_path, options), pool.cache(disk_path=tmp_path, disk_size="64MB") as cache:
        for salt in "abcdef":
            assert cache.save(TOKENS, BLOCKS, salt).result().tokens == 384
            cache.flush()
            pool.assert_restores(cache, TOKENS, pool[BLOCKS], salt)
        assert cache.stats().disk_skipped_chunks
        assert cache.stats().disk_chunks <= (0 if options == "ro" else 14)
    assert ("Read-only file system" in caplog.text) == (options == "ro")


def test_a_drive_that_fills_before_its_quota_turns_over_and_can_be_cleared(tmp_path):
    pool = Pool()
    with small_file_system(tmp_path, "size=2m"):
        with pool.cache(disk_path=tmp_path, disk_size="64MB", host_size="1MB") as cache:
            for salt in map(str, range(8)):
                cache.save(TOKENS, BLOCKS, salt)
                cache.flush()
                eventually(lambda: not client_of(cache).contents().problems)
        with pool.cache(disk_path=tmp_path, disk_size="64MB") as cache:
            pool.assert_restores(cache, TOKENS, pool[BLOCKS], "7", tier="disk")
        with suppress(OSError):
            (tmp_path / "filler").write_bytes(bytes(MIB))
        with pool.cache("another model", disk_path=tmp_path, disk_size="64MB") as cache:
            assert client_of(cache).clear(None) > 20
        with pool.cache(disk_path=tmp_path, disk_size="64MB") as cache:
            assert cache.stats().disk_chunks == 0


def test_a_save_right_after_a_clear_waits_for_the_room(tmp_path):
    pool = Pool(blocks=480)
    with pool.cache(disk_path=tmp_path, disk_size="8MB", host_size="16MB") as cache:
        for salt in "ab":
            client_of(cache).clear(None)
            cache.save(range(7040), range(440), salt)
            cache.flush()
            assert cache.stats().disk_chunks == 110


def test_folders_on_one_drive_share_its_automatic_size(tmp_path):
    with Pool().cache(disk_path=[tmp_path / "a", tmp_path / "b"]) as cache:
        assert 0.4 < cache.stats().disk_capacity_bytes / shutil.disk_usage(tmp_path).free < 0.55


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


def test_the_quota_is_used_and_kept_over_restarts_and_spares_other_files(tmp_path):
    pool = Pool(blocks=32, heads=128)
    (tmp_path / "notes.txt").write_text("mine")
    for run, quota in enumerate((128, 128, 64)):
        with pool.cache(disk_path=tmp_path, disk_size=quota * MIB, host_size="32MB") as cache:
            # Saves that come while the folder shrinks may reach it in another order.
            eventually(lambda: used(tmp_path) <= quota * MIB)  # noqa: B023
            for number in range(10):
                cache.save(range(256), range(16), f"{run} {number}").result()
            cache.flush()
            assert 0.9 * quota * MIB < cache.stats().disk_stored_bytes < used(tmp_path) <= quota * MIB
    with pool.cache(disk_path=tmp_path, host_size="32MB") as cache:
        pool.assert_restores(cache, range(256), pool[range(16)], "2 9", tier="disk")
        # Of the prefix that was being evicted, the head is left.
        assert [cache.lookup(range(256), f"2 {number}") for number in range(5, 9)] == [0, 192, 256, 256]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_of_a_prefix_larger_than_the_quota_the_head_is_kept(tmp_path):
    pool = Pool(blocks=1280)
    with pool.cache(disk_path=tmp_path, disk_size="8MB", host_size="2MB") as cache:
        cache.save(range(12800), range(800))
    with pool.cache(disk_path=tmp_path) as cache:
        hit = cache.lookup(range(12800))
        assert hit // 64 * CHUNK > 7 * MIB
        pool.assert_restores(cache, range(hit), pool[range(hit // 16)], tier="disk")


def test_several_drives_share_the_chunks_in_whatever_order_they_are_named(tmp_path):
    pool, folders = Pool(), [tmp_path / "a", tmp_path / "b"]
    stored_before(pool, ",".join(map(str, folders)), disk_size="16MB")
    with pool.cache(disk_path=folders[::-1]) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")
    with pool.cache(disk_path=folders[0]) as cache:
        assert cache.stats().disk_chunks == 3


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
    assert marker in (tmp_path / DATA).read_bytes()
    time.sleep(1)
    with pool.cache(disk_path=tmp_path, max_age="1s") as cache:
        assert cache.lookup(TOKENS) == 0
        assert cache.save(TOKENS, BLOCKS).result().tokens == 384
        eventually(lambda: not cache.load(TOKENS, range(32, 56)).result().tokens)
        cache.flush()
        assert (cache.stats().chunks, cache.stats().disk_chunks) == (0, 0)
    assert marker not in (tmp_path / DATA).read_bytes()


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
            assert used(tmp_path) <= quota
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


def test_a_stored_folder_of_each_format_still_opens(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    tensor = torch.zeros(2, 2, 8, 16, 1, 32, dtype=torch.bfloat16)
    with kvlift.Cache(kvlift.PagedKV(tensor, AXES), "fixture", host_size="1MB", disk_path=folder) as cache:
        for salt in ("raw", "packed"):
            tensor.zero_()
            assert cache.load(range(128), range(8), salt).result().by_tier == {"disk": 128}
            assert torch.equal(tensor, (torch.arange(tensor.numel()) * 7 % 61 - 30).view(tensor.shape) / 16)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    front = HEADER.pack(MAGIC, 2)
    with (folder / INDEX).open("r+b") as file:
        file.write(front + zlib.crc32(front).to_bytes(4, "little"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(kvlift.ConfigError, match=r"disk_path: .* has format 2, and this kvlift knows 1"):
        Pool().cache(disk_path=folder, disk_size="8MB")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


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
