"""The disk tier within its quota, on drives that fill up, and over several folders."""

import shutil
from contextlib import suppress

import pytest

from kvlift.units import MIB
from tests.support.disk import BLOCKS, CHUNK, TOKENS, bytes_used, stored_before
from tests.support.drives import small_file_system
from tests.support.kv import Pool, client_of
from tests.support.waiting import eventually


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


def test_the_quota_is_used_and_kept_over_restarts_and_spares_other_files(tmp_path):
    pool = Pool(blocks=32, heads=128)
    (tmp_path / "notes.txt").write_text("mine")
    for run, quota in enumerate((128, 128, 64)):
        with pool.cache(disk_path=tmp_path, disk_size=quota * MIB, host_size="32MB") as cache:
            # Saves that come while the folder shrinks may reach it in another order.
            eventually(lambda: bytes_used(tmp_path) <= quota * MIB)  # noqa: B023
            for number in range(10):
                cache.save(range(256), range(16), f"{run} {number}").result()
            cache.flush()
            assert 0.9 * quota * MIB < cache.stats().disk_stored_bytes < bytes_used(tmp_path) <= quota * MIB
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
