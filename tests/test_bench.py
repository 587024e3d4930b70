import json
import subprocess
import sys

import pytest
import torch

import kvlift
from kvlift.bench import Link, Shape, Workload
from kvlift.transfer.cpu import CpuMover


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
    work = Workload(Shape(1, 2, 1, 64), 1 << 16, torch.device("cpu"))
    with kvlift.Cache(work.kv, "m", host_size="1MB") as cache:
        monkeypatch.setattr(CpuMover, "_load", lambda *_: None)
        with pytest.raises(kvlift.KVLiftError, match="differs"):
            work.compare(cache, Link(work.size, work.device), 1)
