"""The name of a model: all that decides its KV besides a request's tokens, media and adapter, and the layout."""

import json
import logging
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs

from kvlift.core import namespaces
from kvlift.engines.naming.checkpoint import CheckpointName
from kvlift.engines.releases import VLLM
from kvlift.engines.vllm import modules
from kvlift.engines.vllm.attachment import this_run
from kvlift.engines.vllm.config_fields import CACHE, MEDIA, MODEL, changed_fields
from kvlift.engines.vllm.variables import changed_variables

if TYPE_CHECKING:
    from kvlift.engines.vllm.loaded_model import LoadedModel

ENGINE = "vLLM"
BY_FINGERPRINT = "named by their fingerprint"
"""In place of a checkpoint's name. The fingerprint is then in the prefix hashes."""

_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version")
_FORMATS_THAT_CHOOSE_FILES = ("hf", "mistral", "npcache", "pt")
# Kernels for different GPUs may order the scales within a page of any other dtype differently.
_KV_DTYPES_WITHOUT_SCALES = ("auto", "bfloat16", "float16", "float32", "fp8", "fp8_e4m3", "fp8_e5m2")

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class ModelName:
    current: str
    former: str | None
    """Its name in release 07e2d2f, if the KV stored under that name is known to be this model's."""
    by_files: bool
    """False if the weights need their fingerprint to be told from others."""
    origin: namespaces.EngineIdentity


def name_model(config: Any, loaded: "LoadedModel", is_whole: bool) -> ModelName:
    """Call this in a worker that has loaded its model. `is_whole` is that of its fingerprint."""
    target, draft = loaded.checkpoint_names()
    checkpoints = [target, draft] if _draft_config(config) else [target]
    stand_in = _stand_in(config, is_whole)
    if not all(checkpoints):
        whose = "this engine's alone" if stand_in != BY_FINGERPRINT else "keyed by their fingerprint"
        log.info("kvlift can't name these weights by files, so their KV is %s: %r", whose, config.model_config.model)

    facts = changed_fields(config) | changed_variables() | _loader_facts(config, checkpoints)
    may_adopt = not facts and not _may_be_updated(config)
    if loaded.foreign_code:
        facts["code"] = modules.source_digests(loaded.foreign_code)
        may_adopt = may_adopt and all(map(modules.is_remote_code, loaded.foreign_code))
    if scaled := _kv_dtypes_with_scales(config):
        facts["compute_capability"] = torch.cuda.get_device_capability()
        may_adopt = may_adopt and not any("nvfp4" in dtype for dtype in scaled)

    description = _describe_engine(config, [own.current if own else stand_in for own in checkpoints])
    former_names = [own.former for own in checkpoints if own and own.former]
    may_adopt = may_adopt and len(former_names) == len(checkpoints)
    return ModelName(
        current=_text([*description, facts] if facts else description),
        former=_text(_describe_engine(config, former_names)) if may_adopt else None,
        by_files=all(checkpoints),
        origin=_origin(config, plain(description), plain(facts)),
    )


def plain(value: object) -> Any:
    """As a JSON value."""
    if isinstance(value, dict):
        return {str(key): plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return value if isinstance(value, str | int | float | None) else str(value)


def _draft_config(config: Any) -> Any:
    return config.speculative_config and config.speculative_config.draft_model_config


def _stand_in(config: Any, is_whole: bool) -> str:
    """The name of weights that have no files. A fingerprint covers no processor config and no remote code."""
    model = config.model_config
    needs_files = model.multimodal_config or model.trust_remote_code
    return BY_FINGERPRINT if is_whole and not needs_files else this_run(config)


def _loader_facts(config: Any, checkpoints: list[CheckpointName | None]) -> dict[str, object]:
    """The load settings that decide which of a checkpoint's files are read."""
    facts: dict[str, object] = {}
    speculative = config.speculative_config
    draft_load = (speculative and speculative.draft_load_config) or config.load_config
    parts = [("", config.model_config, config.load_config), ("draft.", _draft_config(config), draft_load)]
    for checkpoint, (prefix, model, load) in zip(checkpoints, parts, strict=False):
        if not checkpoint:
            continue
        chooses = checkpoint.has_two_sets_of_weights
        if not os.path.exists(model.model):
            # The hub may have more files than were downloaded.
            chooses = load.load_format != "auto" and (chooses or load.load_format in _FORMATS_THAT_CHOOSE_FILES)
        if chooses:
            facts[f"{prefix}load_format"] = load.load_format
        extra = load.model_loader_extra_config
        if isinstance(extra, dict) and "pattern" in extra:
            facts[f"{prefix}load_pattern"] = extra["pattern"]
    return facts


def _may_be_updated(config: Any) -> bool:
    """Whether the engine is set up for changing its weights. Release 07e2d2f kept their KV under the old name."""
    return bool(
        config.weight_transfer_config
        or config.parallel_config.worker_extension_cls
        or config.model_config.enable_sleep_mode
        or envs.VLLM_SERVER_DEV_MODE
        or envs.VLLM_ALLOW_INSECURE_SERIALIZATION
    )


def _kv_dtypes_with_scales(config: Any) -> set[str]:
    if config.device_config.device_type != "cuda":
        return set()
    layers = config.compilation_config.static_forward_context.values()
    dtypes = {str(getattr(layer, "kv_cache_dtype", "auto")).removeprefix("torch.") for layer in layers}
    return dtypes.difference(_KV_DTYPES_WITHOUT_SCALES)


def _describe_engine(config: Any, weights: list[str]) -> list[object]:
    """`weights` has the target's name, and the drafter's if there is one."""
    speculative, draft = config.speculative_config, _draft_config(config)
    return [
        # A release may change what the same pages mean.
        VLLM.installed(),
        _describe_model(config.model_config, weights[0]),
        _pick(config.cache_config, CACHE),
        speculative and speculative.method,
        draft and _describe_model(draft, weights[1]),
    ]


def _describe_model(model: Any, weights: str) -> list[object]:
    settings = {key: value for key, value in model.hf_config.to_dict().items() if key not in _NOT_OF_THE_MODEL}
    # These kinds of RoPE choose their frequencies by the longest context.
    by_length = re.search(r'"(longrope|su|dynamic)"', _text(settings)) and model.max_model_len
    return [weights, settings, by_length, _pick(model, MODEL), _pick(model.multimodal_config, MEDIA)]


def _origin(config: Any, description: list[Any], facts: dict[str, object]) -> namespaces.EngineIdentity:
    """The parts of a name, by their names, for operators to compare."""
    run = this_run(config)

    def named(weights: str, settings: object, by_length: object, own: list[object], media: list[object]) -> Any:
        return {
            "weights": namespaces.private(run) if weights == run else weights,
            **dict(zip(MODEL + MEDIA, own + media, strict=True)),
            "max_model_len": by_length,
            "config": settings,
        }

    version, model, cache, method, draft = description
    fields = {"version": version, **facts, **named(*model), **dict(zip(CACHE, cache, strict=True))}
    fields |= {"speculative_method": method, "draft": draft and named(*draft)}
    served = config.model_config.served_model_name
    return namespaces.EngineIdentity(ENGINE, run, fields, aliases=[served] if isinstance(served, str) else served or [])


def _pick(source: object, names: tuple[str, ...]) -> list[object]:
    return [getattr(source, name, None) for name in names]


def _text(value: object) -> str:
    return json.dumps(plain(value), sort_keys=True)
