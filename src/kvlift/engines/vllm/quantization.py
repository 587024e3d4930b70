"""Whether a model's quantised weights are the checkpoint's at any tensor-parallel size.

A rank that quantises its own slice of a weight finds its own scales, so the weights and their KV then differ by size.
A quantised model is taken to do so, unless its method and all its loaders are listed here as only slicing.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from kvlift.engines.vllm.engine_config import draft_model_config
from kvlift.engines.vllm.variables import changed_variables

_METHODS_THAT_SLICE = """
    auto_awq auto_gptq awq awq_marlin compressed-tensors fp8 gpt_oss_mxfp4 gptq gptq_marlin modelopt modelopt_fp4
    moe_wna16 mxfp4
"""
# Files in vllm.model_executor.models. mimo_v2 is one that doesn't belong here: it requantises each rank's QKV weights.
_MODELS_THAT_SLICE = """
    deepseek_mtp deepseek_v2 gemma2 gemma3 glm4 glm4_moe glm4_moe_mtp gpt_oss llama llama4 llama_eagle llama_eagle3
    minimax_m2 mistral mixtral qwen2 qwen3 qwen3_moe
"""
_PACKAGES_THAT_SLICE = (
    "vllm.lora.layers.",
    "vllm.model_executor.layers.",
    "vllm.model_executor.models.transformers.",
    "vllm.models.deepseek_v32.nvidia.",
)
_QUANTIZED_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)


def may_quantize_by_rank(vllm_config: Any, modules: Collection[nn.Module]) -> bool:
    """`modules` are all of the target model's and the drafter's."""
    model_configs = [config for config in (vllm_config.model_config, draft_model_config(vllm_config)) if config]
    # This field asks for quantisation while loading. The checkpoint's own is in `hf_config`.
    if any(getattr(config, "quantization_config", None) for config in model_configs):
        return True
    quantized_configs = [config for config in model_configs if config.quantization]
    if not quantized_configs:
        # A model's own code may quantise without being asked to.
        return bool(unknown_loaders(modules)) and any(map(_has_quantized_parameter, modules))
    if not all(map(_method_only_slices, quantized_configs)):
        return True
    # Some variables make a method requantise, as VLLM_MARLIN_INPUT_DTYPE does.
    return bool(changed_variables() or unknown_loaders(modules))


def unknown_loaders(modules: Collection[nn.Module]) -> set[type]:
    """The classes that load weights, and are not known to only slice them."""
    loaders = {type(module) for module in modules if hasattr(module, "load_weights")}
    return {loader for loader in loaders if not _file_only_slices(loader.__module__)}


def _file_only_slices(module_name: str) -> bool:
    model_name = module_name.removeprefix("vllm.model_executor.models.")
    is_listed_model = model_name != module_name and model_name in _MODELS_THAT_SLICE.split()
    return is_listed_model or f"{module_name}.".startswith(_PACKAGES_THAT_SLICE)


def _method_only_slices(model_config: Any) -> bool:
    stored_config = getattr(model_config.hf_config, "quantization_config", None)
    if not stored_config or model_config.quantization not in _METHODS_THAT_SLICE.split():
        return False
    if model_config.quantization != "compressed-tensors":
        return True
    schemes = stored_config.get("config_groups") or {}
    return not any(map(_has_wider_activations, schemes.values()))


def _has_wider_activations(scheme: Any) -> bool:
    """For such schemes, like W4A8, a rank converts its weights' group scales by the largest that it has."""
    weights = scheme.get("weights")
    activations = scheme.get("input_activations")
    return bool(weights and activations and weights.get("num_bits") != activations.get("num_bits"))


def _has_quantized_parameter(module: nn.Module) -> bool:
    return any(parameter.dtype in _QUANTIZED_DTYPES for parameter in module.parameters(recurse=False))
