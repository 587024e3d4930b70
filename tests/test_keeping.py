"""What a folder holds is kept, and kept private, whatever happens to its drive, its quota and its modes."""

import errno
import fcntl
import os
import shutil
import stat
import threading
from contextlib import closing, contextmanager

import pytest

from kvlift import ConfigError
from kvlift.store.blueprint import Blueprint
from kvlift.store.client import Connection
from kvlift.store.protocol import Clear
from kvlift.store.recording import Recording
from kvlift.tiers.arena import PAGE
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.catalog import RECORD
from kvlift.tiers.disk.files import DATA, INDEX, MODELS, Files
from kvlift.tiers.disk.tier import OTHER_FILES
from kvlift.units import MIB
from tests.commands import kvlift, report
from tests.drives import fill, small_file_system
from tests.faulty import serving
from tests.support import MARK, Pool, eventually, marked_pool

TOKENS, BLOCKS = range(256), range(16)
PREFIX_PAGES = 4 * 17


@contextmanager
def restarted(folders, scratch, prefixes):
    """A store on copies of these folders, since one in this process never lets go of its own. It holds `prefixes`."""
    copies = [scratch / own.name for own in folders]
    for folder, copy in zip(folders, copies, strict=True):
        if folder.exists():
            shutil.copytree(folder, copy)
    quota = len(copies) * OTHER_FILES + prefixes * PREFIX_PAGES * (PAGE + RECORD.size)
    with serving(Blueprint(0, tuple(map(os.fsencode, copies)), quota).open_tiers(), MIB) as store:
        yield store


def save(pool, store, salts, model="test", **settings):
    with pool.cache(model, store=store, **settings) as cache:
        for salt in salts:
            cache.save(TOKENS, BLOCKS, str(salt)).result()
            cache.flush()


def restores(pool, store, salts, model="test", **settings):
    with pool.cache(model, store=store, **settings) as cache:
        for salt in salts:
            pool.assert_restores(cache, TOKENS, pool[BLOCKS], str(salt), tier="disk")


def shrunk(folder, prefixes):
    eventually(lambda: (folder / DATA).stat().st_size <= prefixes * PREFIX_PAGES * PAGE, 5)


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
            assert b"a newcomer" in (tmp_path / MODELS).read_bytes()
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
    with serving(DiskTier(tmp_path / "a", 8 * MIB), MIB) as store:
        save(pool, store, range(8))
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 8):
        shrunk(tmp_path / "two/a", 4)
    with restarted([tmp_path / "two/a", tmp_path / "two/b"], tmp_path / "again", 8) as store:
        restores(pool, store, range(8))
    assert "drop" not in caplog.text


def test_a_chunk_that_is_cleared_while_it_moves_does_not_arrive(tmp_path, monkeypatch):
    with serving(DiskTier(tmp_path / "a", 8 * MIB), MIB) as store:
        save(marked_pool(), store, range(4))
    moving, go_on, read = threading.Event(), threading.Event(), Files.read
    monkeypatch.setattr(Files, "read", lambda *arguments: (read(*arguments), moving.set(), go_on.wait()))
    with restarted([tmp_path / "a", tmp_path / "b"], tmp_path / "two", 4) as store:
        assert moving.wait(5)
        with closing(Connection.to(store)) as client:
            assert client.ask(Clear(None), int) == 16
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
    with serving(DiskTier(tmp_path / "kv", 8 * MIB), MIB) as store:
        save(pool, store, [0])
    with restarted([tmp_path / "kv"], tmp_path / "again", 100) as store:
        restores(pool, store, [0])


@pytest.mark.parametrize(("other_file", "folder_mode"), [(None, 0o700), ("notes.txt", 0o777)])
def test_wide_modes_are_narrowed_but_a_shared_folder_keeps_its_own(tmp_path, other_file, folder_mode):
    (folder := tmp_path / "kv").mkdir()
    files = [folder / INDEX, folder / DATA, folder / MODELS, tmp_path / "trace"]
    for path in [folder, *files, *[folder / str(other_file)] * bool(other_file)]:
        path.touch()
        path.chmod(0o777)
    assert not DiskTier(folder, MIB).problem
    Recording(tmp_path / "trace", MIB).close()
    assert not any(path.stat().st_mode & 0o077 for path in files)
    assert stat.S_IMODE(folder.stat().st_mode) == folder_mode


@pytest.mark.skipif(os.getuid() != 0, reason="needs the right to give a file away")
@pytest.mark.parametrize("name", [INDEX, DATA, MODELS, f"{MODELS}.new"])
def test_a_file_of_another_owner_is_refused(tmp_path, name):
    (tmp_path / name).touch(0o600)
    os.chown(tmp_path / name, 65534, -1)
    with pytest.raises(ConfigError, match=f"disk_path: .*{name}' belongs to user 65534"):
        DiskTier(tmp_path, MIB)
    with pytest.raises(ConfigError, match=r"trace_path: .* belongs to user 65534"):
        Recording(tmp_path / name, MIB)
