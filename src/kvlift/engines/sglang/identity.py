"""The model's name: what decides a page's KV besides the epoch and SGLang's hash of the page.

That hash covers the tokens, the media, the salt, and the name and path of an adapter.
Stored chunks are found by the name, so neither its parts nor their order and spelling may change.
"""

import inspect
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvlift.core import namespaces
from kvlift.engines.naming.checkpoint import Checkpoint, CheckpointName, hub_snapshot
from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.naming.model_name import ModelName
from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang.options import ALWAYS_NAMED, changed_options, has_option, option, started_ns, this_run

_FORMATS_LOADED_FROM_FILES = (
    "auto",
    "safetensors",
    "fastsafetensors",
    "pt",
    "gguf",
    "mistral",
    "bitsandbytes",
    "sharded_state",
)
_OPTIONS_BEYOND_THE_FILES = (
    "kt_weight_path",
    "modelopt_checkpoint_restore_path",
    "forward_hooks",
    "uno_lora_path",
    "decrypted_config_file",
    "decrypted_draft_config_file",
)
"""With these, the model's files are not all that it computes with."""
_OPTIONS_FOR_TRAINERS = ("enable_memory_saver", "custom_weight_loader", "checkpoint_engine_wait_weights_before_ready")
"""With these, release 07e2d2f may have stored the KV of other weights under the checkpoint's name."""

log = logging.getLogger("kvlift")


class ModelFiles:
    """Make one before SGLang loads the model, and call `name` afterwards. The files are hashed meanwhile."""

    def __init__(self) -> None:
        self._weight_sources = _weight_sources()
        # Adapters that are loaded later get random names, but these keep theirs from run to run.
        self._adapter_sources = {}
        for adapter in option("lora_paths") or ():
            source = _WeightSource(adapter.lora_path, config_name="adapter_config.json")
            self._adapter_sources[adapter.lora_id] = source

    def name(self, runners: Sequence[Any], can_fingerprint: bool) -> ModelName:
        """`runners` are SGLang's `ModelRunner`s, the target model's first."""
        # Both are by the label that operators see. A checkpoint is None if its files don't say what was loaded.
        checkpoints = {label: source.name() for label, source in self._weight_sources.items()}
        weight_names: dict[str, str] = {}

        needs_fingerprint = None in checkpoints.values()
        fallback_name = ""
        if needs_fingerprint:
            fallback_name = _name_without_files(runners, can_fingerprint)
        for label, checkpoint in checkpoints.items():
            weight_names[label] = checkpoint.current if checkpoint else fallback_name

        for index, (lora_id, source) in enumerate(self._adapter_sources.items()):
            label = f"lora_paths.{index}"
            checkpoint = source.name()
            checkpoints[label] = checkpoint
            weight_names[label] = checkpoint.current if checkpoint else _loaded_adapter_digest(runners[0], lora_id)

        changed = changed_options()
        if has_option("enable_deterministic_inference"):
            # MLA's chunks have the same layout at every size, but each size rounds in its own way.
            changed["tp_size"] = option("tp_size")
        model_class = type(runners[0].model)
        if not model_class.__module__.startswith("sglang."):
            changed["model_class"] = _source_code_digest([model_class])

        return ModelName(
            current=_join_name(weight_names.values(), changed),
            former=_former_name(checkpoints.values(), changed),
            parts=_parts_for_operators(weight_names, changed),
            leaves_weights_to_epoch=needs_fingerprint and can_fingerprint,
        )


class _WeightSource:
    """A path or a name on the hub, from which SGLang is about to load."""

    def __init__(
        self,
        source: str,
        revision: str | None = None,
        load_format: str | None = "auto",
        config_name: str = "config.json",
    ) -> None:
        """A `load_format` of None means that the files are not all that will be loaded."""
        self._source = source
        self._revision = revision
        self._config_names = (config_name, "hf_quant_config.json", "params.json")
        self._checkpoint = None
        if load_format in _FORMATS_LOADED_FROM_FILES:
            self._checkpoint = self._list_files()
        self._must_download = not os.path.exists(source) and not hub_snapshot(source, config_name, revision)
        self._commit_before_load = self._commit_in_download_dir()

    def name(self) -> CheckpointName | None:
        """Call this after the load. None if the files don't say what was loaded."""
        commit = self._commit_in_download_dir()
        commit_has_changed = self._commit_before_load not in ("", commit)
        if not self._checkpoint or commit_has_changed:
            return None
        checkpoint = self._checkpoint
        if self._must_download:
            # There were no files to list before the load.
            checkpoint = self._list_files()
        name = checkpoint.name(started_ns())
        if not name or not commit:
            return name
        former_name = None
        if name.former:
            former_name = f"{name.former} {commit}"
        return CheckpointName(f"{name.current} {commit}", former_name, has_two_sets_of_weights=False)

    def _list_files(self) -> Checkpoint:
        return Checkpoint(self._source, self._revision, self._config_names, with_code=option("trust_remote_code"))

    def _commit_in_download_dir(self) -> str:
        """Empty if there is none. SGLang prefers those weights even if it has fetched the config of a later commit."""
        download_dir = option("download_dir")
        if not download_dir:
            return ""
        repository = f"models--{self._source.replace('/', '--')}"
        ref = Path(download_dir, repository, "refs", self._revision or "main")
        if not ref.is_file():
            return ""
        return ref.read_text().strip()


def _weight_sources() -> dict[str, _WeightSource]:
    """The model, its draft and its KV scales, by the labels that operators see."""
    load_format = option("load_format")
    # A daemon that outlives engines holds what was in the files when it started.
    if option("weight_cache_mode") == "client" or any(map(has_option, _OPTIONS_BEYOND_THE_FILES)):
        load_format = None
    sources = {"weights": _WeightSource(option("model_path"), option("revision"), load_format)}
    draft_path = option("speculative_draft_model_path")
    if draft_path:
        draft_revision = option("speculative_draft_model_revision")
        draft_format = option("speculative_draft_load_format") or load_format
        sources["speculative_draft_model_path"] = _WeightSource(draft_path, draft_revision, draft_format)
    scales_path = option("quantization_param_path")
    if scales_path:
        sources["quantization_param_path"] = _WeightSource(scales_path)
    return sources


def _name_without_files(runners: Sequence[Any], can_fingerprint: bool) -> str:
    """What stands in the model's name for weights that their files don't name."""
    if can_fingerprint:
        return f"by fingerprint, with config and code #{_config_and_code_digest(runners)}"
    log.info("kvlift can't tell these weights from others, so their KV is this engine's alone")
    return this_run()


def _join_name(weight_names: Iterable[str], changed: Mapping[str, object]) -> str:
    always_named = [option(name) for name in ALWAYS_NAMED]
    parts: list[object] = [SGLANG.installed(), always_named, *weight_names]
    if changed:
        parts.append(changed)
    return json.dumps(parts, default=str)


def _former_name(checkpoints: Iterable[CheckpointName | None], changed: Mapping[str, object]) -> str | None:
    """The name in release 07e2d2f, or None if another model's KV may have been stored under it."""
    if changed or any(map(has_option, _OPTIONS_FOR_TRAINERS)):
        return None
    weight_names = []
    for checkpoint in checkpoints:
        if not checkpoint or not checkpoint.former:
            return None
        weight_names.append(checkpoint.former)
    return _join_name(weight_names, changed={})


def _parts_for_operators(weight_names: Mapping[str, str], changed: Mapping[str, object]) -> dict[str, object]:
    parts: dict[str, object] = {"version": SGLANG.installed()}
    for label, weight_name in weight_names.items():
        parts[label] = weight_name
        if weight_name == this_run():
            parts[label] = namespaces.private_epoch(weight_name)
    for name in ALWAYS_NAMED:
        parts[name] = option(name)
    parts.update(changed)
    # The store takes only JSON's types.
    plain_parts: dict[str, object] = json.loads(json.dumps(parts, default=str))
    return plain_parts


def _config_and_code_digest(runners: Sequence[Any]) -> str:
    """A digest of what a checkpoint's files would have named, and a fingerprint of its weights does not."""
    configs = []
    module_classes = set()
    for runner in runners:
        configs.append(runner.model_config.hf_config.to_dict() | {"_name_or_path": ""})
        module_classes |= {type(module) for module in runner.model.modules()}
    remote_classes = [cls for cls in module_classes if cls.__module__.startswith("transformers_modules.")]
    remote_code = _source_code_digest(remote_classes)
    return sha256(ascii([configs, remote_code]).encode()).hexdigest()[:32]


def _source_code_digest(classes: Iterable[type]) -> str:
    """A digest of the files that define these classes. If one can't be read, the result is unique to this run."""
    sources = []
    for cls in classes:
        try:
            source_code = Path(inspect.getfile(cls)).read_bytes()
        except (OSError, TypeError):
            return this_run()
        sources.append((cls.__qualname__, source_code))
    return sha256(ascii(sorted(sources)).encode()).hexdigest()


def _loaded_adapter_digest(runner: Any, lora_id: str) -> str:
    """A name for the adapter as this rank holds it in host memory."""
    adapter = runner.lora_manager.loras[lora_id]
    tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
    for layer in adapter.layers:
        tensors |= layer.weights
    weights_fingerprint = fingerprint(dict(sorted(tensors.items())))
    return sha256(ascii([adapter.config.hf_config, weights_fingerprint]).encode()).hexdigest()
