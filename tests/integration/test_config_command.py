import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from typer.testing import CliRunner

from kvlift.cli import app
from kvlift.config import SETTINGS, load_settings
from kvlift.errors import UsageError
from kvlift.units import GIB
from tests.support import ROOT
from tests.support.commands import kvlift

SAMPLE = str(ROOT / "tests/support/configs/vllm.json")


def config(*arguments, **environ):
    return CliRunner().invoke(app, ["config", *arguments], env=environ, catch_exceptions=False).stdout


def test_the_table_gives_each_value_with_its_source():
    printed = config(SAMPLE, "--ranks=4", "--engine=vllm", "--disk-path=/[red]a\x1b[2J", KVLIFT_MAX_AGE="2m")
    rows = {name: rest for name, *rest in (re.split("  +", line) for line in printed.splitlines()[1:])}
    assert list(rows) == list(SETTINGS)
    assert rows["cluster_segment_size"][0] == "6.00 GiB a host, 1.50 GiB a rank"
    assert rows["cluster_segment_size"][1].startswith("global_segment_size in the file")
    assert rows["disk_path"] == [r"/[red]a\x1b[2J", "the command line"]
    assert rows["max_age"] == ["120s", "KVLIFT_MAX_AGE"]
    assert rows["host_size"] == ["auto", "default"]


def test_json_gives_bytes_for_the_host_and_for_a_rank():
    report = json.loads(config("--config", SAMPLE, "--ranks=4", "--engine=sglang", "--json"))
    segment = report["settings"]["cluster_segment_size"]
    assert (segment["value"], segment["per_rank"]) == (1.5 * GIB, 1.5 * GIB / 4)


def test_a_host_without_rdma_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr("kvlift.tiers.cluster.options.RDMA_DEVICES", tmp_path)
    assert "no RDMA device" in json.loads(config(SAMPLE, "--json"))["notices"][0]
    (tmp_path / "nic0").mkdir()
    assert json.loads(config(SAMPLE, "--json"))["notices"] == []


@pytest.mark.parametrize("arguments", [["--json", "--toml"], [SAMPLE, "--config", SAMPLE]])
def test_options_that_conflict_are_refused(arguments):
    with pytest.raises(UsageError, match="not both"):
        config(*arguments)


def test_an_ascii_locale_gets_a_table_and_utf8_toml(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "kvlift.cli", "config", SAMPLE, *arguments]
        return subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})

    assert rb"\xe9quipe" in run()
    (tmp_path / "kvlift.toml").write_bytes(run("--toml"))
    assert load_settings({"config": tmp_path / "kvlift.toml"}, {}) == load_settings({"config": SAMPLE}, {})


def test_the_version_is_that_of_the_package():
    assert kvlift("--version") == f"kvlift {metadata.version('kvlift')}\n"


@pytest.mark.parametrize(
    ("limit", "message"),
    [("-f 32768", "`ulimit -f` leaves room"), ("-v 300000", "`ulimit -v` leaves room"), ("-n 5", "ulimit .*-n 5")],
)
def test_a_low_ulimit_is_named_in_one_line(tmp_path, limit, message):
    command = [sys.executable, "-m", "kvlift.cli", "serve", "--host-size", "512MB", "--store", "s"]
    shell = ["bash", "-c", f'ulimit {limit}; exec "$@"', "-"]
    done = subprocess.run([*shell, *command], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert re.fullmatch(f"kvlift: .*{message}.*\n", done.stderr)
