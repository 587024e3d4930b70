"""What `clear` and `max_age` erase can't be read any more, from the arena or from the files."""

import shutil
from contextlib import closing

import pytest

from kvlift.errors import UsageError
from kvlift.namespaces import Origin
from kvlift.tiers.disk import DiskTier
from kvlift.units import MIB
from tests.commands import report
from tests.faulty import serving
from tests.former import CHUNKS, Engine


def test_clear_finds_a_model_by_its_path_and_its_served_name_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to("model")
    with serving(DiskTier(tmp_path / "kv", 8 * MIB), MIB) as store:
        for shown, aliases in (("model", ["served"]), ("other", [])):
            with closing(Engine(shown, shown=shown, store=store)) as engine:
                engine.crew.herald.describe(Origin("engine", "", {}, aliases))
                engine.save()
    for number, name in enumerate(["model", "./model/", "link", "served"]):
        with serving(DiskTier(shutil.copytree(tmp_path / "kv", tmp_path / str(number)), 8 * MIB), MIB) as store:
            with pytest.raises(UsageError, match="has nothing of 'serve'"):
                report("clear", "--store", store, "--model", "serve")
            assert report("clear", "--store", store, "--model", name) == {"chunks": CHUNKS}
            assert [*report("stats", "--store", store)["models"]] == ["other"]
