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

from kvlift.engines.sglang.compatibility import missing_hook

ALWAYS_NAMED = (
    "device",
    "dtype",
    "kv_cache_dtype",
    "mamba_ssm_dtype",
    "qsa_indexer_dtype",
    "quantization",
    "modelopt_quant",
    "load_format",
    "model_impl",
    "json_model_override_args",
    "decrypted_config_file",
    # Some kinds of RoPE choose their frequencies by the longest context.
    "context_length",
    # Each of these four backends may arrange a page in its own way.
    "attention_backend",
    "prefill_attention_backend",
    "decode_attention_backend",
    "linear_attn_decode_backend",
    "mm_process_config",
    "speculative_algorithm",
    "speculative_draft_model_quantization",
)
"""These arguments are in the name even at their defaults. Stored keys depend on this list and its order."""

_ADAPTER_ARGUMENTS = ("lora_target_modules", "experts_shared_outer_loras")
_HARMLESS_LOADER_KEYS = ("enable_multithread_load", "num_threads")


def read_names(path: Path) -> frozenset[str]:
    """The words of a file, without its comments."""
    text = re.sub(r"#.*", "", path.read_text())
    return frozenset(text.split())


HARMLESS = read_names(Path(__file__).with_name("harmless.txt"))
"""The arguments, and the patterns of variables, that stay out of the name."""


def option(name: str) -> Any:
    """One of SGLang's arguments, as it has resolved it."""
    context = get_context()
    if not hasattr(context.server_args, name):
        raise missing_hook(f"it has no argument {name}")
    return context.config_leaf(name)


def has_option(name: str) -> bool:
    """Whether this release of SGLang has the argument, and it is on."""
    return hasattr(get_context().server_args, name) and bool(option(name))


def this_run() -> str:
    """An id that is the same for all of an engine's ranks, and never after a restart: sglang-run-TIME-RANDOM."""
    return os.environ["SGLANG_RUN_ID"]


def started_ns() -> int:
    """When the engine was launched, on the clock of files' times."""
    started_seconds = float(this_run().split("-")[2])
    return int(started_seconds * 1e9)


def is_listed(variable: str, patterns: frozenset[str]) -> bool:
    """Whether one of these shell patterns matches the variable's name without its SGLANG_."""
    short_name = variable.removeprefix("SGLANG_")
    return any(fnmatchcase(short_name, pattern) for pattern in patterns)


def declared_variables() -> dict[str, Any]:
    """SGLang's `EnvField` for each environment variable that it declares."""
    return {name: field for name, field in vars(type(envs)).items() if isinstance(field, EnvField)}


def changed_options() -> dict[str, object]:
    """The arguments and variables that are not at their defaults, and are neither `HARMLESS` nor `ALWAYS_NAMED`."""
    changed = _changed_arguments() | _changed_variables()
    return dict(sorted(changed.items()))


def _changed_arguments() -> dict[str, object]:
    # This holds what the user gave. SGLang keeps what it resolves from that elsewhere.
    server_args = get_context().server_args
    changed: dict[str, object] = {}
    for field in msgspec.structs.fields(server_args):
        if field.name in HARMLESS or field.name in ALWAYS_NAMED:
            continue
        value = getattr(server_args, field.name)
        if value == _argument_default(field):
            continue
        if isinstance(value, set):
            value = sorted(value)
        changed[field.name] = value
    if not option("lora_paths"):
        # An adapter that is loaded later has a random name.
        for name in _ADAPTER_ARGUMENTS:
            changed.pop(name, None)
    loader_config = changed.pop("model_loader_extra_config", None)
    if loader_config:
        changed |= _loader_options(loader_config)
    return changed


def _argument_default(field: msgspec.structs.FieldInfo) -> object:
    if field.default_factory is msgspec.NODEFAULT:
        return field.default
    return field.default_factory()


def _loader_options(loader_config: Any) -> dict[str, object]:
    """The entries of --model-loader-extra-config that may change the weights. It is a mapping, or one as JSON."""
    if isinstance(loader_config, str):
        loader_config = json.loads(loader_config)
    options = {}
    for key, value in loader_config.items():
        if key not in _HARMLESS_LOADER_KEYS:
            options[f"model_loader_extra_config.{key}"] = value
    return options


def _changed_variables() -> dict[str, object]:
    declared = declared_variables()
    changed: dict[str, object] = {}
    for name, text in os.environ.items():
        belongs_to_sglang = name in declared or name.startswith("SGLANG_")
        if not belongs_to_sglang or is_listed(name, HARMLESS):
            continue
        field = declared.get(name)
        if field is None:
            changed[name] = text
        elif field.get() != _variable_default(field):
            changed[name] = field.get()
    if option("mamba_ssm_dtype"):
        # SGLang copies the argument into this variable.
        changed.pop("SGLANG_MAMBA_SSM_DTYPE", None)
    return changed


def _variable_default(field: Any) -> object:
    if callable(field.default):
        return field.default()
    return field.default
