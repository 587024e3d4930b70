"""The commands before a real S3 server. None of them may show its address or a key."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
import torch

from kvlift.errors import ConfigError
from kvlift.tools.bench.objects import measure_objects
from kvlift.tools.doctor import objects
from kvlift.units import MIB
from tests.integration.test_doctor import found
from tests.real_fleet.servers import KEY_ID, READER, SECRET
from tests.support.buckets import BLOCKS, TOKENS, host_with, publish
from tests.support.commands import kvlift as in_process
from tests.support.engines import free_port
from tests.support.kv import Pool
from tests.support.waiting import eventually

KVLIFT = [sys.executable, "-m", "kvlift.cli"]
CPU = torch.device("cpu")


def checked(text):
    for secret in (KEY_ID, SECRET, READER, "127.0.0.1", "wrong-"):
        assert secret not in text
    return text


def kvlift(*arguments):
    done = subprocess.run([*KVLIFT, *map(str, arguments)], capture_output=True, text=True)
    checked(done.stdout + done.stderr)
    return done


@pytest.fixture
def filled(bucket):
    with host_with(Pool(), object_url=bucket.url) as cache:
        publish(cache)
    return bucket


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A command that stands in for vLLM's, and says whether it got the secret as it was."""
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "started with ${#AWS_SECRET_ACCESS_KEY}"\n')
    (tmp_path / "vllm").chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return ["vllm", "serve", "m"]


def test_doctor_passes_and_changes_nothing(filled):
    before = filled.sizes()
    done = kvlift("doctor", "--json", "--host-size=8MB", "--object-url", filled.url, "--object-size=1MB", "--max-age=1")
    findings = [finding for finding in json.loads(done.stdout)["findings"] if finding["check"] == "object"]
    assert [finding["status"] for finding in findings] == ["ok", "note", "ok"]
    assert "all 6 sampled chunks" in findings[-1]["fact"]
    assert filled.sizes() == before


@pytest.mark.parametrize(
    ("variables", "url", "fix"),
    [
        ({}, "s3://no-such-bucket/kv", "create it"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, None, "check AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": READER}, None, "grant s3:ListBucket"),
    ],
)
def test_a_wrong_bucket_or_key_gets_its_fix(bucket, engine, monkeypatch, variables, url, fix):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url = url or bucket.url
    (finding,) = checked(found(objects.check, object_url=url)).splitlines()
    assert finding.startswith("failure: ")
    assert f"-> {fix}" in finding
    with pytest.raises(OSError, match=fix) as error:
        measure_objects(8 * MIB, CPU, url)
    checked(str(error.value))
    for command in (["run", "--object-url", url, "--", *engine], ["serve", "--host-size=8MB", "--object-url", url]):
        done = kvlift(*command)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, done.stdout) == (1, "")
        assert fix in line


def test_run_refuses_a_wrong_key_file_and_otherwise_starts_the_engine(bucket, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}\n")
    flags = ["--object-url", bucket.url, "--object-size=1GB", "--encryption-key-file", tmp_path / "key"]
    (line,) = kvlift("run", *flags, "--", *engine).stderr.splitlines()
    assert "encryption_key_file: can't read" in line
    # A wrapper might provide the file.
    assert kvlift("run", *flags, "--", "env", *engine).returncode == 0
    (tmp_path / "key").write_text("ab" * 32)
    assert kvlift("run", *flags, "--", *engine).stdout == f"started with {len(SECRET) + 1}\n"
    assert not bucket.sizes()
    assert bucket.url in checked(in_process("run", "--print", *flags, "--", *engine))
    for form in ([], ["--json"], ["--toml"]):
        assert bucket.url in checked(in_process("config", *form, *flags))


def test_without_the_extra(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ConfigError, match=r"install kvlift's extra \[s3\]"):
        found(objects.check, object_url=bucket.url)


def test_a_bucket_that_keeps_versions(s3, bucket):
    url = s3.bucket_with_versions().url
    assert "warning: the bucket keeps versions" in found(objects.check, object_url=url)
    assert "failure: the bucket keeps versions" in found(objects.check, object_url=url, max_age="1h")
    with pytest.raises(OSError, match="keeps versions"):
        measure_objects(8 * MIB, CPU, url)


def test_doctor_warns_of_a_distant_service(bucket, proxy, monkeypatch):
    monkeypatch.setattr(objects, "SLOW_ROUND_TRIP_SECONDS", 0.01)
    proxy.fault = lambda method, path: time.sleep(0.02)
    assert "so lookups may come too late" in found(objects.check, object_url=bucket.url)


def test_bench_removes_its_objects_and_evicts_no_others(filled, tmp_path, monkeypatch):
    before = filled.sizes()
    monkeypatch.setenv("KVLIFT_OBJECT_URL", filled.url)
    monkeypatch.setenv("KVLIFT_OBJECT_SIZE", "1MB")
    done = kvlift("bench", "--size=8MB", "--disk-path", tmp_path)
    assert "x plain parallel GETs" in done.stdout
    assert filled.sizes() == before


def test_a_bench_that_fails_removes_its_objects_too(bucket, proxy):
    proxy.fault = lambda method, path: 403 if method == "PUT" and "/plain/" in path else None
    with pytest.raises(OSError, match="access is denied"):
        measure_objects(8 * MIB, CPU, bucket.url)
    assert not bucket.sizes()


def test_a_served_store_tells_of_an_outage_and_then_of_its_hits(filled, proxy, engine, tmp_path):
    def page(route):
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{route}") as answer:
            return checked(answer.read().decode())
        return ""

    port = free_port()
    store = tmp_path / "s"
    proxy.fault = lambda method, path: 400
    assert "status 400 -> check the service" in checked(found(objects.check, object_url=filled.url))
    assert kvlift("run", "--object-url", filled.url, "--", *engine).returncode == 0
    command = [*KVLIFT, "serve", "--host-size=8MB", f"--store={store}", f"--http={port}", f"--object-url={filled.url}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            eventually(lambda: "status 400" in page("health"))
            assert "kvlift_object_up 0.0" in page("metrics")
            for name in ("stats", "top"):
                assert "can't be used for now" in checked(in_process(name, "--store", store, "--json"))
            assert "can't be used for now" in checked(in_process("stats", "--store", store))
            proxy.fault = lambda method, path: None
            eventually(lambda: page("health") == "ok\n")
            with Pool().cache("test", store=store) as cache:
                assert cache.load(TOKENS, BLOCKS).result().by_tier == {"object": 384}
            assert "kvlift_object_read_bytes_total 417792.0" in page("metrics")
            assert kvlift("clear", "--store", store).returncode == 0
        finally:
            server.terminate()
        log = checked(server.stderr.read())
    assert f"the object tier is {filled.url!r}" in log
    assert "can't be used for now" in log


def test_lmcaches_file_reaches_the_bucket(filled, s3, tmp_path):
    path = filled.url.removeprefix("s3://")
    keys = f"  aws_access_key_id: {KEY_ID}\n  aws_secret_access_key: {SECRET}\n"
    (tmp_path / "f.yaml").write_text(f"remote_url: s3://127.0.0.1:{s3.port}/{path}\nextra_config:\n{keys}")
    assert filled.url in kvlift("config", tmp_path / "f.yaml").stdout
    with host_with(Pool(), config=tmp_path / "f.yaml") as cache:
        assert cache.load(TOKENS, BLOCKS).result().by_tier == {"object": 384}
