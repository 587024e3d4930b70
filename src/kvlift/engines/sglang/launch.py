"""Attaching kvlift to SGLang's arguments. This imports no SGLang."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvlift.config import parse_yaml, to_engine_arguments
from kvlift.engines.arguments import as_options, config_file_options, last_value, read_option_file, with_options
from kvlift.errors import ConfigError

# Users' launch commands name the module and its two classes.
MODULE = "kvlift.engines.sglang"
LINKER = "KVLiftLinker"
STORAGE = "KVLiftStorage"

# SGLang's flags for its host tier, and for a storage backend below that.
HIERARCHICAL = "--enable-hierarchical-cache"
BACKEND = "--hicache-storage-backend"
EXTRA = "--hicache-storage-backend-extra-config"

_CONFLICTING_FLAGS = (
    BACKEND,
    "--enable-unified-cache-external-linker",
    "--unified-cache-external-linker-backend",
    "--unified-cache-external-linker-config",
    "--disable-radix-cache",
    "--radix-cache-backend",
    "--enable-lmcache",
    "--enable-flexkv",
    "--enable-hisparse",
)
_KNOWN_FLAGS = (HIERARCHICAL, EXTRA, *_CONFLICTING_FLAGS)


def server_args(**settings: object) -> dict[str, Any]:
    """The arguments that attach kvlift with these settings, as in `sglang.Engine(model_path=..., **these)`."""
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": {
            "linker": LINKER,
            "linker_module_path": MODULE,
            "linker_extra_config": to_engine_arguments(settings),
        },
    }


def attach(arguments: Sequence[str], settings: Mapping[str, object]) -> list[str]:
    """SGLang's `arguments` with the linker's flags, or the storage backend's if they keep SGLang's host tier."""
    if last_value(arguments, "--model-type") == "diffusion":
        raise ConfigError("SGLang's diffusion server has no KV cache, and ignores kvlift's flags: drop `kvlift run`")
    options_in_file = {_full_flag(flag): value for flag, value in _file_options(arguments).items()}
    kept_arguments, options_in_flags = _take_extra_config(arguments)
    # As in SGLang, a flag wins over the file.
    options = options_in_file | options_in_flags
    for flag in _CONFLICTING_FLAGS:
        if flag in options:
            raise ConfigError(f"{flag} leaves no place for kvlift: drop it, or `kvlift run`")
    if HIERARCHICAL in options:
        return with_options(kept_arguments, _storage_flags(options.get(EXTRA, {}), settings))
    if EXTRA in options:
        raise ConfigError(f"{EXTRA} does nothing without {HIERARCHICAL}: add that, or drop it")
    return with_options(kept_arguments, _linker_flags(settings))


def _take_extra_config(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments without the storage backend's extra config, and all the flags that were given.

    The flags are spelled out. Only the extra config's value is read from a word of its own.
    """
    kept_arguments = []
    options = {}
    words = iter(arguments)
    for word in words:
        given_flag, equals_sign, value = word.partition("=")
        flag = _full_flag(given_flag)
        if flag != EXTRA:
            kept_arguments.append(word)
        elif not equals_sign:
            value = next(words, "")
        options[flag] = value
    return kept_arguments, options


def _full_flag(flag: str) -> str:
    """Spell out an abbreviation. SGLang takes any that is unambiguous, and refuses the others itself."""
    matches = [known_flag for known_flag in _KNOWN_FLAGS if known_flag.startswith(flag)]
    if len(matches) == 1:
        return matches[0]
    return flag


def _file_options(arguments: Sequence[str]) -> dict[str, Any]:
    """The options in --config's file. Dynamo's launcher may take one section of another file in its place."""
    path = last_value(arguments, "--disagg-config")
    section_name = last_value(arguments, "--disagg-config-key")
    if not path or not section_name:
        return config_file_options(arguments)
    source = f"--disagg-config: {path!r}"
    sections = parse_yaml(read_option_file("--disagg-config", path), source)
    section = None
    if isinstance(sections, dict):
        section = sections.get(section_name)
    return as_options(section, f"{source}, under {section_name!r},")


def _linker_flags(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in server_args(**settings).items():
        flags.append(f"--{name.replace('_', '-')}")
        if isinstance(value, str):
            flags.append(value)
        elif value is not True:
            flags.append(json.dumps(value))
    return flags


def _storage_flags(users_extra_config: object, settings: Mapping[str, object]) -> list[str]:
    extra_config = _as_json_object(users_extra_config) | {
        "backend_name": "kvlift",
        "module_path": MODULE,
        "class_name": STORAGE,
        "interface_v1": 1,
        "kvlift": to_engine_arguments(settings),
    }
    return [BACKEND, "dynamic", EXTRA, json.dumps(extra_config)]


def _as_json_object(extra_config: object) -> dict[str, Any]:
    """A flag gives the extra config as JSON text, and a file gives it as a mapping, which JSON must be able to hold."""
    try:
        if not isinstance(extra_config, str):
            extra_config = json.dumps(extra_config)
        parsed = json.loads(extra_config)
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{EXTRA} must be a JSON object in place, for kvlift to add to")
    return parsed
