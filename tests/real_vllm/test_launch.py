"""What `kvlift run --print` prints, read by vLLM's own parser. No engine is started."""

import json
import shlex
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

from kvlift import ConfigError
from kvlift.engines.vllm import transfer_config
from kvlift.engines.vllm.launch import FLAG
from tests.real_vllm.engine import in_child
from tests.support.commands import kvlift

pytestmark = pytest.mark.each_release

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"backends": ["UCX"]}}


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def serve_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    subcommand = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser, subcommand


def printed(*command):
    return shlex.split(kvlift("run", "--print", "--", *command))


def assert_joined_unchanged(parser, program, arguments):
    """The user's connector, and all that the engine reads, are as vLLM would have them without kvlift."""
    from vllm.config import KVTransferConfig

    plain = parser.parse_args(arguments)
    attached = parser.parse_args(printed(*program, *arguments)[len(program) :])
    before, parent = asdict(vars(plain).pop("kv_transfer_config")), asdict(vars(attached).pop("kv_transfer_config"))
    assert vars(attached) == vars(plain)

    theirs, ours = parent["kv_connector_extra_config"]["connectors"]
    assert ours == transfer_config()
    assert asdict(KVTransferConfig(**theirs, engine_id=before["engine_id"])) == before
    changed = {name for name in before if parent[name] != before[name]} - {"engine_id"}
    policy = set() if "kv_load_failure_policy" in theirs else {"kv_load_failure_policy"}
    assert changed == {"kv_connector", "kv_connector_extra_config"} | policy


@in_child
def test_a_connector_is_joined_unchanged_however_it_is_given(folder):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    switches = {name: True for name, field in KVTransferConfig.__dataclass_fields__.items() if field.default is False}
    stated = NIXL | switches | {"kv_load_failure_policy": "fail", "kv_port": 15000}
    (whole := folder / "whole.yaml").write_text(yaml.safe_dump({"seed": 3, "kv_transfer_config": stated}))
    (short := folder / "short.yaml").write_text(yaml.safe_dump({"kv-transfer": json.dumps(NIXL)}))
    extra = f"{FLAG}.kv_connector_extra_config"
    dotted = [f"{FLAG}.kv_connector", "NixlConnector", f"{FLAG}.kv_role=kv_both"]
    forms = [
        [FLAG, json.dumps(stated)],
        [f"--kv_t={json.dumps(NIXL)}", "--seed", "3"],
        ["--config", str(whole)],
        ["--config", str(short)],
        [FLAG, json.dumps(NIXL), "--config", str(whole)],
        [*dotted, f"{extra}.a", "80g", f"{extra}.b=2K", f"{extra}.c", "1.5M", f"{extra}.d", "007"],
        [*dotted, extra, '{"a": [1], "b": 2}', f"{extra}.a+", "x,y", extra, '{"c": 3}'],
    ]
    parser, _ = serve_parser()
    for arguments in forms:
        assert_joined_unchanged(parser, ["vllm"], ["serve", "org/model", *arguments])
    # Dynamo's launcher gives what it doesn't know itself to this parser.
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    assert_joined_unchanged(parser, ["python", "-m", "dynamo.vllm"], ["--model", "org/model", *forms[0]])


@in_child
def test_no_spelling_of_a_flag_displaces_kvlift(folder):
    parser, subcommand = serve_parser()
    options = subcommand._option_string_actions
    path = folder / "serve.yaml"

    def spellings(flag):
        prefixes = [flag[:length] for length in range(3, len(flag) + 1)]
        return [prefix for prefix in prefixes if sum(option.startswith(prefix) for option in options) == 1]

    for spelling in spellings(FLAG):
        command = printed("vllm", "serve", "m", f"{spelling}.kv_role", "kv_consumer")
        config = parser.parse_args(command[1:]).kv_transfer_config
        assert (config.kv_connector, config.kv_role) == ("KVLiftConnector", "kv_consumer")
        path.write_text(f"{spelling[2:]}.kv_role: kv_consumer\n")
        with pytest.raises(ConfigError, match="dotted keys"):
            printed("vllm", "serve", "m", "--config", path)
    for spelling in spellings("--kv-offloading-size"):
        with pytest.raises(ConfigError, match="own offloader"):
            printed("vllm", "serve", "m", spelling, "4")


@in_child
def test_vllm_allows_the_plugin_beside_the_users(monkeypatch):
    from vllm import envs

    for plugins, allowed in (("", ["kvlift"]), ("a,b", ["a", "b", "kvlift"])):
        monkeypatch.setenv("VLLM_PLUGINS", plugins)
        monkeypatch.setenv(*printed("vllm", "serve", "m")[1].split("="))
        assert envs.environment_variables["VLLM_PLUGINS"]() == allowed
