"""How the attention layers' KV heads are spread over the ranks, and when that changes their KV."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn
from vllm import envs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear

from kvlift.engines.vllm.other_sizes import LayerHeads
from kvlift.engines.vllm.quantization import may_quantize_by_rank


def kv_head_replicas(vllm_config: Any, modules: Collection[nn.Module]) -> dict[str, int]:
    """By the name of each layer with one KV head a rank: how many neighbouring ranks compute the very same KV."""
    # A scale may cover a rank's queries, keys and values together, so replicas would round differently.
    if may_quantize_by_rank(vllm_config, modules):
        return {}
    return {
        layer.layer_name: projection.num_kv_head_replicas
        for layer, projection in _layers_with_projections(vllm_config, modules)
        if layer.num_kv_heads == 1
    }


def heads_at_any_size(vllm_config: Any, modules: Collection[nn.Module]) -> dict[str, LayerHeads]:
    """By name, the layers whose heads have the same KV, but for rounding, at any tensor-parallel size."""
    # With decode context parallelism, a rank has only some tokens of its heads.
    if keeps_sizes_apart(vllm_config, modules) or vllm_config.parallel_config.decode_context_parallel_size > 1:
        return {}
    return {
        layer.layer_name: LayerHeads(projection.total_num_heads, projection.total_num_kv_heads)
        for layer, projection in _layers_with_projections(vllm_config, modules)
        if layer.num_kv_heads == projection.num_kv_heads
    }


def keeps_sizes_apart(vllm_config: Any, modules: Collection[nn.Module]) -> bool:
    """Whether the KV of another tensor-parallel size differs by more than rounding, or rounding must not differ."""
    return bool(envs.VLLM_BATCH_INVARIANT) or may_quantize_by_rank(vllm_config, modules)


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
