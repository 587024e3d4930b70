"""Attaching kvlift to SGLang's arguments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from kvlift.config import for_engine, parse_yaml
from kvlift.engines.arguments import as_options, config_file_options, last_value, read_option_file, with_options
from kvlift.errors import ConfigError

MODULE, LINKER, STORAGE = "kvlift.engines.sglang", "KVLiftLinker", "KVLiftStorage"
HIERARCHICAL, BACKEND = "--enable-hierarchical-cache", "--hicache-storage-backend"
EXTRA = f"{BACKEND}-extra-config"
_RIVALS = (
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
_KNOWN_FLAGS = (HIERARCHICAL, EXTRA, *_RIVALS)


def server_args(**settings: object) -> dict[str, Any]:
    """The arguments that attach kvlift with these settings, as in `sglang.Engine(model_path=..., **these)`."""
    return {
        "enable_unified_cache_external_linker": True,
        "unified_cache_external_linker_backend": "dynamic",
        "unified_cache_external_linker_config": {
            "linker": LINKER,
            "linker_module_path": MODULE,
            "linker_extra_config": for_engine(settings),
        },
    }


def attach(arguments: Sequence[str], settings: Mapping[str, object]) -> list[str]:
    """SGLang's `arguments` with the linker's flags, or the storage backend's if they keep SGLang's host tier."""
    if last_value(arguments, "--model-type") == "diffusion":
        raise ConfigError("SGLang's diffusion server has no KV cache, and ignores kvlift's flags: drop `kvlift run`")
    # As in SGLang, a flag wins over the file.
    given = {_spelled_out(flag): value for flag, value in _file_options(arguments).items()}
    kept: list[str] = []
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if _spelled_out(flag) == EXTRA:
            given[EXTRA] = value if equals else next(words, "")
        else:
            given[_spelled_out(flag)] = value
            kept.append(word)
    for rival in _RIVALS:
        if rival in given:
            raise ConfigError(f"{rival} leaves no place for kvlift: drop it, or `kvlift run`")
    if HIERARCHICAL in given:
        return with_options(kept, _storage_flags(given.get(EXTRA, {}), settings))
    if EXTRA in given:
        raise ConfigError(f"{EXTRA} does nothing without {HIERARCHICAL}: add that, or drop it")
    return with_options(kept, _linker_flags(settings))


def _spelled_out(flag: str) -> str:
    """SGLang takes any abbreviation that is unambiguous, and refuses the others itself."""
    matches = [known for known in _KNOWN_FLAGS if known.startswith(flag)]
    return matches[0] if len(matches) == 1 else flag


def _file_options(arguments: Sequence[str]) -> dict[str, Any]:
    """The options in --config's file. Dynamo's launcher may take one section of another file in its place."""
    path, section = last_value(arguments, "--disagg-config"), last_value(arguments, "--disagg-config-key")
    if not path or not section:
        return config_file_options(arguments)
    source = f"--disagg-config: {path!r}"
    sections = parse_yaml(read_option_file("--disagg-config", path), source)
    return as_options(sections.get(section) if isinstance(sections, dict) else None, f"{source}, under {section!r},")


def _linker_flags(settings: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in server_args(**settings).items():
        flags.append(f"--{name.replace('_', '-')}")
        if value is not True:
            flags.append(value if isinstance(value, str) else json.dumps(value))
    return flags


def _storage_flags(extra: object, settings: Mapping[str, object]) -> list[str]:
    """`extra` is the user's own extra config, as JSON text or as a file's mapping."""
    try:
        theirs = json.loads(extra if isinstance(extra, str) else json.dumps(extra))
    except (TypeError, ValueError, RecursionError):
        theirs = None
    if not isinstance(theirs, dict):
        raise ConfigError(f"{EXTRA} must be a JSON object in place, for kvlift to add to")
    ours = {"backend_name": "kvlift", "module_path": MODULE, "class_name": STORAGE, "interface_v1": 1}
    return [BACKEND, "dynamic", EXTRA, json.dumps(theirs | ours | {"kvlift": for_engine(settings)})]
