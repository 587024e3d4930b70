"""The model that a scheduler has loaded: its name, and an epoch that follows its weights from then on."""

import logging
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.naming.model_name import ModelName, name_on_all_hosts, name_with_expert_split, name_with_sizes
from kvlift.engines.sglang.epoch import KeyEpoch
from kvlift.engines.sglang.hosts import is_first_rank_on_host, spans_hosts
from kvlift.engines.sglang.identity import ModelFiles
from kvlift.engines.sglang.options import has_option, option, this_run
from kvlift.engines.sglang.quantization import EXPERT_SPLIT_DEFAULTS, expert_split, mla_differs_by_size
from kvlift.engines.sglang.replicas import count_head_replicas

_OPTIONS_THAT_HIDE_WEIGHTS = (
    "kt_weight_path",
    "forward_hooks",
    "uno_lora_path",
    "enable_paged_experts",
    "engram_config",
    "enable_hi_engram",
    "ple_offload_embedding",
)
"""With these, the model computes with more than its modules' tensors."""
_OPTIONS_THAT_BREAK_LOCKSTEP = ("enable_dp_attention_local_control_broadcast", "elastic_ep_backend")
"""With these, as with pipeline stages, the ranks don't all handle a control request in the same step."""
_OPTIONS_FOR_SCALES_BY_RANK = (
    "quantization",
    "speculative_draft_model_quantization",
    "modelopt_quant",
    "quantization_param_path",
)
"""With these, each rank may have weight or KV scales of its own, and so other bytes for the same KV head."""
_WEIGHT_ATTRIBUTES = ("w_kc", "w_vc", "w_scale", "k_scale", "v_scale", "k_scale_float", "v_scale_float")
"""MLA's absorbed weights and the KV scales, which are neither parameters nor buffers."""

log = logging.getLogger("kvlift")


class SGLangModel:
    """All ranks of a replica must make it, and call `check_weights`, at the same points: both gather from all."""

    def __init__(self, scheduler: Any, files: ModelFiles, flush_leaves_encoder_outputs: bool) -> None:
        self._runners = _model_runners(scheduler)
        self._ranks_are_in_lockstep = option("pp_size") == 1 and not any(map(has_option, _OPTIONS_THAT_BREAK_LOCKSTEP))
        self._first_fingerprint = self._fingerprint_all_ranks()
        self._last_fingerprint = self._first_fingerprint
        can_fingerprint = self._ranks_are_in_lockstep and bool(self._first_fingerprint) and not _has_hidden_weights()
        # Outputs of the old encoder would go into KV that is saved under the new weights' name.
        keeps_old_outputs = flush_leaves_encoder_outputs and self._runners[0].model_config.is_multimodal
        self._can_name_updates = can_fingerprint and not keeps_old_outputs
        self._was_written = False

        self.name = _name_for_all_ranks(files.name(self._runners, can_fingerprint), self._runners)
        epoch_fingerprint = ""
        if self.name.leaves_weights_to_epoch and self._first_fingerprint:
            epoch_fingerprint = self._first_fingerprint
        self.epoch = KeyEpoch(
            this_run(), epoch_fingerprint, lambda: scheduler.forward_ct, logs_changes=is_first_rank_on_host()
        )
        self.head_replicas = _head_replicas(self._runners)
        """So many consecutive tensor-parallel ranks have the same KV heads."""

    @property
    def former_name(self) -> str | None:
        """The name whose KV the store may adopt. An engine whose weights have changed offers none."""
        if self.epoch.label:
            return None
        return self.name.former

    def begin_update(self, surely_writes: bool) -> None:
        """Stop loads and saves until `check_weights`. If the update `surely_writes`, the weights count as new."""
        if surely_writes:
            self._was_written = True
        self.epoch.begin_update()

    def check_weights(self) -> None:
        """Move the epoch to the weights as they are now, and end any update."""
        new_fingerprint = self._fingerprint_all_ranks()
        # A rank's KV depends on other ranks' weights too, and only in lockstep can it learn whether those changed.
        is_unchanged = self._ranks_are_in_lockstep and new_fingerprint == self._last_fingerprint
        may_have_changed = self._was_written or not is_unchanged
        self._last_fingerprint = new_fingerprint
        self._was_written = False
        if self._can_name_updates:
            self.epoch.set_weights(self._fingerprint_for_epoch(new_fingerprint))
        elif may_have_changed:
            self.epoch.set_weights(None)
        else:
            self.epoch.keep_weights()

    def _fingerprint_for_epoch(self, weights_fingerprint: str | None) -> str | None:
        """Empty for the weights that the model's name stands for, so that going back to them finds their KV again."""
        if weights_fingerprint == self._first_fingerprint and not self.name.leaves_weights_to_epoch:
            return ""
        return weights_fingerprint

    def _fingerprint_all_ranks(self) -> str | None:
        """Fingerprint all ranks that are in lockstep, since each one's KV depends on them all. None if one fails."""
        try:
            local_fingerprint = _fingerprint_this_rank(self._runners)
        except Exception as error:  # noqa: BLE001 - whatever failed, the other ranks are waiting for this one
            log.warning("kvlift could not fingerprint the weights: %s", error)
            local_fingerprint = None
        tp_group = get_parallel().tp_group
        fingerprints = [local_fingerprint]
        if self._ranks_are_in_lockstep and tp_group.world_size > 1:
            fingerprints = [None] * tp_group.world_size
            torch.distributed.all_gather_object(fingerprints, local_fingerprint, group=tp_group.cpu_group)
        if None in fingerprints:
            return None
        return sha256(ascii(fingerprints).encode()).hexdigest()


def _model_runners(scheduler: Any) -> list[Any]:
    """The `ModelRunner` of the target model, and then those of its drafts."""
    runners = []
    for worker in (scheduler.tp_worker, scheduler.draft_worker):
        if worker is not None:
            runners += [runner for _, runner in worker.weight_update_runners()]
    return runners


def _name_for_all_ranks(name: ModelName, runners: Sequence[Any]) -> ModelName:
    parallel = get_parallel()
    if spans_hosts():
        name = name_on_all_hosts(name, parallel.world_group.cpu_group, logs_differences=is_first_rank_on_host())
    if mla_differs_by_size(runners):
        name = name_with_sizes(name, tp_size=option("tp_size"), attn_tp_size=parallel.attn_tp_size)
    split_options = {argument: option(argument) for argument in EXPERT_SPLIT_DEFAULTS if has_option(argument)}
    split = expert_split(runners, split_options, option("tp_size"), parallel.attn_tp_size)
    return name_with_expert_split(name, split)


def _head_replicas(runners: Sequence[Any]) -> int:
    parallel = get_parallel()
    if parallel.attn_cp_size > 1 or any(map(has_option, _OPTIONS_FOR_SCALES_BY_RANK)):
        return 1
    return count_head_replicas([runner.model for runner in runners], parallel.attn_tp_size)


def _has_hidden_weights() -> bool:
    """Whether the model computes with weights that a fingerprint would not see."""
    is_offloaded = option("offload_group_size") > 0 or option("load_format") == "expert_pack"
    return is_offloaded or any(map(has_option, _OPTIONS_THAT_HIDE_WEIGHTS))


def _fingerprint_this_rank(runners: Sequence[Any]) -> str:
    if runners[0].device == "cuda":
        # A transport may have written the weights on a stream of its own.
        torch.cuda.synchronize()
    tensors: dict[str, torch.Tensor] = {}
    for runner_index, runner in enumerate(runners):
        for name, tensor in _named_weights(runner.model):
            tensors[f"{runner_index}.{name}"] = tensor
    return fingerprint(tensors)


def _named_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    for module_name, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            # Buffers that are not persistent are scratch space or tables, which a forward pass may change.
            if name not in module._non_persistent_buffers_set:
                yield f"{module_name}.{name}", buffer
        for name in _WEIGHT_ATTRIBUTES:
            value = vars(module).get(name)
            if isinstance(value, torch.Tensor | float):
                yield f"{module_name}.{name}", torch.as_tensor(value)
