"""Naming the shards that engines of other tensor-parallel sizes store, and finding a rank's heads in them.

This imports no vLLM.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import gcd
from typing import Any, NamedTuple

from kvlift.core.groups import ceil_div
from kvlift.engines.vllm.shards import keeps_heads_apart, page_order_with_heads
from kvlift.errors import LayoutError
from kvlift.worker.shards import DeviceShard, engine_shard, target_for_heads

MAX_TP_SIZE = 16


class LayerHeads(NamedTuple):
    """An attention layer's numbers of heads over all ranks, which take equal runs of them in order."""

    num_query_heads: int
    num_kv_heads: int

    def runs_at(self, tp_size: int) -> bool:
        divides_kv_heads = self.num_kv_heads % tp_size == 0 or tp_size % self.num_kv_heads == 0
        return divides_kv_heads and self.num_query_heads % tp_size == 0

    def num_replicas(self, tp_size: int) -> int:
        return max(1, tp_size // self.num_kv_heads)

    def of_rank(self, rank: int, tp_size: int) -> range:
        """The KV heads that the rank holds."""
        return _share_of(self.num_kv_heads, rank, tp_size)


def shards_of_other_sizes(
    own_shards: Sequence[DeviceShard], heads_by_layer: Mapping[str, LayerHeads], model: str, rank: int, tp_size: int
) -> dict[int, list[DeviceShard]]:
    """By size: the shards that together hold this rank's heads, each with the rank's tensors as its target.

    `own_shards` are from `shards_of`. The result is empty unless all their layers can be split by head.
    """
    if not all(_splits_by_head(shard, heads_by_layer, rank, tp_size) for shard in own_shards):
        return {}
    shards_by_size = {}
    for other_size in range(1, MAX_TP_SIZE + 1):
        if other_size == tp_size or not all(heads.runs_at(other_size) for heads in heads_by_layer.values()):
            continue
        # Chunks of fewer ranks may be too large for any engine to have stored them.
        with suppress(LayoutError):
            shards_by_size[other_size] = [
                shard
                for own in own_shards
                for shard in _overlapping_shards(own, heads_by_layer, model, rank, tp_size, other_size)
            ]
    return shards_by_size


def _splits_by_head(shard: DeviceShard, heads_by_layer: Mapping[str, LayerHeads], rank: int, tp_size: int) -> bool:
    part: Any = shard.layout["shard"]
    if shard.spec.is_state or part.ranks != tp_size:
        return False
    for layer, segment in zip(part.layers, shard.format.segments, strict=True):
        heads = heads_by_layer.get(layer.name)
        if not heads or len(heads.of_rank(rank, tp_size)) != segment.heads:
            return False
        # Pages of integers hold scales too.
        if "float" not in segment.dtype or not keeps_heads_apart(layer.page_order):
            return False
    return True


def _overlapping_shards(
    own: DeviceShard, heads_by_layer: Mapping[str, LayerHeads], model: str, rank: int, tp_size: int, other_size: int
) -> list[DeviceShard]:
    """They are named as `shards_of` would name them in an engine of `other_size`."""
    part: Any = own.layout["shard"]
    layer_heads = [heads_by_layer[layer.name] for layer in part.layers]
    own_heads = [heads.of_rank(rank, tp_size) for heads in layer_heads]
    num_replicas = gcd(*(heads.num_replicas(other_size) for heads in layer_heads))
    first_replicas = {other_rank - other_rank % num_replicas for other_rank in _share_of(other_size, rank, tp_size)}
    shards = []
    for other_rank in sorted(first_replicas):
        stored_heads = [heads.of_rank(other_rank, other_size) for heads in layer_heads]
        layers = []
        for layer, heads in zip(part.layers, stored_heads, strict=True):
            layers.append(layer._replace(page_order=page_order_with_heads(layer.page_order, len(heads))))
        other_part = part._replace(rank=other_rank, ranks=other_size, layers=layers)
        target = target_for_heads(own.group, own_heads, stored_heads)
        shards.append(engine_shard(own.group_id, own.spec, target, model, other_part, saves=False))
    return shards


def _share_of(num_items: int, rank: int, tp_size: int) -> range:
    """The items that overlap the rank's equal share of them."""
    return range(rank * num_items // tp_size, ceil_div((rank + 1) * num_items, tp_size))
