"""Folders that another release has written, and the tenants in a folder's records."""

import itertools
import mmap
import os
import shutil
import signal
import subprocess
import sys
import zlib

import pytest
import torch

import kvlift
from kvlift.core.places import PAGE
from kvlift.core.tenants import UNKNOWN_TENANT, tenant_of
from kvlift.tiers.disk import DiskTier, header
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import RECORD
from kvlift.tiers.tier import ChunkInfo, ClearScope
from tests.support import ROOT
from tests.support.drives import fill, small_file_system
from tests.support.kv import AXES, Pool
from tests.support.released import unpack_release

STORED = ROOT / "tests/support/stored"
FULL_PAGES = 2000
FULL_QUOTA = OTHER_FILES + FULL_PAGES * (PAGE + RECORD.size)
OPEN_WITH_RELEASE = """
import sys
from pathlib import Path
from kvlift.tiers.disk import tier
tier.WAIT_SECONDS = 0
print(tier.DiskTier(Path(sys.argv[1]), None).problem)
"""
OPEN_AND_DIE = """
import os, signal, sys, threading
from pathlib import Path
from kvlift.tiers.disk import DiskTier
calls_left = int(sys.argv[2])
def die_when_due(frame, event, function):
    global calls_left
    if event in ("c_call", "c_return") and function in (os.pwrite, os.fdatasync, os.fsync, os.ftruncate, os.replace):
        calls_left -= 1
        if calls_left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
threading.setprofile(die_when_due)
DiskTier(Path(sys.argv[1]), None)
"""


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "copy")


def version_of(folder):
    return header.read_version((folder / INDEX_FILE).read_bytes())


def assert_opens_whole(folder, **settings):
    tensor = torch.zeros(2, 2, 8, 16, 1, 32, dtype=torch.bfloat16)
    with kvlift.Cache(kvlift.PagedKV(tensor, AXES), "fixture", host_size="1MB", disk_path=folder, **settings) as cache:
        for salt in ("raw", "packed"):
            tensor.zero_()
            assert cache.load(range(128), range(8), salt).result().by_tier == {"disk": 128}
            assert torch.equal(tensor, (torch.arange(tensor.numel()) * 7 % 61 - 30).view(tensor.shape) / 16)


def write_full_format_1_folder(folder):
    """The most records that `FULL_QUOTA` can have: one for each page."""
    folder.mkdir()
    index = bytearray((STORED / "format-1" / INDEX_FILE).read_bytes()[:PAGE])
    for page in range(FULL_PAGES):
        front = (page + 1).to_bytes(32) + bytes(12) + page.to_bytes(4, "little") + (1).to_bytes(28, "little")
        index += front + zlib.crc32(front).to_bytes(8, "little")
    (folder / INDEX_FILE).write_bytes(index)
    (folder / DATA_FILE).write_bytes(b"k" * PAGE * FULL_PAGES)


def run(operation):
    operation.run()
    operation.end(True)


@pytest.mark.parametrize(
    ("name", "tenants"),
    [("format-1", [UNKNOWN_TENANT] * 4), ("format-2", [tenant_of("raw"), tenant_of("packed")] * 2)],
)
def test_a_stored_folder_of_each_format_still_opens(tmp_path, name, tenants):
    """In the second, one chunk lies in three runs."""
    folder = copy_of(name, tmp_path)
    assert_opens_whole(folder)
    tier = DiskTier(folder, None)
    assert sorted(tier.describe(key).tenant for key in tier.keys) == sorted(tenants)
    assert len(tier.keys_in(ClearScope(tenants=frozenset(tenants[:1])))) == tenants.count(tenants[0])
    assert tier.keys_in(ClearScope(frozenset([bytes(16)]), frozenset(tenants))) == []
    assert version_of(folder) == 2


def test_a_stored_encrypted_folder_still_opens(tmp_path):
    (tmp_path / "key").write_text(bytes(range(32)).hex())
    assert_opens_whole(copy_of("format-2-encrypted", tmp_path), encryption_key_file=tmp_path / "key")


def test_an_upgrade_survives_a_kill_before_and_after_each_write(tmp_path):
    versions_left = set()
    for num_calls in itertools.count():
        folder = copy_of("format-1", tmp_path / str(num_calls))
        status = subprocess.run([sys.executable, "-c", OPEN_AND_DIE, folder, str(num_calls)]).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        versions_left.add(version_of(folder))
        assert len(DiskTier(folder, None).keys) == 4
        assert (folder / DATA_FILE).read_bytes() == (STORED / "format-1" / DATA_FILE).read_bytes()
    assert versions_left == {1, 2}


def test_a_folder_at_its_quota_on_a_full_drive_keeps_all_and_takes_tenants(tmp_path):
    drive = tmp_path / "drive"
    drive.mkdir()
    with small_file_system(drive, "size=16m"):
        folder = drive / "kv"
        write_full_format_1_folder(folder)
        fill(drive)
        sizes = {path: path.stat().st_size for path in folder.iterdir()}
        tier = DiskTier(folder, FULL_QUOTA)
        assert (len(tier.keys), version_of(folder)) == (FULL_PAGES, 2)
        page = memoryview(mmap.mmap(-1, PAGE))
        for number in range(FULL_PAGES):
            run(tier.write(number.to_bytes(16) + b"n" * 16, ChunkInfo(1, 1, 1.0, tenant_of("a")), [page]))
        run(tier.upkeep(durable=True))
        del tier
        assert len(DiskTier(folder, FULL_QUOTA).keys_in(ClearScope(tenants=frozenset([tenant_of("a")])))) == FULL_PAGES
        assert {path: path.stat().st_size for path in folder.iterdir()} == sizes


def test_the_release_is_kept_out_of_an_upgraded_folder(tmp_path):
    folder = copy_of("format-1", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(unpack_release(tmp_path))}

    def open_with_release():
        command = [sys.executable, "-c", OPEN_WITH_RELEASE, folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.stdout + done.stderr

    tier = DiskTier(folder, None)
    assert f"process {os.getpid()}" in open_with_release()
    del tier
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "has format 2, and this kvlift knows 1" in open_with_release()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    folder = copy_of("format-2", tmp_path)
    front = header.HEADER.pack(header.MAGIC, 3)
    with (folder / INDEX_FILE).open("r+b") as file:
        file.write(front + zlib.crc32(front).to_bytes(4, "little"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(kvlift.ConfigError, match=r"disk_path: .* has format 3, and this kvlift knows 2"):
        Pool().cache(disk_path=folder, disk_size="8MB")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
