"""Folders that another release has written."""

import shutil
import zlib

import pytest
import torch

import kvlift
from kvlift.tiers.disk.files import INDEX_FILE
from kvlift.tiers.disk.header import HEADER, MAGIC
from tests.support import ROOT
from tests.support.kv import AXES, Pool

FIXTURE = ROOT / "tests/support/stored/format-1"


def test_a_stored_folder_of_each_format_still_opens(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    tensor = torch.zeros(2, 2, 8, 16, 1, 32, dtype=torch.bfloat16)
    with kvlift.Cache(kvlift.PagedKV(tensor, AXES), "fixture", host_size="1MB", disk_path=folder) as cache:
        for salt in ("raw", "packed"):
            tensor.zero_()
            assert cache.load(range(128), range(8), salt).result().by_tier == {"disk": 128}
            assert torch.equal(tensor, (torch.arange(tensor.numel()) * 7 % 61 - 30).view(tensor.shape) / 16)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    front = HEADER.pack(MAGIC, 2)
    with (folder / INDEX_FILE).open("r+b") as file:
        file.write(front + zlib.crc32(front).to_bytes(4, "little"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(kvlift.ConfigError, match=r"disk_path: .* has format 2, and this kvlift knows 1"):
        Pool().cache(disk_path=folder, disk_size="8MB")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
