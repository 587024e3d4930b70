"""A shard together with its tensors, and how an engine's shards are named."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import astuple, dataclass, fields

import numpy as np
import torch

from kvlift.core import keys
from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.places import PAGE
from kvlift.layout import Group
from kvlift.transfer.chunk import VERSION, ChunkFormat, round_up
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import ChunkBatch


@dataclass(frozen=True, kw_only=True)
class DeviceShard(GroupShard):
    """A shard whose tensors this process holds."""

    group: Group
    """The tensors. Their blocks are the attention kernel's, which may be smaller than `spec.block_size`."""
    format: ChunkFormat
    layout: Mapping[str, object]
    """What `space` is made of besides the model, as `kvlift stats` shows it."""
    former_space: bytes | None = None
    """The space in which release 07e2d2f stored this shard's chunks, if that was another. The store adopts them."""

    @property
    def device(self) -> torch.device:
        return self.group._tensors[0][0].device

    def batch(self, block_ids: Array, num_chunks: int) -> ChunkBatch:
        """Cut a flat list of the tensors' block ids into chunks. Blocks beyond the last chunk are left out."""
        blocks_per_chunk = self.format.tokens // self.group.block_size
        table = block_ids[: num_chunks * blocks_per_chunk].astype(np.int32)
        return ChunkBatch(self.group, self.format, table.reshape(num_chunks, blocks_per_chunk))

    def without_tensors(self) -> GroupShard:
        return GroupShard(**{field.name: getattr(self, field.name) for field in fields(GroupShard)})


def engine_shard(
    group_id: int,
    spec: KVGroupSpec,
    group: Group,
    model: str,
    part: object,
    saves: bool = True,
    former_model: str | None = None,
) -> DeviceShard:
    """Name the layers in `group`, which one rank of vLLM or SGLang holds.

    `part` is any JSON value that says which part of the model they are. Ranks with the same data give the same `part`,
    and only one of them `saves`. A named tuple's field names are shown to operators, and are not in the key.
    `former_model` is what release 07e2d2f gave as `model`, if the chunks that it stored are known to be this model's.
    """
    format = ChunkFormat(group, spec.stored_blocks_per_chunk * spec.block_size)
    layout = {"shard": part, "chunk_tokens": spec.chunk_tokens, "reach": spec.lookback_tokens, "state": spec.is_state}
    layers = [astuple(segment) for segment in format.segments]

    def space_of(model_name: str) -> bytes:
        # Stored chunks are found by this digest, so neither its fields nor their order may change.
        return keys.space([VERSION, model_name, *layout.values(), layers])

    former_space = None
    if former_model is not None and former_model != model:
        former_space = space_of(former_model)
    return DeviceShard(
        group_id=group_id,
        spec=spec,
        space=space_of(model),
        layer_ids=group._layer_ids or range(len(format.segments)),
        max_chunk_bytes=max_chunk_bytes(format),
        saves=saves,
        group=group,
        format=format,
        layout=layout | {"format": VERSION, "layers": [*format.segments]},
        former_space=former_space,
    )


def target_for_heads(group: Group, own_heads: Sequence[range], stored_heads: Sequence[range]) -> Group:
    """The same tensors, for loading the chunks of a rank with other heads. Each layer has a range in both lists."""
    target = copy(group)
    layers = zip(group._layers, own_heads, stored_heads, strict=True)
    target._layers = tuple(layer.as_target_for(own, stored) for layer, own, stored in layers)
    return target


def max_chunk_bytes(format: ChunkFormat) -> int:
    """The room that a chunk takes in the store if it is not packed."""
    return round_up(format.raw_size, PAGE)
