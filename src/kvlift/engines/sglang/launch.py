"""Attaching kvlift to SGLang's arguments."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from kvlift.config import for_engine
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


def is_command(command: Sequence[str]) -> bool:
    names = [Path(word).name for word in command]
    return "sglang.launch_server" in names or ("sglang", "serve") in pairwise(names)


def attach(command: Sequence[str], settings: Mapping[str, object]) -> list[str]:
    """`command` with the linker's flags at its end, or the storage backend's if it keeps SGLang's host tier."""
    kept: list[str] = []
    extra = None
    words = iter(command)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in _RIVALS:
            raise ConfigError(f"{flag} leaves no place for kvlift: drop it, or `kvlift run`")
        if flag == EXTRA:
            extra = value if equals else next(words, "")
        else:
            kept.append(word)
    if HIERARCHICAL in kept:
        ours = {"backend_name": "kvlift", "module_path": MODULE, "class_name": STORAGE, "interface_v1": 1}
        config = _as_object("{}" if extra is None else extra) | ours | {"kvlift": for_engine(settings)}
        return [*kept, BACKEND, "dynamic", EXTRA, json.dumps(config)]
    if extra is not None:
        raise ConfigError(f"{EXTRA} does nothing without {HIERARCHICAL}: add that, or drop it")
    for name, given in server_args(**settings).items():
        kept.append(f"--{name.replace('_', '-')}")
        if given is not True:
            kept.append(given if isinstance(given, str) else json.dumps(given))
    return kept


def _as_object(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ConfigError(f"{EXTRA} must be a JSON object in place, for kvlift to add to, not {text!r:.80}")
    return parsed
