"""Finding the attention layers whose KV head is replicated, as it is when there are more ranks than KV heads."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear

from kvlift.engines.vllm.engine_config import draft_model_config


def kv_head_replicas(vllm_config: Any, modules: Iterable[nn.Module]) -> dict[str, int]:
    """By such a layer's name: how many neighbouring ranks compute the very same KV from a checkpoint's weights.

    vLLM's KV cache specs don't say, so this asks the projection beside each layer. A subclass of either may split its
    KV otherwise, and is left out.
    """
    if _quantizes_while_loading(vllm_config):
        return {}
    tp_size = vllm_config.parallel_config.tensor_parallel_size
    replicas = {}
    for parent in modules:
        layers: list[Any] = [child for child in parent.children() if type(child) is Attention]
        if len(layers) != 1 or layers[0].num_kv_heads != 1:
            continue
        # With LoRA, the projection is a level further down.
        projections: list[Any] = [module for module in parent.modules() if type(module) is QKVParallelLinear]
        if len(projections) == 1 and projections[0].tp_size == tp_size:
            replicas[layers[0].layer_name] = projections[0].num_kv_head_replicas
    return replicas


def _quantizes_while_loading(vllm_config: Any) -> bool:
    """Each rank then finds its own scale for its queries, keys and values together, so replicas round differently."""
    for model_config in (vllm_config.model_config, draft_model_config(vllm_config)):
        if not model_config:
            continue
        is_stored_quantized = getattr(model_config.hf_config, "quantization_config", None)
        if getattr(model_config, "quantization_config", None) or (
            model_config.quantization and not is_stored_quantized
        ):
            return True
    return False
