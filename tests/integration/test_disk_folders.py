"""What a folder holds is kept, and kept private, whatever happens to its drive, its quota and its modes."""

import errno
import fcntl
import mmap
import os
import shutil
import stat
import threading
import time
from contextlib import closing, contextmanager

import pytest

from kvlift import ConfigError
from kvlift.client import BlockingClient
from kvlift.core.places import PAGE
from kvlift.store.config import StoreConfig
from kvlift.store.trace_recorder import TraceRecorder
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE, MODELS_FILE, FolderFiles
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import RECORD
from kvlift.tiers.disk.shrinking import FolderShrinker
from kvlift.tiers.tier import ChunkInfo, TierFull, UpkeepUnfinished
from kvlift.units import MIB
from tests.support.commands import kvlift, report
from tests.support.drives import fill, small_file_system
from tests.support.faulty_tier import serving
from tests.support.kv import MARK, Pool, marked_pool
from tests.support.waiting import eventually

TOKENS, BLOCKS = range(256), range(16)
PREFIX_PAGES = 4 * 17


@contextmanager
def restarted(folders, scratch, prefixes):
    """A store on copies of these folders, since one in this process never lets go of its own. It holds `prefixes`."""
    copies = [scratch / folder.name for folder in folders]
    for folder, copy in zip(folders, copies, strict=True):
        if folder.exists():
            shutil.copytree(folder, copy)
    quota = len(copies) * OTHER_FILES + prefixes * PREFIX_PAGES * (PAGE + RECORD.size)
    with serving(StoreConfig(0, tuple(map(os.fsencode, copies)), quota).open_tiers(), MIB) as store:
        yield store


def save(pool, store, salts, model="test", **settings):
    with pool.cache(model, store=store, **settings) as cache:
        for salt in salts:
            cache.save(TOKENS, BLOCKS, str(salt)).result()
            cache.flush()


def save_to_folder(pool, folder, salts):
    """Through a store of its own, whose quota has room to spare."""
    with serving(DiskTier(folder, 8 * MIB), MIB) as store:
        save(pool, store, salts)


def restores(pool, store, salts, model="test", **settings):
    with pool.cache(model, store=store, **settings) as cache:
        for salt in salts:
            pool.assert_restores(cache, TOKENS, pool[BLOCKS], str(salt), tier="disk")


def shrunk(folder, prefixes):
    eventually(lambda: (folder / DATA_FILE).stat().st_size <= prefixes * PREFIX_PAGES * PAGE, 5)


@pytest.mark.parametrize("chunk_tokens", [64, 16], ids=["the same chunks", "more chunks than the index holds"])
def test_on_a_drive_that_others_fill_new_chunks_replace_old_ones_and_keep_their_name(tmp_path, chunk_tokens):
    pool, drive = Pool(), tmp_path / "drive"
    drive.mkdir()
    with small_file_system(drive, "size=6m"):
        with serving(DiskTier(drive / "kv", 64 * MIB), MIB, eviction="lru") as store:
            save(pool, store, range(11))
            for salt in range(20):
                fill(drive)
                save(pool, store, [salt], "new", chunk_tokens=chunk_tokens)
        with restarted([drive / "kv"], tmp_path, 100) as store:
            restores(pool, store, range(17, 20), "new", chunk_tokens=chunk_tokens)
            assert "new" in report("stats", "--store", store)["models"]


def test_a_full_drive_gives_up_a_chunk_for_a_models_name(tmp_path):
    pool = Pool()
    with small_file_system(tmp_path, "size=2m"), serving(DiskTier(tmp_path, 8 * MIB), MIB) as store:
        save(pool, store, [0])
        fill(tmp_path)
        with pool.cache("a newcomer", store=store) as cache:
            cache.flush()
            assert b"a newcomer" in (tmp_path / MODELS_FILE).read_bytes()
            assert cache.stats().disk_chunks == 3


def test_a_lower_quota_keeps_all_that_fits_and_says_what_it_drops(tmp_path, caplog, step_clock):
    pool = Pool()
    with serving(DiskTier(tmp_path / "kv", 8 * MIB), MIB) as store:
        save(pool, store, range(8), "old")
        save(pool, store, range(2))
        step_clock(120)
        save(pool, store, range(2, 6))
        kvlift("clear", "--store", store, "--model", "old")
    with restarted([tmp_path / "kv"], tmp_path / "fits", 6) as store:
        shrunk(tmp_path / "fits/kv", 6)
    assert "drop" not in caplog.text
    with restarted([tmp_path / "fits/kv"], tmp_path / "again", 6) as store:
        restores(pool, store, range(6))
    with restarted([tmp_path / "kv"], tmp_path / "less", 4) as store:
        shrunk(tmp_path / "less/kv", 4)
        restores(pool, store, range(2, 6))
    assert "drops the 8 least recently used chunks (544.00 KiB)" in caplog.text


def test_a_further_folder_takes_what_no_longer_fits_in_the_first(tmp_path, caplog):
    pool = Pool()
    save_to_folder(pool, tmp_path / "a", range(8))
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 8):
        shrunk(tmp_path / "two/a", 4)
    with restarted([tmp_path / "two/a", tmp_path / "two/b"], tmp_path / "again", 8) as store:
        restores(pool, store, range(8))
    assert "drop" not in caplog.text


def stored_keys(folder):
    """What a store would find if this one were killed now."""
    pages = (folder / DATA_FILE).stat().st_size // PAGE
    return {*DiskCatalog(pages, (folder / INDEX_FILE).read_bytes()[PAGE:], pages).entries}


def write(folder, name, pages=1):
    """Write a chunk as the store would. Returns whether that worked."""
    buffer = memoryview(mmap.mmap(-1, PAGE * pages))
    key = name.encode().ljust(32, b".")
    return run(folder.write(key, ChunkInfo(pages, 1, time.time()), [buffer]))


def run(operation):
    if not operation:
        return False
    try:
        operation.run()
    except (TierFull, UpkeepUnfinished):
        operation.end(False)
        return False
    operation.end(True)
    return True


@pytest.fixture
def folder_of_ten(tmp_path, monkeypatch):
    """A folder with ten chunks, which tries a full drive again at each upkeep."""
    monkeypatch.setattr("kvlift.tiers.disk.full_drive.FULL_SECONDS", 0)
    folder = DiskTier(tmp_path, 8 * MIB)
    for number in range(10):
        write(folder, str(number))
    return folder


def no_space(*_):
    raise OSError(errno.ENOSPC, "an injected fault")


def test_a_save_during_a_shrink_evicts_nothing_while_there_is_room(tmp_path, monkeypatch):
    pool, step = Pool(), FolderShrinker.step
    save_to_folder(pool, tmp_path / "a", range(8))
    monkeypatch.setattr(FolderShrinker, "step", lambda *_: None)
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 10) as store:
        save(pool, store, [0], "new")
        monkeypatch.setattr(FolderShrinker, "step", step)
        shrunk(tmp_path / "two/a", 5)
        restores(pool, store, range(8))
        restores(pool, store, [0], "new")


def test_eviction_can_pass_over_chunks_that_wait_to_move():
    catalog = DiskCatalog(4, b"", 0)
    keys = [bytes([number]) * 32 for number in range(4)]
    for key in keys:
        catalog.add(key, ChunkInfo(1, 1, 0), catalog.allocate(1))
    smaller = DiskCatalog(2, b"".join(record for _, record in sorted(catalog.unsaved_records.items())), 4)
    smaller.touch(keys[:2])
    assert smaller.allocate(2, spare_beyond_quota=True) == [(0, 2)]
    assert not smaller.allocate(1, spare_beyond_quota=True)
    assert {*smaller.entries} == {*keys[2:]}


@pytest.mark.parametrize("names", ["a", "ab"], ids=["within the file", "to another folder"])
def test_a_moved_chunks_old_copy_lasts_until_the_new_one_is_synced(tmp_path, monkeypatch, names):
    pool = Pool()
    with serving(DiskTier(tmp_path / "a", 8 * MIB), MIB) as store:
        save(pool, store, range(4), "old")
        save(pool, store, range(2))
        if names == "a":
            kvlift("clear", "--store", store, "--model", "old")
    keys, source = stored_keys(tmp_path / "a"), tmp_path / "two/a"
    synced, early, sync, destroy = {}, [], FolderFiles.sync, FolderFiles.destroy

    def noting_sync(files):
        sync(files)
        synced[files.folder] = (files.folder / INDEX_FILE).read_bytes(), stored_keys(files.folder)

    def checking_destroy(files, runs):
        if files.folder == source and runs:
            index, _ = synced.get(source, (b"", None))
            _, elsewhere = synced.get(tmp_path / "two/b", (None, set()))
            early.append(not keys <= stored_keys(source) | elsewhere or index != (source / INDEX_FILE).read_bytes())
        return destroy(files, runs)

    monkeypatch.setattr(FolderFiles, "sync", noting_sync)
    monkeypatch.setattr(FolderFiles, "destroy", checking_destroy)
    with restarted([tmp_path / name for name in names], tmp_path / "two", 4 * len(names)):
        shrunk(source, 4)
    assert early
    assert not any(early)


def test_chunks_that_a_kill_left_in_two_folders_count_once(tmp_path, caplog):
    pool = Pool()
    save_to_folder(pool, tmp_path / "a", range(4))
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 4):
        shrunk(tmp_path / "two/a", 2)
    with restarted([tmp_path / "a", tmp_path / "two/b"], tmp_path / "again", 4) as store:
        shrunk(tmp_path / "again/a", 2)
        restores(pool, store, range(4))
    assert "drop" not in caplog.text


def test_moving_chunks_evict_none_in_another_folder_and_drops_are_counted(tmp_path, caplog):
    first, second = DiskTier(tmp_path / "a", 8 * MIB), DiskTier(tmp_path / "b", 8 * MIB)
    for number in range(5):
        write(first, f"large {number}", PREFIX_PAGES // 4)
    for number in range(PREFIX_PAGES):
        write(second, f"small {number}")
    # That leaves enough free room for a large chunk, but in too many pieces.
    second.erase([*second.keys][::2])
    for folder in (first, second):
        run(folder.upkeep(durable=True))
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 2):
        eventually(lambda: "dropped 1" in caplog.text, 5)
    assert stored_keys(tmp_path / "two/b") == {*second.keys}
    assert len(stored_keys(tmp_path / "two/a")) == 4


def test_a_full_drive_that_refuses_overwrites_is_not_drained(folder_of_ten, monkeypatch):
    folder = folder_of_ten
    with monkeypatch.context() as full:
        full.setattr(os, "pwritev", no_space)
        for _minute in range(3):
            for _retry in range(3):
                assert not write(folder, "owed")
            run(folder.upkeep(durable=True))
    assert len(folder.keys) == 9
    assert write(folder, "owed")


def test_a_table_that_never_fits_costs_one_chunk(folder_of_ten, monkeypatch, caplog):
    folder = folder_of_ten
    monkeypatch.setattr(FolderFiles, "write_table", no_space)
    folder.set_model_names({b"a space": "a model"})
    for _minute in range(5):
        run(folder.upkeep(durable=True))
    assert len(folder.keys) == 9
    assert "no room for the models' names" in caplog.text


def test_a_chunk_that_is_cleared_while_it_moves_does_not_arrive(tmp_path, monkeypatch):
    save_to_folder(marked_pool(), tmp_path / "a", range(4))
    moving, go_on, read = threading.Event(), threading.Event(), FolderFiles.read
    monkeypatch.setattr(FolderFiles, "read", lambda *arguments: (read(*arguments), moving.set(), go_on.wait()))
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 4) as store:
        assert moving.wait(5)
        with closing(BlockingClient.connect(store)) as client:
            assert client.clear(None) == 16
        go_on.set()
        assert report("clear", "--store", store) == {"chunks": 0}
        assert not any(MARK in file.read_bytes() for file in (tmp_path / "two").glob("*/*"))


def test_a_start_that_fails_leaves_the_folder_alone(tmp_path):
    with pytest.raises(ConfigError, match="can't listen"):
        kvlift("serve", "--host-size", "1MB", "--disk-path", tmp_path / "kv", "--store", "/dev/null/socket")
    assert not (tmp_path / "kv").exists()


def test_direct_io_that_opens_and_then_fails_is_given_up(tmp_path, monkeypatch):
    def strict(call):
        def checked(descriptor, *rest):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "an injected fault")
            return call(descriptor, *rest)

        return checked

    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(os, name, strict(getattr(os, name)))
    pool = Pool()
    save_to_folder(pool, tmp_path / "kv", [0])
    with restarted([tmp_path / "kv"], tmp_path / "again", 100) as store:
        restores(pool, store, [0])


@pytest.mark.parametrize(("other_file", "folder_mode"), [(None, 0o700), ("notes.txt", 0o777)])
def test_wide_modes_are_narrowed_but_a_shared_folder_keeps_its_own(tmp_path, other_file, folder_mode):
    (folder := tmp_path / "kv").mkdir()
    files = [folder / INDEX_FILE, folder / DATA_FILE, folder / MODELS_FILE, tmp_path / "trace"]
    for path in [folder, *files, *[folder / str(other_file)] * bool(other_file)]:
        path.touch()
        path.chmod(0o777)
    assert not DiskTier(folder, MIB).problem
    TraceRecorder(tmp_path / "trace", MIB).close()
    assert not any(path.stat().st_mode & 0o077 for path in files)
    assert stat.S_IMODE(folder.stat().st_mode) == folder_mode


@pytest.mark.skipif(os.getuid() != 0, reason="needs the right to give a file away")
@pytest.mark.parametrize("name", [INDEX_FILE, DATA_FILE, MODELS_FILE, f"{MODELS_FILE}.new"])
def test_a_file_of_another_owner_is_refused(tmp_path, name):
    (tmp_path / name).touch(0o600)
    os.chown(tmp_path / name, 65534, -1)
    with pytest.raises(ConfigError, match=f"disk_path: .*{name}' belongs to user 65534"):
        DiskTier(tmp_path, MIB)
    with pytest.raises(ConfigError, match=r"trace_path: .* belongs to user 65534"):
        TraceRecorder(tmp_path / name, MIB)
