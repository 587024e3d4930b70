"""Whether a worker's loads can overlap its forward pass, and in which order their layers must then arrive."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

from kvlift.engines.vllm.loaded_model import VllmLoadedModel
from kvlift.engines.vllm.overlap import LayerOrder
from kvlift.worker.shards import DeviceShard


def can_overlap_loads(loaded: VllmLoadedModel, layer_order: LayerOrder) -> bool:
    from vllm.v1.worker.gpu.kv_connector import KVConnector

    # Before 0.36, vLLM copies blocks and reads recurrent state before it makes a step's first call to a connector.
    calls_connector_first = hasattr(KVConnector, "handle_preemptions")
    # NIXL sends only what a forward pass has read. Other connectors may copy a block as soon as it is cached.
    has_other_readers = any(not name.startswith("Nixl") for name in loaded.other_connectors)
    return calls_connector_first and not has_other_readers and layer_order.can_hide_load


def order_layers(
    vllm_config: Any,
    loaded: VllmLoadedModel,
    kv_caches: Mapping[str, Any],
    names_by_group: Sequence[Collection[str]],
    shards: Sequence[DeviceShard],
) -> tuple[list[DeviceShard], LayerOrder]:
    """Number the shards' layers in the order in which a step needs them. Return the shards with those ids too."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    # vLLM has its layers in the order in which the model has built them, which is that in which they run.
    layers = vllm_config.compilation_config.static_forward_context
    positions = {name: position for position, name in enumerate(layers)}
    hooked_names = {name for name, layer in layers.items() if isinstance(layer, Attention | MLAAttention)}
    drafter_modules = loaded.drafter_modules()
    drafter_names = {name for name in hooked_names if layers[name] in drafter_modules}

    def readers_of(shard: DeviceShard) -> list[list[str]]:
        """For each of the shard's tensors, the target model's layers that read it. Some models share KV."""
        names_by_address: dict[int, list[str]] = {}
        for name in names_by_group[shard.group_id]:
            names = names_by_address.setdefault(kv_caches[name].data_ptr(), [])
            if name not in drafter_names:
                names.append(name)
        return [names_by_address[tensor.data_ptr()] for (tensor,) in shard.group._tensors]

    def needed_at(readers: list[str]) -> int:
        if not hooked_names.issuperset(readers):
            return -1
        return min((positions[name] for name in readers), default=len(layers))

    readers_by_shard = [*map(readers_of, shards)]
    ids_by_shard = merge_in_order([[*map(needed_at, shard_readers)] for shard_readers in readers_by_shard])
    hooked: dict[str, int] = {}
    unhooked = []
    for readers, layer_id in zip(chain(*readers_by_shard), chain(*ids_by_shard), strict=True):
        if hooked_names.issuperset(readers):
            hooked |= dict.fromkeys(readers, layer_id)
        else:
            unhooked.append(layer_id)
    renumbered = [replace(shard, layer_ids=ids) for shard, ids in zip(shards, ids_by_shard, strict=True)]
    return renumbered, LayerOrder(sum(map(len, ids_by_shard)), hooked, unhooked)


def merge_in_order(needed_at: Sequence[Sequence[int]]) -> list[list[int]]:
    """Give each layer of each shard an id, in the order in which they are needed. A shard's ids must ascend."""
    turns = []
    for shard_index, shard_needed_at in enumerate(needed_at):
        turns += [(position, shard_index) for position in accumulate(shard_needed_at, max)]
    layer_ids: list[list[int]] = [[] for _ in needed_at]
    for layer_id, (_, shard_index) in enumerate(sorted(turns)):
        layer_ids[shard_index].append(layer_id)
    return layer_ids
