"""What decides a request's KV besides its tokens: the model with its settings, and the request's adapter."""

import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvlift import namespaces
from kvlift.engines import weights
from kvlift.engines.releases import VLLM

ENGINE = "vLLM"
# Releases differ in which of these they have.
_MODEL = ("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl", "code_revision")
_CACHE = (
    "cache_dtype",
    "kv_cache_dtype_skip_layers",
    "mamba_cache_dtype",
    "mamba_ssm_cache_dtype",
    "kv_sharing_fast_prefill",
)
_MEDIA = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_rate",
    "video_pruning_method",
)
_ADAPTER_CONFIG = "adapter_config.json"
_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version")

log = logging.getLogger("kvlift")


def engine_name(config: Any) -> str:
    """The same for all of an engine's data-parallel ranks."""
    return re.sub(r"(_dp\d+)+$", "", config.kv_transfer_config.engine_id)


def this_run(config: Any) -> str:
    """Never the same after a restart, even if the user has fixed the engine's id."""
    return f"{engine_name(config)} {config.instance_id.partition('_dp')[0]}"


def ranks_on_host(config: Any) -> int:
    return int(config.parallel_config.world_size * max(1, config.parallel_config.data_parallel_size_local))


def model_name(config: Any) -> str:
    speculative = config.speculative_config
    draft = speculative and speculative.draft_model_config
    description = [
        # A release may change what the same pages mean.
        VLLM.installed(),
        _describe(config, config.model_config),
        _pick(config.cache_config, _CACHE),
        speculative and speculative.method,
        draft and _describe(config, draft),
    ]
    return _text(description)


def origin(config: Any, name: str) -> namespaces.Origin:
    """The parts of a `model_name`, by their names."""
    run = this_run(config)

    def named(weights: str, settings: object, by_length: object, own: list[object], media: list[object]) -> Any:
        return {
            "weights": namespaces.private(run) if weights == run else weights,
            **dict(zip(_MODEL + _MEDIA, own + media, strict=True)),
            "max_model_len": by_length,
            "config": settings,
        }

    version, model, cache, method, draft = json.loads(name)
    fields = {"version": version, **named(*model), **dict(zip(_CACHE, cache, strict=True))}
    return namespaces.Origin(ENGINE, run, fields | {"speculative_method": method, "draft": draft and named(*draft)})


class Adapters:
    """Names LoRA adapters by their files. vLLM's own keys have only the name and the path.

    We never see the workers load one. Unless its files are as they were when the engine started, we therefore
    trust its name no further than vLLM does: within this run, and until the prefix cache is reset.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self._resets = 0
        self._known: dict[tuple[str, str], tuple[list[weights.File], str]] = {}
        self._changed: set[tuple[str, str]] = set()
        self._doubtful: set[tuple[str, str]] = set()

    def name(self, lora: Any) -> str | None:
        """None if there is no telling which weights the workers hold."""
        adapter, snapshot = (lora.lora_name, lora.lora_path), weights.snapshot(lora.lora_path, _ADAPTER_CONFIG)
        files = weights.listing(snapshot or Path(os.path.expanduser(lora.lora_path)), _ADAPTER_CONFIG)
        if files and adapter not in self._known:
            with suppress(OSError):
                self._known[adapter] = files, weights.fingerprint(files)
            if not weights.older_than(files, _started(self._config)):
                self._doubtful.add(adapter)
        if adapter not in self._known or adapter in self._changed:
            return None
        if self._known[adapter][0] != files:
            self._changed.add(adapter)
            log.warning("kvlift skips the changed adapter %r until the prefix cache is reset", lora.lora_name)
            return None
        return self._known[adapter][1] + f" {this_run(self._config)} {self._resets}" * (adapter in self._doubtful)

    def reset(self) -> None:
        self._resets += 1
        for adapter in self._changed:
            del self._known[adapter]
        self._doubtful |= self._changed
        self._changed.clear()


def _describe(config: Any, model: Any) -> list[object]:
    settings = {key: value for key, value in model.hf_config.to_dict().items() if key not in _NOT_OF_THE_MODEL}
    # These kinds of RoPE choose their frequencies by the longest context.
    by_length = re.search(r'"(longrope|su|dynamic)"', _text(settings)) and model.max_model_len
    media = _pick(model.multimodal_config, _MEDIA)
    return [_weights(config, model), settings, by_length, _pick(model, _MODEL), media]


def _weights(config: Any, model: Any) -> str:
    from_files = config.load_config.load_format != "dummy" and not model.model_weights
    name = weights.identify(model.model, model.revision, _started(config), "config.json") if from_files else None
    return name or weights.unidentified(model.model, this_run(config))


def _started(config: Any) -> int:
    """The id is the time at which vLLM read its arguments."""
    return int(re.sub(r"\D.*", "", config.instance_id) or 0)


def _pick(source: object, names: tuple[str, ...]) -> list[object]:
    return [getattr(source, name, None) for name in names]


def _text(value: object) -> str:
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {str(key): _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return value if isinstance(value, str | int | float | None) else str(value)
