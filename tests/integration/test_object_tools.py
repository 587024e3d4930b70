"""The commands before a shared folder. `real_fleet/test_tools.py` has them before S3."""

import os

import pytest
import torch

from kvlift.cli.bench import _only_measured_settings
from kvlift.config import load_settings
from kvlift.errors import ConfigError
from kvlift.tiers.object_store.folder import FolderBucket
from kvlift.tools.bench.objects import measure_objects
from kvlift.tools.doctor import encryption, objects
from kvlift.units import MIB
from tests.integration.test_doctor import found
from tests.support.buckets import BLOCKS, CHUNK, TOKENS, host_with, publish
from tests.support.commands import kvlift, reading, report
from tests.support.kv import Pool


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared folder"


@pytest.fixture
def url(shared):
    """With six chunks in it."""
    with host_with(Pool(), object_url=f"file://{shared}") as cache:
        publish(cache)
    return f"file://{shared}"


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    (tmp_path / "key").chmod(0o600)
    return tmp_path / "key"


def contents(folder):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_stats_and_top_show_the_tier(url):
    pool = Pool()
    with host_with(pool, object_url=url, object_size="4MB") as cache:
        assert cache.load(TOKENS, BLOCKS).result().by_tier == {"object": 384}
        tiers = report("stats", "--store", cache.store)["tiers"]
        assert (tiers["object"]["read_bytes"], tiers["object"]["stored_bytes"]) == (6 * CHUNK, 6 * CHUNK)
        assert not any(name.startswith("object") for name in tiers["host"])
        text = kvlift("stats", "--store", cache.store)
        assert "object: 408.00 KiB read" in text
        assert "about 408.00 KiB of 4.00 MiB used by all hosts" in text
        top = reading("--store", cache.store)
        assert top["tiers"]["object"] == {"capacity_bytes": 4 * MIB, "stored_bytes": 6 * CHUNK, "chunks": None}
        assert top["total"]["tiers"]["object"]["read"]["bytes"] == 6 * CHUNK


def test_doctor_changes_nothing_whatever_the_quota_or_age(url, shared, key_file):
    (shared / "kvlift-1").chmod(0o755)
    before = contents(shared)
    findings = found(objects.check, object_url=url, object_size="1MB", max_age="1s")
    assert findings.startswith(f"ok: {url!r} can be listed, written, read and deleted from, and a round trip takes")
    assert "ok: all 6 sampled chunks" in findings
    assert "warning: 6 of 6 sampled chunks would miss" in found(
        objects.check, object_url=url, encryption_key_file=key_file
    )
    assert "-> lower object_size" in found(objects.check, object_url=url, object_size="900TB")
    assert contents(shared) == before


def test_doctor_makes_no_folder_and_fails_where_a_store_would(shared, tmp_path, monkeypatch):
    assert "failure" not in found(objects.check, object_url=f"file://{shared}")
    assert not shared.exists()
    assert "No such file or directory -> mount or make" in found(objects.check, object_url=f"file://{shared}/kv")
    shared.mkdir()
    (shared / "kvlift-1").symlink_to(tmp_path)
    assert "is a link -> name the folder" in found(objects.check, object_url=f"file://{shared}")
    (tmp_path / "kvlift-1").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match="belongs to user"):
        found(objects.check, object_url=f"file://{tmp_path}")


def test_doctor_notices_a_folder_that_loses_writes(shared, monkeypatch):
    monkeypatch.setattr(FolderBucket, "read_into", lambda *_: False)
    assert found(objects.check, object_url=f"file://{shared}").startswith("failure: ")


def test_doctor_and_the_key_file(key_file, tmp_path):
    (line,) = found(encryption.check, encryption_key_file=key_file, object_url="s3://kvs").splitlines()
    assert line.startswith("ok: ")
    assert "abab" not in line
    assert "no tier below RAM" in found(encryption.check, encryption_key_file=key_file)
    key_file.chmod(0o644)
    findings = found(encryption.check, encryption_key_file=key_file, object_url=f"file://{tmp_path}")
    assert "every user may read" in findings
    assert "beside the chunks" in findings
    key_file.write_text("a password")
    with pytest.raises(ConfigError, match="openssl rand"):
        found(encryption.check, encryption_key_file=key_file)


def test_bench_leaves_the_folder_as_it_was(url, shared):
    before = contents(shared)
    assert min(measure_objects(8 * MIB, torch.device("cpu"), url, repeats=1).values()) > 0
    assert contents(shared) == before


def test_bench_keeps_out_of_a_real_store_and_its_tiers(monkeypatch):
    variables = {"KVLIFT_STORE": "/run/s", "KVLIFT_OBJECT_URL": "s3://kvs", "KVLIFT_PIN_MEMORY": "no"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = load_settings({})
    with _only_measured_settings(settings):
        assert load_settings({}) == load_settings({"pin_memory": False}, {})
    assert load_settings({}) == settings
