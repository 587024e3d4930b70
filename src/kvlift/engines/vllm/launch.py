"""Attaching kvlift to vLLM's arguments, beside whatever connector they already name."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from kvlift.config import for_engine, read_small_file
from kvlift.errors import ConfigError

FLAG = "--kv-transfer-config"
NAME, MODULE = "KVLiftConnector", "kvlift.engines.vllm"
# vLLM takes any abbreviation that is unambiguous.
_SHORTEST = len("--kv-t")


def transfer_config(**settings: object) -> dict[str, Any]:
    """The `kv_transfer_config` that attaches kvlift with these settings, as in `vllm.LLM(model, ...)`."""
    return {
        "kv_connector": NAME,
        "kv_connector_module_path": MODULE,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": for_engine(settings),
    }


def attach(command: Sequence[str], settings: Mapping[str, object]) -> list[str]:
    """`command` with one --kv-transfer-config at its end, which takes the place of the user's own."""
    kept: list[str] = []
    whole: object = None
    dotted: dict[str, Any] = {}
    from_file: dict[str, Any] = {}
    words = iter(command)
    for word in words:
        option, equals, value = word.partition("=")
        flag, *path = option.split(".")
        flag = flag.replace("_", "-")
        if flag.startswith("--kv-offloading-s") and "--kv-offloading-size".startswith(flag):
            raise _offloading(flag)
        if flag != "--config" and not (len(flag) >= _SHORTEST and FLAG.startswith(flag)):
            kept.append(word)
            continue
        if not equals and (value := next(words, "--")).startswith("--"):
            raise ConfigError(f"{option} needs a value")
        if flag == "--config":
            kept += [word] if equals else [word, value]
            from_file = _read_yaml(Path(value))
        elif path:
            _set(dotted, path, value)
        else:
            whole = value
    if from_file.get("kv-offloading-size") is not None:
        raise _offloading("kv-offloading-size in --config")
    if dotted and whole:
        raise ConfigError(f"{FLAG} is given both whole and by dotted keys, and vLLM would drop one: use one form")
    theirs = _as_object(dotted or whole or from_file.get(FLAG[2:]) or {})
    # After a `--` it would be no option.
    end = len(kept) - 2 if kept[-2:-1] == ["--"] else len(kept)
    return [*kept[:end], FLAG, json.dumps(_join(theirs, transfer_config(**settings))), *kept[end:]]


def _join(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    name, extra = theirs.get("kv_connector"), _as_object(theirs.get("kv_connector_extra_config", {}))
    children = extra.get("connectors", []) if name == "MultiConnector" else [theirs]
    if not isinstance(children, list) or any(_as_object(child).get("kv_connector") == NAME for child in children):
        raise ConfigError(f"{FLAG} already names {NAME}, or has no list of connectors: drop it, or `kvlift run`")
    if not name:
        return theirs | ours | {"kv_role": theirs.get("kv_role") or ours["kv_role"]}
    # The first connector with a hit serves it, and a prefill done elsewhere is never shorter than ours.
    if name == "MultiConnector":
        parent = theirs
    else:
        # A child that repeats the engine's id is an error to vLLM.
        parent = {"kv_connector": "MultiConnector"} | {key: theirs[key] for key in theirs.keys() & {"engine_id"}}
        children, extra = [{key: value for key, value in theirs.items() if key != "engine_id"}], {}
    return parent | {
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": extra | {"connectors": [*children, ours]},
    }


def _set(config: dict[str, Any], path: list[str], text: str) -> None:
    for key in path[:-1]:
        config = config.setdefault(key, {})
        if not isinstance(config, dict):
            raise ConfigError(f"{FLAG}.{key} is given both as a value and with keys of its own")
    if path[-1].endswith("+"):
        config[path[-1][:-1]] = [*_as_list(config.get(path[-1][:-1])), *text.split(",")]
        return
    try:
        config[path[-1]] = json.loads(text)
    except (ValueError, RecursionError):
        config[path[-1]] = text


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _as_object(value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{FLAG} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{FLAG} must hold JSON objects, not {parsed!r:.80}")
    return parsed


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        table = yaml.safe_load(read_small_file(path)) or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"--config: can't read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(table, dict):
        raise ConfigError(f"--config: {str(path)!r} must map vLLM's options to their values")
    return {str(key).replace("_", "-"): value for key, value in table.items()}


def _offloading(what: str) -> ConfigError:
    return ConfigError(f"{what} would put vLLM's own offloader in kvlift's place: drop it, and set host_size")
