"""The name of a model: all that decides its KV besides a request's tokens, media and adapter, and the layout.

The name is JSON text: an `_EngineDescription` as a list, followed by a dict of further facts if there are any.
Stored chunks are found by that text, so neither the descriptions' fields nor their order may change.
"""

import json
import logging
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm import envs

from kvlift.core import namespaces
from kvlift.engines.naming.checkpoint import CheckpointName
from kvlift.engines.naming.model_name import ModelName
from kvlift.engines.releases import VLLM
from kvlift.engines.vllm import modules
from kvlift.engines.vllm.config_fields import CACHE_FIELDS, MEDIA_FIELDS, MODEL_FIELDS, changed_fields
from kvlift.engines.vllm.engine_config import draft_load_config, draft_model_config, run_name
from kvlift.engines.vllm.loaded_model import VllmLoadedModel
from kvlift.engines.vllm.variables import changed_variables

ENGINE = "vLLM"
_BY_FINGERPRINT = "named by their fingerprint"
"""In place of a checkpoint's name. The fingerprint is then in the prefix hashes."""

_IGNORED_HF_CONFIG_KEYS = ("_name_or_path", "transformers_version")
# These kinds of RoPE choose their frequencies by the longest context.
_ROPE_BY_LENGTH = re.compile(r'"(longrope|su|dynamic)"')
_FORMATS_THAT_CHOOSE_FILES = ("hf", "mistral", "npcache", "pt")
# Kernels for different GPUs may order the scales within a page of any other dtype differently.
_KV_DTYPES_WITHOUT_SCALES = ("auto", "bfloat16", "float16", "float32", "fp8", "fp8_e4m3", "fp8_e5m2")

log = logging.getLogger("kvlift")


class _ModelDescription(NamedTuple):
    weights: str
    hf_config: dict[str, object]
    max_model_len: int | None
    """None unless the KV depends on it."""
    model_values: list[object]
    media_values: list[object]


class _EngineDescription(NamedTuple):
    version: str | None
    """A release of vLLM may change what the same pages mean."""
    target: _ModelDescription
    cache_values: list[object]
    speculative_method: str | None
    draft: _ModelDescription | None


def name_model(vllm_config: Any, loaded: VllmLoadedModel, fingerprint_covers_all: bool) -> ModelName:
    """Call this in a worker that has loaded its model. It waits until the checkpoints are hashed."""
    checkpoints = loaded.checkpoint_names()
    fallback_name = _name_without_files(vllm_config, fingerprint_covers_all)
    if not all(checkpoints):
        outcome = "keyed by their fingerprint" if fallback_name == _BY_FINGERPRINT else "this engine's alone"
        model_path = vllm_config.model_config.model
        log.info("kvlift can't name these weights by files, so their KV is %s: %r", outcome, model_path)
    weight_names = [checkpoint.current if checkpoint else fallback_name for checkpoint in checkpoints]
    description = _describe_engine(vllm_config, weight_names)

    changed_settings = changed_fields(vllm_config) | changed_variables() | _loader_facts(vllm_config, checkpoints)
    facts = dict(changed_settings)
    if loaded.foreign_code:
        facts["code"] = modules.source_digests(loaded.foreign_code)
    if _kv_dtypes_with_scales(vllm_config):
        facts["compute_capability"] = torch.cuda.get_device_capability()
    name_parts: list[object] = [*description]
    if facts:
        name_parts.append(facts)

    former = None
    # Release 07e2d2f had one name for all values of these settings.
    if not changed_settings:
        former = _former_name(vllm_config, loaded, checkpoints)
    return ModelName(
        current=_to_text(name_parts),
        former=former,
        parts=_parts_for_operators(vllm_config, description, facts),
        leaves_weights_to_epoch=not all(checkpoints),
    )


def engine_identity(vllm_config: Any, model: ModelName) -> namespaces.EngineIdentity:
    served_names = vllm_config.model_config.served_model_name
    if isinstance(served_names, str):
        served_names = [served_names]
    return namespaces.EngineIdentity(ENGINE, run_name(vllm_config), model.parts, aliases=served_names or [])


def to_json_value(value: object) -> Any:
    """Turn tuples into lists, and keys and all that JSON has no type for into strings."""
    if isinstance(value, dict):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return str(value)


def _to_text(value: object) -> str:
    return json.dumps(to_json_value(value), sort_keys=True)


def _name_without_files(vllm_config: Any, fingerprint_covers_all: bool) -> str:
    """What stands in for a checkpoint's name if its files can't name it."""
    model_config = vllm_config.model_config
    # A fingerprint covers no processor config and no remote code.
    needs_files = model_config.multimodal_config or model_config.trust_remote_code
    if fingerprint_covers_all and not needs_files:
        return _BY_FINGERPRINT
    return run_name(vllm_config)


def _describe_engine(vllm_config: Any, weight_names: Sequence[str]) -> _EngineDescription:
    """`weight_names` has the name of the target's weights, and then that of the drafter's if there is one."""
    speculative_method = None
    if vllm_config.speculative_config:
        speculative_method = vllm_config.speculative_config.method
    draft = None
    draft_config = draft_model_config(vllm_config)
    if draft_config:
        draft = _describe_model(draft_config, weight_names[1])
    return _EngineDescription(
        version=VLLM.installed(),
        target=_describe_model(vllm_config.model_config, weight_names[0]),
        cache_values=_values_of(vllm_config.cache_config, CACHE_FIELDS),
        speculative_method=speculative_method,
        draft=draft,
    )


def _describe_model(model_config: Any, weights: str) -> _ModelDescription:
    all_entries = model_config.hf_config.to_dict()
    hf_config = {key: value for key, value in all_entries.items() if key not in _IGNORED_HF_CONFIG_KEYS}
    max_model_len = None
    if _ROPE_BY_LENGTH.search(_to_text(hf_config)):
        max_model_len = model_config.max_model_len
    return _ModelDescription(
        weights,
        hf_config,
        max_model_len,
        model_values=_values_of(model_config, MODEL_FIELDS),
        media_values=_values_of(model_config.multimodal_config, MEDIA_FIELDS),
    )


def _values_of(config: object, field_names: tuple[str, ...]) -> list[object]:
    return [getattr(config, name, None) for name in field_names]


def _loader_facts(vllm_config: Any, checkpoints: Sequence[CheckpointName | None]) -> dict[str, object]:
    """The load settings that decide which files are read, of the target's checkpoint and of the drafter's."""
    facts = _file_choice(checkpoints[0], vllm_config.model_config, vllm_config.load_config)
    draft_config = draft_model_config(vllm_config)
    if draft_config:
        draft_facts = _file_choice(checkpoints[1], draft_config, draft_load_config(vllm_config))
        for name, value in draft_facts.items():
            facts[f"draft.{name}"] = value
    return facts


def _file_choice(checkpoint: CheckpointName | None, model_config: Any, load_config: Any) -> dict[str, object]:
    if not checkpoint:
        return {}
    facts: dict[str, object] = {}
    if _format_chooses_files(checkpoint, model_config.model, load_config.load_format):
        facts["load_format"] = load_config.load_format
    extra_config = load_config.model_loader_extra_config
    if isinstance(extra_config, dict) and "pattern" in extra_config:
        facts["load_pattern"] = extra_config["pattern"]
    return facts


def _format_chooses_files(checkpoint: CheckpointName, model_path: str, load_format: str) -> bool:
    if os.path.exists(model_path):
        return checkpoint.has_two_sets_of_weights
    # The hub may have more files than were downloaded.
    if load_format == "auto":
        return False
    return checkpoint.has_two_sets_of_weights or load_format in _FORMATS_THAT_CHOOSE_FILES


def _kv_dtypes_with_scales(vllm_config: Any) -> set[str]:
    """The dtypes of the layers on a GPU whose pages hold scales besides the KV."""
    if vllm_config.device_config.device_type != "cuda":
        return set()
    layers = vllm_config.compilation_config.static_forward_context.values()
    dtypes = {str(getattr(layer, "kv_cache_dtype", "auto")).removeprefix("torch.") for layer in layers}
    return dtypes.difference(_KV_DTYPES_WITHOUT_SCALES)


def _former_name(vllm_config: Any, loaded: VllmLoadedModel, checkpoints: Sequence[CheckpointName | None]) -> str | None:
    """The model's name in release 07e2d2f. None if other KV may have been stored under that name too."""
    # That release kept the KV of updated weights under the old name.
    if _is_set_up_for_updates(vllm_config):
        return None
    if not all(modules.is_remote_code(code) for code in loaded.foreign_code):
        return None
    if any("nvfp4" in dtype for dtype in _kv_dtypes_with_scales(vllm_config)):
        return None
    weight_names = []
    for checkpoint in checkpoints:
        if not checkpoint or not checkpoint.former:
            return None
        weight_names.append(checkpoint.former)
    return _to_text(_describe_engine(vllm_config, weight_names))


def _is_set_up_for_updates(vllm_config: Any) -> bool:
    """Whether the engine has any means of changing its weights."""
    return bool(
        vllm_config.weight_transfer_config
        or vllm_config.parallel_config.worker_extension_cls
        or vllm_config.model_config.enable_sleep_mode
        or envs.VLLM_SERVER_DEV_MODE
        or envs.VLLM_ALLOW_INSECURE_SERIALIZATION
    )


def _parts_for_operators(
    vllm_config: Any, description: _EngineDescription, facts: dict[str, object]
) -> dict[str, object]:
    """Label each part of a model's name, as `kvlift stats` shows them."""
    run = run_name(vllm_config)
    fields = {
        "version": description.version,
        **facts,
        **_model_fields(description.target, run),
        **dict(zip(CACHE_FIELDS, description.cache_values, strict=True)),
        "speculative_method": description.speculative_method,
        "draft": _model_fields(description.draft, run) if description.draft else None,
    }
    parts: dict[str, object] = to_json_value(fields)
    return parts


def _model_fields(model: _ModelDescription, run: str) -> dict[str, object]:
    return {
        "weights": namespaces.private_epoch(run) if model.weights == run else model.weights,
        **dict(zip(MODEL_FIELDS, model.model_values, strict=True)),
        **dict(zip(MEDIA_FIELDS, model.media_values, strict=True)),
        "max_model_len": model.max_model_len,
        "config": model.hf_config,
    }
