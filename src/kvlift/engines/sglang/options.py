"""SGLang's server arguments and environment variables, and which of them a model's name must cover."""

import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
from sglang.srt.environ import EnvField, envs
from sglang.srt.runtime_context import get_context

from kvlift.engines.sglang.plugin import missing_hook

ALWAYS_NAMED = (
    *("device", "dtype", "kv_cache_dtype", "mamba_ssm_dtype", "qsa_indexer_dtype", "quantization", "modelopt_quant"),
    *("load_format", "model_impl", "json_model_override_args", "decrypted_config_file"),
    # Some kinds of RoPE choose their frequencies by the longest context.
    "context_length",
    # A backend may arrange a page in its own way.
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend", "linear_attn_decode_backend"),
    *("mm_process_config", "speculative_algorithm", "speculative_draft_model_quantization"),
)
"""These are in the name even at their defaults. Stored keys depend on this list and its order."""

_ADAPTER_SETTINGS = ("lora_target_modules", "experts_shared_outer_loras")
_LOADER_THREADS = ("enable_multithread_load", "num_threads")


def read_names(path: Path) -> frozenset[str]:
    """The words of a file, less its comments."""
    return frozenset(re.sub(r"#.*", "", path.read_text()).split())


HARMLESS = read_names(Path(__file__).with_name("harmless.txt"))


def option(name: str) -> Any:
    """One of SGLang's arguments, as it has resolved it."""
    if not hasattr(get_context().server_args, name):
        raise missing_hook(f"it has no argument {name}")
    return get_context().config_leaf(name)


def has_option(name: str) -> bool:
    """Whether this release of SGLang has the argument, and it is on."""
    return hasattr(get_context().server_args, name) and bool(option(name))


def this_run() -> str:
    """The same for all of an engine's ranks, and never after a restart: sglang-run-TIME-RANDOM."""
    return os.environ["SGLANG_RUN_ID"]


def started_ns() -> int:
    return int(float(this_run().split("-")[2]) * 1e9)


def is_listed(variable: str, patterns: frozenset[str]) -> bool:
    return any(fnmatchcase(variable.removeprefix("SGLANG_"), pattern) for pattern in patterns)


def declared_variables() -> dict[str, Any]:
    return {name: field for name, field in vars(type(envs)).items() if isinstance(field, EnvField)}


def changed_options() -> dict[str, object]:
    """The other arguments and variables that may change KV, and that the user has moved from their defaults."""
    return dict(sorted((_changed_arguments() | _changed_variables()).items()))


def _changed_arguments() -> dict[str, object]:
    # This holds what the user gave. SGLang keeps what it resolves from that elsewhere.
    given = get_context().server_args
    changed: dict[str, Any] = {}
    for field in msgspec.structs.fields(given):
        if field.name in HARMLESS or field.name in ALWAYS_NAMED:
            continue
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if (value := getattr(given, field.name)) != default:
            changed[field.name] = sorted(value) if isinstance(value, set) else value
    if not option("lora_paths"):
        # An adapter that is loaded later has a random name.
        changed = {name: value for name, value in changed.items() if name not in _ADAPTER_SETTINGS}
    loader_config = changed.pop("model_loader_extra_config", None) or {}
    loader_config = json.loads(loader_config) if isinstance(loader_config, str) else loader_config
    for key in loader_config.keys() - _LOADER_THREADS:
        changed[f"model_loader_extra_config.{key}"] = loader_config[key]
    return changed


def _changed_variables() -> dict[str, object]:
    declared = declared_variables()
    changed: dict[str, object] = {}
    for name, text in os.environ.items():
        if not (name in declared or name.startswith("SGLANG_")) or is_listed(name, HARMLESS):
            continue
        if name not in declared:
            changed[name] = text
            continue
        field = declared[name]
        if field.get() != (field.default() if callable(field.default) else field.default):
            changed[name] = field.get()
    if option("mamba_ssm_dtype"):
        # SGLang copies the argument into this variable.
        changed.pop("SGLANG_MAMBA_SSM_DTYPE", None)
    return changed
