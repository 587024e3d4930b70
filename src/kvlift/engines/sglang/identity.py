"""What decides a page's KV besides SGLang's hash of it, which covers the tokens, the salt and an adapter's name."""

import json
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_context

from kvlift import namespaces
from kvlift.engines import weights
from kvlift.engines.releases import SGLANG

_OPTIONS = (
    *("device", "dtype", "kv_cache_dtype", "mamba_ssm_dtype", "qsa_indexer_dtype", "quantization", "modelopt_quant"),
    *("load_format", "model_impl", "json_model_override_args", "decrypted_config_file"),
    # Some kinds of RoPE choose their frequencies by the longest context.
    "context_length",
    # A backend may arrange a page in its own way.
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend", "linear_attn_decode_backend"),
    *("mm_process_config", "speculative_algorithm", "speculative_draft_model_quantization"),
)
_FROM_FILES = ("auto", "safetensors", "fastsafetensors", "pt", "gguf", "mistral", "bitsandbytes", "sharded_state")
_OTHER_WEIGHTS = ("kt_weight_path", "modelopt_checkpoint_restore_path", "forward_hooks")
"""With these, the model's files are not all that it computes with."""


def option(name: str) -> Any:
    """One of SGLang's arguments, as it has resolved it."""
    return get_context().config_leaf(name)


def this_run() -> str:
    """The same for all of an engine's ranks, and never after a restart: sglang-run-TIME-RANDOM."""
    return os.environ["SGLANG_RUN_ID"]


def model_name() -> str:
    model, form = option("model_path"), option("load_format")
    # A daemon that outlives engines holds what was in the files when it started.
    if option("weight_cache_mode") == "client" or any(map(option, _OTHER_WEIGHTS)):
        form = "unknown"
    description = [SGLANG.installed(), [*map(option, _OPTIONS)], _files(model, option("revision"), form)]
    if draft := option("speculative_draft_model_path"):
        form = option("speculative_draft_load_format") or form
        description.append(_files(draft, option("speculative_draft_model_revision"), form))
    if scales := option("quantization_param_path"):
        description.append(_files(scales))
    # Adapters that are loaded later get random names, but these keep theirs from run to run.
    description += [_files(own.lora_path, config="adapter_config.json") for own in option("lora_paths") or ()]
    return json.dumps(description, default=str)


def origin(name: str) -> namespaces.Origin:
    """The parts of a `model_name`, by their names."""
    run = this_run()
    version, options, *files = json.loads(name)
    kinds = ["weights", *(own for own in ("speculative_draft_model_path", "quantization_param_path") if option(own))]
    kinds += [f"lora_paths.{number}" for number in range(len(files) - len(kinds))]
    named = {kind: namespaces.private(run) if own == run else own for kind, own in zip(kinds, files, strict=True)}
    return namespaces.Origin("SGLang", run, {"version": version, **named, **dict(zip(_OPTIONS, options, strict=True))})


class Epoch:
    """Empty until the weights change. From then on it is a salt that only this run of the engine has."""

    def __init__(self) -> None:
        self._updates, self._flushed = 0, False

    def __call__(self) -> str:
        # Until the flush that follows an update, SGLang may still offer KV of the weights before it.
        return f"{this_run()} {self._updates} {self._flushed}" if self._updates else ""

    def update(self) -> None:
        self._updates, self._flushed = self._updates + 1, False

    def flush(self) -> None:
        self._flushed = True


@cache
def epoch() -> Epoch:
    """This process's. SGLang tells its plug-ins nothing of new weights, so this watches its methods."""
    own = Epoch()
    # Between the last two, a trainer may write the weights by RDMA, which passes through no method.
    for name in ("_observe_weight_load", "begin_weight_update", "end_weight_update"):
        _after(SchedulerWeightUpdaterManager, name, own.update)
    _after(UnifiedRadixCache, "reset", own.flush)
    return own


def _after(owner: type, name: str, then: Callable[[], None]) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def watched(*arguments: object, **keywords: object) -> object:
        result = method(*arguments, **keywords)
        then()
        return result

    setattr(owner, name, watched)


def _files(name: str, revision: str | None = None, form: str = "auto", config: str = "config.json") -> str:
    started = float(this_run().split("-")[2]) * 1e9
    also = config, "hf_quant_config.json", "params.json"
    known = weights.identify(name, revision, started, config, *also) if form in _FROM_FILES else None
    return known + _downloaded(name, revision) if known else weights.unidentified(name, this_run())


def _downloaded(name: str, revision: str | None) -> str:
    """SGLang prefers the weights in --download-dir, even if it has fetched the config of a later commit."""
    if not (folder := option("download_dir")):
        return ""
    commit = Path(folder, f"models--{name.replace('/', '--')}", "refs", revision or "main")
    return f" {commit.read_text().strip()}" if commit.is_file() else ""
