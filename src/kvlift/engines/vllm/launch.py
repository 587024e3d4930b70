"""Attaching kvlift to vLLM's arguments, beside whatever connector they already name."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kvlift.config import for_engine
from kvlift.engines.arguments import as_options, config_file_options, last_value, read_option_file, with_options
from kvlift.errors import ConfigError

FLAG = "--kv-transfer-config"
NAME, MODULE = "KVLiftConnector", "kvlift.engines.vllm"

_OFFLOADING_FLAG = "--kv-offloading-size"
# vLLM takes any abbreviation that is unambiguous.
_SHORTEST = {FLAG: "--kv-t", _OFFLOADING_FLAG: "--kv-offloading-s"}
# Dynamo's launcher takes the defaults of vLLM's options from this file.
_DYNAMO_FILE = "--engine-config-json"
# These fields choose and configure one connector. The engine reads all others from the outermost config.
_CONNECTOR_FIELDS = ("kv_connector", "kv_connector_module_path", "kv_connector_extra_config")


def transfer_config(**settings: object) -> dict[str, Any]:
    """The `kv_transfer_config` that attaches kvlift with these settings, as in `vllm.LLM(model, ...)`."""
    return {
        "kv_connector": NAME,
        "kv_connector_module_path": MODULE,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": for_engine(settings),
    }


def attach(arguments: Sequence[str], settings: Mapping[str, object]) -> list[str]:
    """vLLM's `arguments` with one --kv-transfer-config, which takes the place of the user's own."""
    if "--omni" in arguments:
        raise ConfigError("--omni starts vLLM-Omni, which kvlift can't attach to: drop it, or `kvlift run`")
    kept, from_flags = _take_transfer_config(arguments)
    from_files = _transfer_config_in_files(arguments)
    theirs = from_files if from_flags is None else from_flags
    # vLLM reads these two texts as no config.
    joined = _join({} if theirs in (None, "", "None") else _as_object(theirs), transfer_config(**settings))
    return with_options(kept, [FLAG, json.dumps(joined)])


def _take_transfer_config(arguments: Sequence[str]) -> tuple[list[str], object]:
    """The other arguments, and the transfer config that the flags give, if any."""
    kept: list[str] = []
    whole: str | None = None
    dotted: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        flag, *keys = option.split(".")
        if _abbreviates(flag, _OFFLOADING_FLAG):
            raise _offloading(flag)
        if not _abbreviates(flag, FLAG):
            kept.append(word)
            continue
        if not equals and (value := next(words, "--")).startswith("--"):
            raise ConfigError(f"{option} needs a value")
        if keys:
            _merge(dotted, _nested(keys, value))
        else:
            whole = value
    if dotted and whole:
        raise ConfigError(f"{FLAG} is given both whole and by dotted keys, and vLLM would drop one: use one form")
    return kept, dotted or whole


def _transfer_config_in_files(arguments: Sequence[str]) -> object:
    found = None
    for option, value in [*_dynamo_file_options(arguments).items(), *config_file_options(arguments).items()]:
        flag, dot, _ = option.partition(".")
        if _abbreviates(flag, _OFFLOADING_FLAG):
            raise _offloading(f"{flag[2:]} in the engine's file")
        if not _abbreviates(flag, FLAG):
            continue
        if dot:
            raise ConfigError(
                f"vLLM would let the dotted keys of {flag[2:]} in --config replace kvlift's connector: "
                f"indent them under one key, `{FLAG[2:]}:`"
            )
        found = value
    return found


def _dynamo_file_options(arguments: Sequence[str]) -> dict[str, Any]:
    if (path := last_value(arguments, _DYNAMO_FILE)) is None:
        return {}
    source = f"{_DYNAMO_FILE}: {path!r}"
    try:
        return as_options(json.loads(read_option_file(_DYNAMO_FILE, path)), source)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON: {error}") from None


def _abbreviates(word: str, flag: str) -> bool:
    word = word.replace("_", "-")
    return word.startswith(_SHORTEST[flag]) and flag.startswith(word)


def _join(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """The user's transfer config with kvlift's connector in it."""
    name = theirs.get("kv_connector")
    extra = _as_object(theirs.get("kv_connector_extra_config", {}))
    children = extra.get("connectors", []) if name == "MultiConnector" else [theirs]
    if not isinstance(children, list) or any(_as_object(child).get("kv_connector") == NAME for child in children):
        raise ConfigError(f"{FLAG} already names {NAME}, or has no list of connectors: drop it, or `kvlift run`")
    engine_wide = {key: value for key, value in theirs.items() if key not in _CONNECTOR_FIELDS and value is not None}
    if not name:
        return ours | engine_wide
    if name != "MultiConnector":
        # A child that repeats the engine's id is an error to vLLM 0.32.
        children = [{key: value for key, value in theirs.items() if key != "engine_id"}]
        extra = {}
    # vLLM spares a pure consumer its prefill workspaces, so that role stays. A producer must become a consumer too:
    # only then are a finished request's blocks kept from a load while a step still writes them.
    role = "kv_consumer" if theirs.get("kv_role") == "kv_consumer" else "kv_both"
    return {
        "kv_connector": "MultiConnector",
        "kv_load_failure_policy": "recompute",
        **engine_wide,
        "kv_role": role,
        # The first connector with a hit serves it, and a prefill done elsewhere is never shorter than ours.
        "kv_connector_extra_config": extra | {"connectors": [*children, ours]},
    }


def _nested(keys: list[str], text: str) -> Any:
    """What vLLM makes of `--flag.a.b TEXT`, or of `--flag.a.b+ ITEM,ITEM`."""
    *outer, last = keys
    value: dict[str, Any] = {last[:-1]: text.split(",")} if last.endswith("+") else {last: _dotted_value(text)}
    for key in reversed(outer):
        value = {key: value}
    return value


def _dotted_value(text: str) -> object:
    """JSON, else a number such as 80g (decimal) or 80G (binary), else the text itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, OverflowError):
        if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text.strip())):
            return int(text)
        number, unit = match.groups()
        power = "kmgt".index(unit.lower()) + 1
        return int(float(number) * 1000**power) if unit.islower() else int(number) * 1024**power
    return text


def _merge(config: dict[str, Any], more: dict[str, Any]) -> None:
    """As vLLM merges dotted keys: objects key by key, and lists end to end."""
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            _merge(config[key], value)
        elif isinstance(value, list) and isinstance(config.get(key), list):
            config[key] += value
        else:
            config[key] = value


def _as_object(value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{FLAG} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{FLAG} must hold JSON objects, not a {type(parsed).__name__}")
    return parsed


def _offloading(what: str) -> ConfigError:
    return ConfigError(f"{what} would put vLLM's own offloader in kvlift's place: drop it, and set host_size")
