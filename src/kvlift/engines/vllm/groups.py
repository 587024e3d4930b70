"""Turning vLLM's KV cache groups into `KVGroupSpec`s. The scheduler and each worker do this, with the same result."""

from math import lcm
from typing import Any

from kvlift.core.groups import KVGroupSpec
from kvlift.errors import ConfigError, LayoutError
from kvlift.transfer.chunk import round_up

# A group's kind is the name of its manager's class from 0.35 on, and of its spec's class before, without the suffix.
# Subclasses can't be trusted to follow their parent's rule, so each is listed.
_FULL_ATTENTION_KINDS = {"FullAttention", "MLAAttention", "SinkFullAttention"}
_SLIDING_WINDOW_KINDS = {"SlidingWindow", "SlidingWindowMLA", "DFlashSlidingWindow"}


def groups_of(vllm_config: Any, kv_cache_config: Any, chunk_tokens: int) -> dict[int, KVGroupSpec]:
    """The groups that kvlift restores, by vLLM's group id. `chunk_tokens` is rounded up to whole blocks of all groups.

    Groups in host memory, and those that no prefix hit restores, are left out.
    """
    vllm_groups = kv_cache_config.kv_cache_groups
    cacheable_ids = kv_cache_config.prefix_cacheable_group_ids
    restored_ids = [group_id for group_id in cacheable_ids if not vllm_groups[group_id].host_resident]
    if not restored_ids:
        raise LayoutError("this model has no KV cache that a prefix hit could restore")
    block_sizes = [_block_size(vllm_config, group) for group in vllm_groups]
    chunk_tokens = round_up(chunk_tokens, lcm(*block_sizes))
    specs = {group_id: _group_spec(vllm_config, vllm_groups[group_id], chunk_tokens) for group_id in restored_ids}
    if vllm_config.parallel_config.decode_context_parallel_size > 1:
        splits_all_groups = all(getattr(group, "dcp_sharded", False) for group in vllm_groups)
        if not splits_all_groups or any(spec.lookback_tokens for spec in specs.values()):
            raise ConfigError(
                "kvlift serves decode context parallelism only in vLLM 0.36, and only if it splits all layers' KV: "
                "drop it, or run without kvlift"
            )
    return specs


def layer_specs_of(vllm_group: Any) -> dict[str, Any]:
    """vLLM's `KVCacheSpec` of each layer in a group, by the layer's name."""
    if hasattr(vllm_group, "kv_cache_specs"):
        return dict(vllm_group.kv_cache_specs)
    # Before 0.35 a group has one spec, which holds one for each layer if they differ.
    group_spec = vllm_group.kv_cache_spec
    layer_specs = getattr(group_spec, "kv_cache_specs", {})
    return {name: layer_specs.get(name, group_spec) for name in vllm_group.layer_names}


def _block_size(vllm_config: Any, vllm_group: Any) -> int:
    """The tokens that a block stands for. With decode context parallelism, each rank's page has its share of them."""
    if hasattr(vllm_group, "kv_cache_spec"):
        return int(vllm_group.kv_cache_spec.block_size)
    return int(vllm_group.block_size * vllm_config.parallel_config.decode_context_parallel_size)


def _group_spec(vllm_config: Any, vllm_group: Any, chunk_tokens: int) -> KVGroupSpec:
    class_name, params = _class_name_and_params(vllm_group)
    kind = class_name.removesuffix("Manager").removesuffix("Spec")
    block_size = _block_size(vllm_config, vllm_group)
    if kind in _FULL_ATTENTION_KINDS:
        return KVGroupSpec(chunk_tokens, block_size)
    if kind in _SLIDING_WINDOW_KINDS:
        # The token to be computed is the window's last.
        lookback_tokens = params.sliding_window - 1 + getattr(params, "extra_retained_tokens", 0)
        return KVGroupSpec(chunk_tokens, block_size, lookback_tokens=max(1, lookback_tokens))
    if kind == "ChunkedLocalAttention":
        return KVGroupSpec(chunk_tokens, block_size, lookback_tokens=params.attention_chunk_size)
    if kind == "Mamba":
        cache_mode = getattr(params, "mamba_cache_mode", "align")
        if not vllm_config.cache_config.enable_prefix_caching or cache_mode != "align":
            raise ConfigError("vLLM keeps no Mamba state for kvlift to save: add --enable-prefix-caching")
        return KVGroupSpec(chunk_tokens, block_size, lookback_tokens=1, is_state=True)
    raise LayoutError(f"kvlift doesn't know what a hit needs of this model's {class_name} layers: run without kvlift")


def _class_name_and_params(vllm_group: Any) -> tuple[str, Any]:
    """The name that tells a group's kind, and the object that has its parameters, such as the window's size."""
    if hasattr(vllm_group, "manager_config"):
        manager_config = vllm_group.manager_config
        return manager_config.manager_cls.__name__, manager_config.params
    spec = vllm_group.kv_cache_spec
    layer_specs = getattr(spec, "kv_cache_specs", None)
    if layer_specs:
        spec = next(iter(layer_specs.values()))
    return type(spec).__name__, spec
