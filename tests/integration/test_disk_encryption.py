"""An encrypted folder holds no plain KV, and a store with another key leaves it as it is."""

import logging
import shutil
from contextlib import closing, contextmanager
from itertools import count

import pytest

from kvlift import ConfigError
from kvlift.client import BlockingClient
from kvlift.core.places import PAGE
from kvlift.core.tenants import tenant_of
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import RECORD
from kvlift.tiers.encryption import ChunkCipher
from kvlift.units import MIB
from tests.support.commands import report
from tests.support.drives import flip
from tests.support.faulty_tier import serving
from tests.support.former_names import Engine
from tests.support.kv import MARK, marked_pool
from tests.support.waiting import eventually

# `make test-gpu` collects this file too, and may lack the extra.
pytest.importorskip("cryptography")

TOKENS, BLOCKS = range(256), range(16)
PREFIX_PAGES = 4 * 17
KEY = ChunkCipher(b"a" * 32)
OTHER_KEY = ChunkCipher(b"b" * 32)


@pytest.fixture
def pool():
    return marked_pool()


class Folder:
    """Each store gets a copy of the last one's files, since a store in this process never lets go of its own."""

    def __init__(self, parent):
        self._paths = (parent / f"kv{number}" for number in count())
        self.path = next(self._paths)
        self.path.mkdir()

    def unlock(self):
        self.path = shutil.copytree(self.path, next(self._paths))
        return self.path

    @contextmanager
    def store(self, cipher, prefixes=8, **config):
        quota = OTHER_FILES + prefixes * PREFIX_PAGES * (PAGE + RECORD.size)
        with serving(DiskTier(self.unlock(), quota, cipher=cipher), MIB, **config) as store:
            yield store

    def chunks_and_records(self):
        return (self.path / DATA_FILE).read_bytes(), (self.path / INDEX_FILE).read_bytes()[PAGE:]

    def has_plain_kv(self):
        return any(MARK in file.read_bytes() for file in self.path.iterdir())


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def save(pool, store, *salts):
    with pool.cache(store=store) as cache:
        for salt in salts:
            cache.save(TOKENS, BLOCKS, salt).result()
            cache.flush()


def assert_restores(pool, store, salt):
    with pool.cache(store=store) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], salt, tier="disk")


def test_the_setting_encrypts_a_folder_that_the_commands_then_use_without_it(pool, tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    settings = {"disk_path": tmp_path / "kv", "disk_size": "8MB", "encryption_key_file": tmp_path / "key"}
    with pool.cache(**settings) as cache:
        for salt in "ab":
            cache.save(TOKENS, BLOCKS, salt).result()
    assert not any(MARK in file.read_bytes() for file in (tmp_path / "kv").iterdir())
    assert report("clear", "--disk-path", tmp_path / "kv", "--salt", "a")["chunks"] == 4
    with pool.cache(**settings) as cache:
        assert cache.lookup(TOKENS, "a") == 0
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], "b", tier="disk")


def test_a_missing_key_file_fails_the_start_before_a_folder_is_made(pool, tmp_path):
    with pytest.raises(ConfigError, match="encryption_key_file: can't read"):
        pool.cache(disk_path=tmp_path / "kv", encryption_key_file=tmp_path / "key")
    assert not (tmp_path / "kv").exists()


@pytest.mark.parametrize(
    ("first_key", "second_key", "content"),
    [(KEY, OTHER_KEY, "chunks of another key"), (KEY, None, "encrypted chunks"), (None, KEY, "chunks that are not")],
    ids=["wrong key", "no key", "plain folder"],
)
def test_another_key_misses_and_destroys_nothing_until_the_folder_is_cleared(
    pool, folder, caplog, first_key, second_key, content
):
    with folder.store(first_key) as store:
        save(pool, store, "a", "b")
    assert folder.has_plain_kv() == (first_key is None)
    before = folder.chunks_and_records()

    # Its quota is too small for both prefixes.
    with folder.store(second_key, prefixes=1) as store, pool.cache(store=store) as cache:
        assert cache.lookup(TOKENS, "a") == 0
        cache.save(TOKENS, BLOCKS, "c").result()
        with closing(BlockingClient.connect(store)) as client:
            assert client.flush()
            assert client.contents().models["test"]["disk"][0] == 8
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert f"holds {content}" in line
    assert folder.chunks_and_records() == before
    with folder.store(first_key) as store:
        assert_restores(pool, store, "a")

    with folder.store(second_key) as store, closing(BlockingClient.connect(store)) as client:
        for salt in "ab":
            assert client.contents().problems
            assert client.clear(None, tenants=[tenant_of(salt)]) == 4
            assert client.flush()
        assert not client.contents().problems
        save(pool, store, "c")
    assert folder.has_plain_kv() == (second_key is None)
    with folder.store(second_key) as store:
        assert_restores(pool, store, "c")


def test_max_age_empties_a_folder_of_another_key(pool, folder, step_clock):
    with folder.store(None) as store:
        save(pool, store, "a", "b")
    step_clock(7200)
    with folder.store(KEY, max_age=3600) as store:
        save(pool, store, "c")
    assert not folder.has_plain_kv()
    with folder.store(KEY) as store:
        assert_restores(pool, store, "c")


def test_plain_kv_without_records_is_destroyed_when_the_folder_takes_a_key(pool, folder):
    with folder.store(None) as store:
        save(pool, store, "a", "b")
    (folder.path / INDEX_FILE).unlink()
    with folder.store(KEY) as store:
        save(pool, store, "c")
    assert not folder.has_plain_kv()


def test_a_flipped_bit_is_a_damaged_chunk_and_a_damaged_header_costs_nothing(pool, folder):
    with folder.store(KEY) as store:
        save(pool, store, "a")
    flip(folder.path / DATA_FILE, 2 * 17 * PAGE + 5000)
    flip(folder.path / INDEX_FILE, 30)
    with folder.store(KEY) as store, pool.cache(store=store) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS[:8]], "a", tier="disk")
        assert cache.stats().disk_damaged_chunks == 1


def test_chunks_stay_encrypted_when_a_lower_quota_moves_them(pool, folder):
    with folder.store(KEY) as store:
        save(pool, store, "a", "b")
        with closing(BlockingClient.connect(store)) as client:
            client.clear(None, tenants=[tenant_of("a")])
    with folder.store(KEY, prefixes=1) as store:
        eventually(lambda: (folder.path / DATA_FILE).stat().st_size <= PREFIX_PAGES * PAGE, 10)
        assert_restores(pool, store, "b")
    assert not folder.has_plain_kv()


def test_adopted_chunks_load_and_move_to_another_folder_under_their_new_keys(folder, tmp_path):
    with folder.store(KEY) as store, closing(Engine("old", store=store)) as engine:
        engine.save()
    with folder.store(KEY) as store, closing(Engine("new", "old", store=store)) as engine:
        assert engine.restored_from() == "disk"
    tiers = [DiskTier(folder.unlock(), OTHER_FILES + 2 * PAGE, cipher=KEY), DiskTier(tmp_path / "new", 8 * MIB, 1, KEY)]
    tiers[0].neighbours = tiers[1:]
    with serving(tiers, 4 * MIB) as store, closing(Engine("new", store=store)) as engine:
        eventually(lambda: (folder.path / DATA_FILE).stat().st_size <= PAGE, 10)
        assert engine.restored_from() == "disk"
