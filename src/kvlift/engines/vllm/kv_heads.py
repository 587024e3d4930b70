"""How the attention layers' KV heads are spread over the ranks, and when that changes their KV."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear

from kvlift.engines.vllm.engine_config import draft_model_config
from kvlift.engines.vllm.other_sizes import LayerHeads


def kv_head_replicas(vllm_config: Any, modules: Iterable[nn.Module]) -> dict[str, int]:
    """By the name of each layer with one KV head a rank: how many neighbouring ranks compute the very same KV."""
    if _quantizes_while_loading(vllm_config):
        return {}
    return {
        layer.layer_name: projection.num_kv_head_replicas
        for layer, projection in _layers_with_projections(vllm_config, modules)
        if layer.num_kv_heads == 1
    }


def heads_at_any_size(vllm_config: Any, modules: Iterable[nn.Module]) -> dict[str, LayerHeads]:
    """By name, the layers whose heads have the same KV, but for rounding, at any tensor-parallel size."""
    # With decode context parallelism, a rank has only some tokens of its heads.
    if keeps_sizes_apart(vllm_config) or vllm_config.parallel_config.decode_context_parallel_size > 1:
        return {}
    return {
        layer.layer_name: LayerHeads(projection.total_num_heads, projection.total_num_kv_heads)
        for layer, projection in _layers_with_projections(vllm_config, modules)
        if layer.num_kv_heads == projection.num_kv_heads
    }


def keeps_sizes_apart(vllm_config: Any) -> bool:
    """Whether the KV of another tensor-parallel size differs by more than rounding, or rounding must not differ."""
    return bool(envs.VLLM_BATCH_INVARIANT) or _quantizes_while_loading(vllm_config)


def _layers_with_projections(vllm_config: Any, modules: Iterable[nn.Module]) -> Iterator[tuple[Any, Any]]:
    """vLLM's KV cache specs don't say which heads a rank has, but the projection beside each attention layer does.

    A subclass of either may split its KV otherwise, and is left out.
    """
    tp_size = vllm_config.parallel_config.tensor_parallel_size
    for parent in modules:
        layers: list[Any] = [child for child in parent.children() if type(child) is Attention]
        if len(layers) != 1:
            continue
        # With LoRA, the projection is a level further down.
        projections: list[Any] = [module for module in parent.modules() if type(module) is QKVParallelLinear]
        if len(projections) == 1 and projections[0].tp_size == tp_size:
            yield layers[0], projections[0]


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
