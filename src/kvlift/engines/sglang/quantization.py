"""Whether a model has the same weights however they are split among ranks. This imports no SGLang.

A rank that quantises its own slice of a weight finds its own scales. SGLang does that for `--quantization`, and for
MLA's absorbed weights in several stored formats. So a quantised model is taken to do so unless it is known not to.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_MODELS_THAT_SLICE = ("sglang.srt.models.deepseek_v2", "sglang.srt.models.deepseek_nextn")
EXPERT_SPLIT_DEFAULTS = {
    "ep_size": 1,
    "moe_dp_size": 1,
    "moe_dense_tp_size": None,
    "shared_experts_tp_size": None,
    "enable_shared_experts_attn_tp": False,
    "enable_dense_mlp_attn_tp": False,
}
"""SGLang's arguments that split experts or MLPs otherwise than attention, each with the value at which it doesn't."""


def mla_differs_by_size(runners: Sequence[Any]) -> bool:
    """`runners` are SGLang's `ModelRunner`s. Without MLA, the size is in every shard's keys anyway."""
    has_mla = any(runner.use_mla_backend for runner in runners)
    return has_mla and any(map(_may_quantize_by_rank, runners))


def expert_split(runners: Sequence[Any], options: Mapping[str, int], tp_size: int, attn_tp_size: int) -> dict[str, int]:
    """The settings of that split which must be in the model's name. `options` has the arguments that are set."""
    if not any(map(_may_quantize_by_rank, runners)):
        return {}
    split = {name: value for name, value in options.items() if value != EXPERT_SPLIT_DEFAULTS[name]}
    # With data-parallel attention, the shards' keys have only the size of attention's group.
    if tp_size != attn_tp_size:
        split["tp_size"] = tp_size
    return split


def _may_quantize_by_rank(runner: Any) -> bool:
    model_config = runner.model_config
    if not model_config.quantization:
        return False
    stored_config = getattr(model_config.hf_config, "quantization_config", None)
    if model_config.quantization != "fp8" or not isinstance(stored_config, dict):
        return True
    # On any other device, and with other blocks, the absorbed weights get one scale for the rank's heads.
    keeps_blocks = runner.device == "cuda" and stored_config.get("weight_block_size") == [128, 128]
    return not (keeps_blocks and type(runner.model).__module__ in _MODELS_THAT_SLICE)
