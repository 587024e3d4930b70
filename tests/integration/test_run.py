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
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift import ConfigError, KVLiftError, UsageError
from kvlift.engines.releases import VLLM
from kvlift.engines.sglang import launch as sglang
from kvlift.engines.sglang import server_args
from kvlift.engines.vllm import transfer_config
from kvlift.engines.vllm.launch import FLAG, attach
from tests.support.commands import kvlift as in_process

SERVE = ["vllm", "serve", "a model", "--port", "8000"]
SGLANG = ["python", "-m", "sglang.launch_server", "--model-path", "a model"]
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"backends": ["UCX"]}}
JOINED = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_consumer",
    "kv_load_failure_policy": "recompute",
    "kv_connector_extra_config": {"connectors": [NIXL, transfer_config()]},
}


def attached(*arguments):
    *kept, flag, config = attach([*SERVE, *arguments], {})
    assert flag == FLAG
    return kept[len(SERVE) :], json.loads(config)


def kvlift(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "kvlift.cli", *arguments], capture_output=True, text=True, **options)


def printed(*arguments):
    return shlex.split(in_process("run", "--print", *arguments))


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


def test_print_gives_the_plain_flags():
    *kept, config = printed("--host-size", "8GB", "--offload-prompt-only", "--", *SERVE, "--help")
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
        [FLAG, json.dumps(JOINED | {"kv_connector_extra_config": {"connectors": [NIXL]}})],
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
        (["--", *SERVE, FLAG], "needs a value"),
        (["--", *SERVE, FLAG, "{'single': 1}"], "not valid JSON"),
        (["--", *SERVE, FLAG, json.dumps(transfer_config())], "already names KVLiftConnector"),
        (["--", *SERVE, "--kv-offloading-s", "4"], "vLLM's own offloader"),
        (["--", *SERVE, FLAG, "{}", f"{FLAG}.kv_role", "kv_both"], "use one form"),
        (["--", *SERVE, "--config", "/no/such.yaml"], "No such file"),
        (["--", *SERVE, "--omni"], "vLLM-Omni"),
        (["--", "conda", "run", "-n", "vllm", "python", "app.py"], "give vLLM's command"),
        (["--", "python", "app.py", "--log", "logs/vllm.log"], "give vLLM's command"),
        (["--", *SGLANG, "--disable-radix"], "--disable-radix-cache leaves no place for kvlift"),
        (["--", "sglang", "serve", "m", "--model-type=diffusion"], "has no KV cache"),
        (["--", *SGLANG, "--disable-radix-cache"], "--disable-radix-cache leaves no place for kvlift"),
        (["--", *SGLANG, "--hicache-storage-backend=file"], "leaves no place for kvlift"),
        (["--", *SGLANG, sglang.EXTRA, "{}"], "does nothing without --enable-hierarchical-cache"),
        (["--", *SGLANG, sglang.HIERARCHICAL, sglang.EXTRA, "@file"], "must be a JSON object"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(KVLiftError, match=message):
        printed(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host-szie", "1GB", "--", *SERVE], "--host-size"),
        (["--", *SERVE, "--config", "/no/such\x1b.yaml"], "No such file"),
        (["--", "/no/such/sglang", "serve"], "can't run '/no/such/sglang'"),
        (["--", "/no/such/vllm", "serve"], "can't run '/no/such/vllm'"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    result = kvlift("run", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr[:-1].isprintable()
    assert re.search(message, result.stderr)


@settings(max_examples=50)
@given(st.lists(st.sampled_from([FLAG, f"{FLAG}.a", f"{FLAG}.a.b+", "--config", "{}", "[]", "1"]) | st.text("-.=+aé")))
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
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=f"^vLLM 0.31.2 is too old: kvlift supports 0.32 to {VLLM.newest}$"):
        printed(*SERVE)
    for version, warned in (
        ("0.32.0+cpu", False),
        (f"{VLLM.newest}.1rc1", False),
        ("0.99.0", True),
        ("0.1.dev9", True),
    ):
        monkeypatch.setattr(VLLM, "installed", lambda version=version: version)
        VLLM.check()
        assert bool(VLLM.untested_warning()) == warned


@pytest.mark.parametrize("given", [(FLAG, '{"kv_role": "kv_consumer"}'), (f"{FLAG}.kv_role", "kv_consumer")])
def test_a_role_without_a_connector_is_ours(given):
    assert attached(*given) == ([], transfer_config() | {"kv_role": "kv_consumer"})


@pytest.mark.parametrize(
    "command", [SGLANG, ["conda", "run", "-n", "vllm", "sglang", "serve", "a model"], ["python", "-m", "dynamo.sglang"]]
)
def test_sglang_gets_the_linker(command):
    *kept, config = printed("--host-size", "8GB", "--", *command)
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
    assert FLAG in printed("--", "conda", "run", "-n", "sglang", *SERVE)


def test_an_old_sglang_is_refused(tmp_path, monkeypatch):
    (record := tmp_path / "sglang-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: sglang\nVersion: 0.5.22.post1\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"^SGLang 0\.5\.22\.post1 is too old: kvlift supports 0\.5\.23"):
        printed("--", *SGLANG)


@pytest.fixture
def stand_in_engine(tmp_path, monkeypatch):
    """A `vllm` on the PATH that prints its arguments and its allow-list of plugins, one a line."""
    (tmp_path / "bin").mkdir()
    write_script(tmp_path / "bin/vllm", """#!/bin/sh\nprintf '%s\\n' "$VLLM_PLUGINS" "$@"\n""")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("env A=1 nice -n 1 vllm serve m", ""),
        ("""bash -euo pipefail -c 'exec "$@"' - vllm serve m""", ""),
        ("./start vllm serve m", 'ulimit -c 0\nexec "$@"'),
        ("sh start vllm serve m", 'exec nice "${@}" 2>&1'),
        ("./vllm.sh", '# Not: vllm serve other\nexec vllm serve m \\\n  --port 1 "$@"'),
    ],
)
@pytest.mark.usefixtures("stand_in_engine")
def test_the_flags_reach_the_engine_through_a_wrapper(tmp_path, command, script):
    for name in ("start", "vllm.sh"):
        write_script(tmp_path / name, f"#!/bin/sh\n{script}\n")
    received = subprocess.check_output(printed("--", *shlex.split(command)), text=True).splitlines()
    assert received[-2:] == [FLAG, json.dumps(transfer_config())]


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("bash -c 'exec vllm serve m > logs/vllm.log'", ""),
        ("env sh -c 'vllm serve m --config etc/vllm.yaml'", ""),
        ("bash -lc vllm serve m", ""),
        ("bash -c 'python -m sglang.launch_server' sglang serve", ""),
        ("./vllm.sh", "exec vllm serve m"),
        ("bash vllm.sh", 'echo "$@"; vllm serve m'),
        ("./vllm.sh", 'main() {\n vllm serve m "$@"\n}\nmain'),
        ("./vllm.sh", f'vllm serve m {FLAG}.kv_role kv_both "$@"'),
        ("./vllm.sh", 'vllm serve m "$@" $MORE'),
        ("./vllm serve m", 'exec /opt/bin/vllm serve "$2"'),
        ("./start vllm serve m", 'exec "$1" "$2" "$3"'),
    ],
)
@pytest.mark.usefixtures("stand_in_engine")
def test_a_script_that_could_drop_the_flags_is_refused(tmp_path, command, script):
    for name in ("start", "vllm.sh", "vllm"):
        write_script(tmp_path / name, f"#!/usr/bin/env bash\n{script}\n")
    with pytest.raises(UsageError, match="move `kvlift run` into the script"):
        printed("--", *shlex.split(command))


def test_a_wrappers_own_options_are_not_the_engines():
    wrapper = ["profiler", "--config", "/no/such.ini", "--"]
    assert printed("--", *wrapper, "vllm", "serve")[:-1] == [*wrapper, "vllm", "serve", FLAG]


@pytest.mark.parametrize(
    ("command", "variable", "plugins", "allowed"),
    [
        (SERVE, "VLLM_PLUGINS", "a,b", "a,b,kvlift"),
        (SERVE, "VLLM_PLUGINS", "", "kvlift"),
        (SERVE, "VLLM_PLUGINS", "kvlift,a", "kvlift,a"),
        (SGLANG, "SGLANG_PLUGINS", "a", "a,kvlift"),
        (SGLANG, "SGLANG_PLUGINS", "", ""),
    ],
)
def test_an_allow_list_of_plugins_gains_kvlift(monkeypatch, command, variable, plugins, allowed):
    assert printed("--", "env", f"{variable}={plugins}", *command)[:2] == ["env", f"{variable}={allowed}"]
    monkeypatch.setenv(variable, plugins)
    assert printed("--", *command)[:2] == (command[:2] if allowed == plugins else ["env", f"{variable}={allowed}"])


@pytest.mark.usefixtures("stand_in_engine")
def test_the_engine_gets_the_longer_allow_list():
    assert kvlift("run", *SERVE, env=os.environ | {"VLLM_PLUGINS": "a"}).stdout.startswith("a,kvlift\n")


@pytest.mark.usefixtures("stand_in_engine")
def test_print_spells_out_control_characters_so_that_a_shell_reads_them_back():
    model = "it's\x1b[2J\\é\x9b"
    line = in_process("run", "--print", "--", "vllm", "serve", model)
    assert line[:-1].isprintable()
    assert subprocess.check_output(["bash", "-c", line], text=True).split("\n")[2] == model


def test_what_the_engine_reads_stays_on_the_parent():
    engine_wide = {"enable_kv_checksum": True, "kv_load_failure_policy": "fail", "kv_buffer_device": "cpu"}
    joined = attached(FLAG, json.dumps(NIXL | engine_wide))[1]
    children = {"connectors": [NIXL | engine_wide, transfer_config()]}
    assert joined == JOINED | engine_wide | {"kv_connector_extra_config": children}
    assert attached(FLAG, json.dumps(engine_wide))[1] == transfer_config() | engine_wide
    assert attached(FLAG, json.dumps(NIXL | {"kv_role": "kv_producer"}))[1]["kv_role"] == "kv_both"


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        (SERVE, "kv-transfer-config.kv_connector: NixlConnector", "indent them under one key"),
        (SERVE, "kv_transfer.kv_role: kv_both", "indent them under one key"),
        (SERVE, "kv-offloading-s: 4", "vLLM's own offloader"),
        (SERVE, "a: &a [*a]", "aliases that expand"),
        (SGLANG, "disable-radix-cache: true", "leaves no place for kvlift"),
        (SGLANG, "hicache-storage-backend: file", "leaves no place for kvlift"),
    ],
)
def test_an_engines_file_that_would_displace_kvlift_is_refused(tmp_path, command, text, message):
    (path := tmp_path / "engine.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        printed("--", *command, "--config", path)


def test_sglangs_file_counts_as_its_flags_do(tmp_path):
    (path := tmp_path / "engine.yaml").write_text(
        f"enable-hierarchical-cache: true\ndisable-radix-cache: false\n{sglang.EXTRA[2:]}:\n  prefetch_threshold: 64\n"
    )
    by_flags = printed("--", *SGLANG, "--enable-hier", sglang.EXTRA[:-7], '{"prefetch_threshold": 64}')
    assert printed("--", *SGLANG, "--config", path)[-4:] == by_flags[-4:]
    assert by_flags[-4:-1] == [sglang.BACKEND, "dynamic", sglang.EXTRA]
    assert json.loads(by_flags[-1])["prefetch_threshold"] == 64


def test_dynamos_own_files_are_read(tmp_path):
    (path := tmp_path / "engine.json").write_text(json.dumps({"kv_transfer_config": NIXL}))
    assert json.loads(printed("--", "python", "-m", "dynamo.vllm", "--engine-config-json", path)[-1]) == JOINED
    (path := tmp_path / "roles.yaml").write_text("prefill:\n  enable-hierarchical-cache: true\ndecode:\n  port: 1\n")
    command = ["python", "-m", "dynamo.sglang", "--disagg-config", path, "--disagg-config-key"]
    assert sglang.STORAGE in printed("--", *command, "prefill")[-1]
    assert sglang.LINKER in printed("--", *command, "decode")[-1]
