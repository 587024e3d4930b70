"""The model's name: what decides a page's KV besides the epoch and SGLang's hash of the page.

That hash covers the tokens, the media, the salt, and the name and path of an adapter.
"""

import inspect
import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from kvlift.core import namespaces
from kvlift.engines.naming.checkpoint import Checkpoint, CheckpointName, hub_snapshot
from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.releases import SGLANG
from kvlift.engines.sglang.options import ALWAYS_NAMED, changed_options, has_option, option, started_ns, this_run

_FROM_FILES = ("auto", "safetensors", "fastsafetensors", "pt", "gguf", "mistral", "bitsandbytes", "sharded_state")
_BESIDE_THE_FILES = (
    *("kt_weight_path", "modelopt_checkpoint_restore_path", "forward_hooks", "uno_lora_path"),
    *("decrypted_config_file", "decrypted_draft_config_file"),
)
"""With these, the model's files are not all that it computes with."""
_FOR_TRAINERS = ("enable_memory_saver", "custom_weight_loader", "checkpoint_engine_wait_weights_before_ready")
"""With these, release 07e2d2f may have stored the KV of other weights under the checkpoint's name."""

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class ModelName:
    current: str
    former: str | None
    """Its name in release 07e2d2f, if the KV that was stored under that is known to be this model's."""
    parts: dict[str, object]
    """What `current` is made of, for operators."""
    leaves_weights_to_epoch: bool
    """If so, the name doesn't tell the weights from others, and the epoch must always hold their fingerprint."""


class ModelFiles:
    """Make one before SGLang loads the model, and call `name` afterwards. The files are hashed meanwhile."""

    def __init__(self) -> None:
        # A daemon that outlives engines holds what was in the files when it started.
        files_suffice = option("weight_cache_mode") != "client" and not any(map(has_option, _BESIDE_THE_FILES))
        load_format = option("load_format") if files_suffice else None
        self._weights = {"weights": _Source(option("model_path"), option("revision"), load_format)}
        if draft := option("speculative_draft_model_path"):
            revision = option("speculative_draft_model_revision")
            draft_format = option("speculative_draft_load_format") or load_format
            self._weights["speculative_draft_model_path"] = _Source(draft, revision, draft_format)
        if scales := option("quantization_param_path"):
            self._weights["quantization_param_path"] = _Source(scales)
        # Adapters that are loaded later get random names, but these keep theirs from run to run.
        self._adapters = {
            adapter.lora_id: _Source(adapter.lora_path, config="adapter_config.json")
            for adapter in option("lora_paths") or ()
        }

    def name(self, runners: Sequence[Any], can_fingerprint: bool) -> ModelName:
        """`runners` are SGLang's `ModelRunner`s, the target's first."""
        by_files = {kind: source.name() for kind, source in self._weights.items()}
        needs_fingerprint = None in by_files.values()
        stand_in = ""
        if needs_fingerprint and can_fingerprint:
            stand_in = f"by fingerprint, with config and code #{_config_and_code(runners)}"
        elif needs_fingerprint:
            stand_in = this_run()
            log.info("kvlift can't tell these weights from others, so their KV is this engine's alone")
        files = {kind: name.current if name else stand_in for kind, name in by_files.items()}

        for number, (lora_id, source) in enumerate(self._adapters.items()):
            name = by_files[f"lora_paths.{number}"] = source.name()
            files[f"lora_paths.{number}"] = name.current if name else _loaded_adapter(runners[0], lora_id)

        changed = changed_options()
        if not (model_class := type(runners[0].model)).__module__.startswith("sglang."):
            changed["model_class"] = _source_digest([model_class])

        always = {name: option(name) for name in ALWAYS_NAMED}
        head = [SGLANG.installed(), [*always.values()]]
        current = json.dumps([*head, *files.values(), *([changed] if changed else [])], default=str)
        former_files = [name and name.former for name in by_files.values()]
        was_safe = all(former_files) and not changed and not any(map(has_option, _FOR_TRAINERS))
        former = json.dumps([*head, *former_files], default=str) if was_safe else None

        shown = {kind: namespaces.private(name) if name == this_run() else name for kind, name in files.items()}
        parts = json.loads(json.dumps({"version": SGLANG.installed(), **shown, **always, **changed}, default=str))
        return ModelName(current, former, parts, needs_fingerprint and can_fingerprint)


class _Source:
    """A path or a name on the hub, from which SGLang is about to load."""

    def __init__(
        self, source: str, revision: str | None = None, load_format: str | None = "auto", config: str = "config.json"
    ) -> None:
        self._source, self._revision = source, revision
        self._config_names = config, "hf_quant_config.json", "params.json"
        self._checkpoint = self._list_files() if load_format in _FROM_FILES else None
        self._must_download = not os.path.exists(source) and not hub_snapshot(source, config, revision)
        self._commit_before = self._downloaded_commit()

    def name(self) -> CheckpointName | None:
        """None if the files don't say what was loaded."""
        commit = self._downloaded_commit()
        if not self._checkpoint or self._commit_before not in ("", commit):
            return None
        name = (self._list_files() if self._must_download else self._checkpoint).name(started_ns())
        if name and commit:
            return CheckpointName(f"{name.current} {commit}", name.former and f"{name.former} {commit}", False)
        return name

    def _list_files(self) -> Checkpoint:
        return Checkpoint(self._source, self._revision, self._config_names, with_code=option("trust_remote_code"))

    def _downloaded_commit(self) -> str:
        """SGLang prefers the weights in --download-dir, even if it has fetched the config of a later commit."""
        if not (folder := option("download_dir")):
            return ""
        ref = Path(folder, f"models--{self._source.replace('/', '--')}", "refs", self._revision or "main")
        return ref.read_text().strip() if ref.is_file() else ""


def _config_and_code(runners: Sequence[Any]) -> str:
    """A digest of what a checkpoint's files would have named, and a fingerprint of its weights does not."""
    configs = [runner.model_config.hf_config.to_dict() | {"_name_or_path": ""} for runner in runners]
    classes = {type(module) for runner in runners for module in runner.model.modules()}
    remote_code = _source_digest(own for own in classes if own.__module__.startswith("transformers_modules."))
    return sha256(ascii([configs, remote_code]).encode()).hexdigest()[:32]


def _source_digest(classes: Iterable[type]) -> str:
    try:
        sources = sorted((own.__qualname__, Path(inspect.getfile(own)).read_bytes()) for own in classes)
    except (OSError, TypeError):
        return this_run()
    return sha256(ascii(sources).encode()).hexdigest()


def _loaded_adapter(runner: Any, lora_id: str) -> str:
    """A name for the adapter as this rank holds it in host memory."""
    adapter = runner.lora_manager.loras[lora_id]
    tensors = adapter.embedding_layers | adapter.added_tokens_embeddings
    for layer in adapter.layers:
        tensors |= layer.weights
    return sha256(ascii([adapter.config.hf_config, fingerprint(dict(sorted(tensors.items())))]).encode()).hexdigest()
