"""Naming checkpoints by their files."""

import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift.engines import weights
from kvlift.units import GIB


def name(path):
    return weights.fingerprint(weights.listing(path))


def write_sparse(path, sizes):
    """A safetensors file that takes no room. Returns where each tensor starts."""
    starts = [sum(sizes[:n]) for n in range(len(sizes))]
    header = json.dumps({f"t{n}": {"data_offsets": [at, at + sizes[n]]} for n, at in enumerate(starts)}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + sum(sizes))
    return [8 + len(header) + at for at in starts]


def overwrite(path, offset, data):
    """As `cp -p` of a checkpoint from a reproducible build would: the size and the time stay."""
    times = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_small_files_are_named_by_every_byte_and_nothing_else(tmp_path):
    (one := tmp_path / "one").mkdir()
    (one / "model.safetensors").write_bytes(bytes(1 << 20))
    other = shutil.copytree(one, tmp_path / "other")
    os.utime(other / "model.safetensors", (0, 0))
    (other / "README.md").touch()
    assert name(one) == name(other)
    overwrite(other / "model.safetensors", 123_457, b"\1")
    assert name(one) != name(other)


def test_100_gb_are_named_from_under_a_megabyte_that_covers_every_tensor(tmp_path, monkeypatch):
    starts = write_sparse(file := tmp_path / "model.safetensors", [GIB // 4, 512] * 400)
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, size, at: read.append(size) or pread(fd, size, at))
    names = [name(tmp_path)]
    assert sum(read) < 1 << 20
    overwrite(file, starts[301], b"\1" * 512)
    names.append(name(tmp_path))
    os.utime(file, (0, 0))
    assert len({*names, name(tmp_path)}) == 3


@given(st.binary() | st.recursive(st.integers() | st.none(), lambda own: st.lists(own, max_size=2)).map(json.dumps))
def test_any_header_will_do(tmp_path_factory, offsets):
    header = offsets if isinstance(offsets, bytes) else b'{"t": {"data_offsets": %b}}' % offsets.encode()
    file = tmp_path_factory.getbasetemp() / "any.bin"
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, GIB)
    assert len(name(file)) == 64


@pytest.mark.parametrize("path", ["", "missing", "nul\0"])
def test_no_weights_no_listing(tmp_path, path):
    (tmp_path / "config.json").touch()
    assert weights.listing(tmp_path / path, "config.json") == []
