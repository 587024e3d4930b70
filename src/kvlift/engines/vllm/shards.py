"""A worker's KV tensors as the shards that it loads and saves."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kvlift.core.groups import KVGroupSpec
from kvlift.engines.vllm.groups import specs_of
from kvlift.engines.vllm.identity import ModelName
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.layout.layer import describe
from kvlift.worker.shards import DeviceShard, engine_shard

AXES = "block head token dim"
# These keep each token's K and V where the tensor's shape says. Others, like the CPU's, rearrange a page.
_PLAIN_BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}
# vLLM holds these as bytes. Knowing better lets them be packed.
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class _Layer(NamedTuple):
    name: str
    page_order: object


class _Shard(NamedTuple):
    rank: int
    ranks: int
    layers: list[_Layer]


def shards_of(
    config: Any,
    kv_cache_config: Any,
    lanes: Mapping[int, KVGroupSpec],
    caches: Mapping[str, Any],
    model: ModelName,
    tp_rank: int,
) -> list[DeviceShard]:
    ranks, shards = config.parallel_config.tensor_parallel_size, []
    for number, (group_id, lane) in enumerate(lanes.items()):
        alike: dict[tuple[int, int], dict[str, torch.Tensor]] = defaultdict(dict)
        specs, seen = specs_of(kv_cache_config.kv_cache_groups[group_id]), set()
        for name, spec in specs.items():
            tensor = _checked(name, caches.get(name), kv_cache_config.num_blocks, lane)
            # Layers that share another's KV have its very tensor.
            if tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                if tensor.dtype == torch.uint8:
                    tensor = tensor.view(_FP8.get(_kv_dtype(config, name), torch.uint8))
                replicas = max(1, ranks // (getattr(spec, "max_tp_shards", None) or ranks))
                alike[len(tensor) // kv_cache_config.num_blocks, replicas][name] = tensor
        for (split, replicas), tensors in alike.items():
            axes = "block opaque:state" if lane.is_state else AXES
            group = Group(tensors.values(), axes, state=lane.is_state, block_size=lane.block_size // split)
            layers = [_Layer(name, _page_order(config, name, specs[name], own)) for name, own in tensors.items()]
            shard = _Shard(tp_rank // replicas, ranks // replicas, layers)
            saves = tp_rank % replicas == 0
            shards.append(engine_shard(number, lane, group, model.current, shard, saves, model.former))
    return shards


def _kv_dtype(config: Any, name: str) -> str:
    """A drafter's layers, and those with a sliding window, may have a dtype of their own."""
    layer = config.compilation_config.static_forward_context.get(name)
    own = getattr(layer, "kv_cache_dtype", None)
    return own if isinstance(own, str) and own != "auto" else str(config.cache_config.cache_dtype)


def _checked(name: str, tensor: object, blocks: int, lane: KVGroupSpec) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise LayoutError(f"vLLM gave a {type(tensor).__name__} for the KV of {name}, where kvlift expects a tensor")
    split, rest = divmod(len(tensor), blocks)
    if tensor.ndim != 4 or rest or not split or lane.block_size % split or (lane.is_state and split > 1):
        raise LayoutError(
            f"the KV of {name} is not [block, head, token, content] for {blocks} blocks: {describe(tensor)}"
        )
    return tensor


def _page_order(config: Any, name: str, spec: Any, tensor: torch.Tensor) -> object:
    """Nothing for a page that any layout can load. Else all that it must have in common with its loader."""
    layer = config.compilation_config.static_forward_context.get(name)
    backend = layer.get_attn_backend().get_name() if hasattr(layer, "get_attn_backend") else type(layer).__name__
    if backend in _PLAIN_BACKENDS and getattr(spec, "state_content_bytes", None) is None:
        return None
    return [tensor.device.type, backend, tensor.shape[1:], tensor.stride()[1:]]
