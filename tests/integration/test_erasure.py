"""What `clear` and `max_age` erase can't be read any more, from the arena or from the files."""

import importlib
import shutil
from contextlib import closing

import pytest

from kvlift.client import BlockingClient
from kvlift.core.context import NO_REQUEST
from kvlift.core.namespaces import EngineIdentity
from kvlift.errors import KVLiftError, UsageError
from kvlift.tiers.clock import AgeClock, clock
from kvlift.tiers.disk import DiskTier, page_io
from kvlift.tiers.disk.files import DATA_FILE
from kvlift.units import MIB
from tests.support.commands import report
from tests.support.drives import fill, small_file_system
from tests.support.faulty_tier import failing, serving
from tests.support.former_names import CHUNKS, Engine
from tests.support.kv import MARK, Pool, client_of, keys_of, marked_pool
from tests.support.waiting import eventually

TOKENS, BLOCKS = range(256), range(16)


def readable(store, folder=None):
    """How often the mark is in the arena, as a client that comes later sees it, and in the folder's file."""
    with closing(BlockingClient.connect(store)) as newcomer:
        return bytes(newcomer.map_arena()).count(MARK), (folder / DATA_FILE).read_bytes().count(MARK) if folder else 0


def save_marked(store, salts="a"):
    with marked_pool().cache("secret", store=store) as cache:
        for salt in salts:
            assert cache.save(TOKENS, BLOCKS, salt).result().tokens == 256
            cache.flush()


@pytest.mark.parametrize("disk", [False, True])
def test_a_cleared_model_leaves_nothing_even_in_the_pages_of_those_that_stay(tmp_path, disk):
    pool, folder = Pool(heads=1), tmp_path if disk else None
    with serving(folder and DiskTier(folder, 2 * MIB), MIB) as store, pool.cache(store=store) as cache:
        save_marked(store, "abcdef")
        # These take pages of evicted chunks, and don't fill their last.
        for salt in "abc":
            cache.save(TOKENS, BLOCKS, salt).result()
        cache.flush()
        assert all(readable(store, folder)[: 1 + disk])
        report("clear", "--store", store, "--model", "secret")
        assert readable(store, folder) == (0, 0)
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], "c")


def test_a_save_that_overtakes_the_zeroing_keeps_its_bytes(monkeypatch):
    pool = Pool()
    with serving(None, MIB) as store, pool.cache(store=store) as cache:
        save_marked(store, "abc")
        with monkeypatch.context() as patch:
            patch.setattr("kvlift.store.zeroer.BLOCKS_PER_TURN", 0)
            client_of(cache).clear("secret")
            cache.save(TOKENS, BLOCKS).result()
        eventually(lambda: readable(store) == (0, 0))
        pool.assert_restores(cache, TOKENS, pool[BLOCKS])


@pytest.mark.parametrize("copy", ["load", "save"])
def test_clear_fails_while_a_copy_holds_erased_kv_which_goes_when_that_ends(monkeypatch, copy):
    monkeypatch.setattr(importlib.import_module("kvlift.cli.clear"), "PATIENCE_SECONDS", 0.1)
    with (
        serving(None, MIB) as store,
        closing(BlockingClient.connect(store)) as client,
        client.lease(NO_REQUEST) as lease,
    ):
        with marked_pool().cache(store=store) as cache:
            cache.save(TOKENS, BLOCKS).result()
            keys = keys_of(cache, TOKENS, None)[:4]
        lease.add(keys if copy == "load" else [bytes(32)])
        if copy == "save":
            assert lease.reserve([bytes(32)], [MIB], 1, lambda: None)[0]
        with pytest.raises(KVLiftError, match="can still be read in host memory"):
            report("clear", "--store", store)
        assert readable(store)[0]
        lease.__exit__()
        lease._lease = None
        eventually(lambda: readable(store) == (0, 0))


@pytest.mark.parametrize(("kind", "options"), [("ramfs", "defaults"), ("tmpfs", "size=1m")], ids=["no holes", "full"])
def test_clear_empties_the_file_on_any_drive(tmp_path, monkeypatch, kind, options):
    # Several rounds, as for a large file.
    monkeypatch.setattr(page_io, "DESTROY_SECONDS", 0)
    monkeypatch.setattr(page_io, "ZEROED_PAGES", 100)
    with small_file_system(tmp_path, options, kind), serving(DiskTier(tmp_path, 2 * MIB), MIB) as store:
        save_marked(store, "abcdefgh")
        if kind == "tmpfs":
            fill(tmp_path)
        assert all(readable(store, tmp_path))
        report("clear", "--store", store)
        assert readable(store, tmp_path) == (0, 0)


def test_an_erasure_that_the_drive_refuses_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("kvlift.cli.clear"), "PATIENCE_SECONDS", 0.1)
    with small_file_system(tmp_path, "defaults", "ramfs"), serving(DiskTier(tmp_path, 2 * MIB), MIB) as store:
        save_marked(store)
        with monkeypatch.context() as patch, pytest.raises(KVLiftError, match="maybe not the disk"):  # noqa: PT012
            patch.setattr("os.pwritev", lambda *_: failing())
            report("clear", "--store", store)


def test_a_clear_that_cannot_reach_the_cluster_of_its_settings_is_an_error(monkeypatch):
    monkeypatch.setenv("KVLIFT_CLUSTER_MASTER", "127.0.0.1:1")
    with serving(None, MIB) as store, pytest.raises(KVLiftError, match="but not the cluster's"):
        report("clear", "--store", store)


def test_kv_expires_on_time_whatever_the_clock_does(tmp_path, step_clock):
    with serving(DiskTier(tmp_path, 2 * MIB), MIB, max_age=1) as store:
        save_marked(store, "a")
        step_clock(-3600)
        save_marked(store, "b")
        assert all(readable(store, tmp_path))
        eventually(lambda: readable(store, tmp_path) == (0, 0), 5)


@pytest.mark.parametrize(("stepped", "age", "kept"), [("up", 0, True), ("up", 1000, False), ("down", 0, False)])
def test_a_folder_keeps_its_ages_over_a_step_of_the_clock(tmp_path, step_clock, stepped, age, kept):
    """The clock is set back by an hour while a store is up, or while none is."""
    with serving(DiskTier(tmp_path / "kv", 2 * MIB), MIB) as store:
        save_marked(store)
        step_clock(-3600 * (stepped == "up"))
    step_clock(age - 3600 * (stepped == "down"))
    vars(clock).update(vars(AgeClock()))
    with serving(DiskTier(copy := shutil.copytree(tmp_path / "kv", tmp_path / "copy"), 2 * MIB), MIB, max_age=600) as s:
        with closing(BlockingClient.connect(s)) as client:
            client.flush()
        assert bool(readable(s, copy)[1]) == kept


def test_clear_finds_a_model_by_its_path_and_its_served_name_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to("model")
    with serving(DiskTier(tmp_path / "kv", 8 * MIB), MIB) as store:
        for shown, aliases in (("model", ["served"]), ("other", [])):
            with closing(Engine(shown, shown=shown, store=store)) as engine:
                engine.worker.set_identity(EngineIdentity("engine", "", {}, aliases))
                engine.save()
    for number, name in enumerate(["model", "./model/", "link", "served"]):
        with serving(DiskTier(shutil.copytree(tmp_path / "kv", tmp_path / str(number)), 8 * MIB), MIB) as store:
            with pytest.raises(UsageError, match="has nothing of 'serve'"):
                report("clear", "--store", store, "--model", "serve")
            assert report("clear", "--store", store, "--model", name) == {"chunks": CHUNKS}
            assert [*report("stats", "--store", store)["models"]] == ["other"]


@pytest.mark.parametrize("name", ["/models/a", "prod", "/models/b", "canary"])
def test_clear_finds_what_copies_of_a_checkpoint_share_by_any_of_their_names(name):
    with serving(None, MIB) as store:
        for shown, alias in (("/models/a", "prod"), ("/models/b", "canary")):
            with closing(Engine("the same weights", shown=shown, store=store)) as engine:
                engine.worker.set_identity(EngineIdentity("engine", "", {}, [alias]))
                engine.save()
        assert report("clear", "--store", store, "--model", name) == {"chunks": CHUNKS}
