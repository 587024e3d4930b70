"""`kvlift run`, up to the moment that the engine takes over. `real_vllm/test_server.py` goes on from there."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift import ConfigError
from kvlift.engines.releases import VLLM
from kvlift.engines.sglang import launch as sglang
from kvlift.engines.sglang import server_args
from kvlift.engines.vllm import transfer_config
from kvlift.engines.vllm.launch import FLAG, attach

SERVE = ["vllm", "serve", "a model", "--port", "8000"]
SGLANG = ["python", "-m", "sglang.launch_server", "--model-path", "a model"]
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"backends": ["UCX"]}}
JOINED = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"connectors": [NIXL, transfer_config()]},
}


def attached(*arguments):
    *kept, flag, config = attach([*SERVE, *arguments], {})
    assert flag == FLAG
    return kept[len(SERVE) :], json.loads(config)


def kvlift(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "kvlift.cli", *arguments], capture_output=True, text=True, **options)


def test_print_gives_the_plain_flags():
    printed = kvlift("run", "--host-size", "8GB", "--offload-prompt-only", "--print", "--", *SERVE, "--help").stdout
    *kept, config = shlex.split(printed)
    assert kept == [*SERVE, "--help", FLAG]
    assert json.loads(config) == transfer_config(host_size="8GB", offload_prompt_only=True)
    assert json.loads(config)["kv_load_failure_policy"] == "recompute"


@pytest.mark.parametrize(
    "arguments",
    [
        [FLAG, json.dumps(NIXL)],
        [f"--kv_transfer_config={json.dumps(NIXL)}"],
        ["--kv-transfer", "{}", "--kv-transfer", json.dumps(NIXL)],
        [
            *(f"{FLAG}.kv_connector", "NixlConnector", f"{FLAG}.kv_role=kv_consumer"),
            *(f"{FLAG}.kv_connector_extra_config.backends+", "UCX"),
        ],
        [FLAG, json.dumps({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [NIXL]}})],
    ],
)
def test_the_users_connector_is_joined_however_it_was_given(arguments):
    assert attached(*arguments, "--kv-cache-dtype", "fp8") == (["--kv-cache-dtype", "fp8"], JOINED)


def test_the_flag_stays_an_option():
    assert attach(["vllm", "serve", "--", "model"], {})[2::2] == [FLAG, "--"]


def test_the_engines_id_moves_to_the_parent():
    assert attached(FLAG, json.dumps(NIXL | {"engine_id": "mine"}))[1] == JOINED | {"engine_id": "mine"}


@pytest.mark.parametrize(
    "text",
    [
        f"kv-transfer-config: '{json.dumps(NIXL)}'\n",
        f"\ufeffport: 1\r\n\r\nkv_transfer_config: {json.dumps(NIXL)}\r\n",
    ],
)
def test_a_connector_in_vllms_own_file_is_joined(tmp_path, text):
    (path := tmp_path / "serve.yaml").write_bytes(text.encode())
    assert attached("--config", str(path)) == (["--config", str(path)], JOINED)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--"], "give vLLM's command"),
        (["--", "python", "app.py"], "give vLLM's command"),
        (["--host-size", "0", "--", *SERVE], "host_size from a flag .* always needs host memory"),
        (["--host-szie", "1GB", "--", *SERVE], "--host-size"),
        (["--", *SERVE, FLAG], "needs a value"),
        (["--", *SERVE, FLAG, "{'single': 1}"], "not valid JSON"),
        (["--", *SERVE, FLAG, json.dumps(transfer_config())], "already names KVLiftConnector"),
        (["--", *SERVE, "--kv-offloading-s", "4"], "vLLM's own offloader"),
        (["--", *SERVE, FLAG, "{}", f"{FLAG}.kv_role", "kv_both"], "use one form"),
        (["--", *SERVE, "--config", "/no/such\x1b.yaml"], "No such file"),
        (["--", *SGLANG, "--disable-radix-cache"], "--disable-radix-cache leaves no place for kvlift"),
        (["--", *SGLANG, "--hicache-storage-backend=file"], "leaves no place for kvlift"),
        (["--", *SGLANG, sglang.EXTRA, "{}"], "does nothing without --enable-hierarchical-cache"),
        (["--", *SGLANG, sglang.HIERARCHICAL, sglang.EXTRA, "@file"], "must be a JSON object"),
        (["--", "/no/such/sglang", "serve"], "can't run '/no/such/sglang'"),
        (["--", "/no/such/vllm", "serve"], "can't run '/no/such/vllm'"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    result = kvlift("run", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr[:-1].isprintable()
    assert re.search(message, result.stderr)


@given(st.lists(st.sampled_from([FLAG, f"{FLAG}.a", f"{FLAG}.a.b+", "--config", "{}", "[]", "1"]) | st.text()))
def test_any_arguments_are_attached_or_refused(arguments):
    with suppress(ConfigError):
        assert "KVLiftConnector" in " ".join(attach(arguments, {}))


def test_signals_and_the_exit_code_are_the_engines(tmp_path):
    (engine := tmp_path / "vllm").write_text('#!/bin/sh\ntrap "exit 7" TERM\necho "$2"\nwhile :; do sleep 0.05; done\n')
    engine.chmod(0o755)
    with subprocess.Popen(
        [sys.executable, "-m", "kvlift.cli", "run", engine, *SERVE[1:]], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"a model\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 7


def test_an_old_release_is_refused_and_a_newer_one_warned_of(tmp_path, monkeypatch):
    """Case 39."""
    (record := tmp_path / "vllm-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: vllm\nVersion: 0.31.2\n")
    result = kvlift("run", *SERVE, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.stderr == "kvlift: vLLM 0.31.2 is too old: kvlift supports 0.32 to 0.35\n"
    for version, warned in (("0.32.0+cpu", False), ("0.35.1rc1", False), ("0.36.0", True), ("0.1.dev9", True)):
        monkeypatch.setattr(VLLM, "installed", lambda version=version: version)
        VLLM.check()
        assert bool(VLLM.untested()) == warned


@pytest.mark.parametrize("given", [(FLAG, '{"kv_role": "kv_consumer"}'), (f"{FLAG}.kv_role", "kv_consumer")])
def test_a_role_without_a_connector_is_ours(given):
    assert attached(*given) == ([], transfer_config() | {"kv_role": "kv_consumer"})


@pytest.mark.parametrize("command", [SGLANG, ["conda", "run", "-n", "vllm", "sglang", "serve", "a model"]])
def test_sglang_gets_the_linker(command):
    *kept, config = shlex.split(kvlift("run", "--host-size", "8GB", "--print", "--", *command).stdout)
    linker = "--unified-cache-external-linker"
    assert kept == [
        *command,
        "--enable-unified-cache-external-linker",
        f"{linker}-backend",
        "dynamic",
        f"{linker}-config",
    ]
    assert json.loads(config) == server_args(host_size="8GB")["unified_cache_external_linker_config"]
    assert json.loads(config)["linker_extra_config"] == {"host_size": "8GB"}


def test_sglang_with_its_own_host_tier_gets_the_storage_backend():
    command = [*SGLANG, f'{sglang.EXTRA}={{"prefetch_threshold": 64}}', sglang.HIERARCHICAL]
    *kept, config = sglang.attach(command, {"host_size": "8GB"})
    assert kept == [*SGLANG, sglang.HIERARCHICAL, sglang.BACKEND, "dynamic", sglang.EXTRA]
    wanted = {"prefetch_threshold": 64, "interface_v1": 1, "kvlift": {"host_size": "8GB"}}
    assert {key: json.loads(config)[key] for key in wanted} == wanted


def test_an_environment_named_sglang_may_run_vllm():
    assert FLAG in kvlift("run", "--print", "--", "conda", "run", "-n", "sglang", *SERVE).stdout


def test_an_old_sglang_is_refused(tmp_path):
    (record := tmp_path / "sglang-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: sglang\nVersion: 0.5.22.post1\n")
    result = kvlift("run", "--", *SGLANG, env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '')}"})
    assert result.stderr == "kvlift: SGLang 0.5.22.post1 is too old: kvlift supports 0.5.23\n"
