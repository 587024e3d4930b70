"""The model in a worker: the checkpoint that it was loaded from, and what it holds now."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar
from uuid import uuid4

from torch import nn
from vllm import envs

from kvlift.engines.naming.checkpoint import Checkpoint, CheckpointName
from kvlift.engines.vllm import modules
from kvlift.engines.vllm.attachment import engine_started_ns, other_connectors, settings_of
from kvlift.engines.vllm.patches import wrap
from kvlift.engines.vllm.plugin import missing_hook
from kvlift.worker.gpu_memory import reserve_gpu_memory

# Every other format makes its weights up, or takes them from another process or a URL.
_FORMATS_THAT_READ_THE_CHECKPOINT = (
    "auto",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "runai_streamer_sharded",
    "safetensors",
    "sharded_state",
)

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Fingerprint:
    """What one rank holds at one moment."""

    digest: str
    is_whole: bool
    """False if the rank's KV also depends on weights that `digest` doesn't cover."""
    has_hooks: bool
    """Whether the user's own code runs in the forward pass."""
    adapter_paths: dict[int, str | None]
    """For each LoRA adapter's id, the path that it was last loaded from. None if it was loaded from tensors."""


class LoadedModel:
    current: ClassVar["LoadedModel | None"] = None
    """That of this process's worker."""

    @classmethod
    def start_watching(cls, worker: Any, config: Any) -> "LoadedModel":
        """Call this before the worker loads its model. `config` is the engine's, not a MultiConnector child's."""
        cls.current = cls(worker, config)
        return cls.current

    def __init__(self, worker: Any, config: Any) -> None:
        self._worker, self._config = worker, config
        self.other_connectors = [str(own.get("kv_connector")) for own in other_connectors(config)]
        self.foreign_code: set[Any] = set()
        """As it was when loading had finished. It is in the model's name."""
        self._adapter_paths: dict[int, str | None] = {}
        self._reservation = reserve_gpu_memory(worker.device, settings_of(config))
        self._target = _checkpoint(config.model_config, config.load_config)
        self._draft: Checkpoint | None = None
        if (speculative := config.speculative_config) and (draft := speculative.draft_model_config):
            self._draft = _checkpoint(draft, speculative.draft_load_config or config.load_config)
        if worker.device.type == "cpu":
            modules.hash_cpu_weights_before_packing()

    def finish_loading(self) -> None:
        """Call this once vLLM has sized its KV cache. It frees the GPU memory that was reserved for kvlift."""
        for method in ("get_model", "get_draft_model"):
            if not hasattr(self._worker, method):
                raise missing_hook(f"Worker.{method}")
        self.foreign_code = modules.foreign_code(self.all_modules())
        if self._config.lora_config:
            wrap(self._worker.model_runner.lora_manager, "add_adapter", self._add_adapter)
        if self._reservation:
            self._reservation.release()

    def all_modules(self) -> modules.Modules:
        numbered = enumerate(self._models())
        return {path: module for number, model in numbered for path, module in model.named_modules(prefix=str(number))}

    def _models(self) -> list[nn.Module]:
        """The target model, and the drafter if this rank has one."""
        draft = self._config.speculative_config and self._worker.get_draft_model()
        return [self._worker.get_model(), *([draft] if isinstance(draft, nn.Module) else [])]

    def checkpoint_names(self) -> tuple[CheckpointName | None, CheckpointName | None]:
        """The target's and the drafter's. None for weights that may not be those of any files. Waits for the hashes."""
        started_ns = engine_started_ns(self._config)
        # Some models load parts of themselves from other checkpoints.
        if any(getattr(model, "secondary_weights", None) for model in self._models()):
            return None, None
        target, draft = (own.name(started_ns) if own else None for own in (self._target, self._draft))
        return target, draft

    def fingerprint(self) -> Fingerprint:
        config, own = self._config, self.all_modules()
        # vLLM leaves this above 1 only for ranks that share experts, and each of them has a scheduler of its own.
        shares_experts = config.parallel_config.data_parallel_size > 1
        # The parameters of offloaded layers then point into a few buffers that the layers take turns in.
        prefetches_weights = config.offload_config.prefetch.offload_group_size > 0
        try:
            digest = modules.digest(own)
        except Exception as error:  # noqa: BLE001 - whatever failed, the engine must go on
            log.warning("kvlift could not check the weights, and takes them to have changed: %r", error)
            digest = uuid4().hex
        return Fingerprint(
            digest,
            is_whole=not (shares_experts or prefetches_weights or modules.has_hidden_weights(own)),
            has_hooks=modules.has_foreign_hooks(own) or modules.foreign_code(own) != self.foreign_code,
            adapter_paths=dict(self._adapter_paths),
        )

    def _add_adapter(self, original: Callable[[Any], bool], lora_request: Any) -> bool:
        """RL trainers pass a subclass of `LoRARequest` that has the tensors, whatever its path says."""
        number = lora_request.lora_int_id
        if type(lora_request).__name__ != "LoRARequest":
            self._adapter_paths[number] = None
        elif lora_request.load_inplace or number not in self._worker.list_loras():
            self._adapter_paths[number] = lora_request.lora_path
        return original(lora_request)


def _checkpoint(model_config: Any, load_config: Any) -> Checkpoint | None:
    reads_checkpoint = load_config.load_format in _FORMATS_THAT_READ_THE_CHECKPOINT
    # A rank that joins by elastic scaling gets its weights from the others.
    if not reads_checkpoint or model_config.model_weights or envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
        return None
    # The string still says "main", which may have moved on since vLLM looked.
    revision = getattr(model_config.revision, "resolved", model_config.revision)
    with_code = model_config.trust_remote_code
    return Checkpoint(model_config.model, revision, ["config.json"], with_code, with_configs=False)
