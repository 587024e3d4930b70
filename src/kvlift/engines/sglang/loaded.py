"""The model that a scheduler has loaded: its name, and an epoch that follows its weights from then on."""

import logging
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.sglang.epoch import Epoch
from kvlift.engines.sglang.identity import ModelFiles
from kvlift.engines.sglang.options import has_option, option, this_run

_HIDE_WEIGHTS = (
    *("kt_weight_path", "forward_hooks", "uno_lora_path", "enable_paged_experts"),
    *("engram_config", "enable_hi_engram", "ple_offload_embedding"),
)
"""With these, the model computes with more than its modules' tensors."""
_OUT_OF_STEP = ("enable_dp_attention_local_control_broadcast", "elastic_ep_backend")
"""With these, as with pipeline stages, the ranks don't all handle a control request in the same step."""
_PLAIN_ATTRIBUTES = ("w_kc", "w_vc", "w_scale", "k_scale", "v_scale", "k_scale_float", "v_scale_float")
"""MLA's absorbed weights and the KV scales, which are neither parameters nor buffers."""

log = logging.getLogger("kvlift")


def runners_of(scheduler: Any) -> list[Any]:
    """The `ModelRunner` of the target, and then those of its drafts."""
    workers = [worker for worker in (scheduler.tp_worker, scheduler.draft_worker) if worker is not None]
    return [runner for worker in workers for _, runner in worker.weight_update_runners()]


def is_first_rank() -> bool:
    parallel = get_parallel()
    return not (parallel.tp_rank or parallel.pp_rank or parallel.dp_rank)


class LoadedModel:
    """All ranks of a replica must make it, and call `check_weights`, at the same points."""

    def __init__(self, scheduler: Any, files: ModelFiles, flush_leaves_encoder_outputs: bool) -> None:
        self._runners = runners_of(scheduler)
        self._ranks_are_in_step = option("pp_size") == 1 and not any(map(has_option, _OUT_OF_STEP))
        self._first_fingerprint = self._last_fingerprint = self._fingerprint()
        can_fingerprint = self._ranks_are_in_step and bool(self._first_fingerprint) and not _hides_weights()
        # Outputs of the old encoder would go into KV that is saved under the new weights' name.
        keeps_old_outputs = flush_leaves_encoder_outputs and self._runners[0].model_config.is_multimodal
        self._can_name_updates = can_fingerprint and not keeps_old_outputs
        self._was_written = False

        self.name = files.name(self._runners, can_fingerprint)
        first = self._epoch_name(self._first_fingerprint) if can_fingerprint else None
        self.epoch = Epoch(this_run(), first or "", lambda: scheduler.forward_ct, logs=is_first_rank())

    @property
    def former_name(self) -> str | None:
        """The name whose KV the store may adopt. An engine whose weights have changed offers none."""
        return None if self.epoch.label else self.name.former

    def begin_update(self, surely_writes: bool) -> None:
        self._was_written |= surely_writes
        self.epoch.begin_update()

    def check_weights(self) -> None:
        """Move the epoch to the weights as they are now, and end any update."""
        before, self._last_fingerprint = self._last_fingerprint, self._fingerprint()
        was_written, self._was_written = self._was_written, False
        if self._can_name_updates:
            self.epoch.set_weights(self._epoch_name(self._last_fingerprint))
        elif was_written or self._last_fingerprint != before:
            self.epoch.set_weights(None)
        else:
            self.epoch.keep_weights()

    def _epoch_name(self, of_weights: str | None) -> str | None:
        is_in_name = of_weights == self._first_fingerprint and not self.name.leaves_weights_to_epoch
        return "" if is_in_name else of_weights

    def _fingerprint(self) -> str | None:
        """Of all ranks that are in step with this one, since each one's KV depends on them all. None if one fails."""
        try:
            own = _fingerprint_of(self._runners)
        except Exception as error:  # noqa: BLE001 - whatever failed, the other ranks are waiting for this one
            log.warning("kvlift could not fingerprint the weights: %s", error)
            own = None
        group, of_ranks = get_parallel().tp_group, [own]
        if self._ranks_are_in_step and group.world_size > 1:
            of_ranks *= group.world_size
            torch.distributed.all_gather_object(of_ranks, own, group=group.cpu_group)
        return None if None in of_ranks else sha256(ascii(of_ranks).encode()).hexdigest()


def _hides_weights() -> bool:
    is_offloaded = option("offload_group_size") > 0 or option("load_format") == "expert_pack"
    return is_offloaded or any(map(has_option, _HIDE_WEIGHTS))


def _fingerprint_of(runners: Sequence[Any]) -> str:
    if runners[0].device == "cuda":
        # A transport may have written the weights on a stream of its own.
        torch.cuda.synchronize()
    tensors: dict[str, torch.Tensor] = {}
    for number, runner in enumerate(runners):
        tensors |= {f"{number}.{name}": tensor for name, tensor in _weights_of(runner.model)}
    return fingerprint(tensors)


def _weights_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            # The others are scratch space or tables, which a forward pass may change.
            if name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}", buffer
        for name in _PLAIN_ATTRIBUTES:
            if isinstance(value := vars(module).get(name), torch.Tensor | float):
                yield f"{prefix}.{name}", torch.as_tensor(value)
