"""`kvlift doctor`: the command on this machine, and each check on made-up ones."""

import errno
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from kvlift.cli import doctor as command
from kvlift.config import load_settings
from kvlift.errors import ConfigError, KVLiftError
from kvlift.host import memory, numa
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.tools.doctor import CHECKS, cluster, disk, gpu, host, releases, round_trip
from kvlift.tools.doctor.finding import Finding
from kvlift.tools.doctor.isolation import run_in_child
from kvlift.transfer.cpu import CpuMover
from kvlift.units import GIB, MIB
from tests.support import ROOT
from tests.support.kv import Pool, alive
from tests.support.topology import fake_host
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def doctor(*arguments):
    words = [sys.executable, "-m", "kvlift.cli", "doctor", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


def text(findings):
    findings = [*findings]
    assert all(finding.advice for finding in findings if finding.status in ("warning", "failure"))
    return "\n".join(f"{finding.status}: {finding.fact} -> {finding.advice}" for finding in findings)


def found(check, *root, **settings):
    return text(check(load_settings(settings), *root))


def test_a_machine_without_a_gpu_passes_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("KVLIFT_DISK_PATH", str(tmp_path / "not" / "yet"))
    run = doctor("--json", "--host-size", "16MB")
    report = json.loads(run.stdout)
    assert (run.returncode, run.stderr, report["ok"]) == (0, "", True)
    facts = {
        check: [finding["fact"] for finding in report["findings"] if finding["check"] == check] for check in CHECKS
    }
    assert all(facts.values())
    assert facts["gpu"][0].startswith("no GPU")
    assert facts["memory"][0].startswith("host_size is 16.00 MiB")
    assert facts["disk"][-1] == "256 tokens went from the CPU to the disk tier and back, bit for bit"
    assert facts["round trip"] == ["256 tokens went from the CPU to the host tier and back, bit for bit"]
    assert not [*tmp_path.iterdir()]


@pytest.mark.gpu
def test_a_machine_with_a_gpu_passes():
    run = doctor()
    print(run.stdout)
    assert run.returncode == 0
    assert f"GPU 0, {torch.cuda.get_device_name(0)} with" in run.stdout
    assert re.search(r"a plain copy goes to GPU 0 at [1-9]", run.stdout)
    assert "256 tokens went from GPU 0 to the host tier and back" in run.stdout


def test_a_bad_setting_gets_one_line():
    run = doctor("--host-size", "lots")
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert "host_size" in run.stderr


def test_a_failure_is_shown_as_text_with_its_fix_and_fails_the_command(monkeypatch, capsys):
    findings = [("disk", Finding("failure", "[red]a\x1b\n", "[/]mend it")), ("gpu", Finding("warning", "b", "c"))]
    monkeypatch.setattr(command, "run_checks", lambda _: findings)
    monkeypatch.setattr(command.logging.getLogger("kvlift"), "handlers", [])
    with pytest.raises(KVLiftError, match=r"failed: disk$"):
        command.doctor()
    assert capsys.readouterr().out.split()[:6] == ["failure", "disk", r"[red]a\x1b", "->", "[/]mend", "it"]


def test_a_check_that_hangs_keeps_its_findings_and_leaves_no_process():
    def check():
        yield Finding("ok", str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)

    first, last = run_in_child(check, 1.0)
    assert (last.status, last.fact) == ("failure", "the check didn't end within 1 seconds")
    with suppress(psutil.NoSuchProcess):
        eventually(lambda: not alive(psutil.Process(int(first.fact))))


def test_ctrl_c_leaves_no_scratch_folder(tmp_path):
    def check():
        with tempfile.TemporaryDirectory(dir=tmp_path):
            yield Finding("ok", "made")
            time.sleep(600)

    next(findings := run_in_child(check, 60))
    assert [*tmp_path.iterdir()]
    with pytest.raises(KeyboardInterrupt):
        findings.throw(KeyboardInterrupt())
    assert not [*tmp_path.iterdir()]


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "the check crashed: Killed"),
        (lambda: raising(OSError("no\nlibrary")), "the check crashed: OSError: no library"),
        (lambda: raising(ConfigError("x: '\udcff' is odd: mend it")), r"x: '\udcff' is odd -> mend it"),
    ],
)
def test_a_check_that_dies_is_a_failure(fault, expected):
    assert text(run_in_child(fault, 20)).startswith(f"failure: {expected}")


def test_more_memory_than_there_is():
    findings = run_in_child(lambda: host.check_memory(load_settings({"host_size": "900TB"})), 20)
    assert re.fullmatch(r"failure: host_size is 900.00 TiB, but only .* -> .* lower host_size", text(findings))


def test_the_settings_of_a_running_store_are_no_failure(monkeypatch):
    monkeypatch.setattr(memory, "_least_free_memory", lambda _: memory._FreeMemory(10 * MIB, None))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        assert found(host.check_memory, host_size="8MB").startswith("ok")
        with Pool().cache():
            assert re.match(r"warning: .* not beside them -> .* --store", found(host.check_memory, host_size="8MB"))
            with pytest.raises(ConfigError, match="set aside for other"):
                found(host.check_memory, host_size="20MB")


def test_a_running_stores_memory_counts_as_room_for_a_segment(monkeypatch):
    monkeypatch.setattr(memory, "_least_free_memory", lambda _: memory._FreeMemory(60 * MIB, None))
    monkeypatch.setattr(cluster, "_ask_master", lambda _: "the master was asked")
    settings = load_settings({"host_size": "64MB", "cluster_master": "127.0.0.1:1", "cluster_segment_size": "32MB"})
    for held, expected in ((0, "available beside host_size"), (64 * MIB, "the master was asked")):
        monkeypatch.setattr(cluster, "held_by_stores", lambda held=held: held)
        assert expected in text(cluster._check_pool(settings, cluster.ClusterOptions.of(settings)))


def test_a_shared_store_is_the_one_tried_and_gains_one_copy(tmp_path):
    assert re.match(
        r"failure: .*No such file.* -> start `kvlift serve`", found(host.check_memory, store=tmp_path / "s")
    )
    with Pool().cache() as owner:
        assert "has 8.00 MiB" in found(host.check_memory, store=owner.store)
        for _ in range(2):
            assert found(round_trip.check, store=owner.store).startswith("ok: 256 tokens")
        assert owner.stats().chunks == 4


def test_a_round_trip_that_restores_nothing_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(CpuMover, "_load", lambda *_: None)
    monkeypatch.setattr("kvlift.transfer.selfcheck.run", lambda *_: None)
    assert re.match(r"failure: .* differs from what was saved", found(round_trip.check))


@pytest.mark.parametrize(
    ("limit", "capabilities", "protocol", "expected"),
    [
        (resource.RLIM_INFINITY, 0, "rdma", "ok: unlimited"),
        (8 * MIB, 1 << 14, "rdma", "ok: unlimited"),
        (8 * MIB, 1 << 13, "rdma", "failure: limited to 8.00 MiB, but RDMA locks all 48.00 MiB -> raise it"),
        (48 * MIB, 0, "rdma", "ok: limited"),
        (8 * MIB, 0, "tcp", "note: limited to 8.00 MiB"),
    ],
)
def test_locked_memory(tmp_path, monkeypatch, limit, capabilities, protocol, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text(f"CapPrm:\tffff\nCapEff:\t{capabilities:016x}\n")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    pool = {"cluster_master": "127.0.0.1:1", "cluster_protocol": protocol, "cluster_segment_size": "32MB"}
    assert found(host.check_locked_memory, tmp_path, host_size="16MB", **pool).startswith(expected)


@pytest.mark.parametrize(
    ("machine", "refusal", "expected"),
    [
        ({"memory": [GIB]}, "denied", "ok: one node -> None"),
        ({"gpus": [0, 0, 1]}, None, "ok: node 0 has 64.00 GiB and 2 GPUs; node 1 has 64.00 GiB and 1 GPUs -> None"),
        ({"gpus": [0, -1]}, None, "warning: the firmware names no node for 1 GPUs"),
        ({"policy": "bind:0"}, None, "note: the memory policy bind:0"),
        ({}, "denied", "warning: host_size can't be split among the nodes: denied -> give the store's container"),
    ],
)
def test_numa(tmp_path, monkeypatch, machine, refusal, expected):
    monkeypatch.setattr(numa, "placement_error", lambda _: refusal)
    assert found(host.check_numa, fake_host(tmp_path, **machine)).splitlines()[-1].startswith(expected)


@pytest.mark.parametrize(
    ("gpus", "cuda", "expected"),
    [([], "13", "note: no GPU"), ([0], "13", "warning: no GPU.*nvidia-smi"), ([0], None, "warning: .*a CUDA build")],
)
def test_a_gpu_that_torch_does_not_see(tmp_path, monkeypatch, gpus, cuda, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert re.match(expected, found(gpu.check, fake_host(tmp_path, gpus=gpus)))


def test_each_gpus_link(tmp_path, monkeypatch):
    def properties(index):
        return SimpleNamespace(name="H", total_memory=GIB, pci_domain_id=0, pci_bus_id=0xA0 + index, pci_device_id=0)

    # The last two are as virtual machines show them.
    for folder, lanes in zip(sorted(fake_host(tmp_path, gpus=[0] * 3).glob("sys/bus/*/*/*")), (16, 8, 0), strict=True):
        for name, value in {"max_link_speed": "32 GT/s", "max_link_width": 16, "current_link_width": lanes}.items():
            (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(gpu, "_measure_copy_rates", lambda: (55e9, 54e9))
    assert found(gpu.check, tmp_path, pin_memory=False).splitlines() == [
        "ok: GPU 0, H with 1.00 GiB, on 16 lanes of up to 32 GT/s -> None",
        "warning: GPU 1, H with 1.00 GiB, has 8 of its 16 PCIe lanes -> reseat it, or use an x16 slot",
        "ok: GPU 2, H with 1.00 GiB -> None",
        "ok: GPU 3, H with 1.00 GiB -> None",
        "ok: a plain copy goes to GPU 0 at 55.0 GB/s, and back at 54.0 -> None",
        "warning: pin_memory is off, so copies are several times slower -> turn it on",
    ]
    monkeypatch.setattr(torch.version, "hip", "7")
    assert found(gpu.check, tmp_path).startswith("failure: kvlift supports NVIDIA GPUs only")


@pytest.mark.parametrize(
    ("package", "version", "expected"),
    [
        ("vllm", "0.31.2", "failure: vLLM 0.31.2 is too old"),
        ("vllm", "0.33.0+cpu", "ok: vLLM 0.33.0+cpu"),
        ("vllm", "0.99.0", "warning: kvlift was not tested with vLLM 0.99.0 -> install vLLM 0.32 to"),
        ("sglang", "0.5.1", "failure: SGLang 0.5.1 is too old"),
        ("sglang", "0.5.23", "ok: SGLang 0.5.23"),
        ("sglang", "9.0.0", "warning: kvlift was not tested with SGLang 9.0.0"),
        ("transformers", "5.9.0", "note: Transformers 5.9.0 is too old"),
    ],
)
def test_releases(tmp_path, monkeypatch, package, version, expected):
    (record := tmp_path / f"{package}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert expected in found(releases.check)


def test_the_oldest_transformers_is_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["transformers"] == [f"transformers>={releases.OLDEST_TRANSFORMERS}"]


@pytest.fixture
def no_trip(monkeypatch):
    monkeypatch.setattr(round_trip, "check_tier", lambda *_, **__: [])


def test_a_stores_folder_is_not_touched_whatever_the_quota(tmp_path, no_trip):
    with Pool().cache(disk_path=tmp_path) as cache:
        cache.save(range(256), range(16))
        assert "warning: " + f"{str(tmp_path)!r} is in use" in found(disk.check, disk_path=tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert {INDEX_FILE, DATA_FILE} <= {file.name for file in before}
    assert "in use" not in found(disk.check, disk_path=tmp_path, disk_size="8MB")
    assert "would fill its drive before it has 900.00 TiB" in found(disk.check, disk_path=tmp_path, disk_size="900TB")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_disk_that_is_unfit(tmp_path, monkeypatch, no_trip):
    def without_direct(path, flags, *more, real=os.open, **keywords):
        return raising(OSError(errno.EINVAL, "")) if flags & os.O_DIRECT else real(path, flags, *more, **keywords)

    device, mounts = tmp_path.stat().st_dev, tmp_path / "proc/self/mountinfo"
    mounts.parent.mkdir(parents=True)
    mounts.write_text(f"1 0 99:99 / / rw - ext4 a rw\n2 1 {os.major(device)}:{os.minor(device)} / /b rw - nfs4 c rw\n")
    monkeypatch.setattr(os, "open", without_direct)
    slow, remote, unusable = found(disk.check, tmp_path, disk_path=[tmp_path, mounts / "kv"]).splitlines()
    assert re.match("warning: .* but no direct I/O", slow)
    assert re.match("warning: .* is on nfs4, and network", remote)
    assert re.match("failure: .* Not a directory", unusable)


def test_mooncake_without_its_libraries_fails_only_who_asked_for_it(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1: no such file')")
    (file := tmp_path / "m.json").write_text('{"master_server_address": "127.0.0.1:1", "global_segment_size": 0}')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    assert re.match("note: off.*libibverbs.so.1", found(cluster.check))
    assert re.search("failure: .*libibverbs.so.1.* -> install kvlift's extra", found(cluster.check, config=file))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file))
    assert re.match("note: off", found(cluster.check))
