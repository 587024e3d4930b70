"""The object tier in a shared folder."""

import os
import shutil
import stat
from contextlib import suppress

import pytest
import torch

from kvlift import Group, PagedKV
from kvlift.config import load_settings
from kvlift.errors import ConfigError, KVLiftError
from kvlift.tiers.object_store import sweeper
from kvlift.tiers.object_store.folder import FolderBucket
from kvlift.units import MIB
from tests.support.buckets import (  # noqa: F401 - tests and fixtures
    BLOCKS,
    SPOILERS,
    TOKENS,
    TestObjectTier,
    chunk_names,
    host,
    host_with,
    key_file,
    name_of,
    pool,
    publish,
    stored_bytes,
)
from tests.support.commands import report
from tests.support.drives import small_file_system
from tests.support.kv import AXES, gaussian
from tests.support.waiting import eventually

# ruff: noqa: F811 - the fixtures are imported


class Folder:
    shortest_max_age = 2
    time_resolution = 0

    def __init__(self, path):
        self.path = path
        self.url = f"file://{path}"

    def sizes(self):
        sizes = {}
        for folder, _, names in os.walk(self.path):
            for name in names:
                with suppress(FileNotFoundError):
                    sizes[os.path.relpath(f"{folder}/{name}", self.path)] = os.path.getsize(f"{folder}/{name}")
        return sizes

    def read(self, name):
        return (self.path / name).read_bytes()

    def write(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)

    def delete(self, name):
        (self.path / name).unlink()


@pytest.fixture
def bucket(tmp_path):
    return Folder(tmp_path / "shared folder")


def test_files_and_folders_are_private(host, bucket):
    publish(host())
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [bucket.path, *bucket.path.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_folder_that_is_not_mounted_fails_at_start(pool, tmp_path):
    with pytest.raises(ConfigError, match=r"^object_url: can't use .*: mount or make the folder"):
        pool.cache(object_url=f"file://{tmp_path}/not mounted/kv")


def test_clear_takes_what_a_killed_writer_left_and_follows_no_link(host, bucket, tmp_path):
    cache = host()
    publish(cache, salt="acme")
    name = name_of(cache, 0, salt="acme")
    (bucket.path / name).rename(bucket.path / f"{name}.draft-0123abcd")
    outside = shutil.copytree(bucket.path / "kvlift-1/chunks", tmp_path / "outside")
    (bucket.path / "kvlift-1/chunks/link").symlink_to(outside)
    assert report("clear", "--object-url", bucket.url, "--salt", "acme") == {"chunks": 0, "object_chunks": 6}
    assert not chunk_names(bucket)
    assert sum(path.is_file() for path in outside.rglob("*")) == 6


def test_clear_refuses_a_folder_that_no_store_has_used(bucket):
    with pytest.raises(KVLiftError, match="is not a kvlift folder"):
        report("clear", "--object-url", bucket.url)
    assert not bucket.path.exists()


@pytest.mark.parametrize("url", ["file:///shared%20folder", "file://localhost/shared", "s3://id:hunter2@bucket"])
def test_a_url_that_would_be_misread_is_refused(url):
    with pytest.raises(ConfigError, match=r"^object_url .*: write ") as raised:
        load_settings({"object_url": url})
    assert "hunter2" not in str(raised.value)


def test_an_object_cut_short_is_damaged_even_if_ram_has_the_lost_bytes(host, pool, bucket):
    """The lost bytes are zeros here, as new RAM is. So the checksum of the room that it is read into is right."""
    pool.tensor[-1, :, 12:16] = 0
    first = host()
    publish(first)
    SPOILERS["cut at a page"](bucket, name_of(first, 3))
    second = host()
    pool.assert_restores(second, TOKENS, pool[range(12)], tier="object")
    assert second.stats().object_damaged_chunks == 1


def test_a_clear_is_not_called_done_because_an_earlier_one_is(host, bucket, monkeypatch):
    cache = host()
    publish(cache, salt="acme")
    publish(cache, salt="initech")
    stuck_names = {name_of(cache, 0, salt=salt).removeprefix("kvlift-1/") for salt in ("acme", "initech")}
    delete = FolderBucket.delete
    upkeep = cache.server._tiering.shared_tiers[-1]._upkeep

    def delete_or_fail(folder, names):
        if len(upkeep.wipes) < 2 and stuck_names.intersection(names):
            raise OSError("injected")
        delete(folder, names)

    monkeypatch.setattr(FolderBucket, "delete", delete_or_fail)
    monkeypatch.setattr("kvlift.tiers.operation_queue.OPEN_SECONDS", 0)
    for salt in ("acme", "initech"):
        with pytest.raises(KVLiftError, match="maybe not the object tier"):
            report("clear", "--store", cache.store, "--salt", salt, "--yes")
    assert len(chunk_names(bucket)) == 6


def test_a_lost_secret_is_put_back(host, pool, bucket):
    first = host()
    publish(first)
    bucket.delete("kvlift-1/secret")
    first.server._tiering.shared_tiers[-1]._upkeep.note_failure()
    eventually(lambda: "kvlift-1/secret" in bucket.sizes())
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], tier="object")


def test_a_prefix_in_use_outlasts_a_flood(host, pool, bucket, monkeypatch):
    monkeypatch.setattr(sweeper, "MIN_REWRITE_AGE", 0)
    cache = host(object_size="2MB")
    publish(cache, salt="in use")
    publish(cache, salt="idle")
    for start in range(45):
        publish(cache, range(start, start + 128))
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], "in use")
    second = host()
    pool.assert_restores(second, TOKENS, pool[BLOCKS], "in use", "object")
    assert second.lookup(TOKENS, "idle") == 0


def test_a_full_file_system_makes_room_by_the_automatic_quota(pool, tmp_path):
    with small_file_system(tmp_path, "size=4m"), host_with(pool, object_url=f"file://{tmp_path}") as cache:
        for start in range(20):
            publish(cache, range(start, start + 384))
        assert MIB < stored_bytes(Folder(tmp_path)) < 2.5 * MIB
        assert cache.stats().object_errors == 0


def test_a_hybrid_model_hits_up_to_its_last_state(pool, bucket):
    full, window = gaussian((2, 1, 2, 64, 16, 1, 64))
    states = gaussian((1, 16, 1000), torch.float32)
    groups = {"full": Group(full, AXES), "window": Group(window, AXES, window=80)}
    pool.kv = PagedKV({**groups, "state": Group(states, "block opaque:gdn", state=True, block_size=64)})
    with host_with(pool, object_url=bucket.url) as first:
        blocks = {"full": range(32), "window": range(32), "state": [-1, 1, -1, 3, -1, -1, -1, -1]}
        assert first.save(range(512), blocks).result().tokens == 256
    with host_with(pool, object_url=bucket.url) as second:
        target = {"full": range(32, 64), "window": range(32, 64), "state": range(8, 16)}
        assert second.load(range(512), target).result().by_tier == {"object": 256}
    assert torch.equal(full[:, :, 32:48], full[:, :, :16])
    assert torch.equal(window[:, :, 43:48], window[:, :, 11:16])
    assert torch.equal(states[:, 11], states[:, 3])
