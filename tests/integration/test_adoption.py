"""A folder that release 07e2d2f wrote, under an engine whose model has had to change its name since."""

import shutil
from contextlib import closing, contextmanager

import pytest

from kvlift.core.places import PAGE
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.files import ADOPTED_FILE, DATA_FILE, FolderFiles
from kvlift.tiers.tier import ChunkInfo
from kvlift.units import MIB
from tests.support.drives import flip
from tests.support.faulty_tier import serving
from tests.support.former_names import CHUNKS, Engine, save_with_release
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("released")
    save_with_release(scratch, ["old", "old copy"], disk_path=scratch / "kv", disk_size="8MB")
    return scratch / "kv"


@pytest.fixture
def folder(released, tmp_path):
    return shutil.copytree(released, tmp_path / "kv")


@contextmanager
def store_of(folder, **config):
    with serving(DiskTier(folder, 8 * MIB), 4 * MIB, **config) as path:
        yield path


def restored_from(store, model, former=None):
    with closing(Engine(model, former, store=store)) as engine:
        return engine.restored_from()


def test_the_first_lookup_hits_and_no_chunk_is_written_again(folder):
    chunks = (folder / DATA_FILE).read_bytes()
    with closing(Engine("new", "old", disk_path=folder)) as engine:
        assert engine.restored_from() == "disk"
        assert engine.restored_from() == "host"
        engine.save()
        models = engine.client.contents().models
    assert {model: tiers["disk"][0] for model, tiers in models.items()} == {"shown": CHUNKS, "old copy": CHUNKS}
    assert (folder / DATA_FILE).read_bytes() == chunks


def test_the_first_adopter_wins_for_good(folder):
    with store_of(folder) as store:
        assert restored_from(store, "new") is None
        assert restored_from(store, "new", "old") == "disk"
        assert restored_from(store, "another", "old") is None
    with store_of(shutil.copytree(folder, folder.with_name("restarted"))) as store:
        assert restored_from(store, "another", "old") is None
        assert restored_from(store, "another", "old copy") == "disk"
        assert restored_from(store, "new") == "disk"


def test_nothing_hits_before_the_adopter_is_on_disk(folder, monkeypatch):
    def fail(files, name, table):
        if name == ADOPTED_FILE:
            raise OSError("an injected fault")

    with store_of(folder) as store, monkeypatch.context() as patch:
        patch.setattr(FolderFiles, "write_table", fail)
        assert restored_from(store, "new", "old") is None


def test_an_engine_offers_its_former_name_to_a_store_that_starts_later(folder, tmp_path):
    socket = tmp_path / "s"
    with closing(Engine("new", "old", store=socket)) as engine, store_of(folder) as store:
        socket.symlink_to(store)
        eventually(lambda: engine.worker.store_is_up)
        assert engine.restored_from() == "disk"


def test_what_is_saved_under_the_former_name_afterwards_is_not_adopted(folder):
    with store_of(folder) as store, closing(Engine("new", "old", store=store)) as engine:
        assert engine.client.clear("shown") == CHUNKS
        with closing(Engine("old", shown="old", store=store)) as straggler:
            straggler.save()
        assert engine.restored_from() is None


def test_cleared_chunks_do_not_come_back_through_any_former_name(folder):
    with store_of(folder) as store:
        assert restored_from(store, "new", "old") == "disk"
        with closing(Engine("new", "old copy", store=store)) as engine:
            assert engine.client.clear("shown") == CHUNKS
    assert not (folder / DATA_FILE).read_bytes().strip(b"\0")
    with store_of(shutil.copytree(folder, folder.with_name("restarted"))) as store:
        assert restored_from(store, "new", "old") is None


def test_adopted_chunks_keep_their_age(folder, step_clock):
    with store_of(folder, max_age=3600) as store, closing(Engine("new", "old", store=store)) as engine:
        assert engine.restored_from() == "disk"
        step_clock(3600)
        eventually(lambda: not engine.client.contents().models)
        assert engine.restored_from() is None


@pytest.mark.parametrize("offset", [40, 9000], ids=["in the key", "in the KV"])
def test_the_checksum_still_covers_an_adopted_chunk(folder, offset):
    with store_of(folder) as store, closing(Engine("new", "old", store=store)) as engine:
        stored_key = engine.shard.former_space + engine.keys[0][16:]
        flip(folder / DATA_FILE, (folder / DATA_FILE).read_bytes().index(stored_key) // PAGE * PAGE + offset)
        assert not engine.load().result().tokens
        assert engine.client.contents().gauges["disk_damaged_chunks"] == 1


def test_adopting_goes_through_none_of_the_index(tmp_path, monkeypatch):
    former, space, digest = b"f" * 16, b"s" * 16, b"d" * 16
    tier = DiskTier(tmp_path, 8 * MIB)
    tier.write(former + digest, ChunkInfo(1, 1, 0.0), []).end(True)
    catalog = tier._catalog
    monkeypatch.setattr(
        catalog, "entries", type("Unlisted", (dict,), {"__iter__": None, "items": None})(catalog.entries)
    )
    tier.adopt({former: space})
    upkeep = tier.upkeep(durable=False)
    upkeep.run()
    upkeep.end(True)
    assert space + digest in tier.keys
