"""What `kvlift run --print` prints, read by SGLang's own parser. No engine is started."""

import argparse
import json
import shlex

import pytest
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

from kvlift import ConfigError
from kvlift.engines.sglang.launch import _CONFLICTING_FLAGS, EXTRA, HIERARCHICAL, LINKER, STORAGE, attach
from tests.support.commands import kvlift

pytestmark = pytest.mark.each_release

MODEL = ["--model-path", "org/model"]


@pytest.fixture(scope="module")
def parser():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def parsed(parser, *arguments, module="sglang.launch_server"):
    command = shlex.split(kvlift("run", "--print", "--", "python", "-m", module, *MODEL, *arguments))
    return parser.parse_args(ConfigArgumentMerger(parser).merge_config_with_args(command[3:]))


def spellings(parser, flag):
    """The flag, and each abbreviation of it that the parser takes."""
    prefixes = [flag[:length] for length in range(3, len(flag))]
    options = parser._option_string_actions
    return [flag, *(prefix for prefix in prefixes if [own for own in options if own.startswith(prefix)] == [flag])]


@pytest.mark.parametrize("module", ["sglang.launch_server", "dynamo.sglang"])
def test_the_linker_is_attached(parser, tmp_path, module):
    (path := tmp_path / "serve.yaml").write_text("page-size: 64\nenable-hierarchical-cache: false\n")
    options = parsed(parser, "--config", path, module=module)
    assert options.enable_unified_cache_external_linker
    assert LINKER in str(options.unified_cache_external_linker_config)
    assert (options.page_size, options.enable_hierarchical_cache) == (64, False)


def test_sglangs_host_tier_gets_the_storage_backend_however_it_is_asked_for(parser, tmp_path):
    (path := tmp_path / "serve.yaml").write_text(f"{HIERARCHICAL[2:]}: true\n{EXTRA[2:]}:\n  prefetch_threshold: 64\n")
    theirs = '{"prefetch_threshold": 64}'
    forms = [
        ["--config", path],
        *([spelling, EXTRA, theirs] for spelling in spellings(parser, HIERARCHICAL)),
        *([HIERARCHICAL, f"{spelling}={theirs}"] for spelling in spellings(parser, EXTRA)),
    ]
    for arguments in forms:
        options = parsed(parser, *arguments)
        extra = json.loads(options.hicache_storage_backend_extra_config)
        assert (options.enable_hierarchical_cache, options.enable_unified_cache_external_linker) == (True, False)
        assert options.hicache_storage_backend == "dynamic"
        assert (extra["class_name"], extra["prefetch_threshold"]) == (STORAGE, 64)


def test_each_spelling_of_a_rival_is_refused_and_no_other_flag(parser):
    for rival in _CONFLICTING_FLAGS:
        assert rival in parser._option_string_actions
        for spelling in spellings(parser, rival):
            with pytest.raises(ConfigError, match="leaves no place"):
                attach([*MODEL, spelling], {})
    for flag in parser._option_string_actions.keys() - {*_CONFLICTING_FLAGS, HIERARCHICAL, EXTRA, "--config"}:
        assert LINKER in attach([*MODEL, flag], {})[-1], flag
