import json
import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import torch

import kvlift
from kvlift.cli.bench import _print_report
from kvlift.cli.bench import bench as command
from kvlift.tools.bench import HostLink, KVShape, KVWorkload, device_process, multi_device
from kvlift.transfer.cpu import CpuMover
from kvlift.units import MIB


def bench(*arguments):
    return subprocess.run([sys.executable, "-m", "kvlift.cli", "bench", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_json_is_one_object_with_a_row_for_each_path(where):
    report = json.loads(bench("--size", "8MB", "--json").stdout)
    assert report["bytes"] == 8 << 20
    for path in ("link", "raw", "packed"):
        assert report[path].keys() == {"load_gbps", "save_gbps", "load_to_link", "save_to_link"}
        assert min(report[path].values()) > 0
    assert min(report["disk"][f"{way}_to_disk"] for way in ("read", "write")) > 0


@pytest.mark.parametrize("argument", ["--size=lots", "--size=4", "--size=1TB", "--sise=1GB"])
def test_a_bad_argument_gets_one_line(argument):
    run = bench(argument)
    assert run.returncode
    assert len(run.stderr.splitlines()) == 1
    assert "--size" in run.stderr


def test_a_load_that_restores_nothing_is_not_timed(monkeypatch):
    work = KVWorkload(KVShape(1, 2, 1, 64), 1 << 16, torch.device("cpu"))
    with kvlift.Cache(work.kv, "m", host_size="1MB") as cache:
        monkeypatch.setattr(CpuMover, "_load", lambda *_: None)
        with pytest.raises(kvlift.KVLiftError, match="differs"):
            work.compare(cache, HostLink(work.size, work.device), 1)


def test_several_workers_share_one_store_and_add_up(capsys):
    before = psutil.Process().children()
    report = multi_device.measure_devices(8 * MIB, ["cpu", "cpu"], repeats=1)
    assert (report["device"], report["bytes"]) == ("2 x the CPU", 16 * MIB)
    for path in ("link", "raw", "packed"):
        for way in ("load_gbps", "save_gbps"):
            # All together take at least as long as the slowest.
            assert 0 < report[path][way] <= 2 * min(gpu[path][way] for gpu in report["gpus"]) * (1 + 1e-9)
    assert {*psutil.Process().children()} <= {*before}

    _print_report(report | {"disk": {"problem": "left out"}}, on_gpu=True)
    assert "GPU 1: kvlift, packed" in capsys.readouterr().out


def test_workers_that_take_turns_are_no_faster_than_one():
    in_turn = [dict.fromkeys(multi_device.TIMED_STEPS, ((0, 1), (1, 2)))]
    at_once = [dict.fromkeys(multi_device.TIMED_STEPS, ((0, 1), (0, 1)))]
    assert multi_device._compare(in_turn, slice(None), 200).measured == (100, 100)
    assert multi_device._compare(at_once, slice(None), 200).measured == (200, 200)
    assert multi_device._compare(in_turn, slice(1, 2), 100).link == (100, 100)


def test_a_worker_that_dies_or_hangs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(multi_device, "STEP_DEADLINE_SECONDS", 0.5)
    for script, message in (("exit 3", "cpu ended with the status 3"), ("exec sleep 60", "cpu gave no answer")):
        (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o700)
        monkeypatch.setattr(sys, "executable", str(python))
        with closing(multi_device._DeviceProcess("cpu", MIB, tmp_path, 0)) as worker:
            worker.send("save")
            with pytest.raises(kvlift.KVLiftError, match=message):
                worker.receive()


def test_the_plain_copys_memory_is_taken_on_its_gpus_node(tmp_path):
    allowed = os.sched_getaffinity(0)
    (tmp_path / f"sys/devices/system/node/node1/cpu{max(allowed)}").mkdir(parents=True)
    for node, cpus in ((1, {max(allowed)}), (0, allowed), (None, allowed)):
        with device_process._running_on(node, tmp_path):
            assert os.sched_getaffinity(0) == cpus
    assert os.sched_getaffinity(0) == allowed


def test_all_gpus_without_one_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kvlift.UsageError, match="found no GPU"):
        command(all_gpus=True)


@pytest.mark.gpu
def test_all_gpus():
    report = json.loads(bench("--all-gpus", "--size", "256MB", "--json").stdout)
    assert [gpu["bytes"] for gpu in report["gpus"]] == [256 * MIB] * torch.cuda.device_count()
    assert min(gpu[path]["load_gbps"] for gpu in (report, *report["gpus"]) for path in ("link", "raw", "packed")) > 0


@pytest.mark.gpu
def test_two_workers_on_one_gpu_restore_their_own_kv():
    assert multi_device.measure_devices(256 * MIB, ["cuda:0", "cuda:0"])["bytes"] == 512 * MIB
