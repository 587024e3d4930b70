"""Naming checkpoints by their files, and loaded weights by their bytes."""

import json
import os
import random
import shutil
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvlift.engines.naming import checkpoint, file_hashes
from kvlift.engines.naming.checkpoint import Checkpoint
from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.naming.listing import list_files
from kvlift.engines.naming.migration import sampled_name
from kvlift.transfer.cuda import checksums
from kvlift.units import GIB, MIB
from tests.support.interpreted_gpu import InterpretedDriver

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["small", "large"])
def model(request, tmp_path, monkeypatch):
    """A checkpoint of 1 MiB, which counts as large if the limits are lowered."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if request.param == "large":
        monkeypatch.setattr(checkpoint, "SMALL_BYTES", 0)
        monkeypatch.setattr(file_hashes, "REMEMBER_FROM_BYTES", MIB)
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(MIB))
    (folder / "config.json").write_text("{}")
    return folder


def name(path, **options):
    return Checkpoint(str(path), None, ["config.json"], **options).name(time.time_ns())


def overwrite(path, offset, data):
    """As `cp -p` of a checkpoint from a reproducible build would: the size and the time stay."""
    times = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_a_copy_has_the_same_name_until_any_byte_differs(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    os.utime(copy / "model.safetensors", (0, 0))
    for harmless in ("README.md", "tokenizer.json", "generation_config.json"):
        (copy / harmless).touch()
    assert name(copy).current == name(model).current
    overwrite(copy / "model.safetensors", 123_457, b"\1")
    assert name(copy).current != name(model).current


def test_processor_configs_count_and_code_counts_if_it_is_run(model):
    names = [name(model, with_code=True).current]
    for file in ("preprocessor_config.json", "modeling.py"):
        (model / file).write_text("{}")
        names.append(name(model, with_code=True).current)
    assert len({*names}) == 3
    assert name(model).current == names[1]


def test_files_that_change_while_the_engine_starts_give_no_name(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    (link := tmp_path / "current").symlink_to(model)
    started, loading = time.time_ns(), Checkpoint(str(link), None, ["config.json"])
    assert loading.name(started)
    # Longer than a tick of the file system's clock.
    time.sleep(0.02)
    for target in (copy, model):
        link.unlink()
        link.symlink_to(target)
        assert loading.name(started) is None
    assert Checkpoint(str(link), None, ["config.json"]).name(started) is None


@pytest.mark.parametrize("model", ["large"], indirect=True)
def test_a_second_start_hashes_no_weights_unless_they_have_changed(model, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLED_NS", 0)
    hashed, real = [], file_hashes._hash
    monkeypatch.setattr(file_hashes, "_hash", lambda file: hashed.append(file.name) or real(file))
    first = name(model)
    assert name(model) == first
    assert hashed.count("model.safetensors") == 1
    time.sleep(0.02)
    overwrite(model / "model.safetensors", 5, b"\1")
    assert name(model).current != first.current


@pytest.mark.parametrize("model", ["large"], indirect=True)
def test_an_unsafe_former_name_is_not_offered(model):
    weights, config = model / "model.safetensors", model / "config.json"
    os.utime(config, (1.7e9, 1.7e9))
    assert name(model).former
    for mtime in (0, 1.7e9):
        os.utime(weights, (mtime, mtime))
        assert name(model).former is None
    os.utime(weights)
    (model / "pytorch_model.bin").touch()
    assert name(model).former is None


@given(st.binary() | st.recursive(st.integers() | st.none(), lambda inner: st.lists(inner, max_size=2)).map(json.dumps))
def test_any_header_will_do(tmp_path_factory, offsets):
    header = offsets if isinstance(offsets, bytes) else b'{"t": {"data_offsets": %b}}' % offsets.encode()
    file = tmp_path_factory.getbasetemp() / "any.bin"
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, GIB)
    assert len(sampled_name(list_files(file, []).weights)) == 64


@pytest.mark.parametrize("path", ["", "missing", "nul\0"])
def test_no_weights_no_name(tmp_path, path):
    (tmp_path / "config.json").touch()
    assert name(tmp_path / path) is None


@pytest.mark.parametrize("device", [*DEVICES, "interpreted"])
def test_any_bit_and_any_swap_changes_a_fingerprint(device, monkeypatch):
    piece, rng = MIB, random.Random(0)

    def read(data):
        if device == "interpreted":
            return checksums.checksums(InterpretedDriver(), [(data.data_ptr(), len(data))])
        return fingerprint({"weight": data})

    if device == "interpreted":
        if torch.cuda.is_available():
            pytest.skip("Triton interprets only where there is no GPU")
        monkeypatch.setattr(checksums, "PIECE_BYTES", piece := 32 * 1024)
    memory = torch.randint(256, [piece + 64], dtype=torch.uint8, generator=torch.manual_seed(0))
    memory = memory.to("cuda" if device == "cuda" else "cpu")
    data = memory[: piece + 39]
    first = read(data)
    for offset in [0, piece - 1, piece, piece + 32, len(data) - 1, *rng.sample(range(len(data)), 4)]:
        bit = 1 << rng.randrange(8)
        data[offset] ^= bit
        assert read(data) != first
        data[offset] ^= bit
    memory[len(data)] ^= 1
    assert read(data) == read(data.clone()) == first
    for size in (8, 16 * 1024):
        assert read(torch.cat([data[size : 2 * size], data[:size], data[2 * size :]])) != first


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_a_view_is_fingerprinted_by_its_own_values(device, dtype):
    whole = torch.zeros(6, 10, device=device).to(dtype)
    views = {"transposed": whole[:2].T, "strided": whole[2:4, 1::2], "scalar": whole[4, 1]}
    first = fingerprint(views)
    for row, column, counts in [(2, 0, False), (5, 5, False), (1, 9, True), (3, 9, True), (4, 1, True)]:
        whole[row, column] = 1
        assert (fingerprint(views) != first) == counts
        whole[row, column] = 0
