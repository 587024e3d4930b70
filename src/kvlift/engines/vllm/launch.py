"""Attaching kvlift to vLLM's arguments, beside whatever connector the user has already named."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kvlift.config import to_engine_arguments
from kvlift.engines.arguments import as_options, config_file_options, last_value, read_option_file, with_options
from kvlift.errors import ConfigError

FLAG = "--kv-transfer-config"
CONNECTOR_NAME = "KVLiftConnector"
CONNECTOR_MODULE = "kvlift.engines.vllm"

_OFFLOADING_FLAG = "--kv-offloading-size"
# vLLM takes any abbreviation that is unambiguous.
_SHORTEST_ABBREVIATION = {FLAG: "--kv-t", _OFFLOADING_FLAG: "--kv-offloading-s"}
# Dynamo's launcher takes the defaults of vLLM's options from this file.
_DYNAMO_FILE = "--engine-config-json"
# These fields choose and configure one connector. The engine reads all others from the outermost config.
_CONNECTOR_FIELDS = ("kv_connector", "kv_connector_module_path", "kv_connector_extra_config")


def transfer_config(**settings: object) -> dict[str, Any]:
    """The `kv_transfer_config` that attaches kvlift with these settings, as in `vllm.LLM(model, ...)`."""
    return {
        "kv_connector": CONNECTOR_NAME,
        "kv_connector_module_path": CONNECTOR_MODULE,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": to_engine_arguments(settings),
    }


def attach(arguments: Sequence[str], settings: Mapping[str, object]) -> list[str]:
    """vLLM's `arguments` with one --kv-transfer-config, which holds both kvlift and the user's connectors."""
    if "--omni" in arguments:
        raise ConfigError("--omni starts vLLM-Omni, which kvlift can't attach to: drop it, or `kvlift run`")
    other_arguments, given = _take_transfer_config(arguments)
    # The files are checked even if a flag overrides them.
    given_in_files = _transfer_config_in_files(arguments)
    if given is None:
        given = given_in_files
    user_config = {}
    # vLLM reads these two texts as no config.
    if given not in (None, "", "None"):
        user_config = _as_object(given)
    joined_config = _join(user_config, transfer_config(**settings))
    return with_options(other_arguments, [FLAG, json.dumps(joined_config)])


def _take_transfer_config(arguments: Sequence[str]) -> tuple[list[str], object]:
    """Split the arguments into those of other options, and the transfer config that the flags give, if any."""
    other_arguments: list[str] = []
    whole_config: str | None = None
    dotted_config: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        flag, *keys = option.split(".")
        if _abbreviates(flag, _OFFLOADING_FLAG):
            raise _offloading_error(flag)
        if not _abbreviates(flag, FLAG):
            other_arguments.append(word)
            continue
        if not equals:
            next_word = next(words, None)
            if next_word is None or next_word.startswith("--"):
                raise ConfigError(f"{option} needs a value")
            value = next_word
        if keys:
            _merge(dotted_config, _nested_config(keys, value))
        else:
            whole_config = value
    if dotted_config and whole_config:
        raise ConfigError(f"{FLAG} is given both whole and by dotted keys, and vLLM would drop one: use one form")
    return other_arguments, dotted_config or whole_config


def _transfer_config_in_files(arguments: Sequence[str]) -> object:
    """The transfer config in the file of `--config`, or else in Dynamo's. None if neither has one."""
    found = None
    options = [*_dynamo_file_options(arguments).items(), *config_file_options(arguments).items()]
    for option, value in options:
        flag, dot, _ = option.partition(".")
        key = flag[2:]
        if _abbreviates(flag, _OFFLOADING_FLAG):
            raise _offloading_error(f"{key} in the engine's file")
        if not _abbreviates(flag, FLAG):
            continue
        if dot:
            raise ConfigError(
                f"vLLM would let the dotted keys of {key} in --config replace kvlift's connector: "
                f"indent them under one key, `{FLAG[2:]}:`"
            )
        found = value
    return found


def _dynamo_file_options(arguments: Sequence[str]) -> dict[str, Any]:
    path = last_value(arguments, _DYNAMO_FILE)
    if path is None:
        return {}
    source = f"{_DYNAMO_FILE}: {path!r}"
    try:
        table = json.loads(read_option_file(_DYNAMO_FILE, path))
        return as_options(table, source)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON: {error}") from None


def _abbreviates(word: str, flag: str) -> bool:
    word = word.replace("_", "-")
    return word.startswith(_SHORTEST_ABBREVIATION[flag]) and flag.startswith(word)


def _join(user_config: dict[str, Any], kvlift_config: dict[str, Any]) -> dict[str, Any]:
    """The user's transfer config with kvlift's connector in it. It is a MultiConnector if the user named another."""
    connector_name = user_config.get("kv_connector")
    extra_config = _as_object(user_config.get("kv_connector_extra_config", {}))
    if connector_name == "MultiConnector":
        children = extra_config.get("connectors", [])
        multi_extra_config = extra_config
    else:
        # A child that repeats the engine's id is an error to vLLM 0.32.
        children = [{key: value for key, value in user_config.items() if key != "engine_id"}]
        multi_extra_config = {}
    if not isinstance(children, list) or any(_is_kvlift(child) for child in children):
        raise ConfigError(
            f"{FLAG} already names {CONNECTOR_NAME}, or has no list of connectors: drop it, or `kvlift run`"
        )
    engine_wide_fields = {}
    for key, value in user_config.items():
        if key not in _CONNECTOR_FIELDS and value is not None:
            engine_wide_fields[key] = value
    if not connector_name:
        return kvlift_config | engine_wide_fields
    # vLLM spares a pure consumer its prefill workspaces, so that role stays. A producer must become a consumer too:
    # only then are a finished request's blocks kept from a load while a step still writes them.
    role = "kv_consumer" if user_config.get("kv_role") == "kv_consumer" else "kv_both"
    return {
        "kv_connector": "MultiConnector",
        "kv_load_failure_policy": "recompute",
        **engine_wide_fields,
        "kv_role": role,
        # The first connector with a hit serves it, and a prefill done elsewhere is never shorter than ours.
        "kv_connector_extra_config": multi_extra_config | {"connectors": [*children, kvlift_config]},
    }


def _is_kvlift(child_config: object) -> bool:
    return _as_object(child_config).get("kv_connector") == CONNECTOR_NAME


def _nested_config(keys: list[str], text: str) -> dict[str, Any]:
    """What vLLM makes of `--flag.a.b TEXT`, or of `--flag.a.b+ ITEM,ITEM`."""
    *outer_keys, last_key = keys
    config: dict[str, Any] = {}
    if last_key.endswith("+"):
        config[last_key.removesuffix("+")] = text.split(",")
    else:
        config[last_key] = _parse_dotted_value(text)
    for key in reversed(outer_keys):
        config = {key: config}
    return config


def _parse_dotted_value(text: str) -> object:
    """vLLM reads the value of a dotted key as JSON, or else as a number, or else as the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, OverflowError):
        return _parse_number(text)
    return text


def _parse_number(text: str) -> int:
    """Read a whole number, or one with a unit such as 80g (decimal) or 80G (binary)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text.strip())
    if not match:
        return int(text)
    number, unit = match.groups()
    power = "kmgt".index(unit.lower()) + 1
    if unit.islower():
        return int(float(number) * 1000**power)
    return int(int(number) * 1024**power)


def _merge(config: dict[str, Any], addition: dict[str, Any]) -> None:
    """Add to `config` as vLLM merges dotted keys: objects key by key, and lists end to end."""
    for key, value in addition.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            _merge(config[key], value)
        elif isinstance(value, list) and isinstance(config.get(key), list):
            config[key] += value
        else:
            config[key] = value


def _as_object(value: object) -> dict[str, Any]:
    """A JSON object, from its text or from a value that a YAML file gave."""
    try:
        text = value if isinstance(value, str) else json.dumps(value)
        parsed = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{FLAG} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{FLAG} must hold JSON objects, not a {type(parsed).__name__}")
    return parsed


def _offloading_error(option: str) -> ConfigError:
    return ConfigError(f"{option} would put vLLM's own offloader in kvlift's place: drop it, and set host_size")
