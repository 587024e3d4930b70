"""The arguments of a `Cache`'s calls, checked and turned into keys and block tables before anything is written."""

from array import array
from collections.abc import Mapping
from dataclasses import astuple, replace
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from kvlift.core import keys
from kvlift.core.groups import NO_BLOCK, KVGroupSpec
from kvlift.core.prefix import PrefixKeys
from kvlift.errors import LayoutError, UsageError
from kvlift.layout import Group, PagedKV
from kvlift.transfer.chunk import VERSION, ChunkFormat, round_up
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import ChunkBatch
from kvlift.worker.shards import DeviceShard, max_chunk_bytes


class CheckedTokens(NamedTuple):
    prefix: PrefixKeys
    num_tokens: int

    @property
    def num_chunks(self) -> int:
        return self.num_tokens // self.prefix.chunk_tokens


class CacheLayout:
    """How one model's KV is cut into chunks and named. A `Cache` has one shard for each of its groups."""

    def __init__(self, kv: PagedKV, model: str, chunk_tokens: int) -> None:
        if not isinstance(kv, PagedKV):
            raise LayoutError(f"describe the tensors with kvlift.PagedKV(layers, axes); got a {type(kv).__name__}")
        if not isinstance(model, str) or not model:
            raise UsageError("model must name the weights, as in model='org/name@revision'")
        self.kv = kv
        self.chunk_tokens = round_up(chunk_tokens, lcm(*(group.block_size for group in kv.groups.values())))
        self._group_names = [*kv.groups]
        self._shapes = self._shapes_of(kv)
        self.shards: list[DeviceShard] = []
        for name in self._group_names:
            self.shards.append(self._next_shard(name, model))

    def check_kv(self, kv: PagedKV | None) -> PagedKV:
        """Return the tensors for one job: the cache's own, or others that its chunks fit."""
        if kv is None or kv is self.kv:
            return self.kv
        if not isinstance(kv, PagedKV) or kv.device != self.kv.device or kv.shard != self.kv.shard:
            raise LayoutError(f"kv must be a PagedKV on {self.kv.device}, of shard {self.kv.shard!r}")
        if any(self.chunk_tokens % group.block_size for group in kv.groups.values()):
            raise LayoutError(f"kv's block sizes must divide the {self.chunk_tokens} tokens of a chunk")
        if self._shapes_of(kv) != self._shapes:
            raise LayoutError("kv must have the groups, windows, layers, dtypes, heads and widths of the cache's own")
        return kv

    def check_tokens(self, tokens: Any, salt: str | None, kv: PagedKV) -> CheckedTokens:
        if not isinstance(salt, str | None):
            raise UsageError(f"salt must be text or None, not a {type(salt).__name__}")
        if isinstance(tokens, keys.Hashes):
            if self.chunk_tokens % tokens.tokens_each:
                raise UsageError(f"tokens_each must divide a chunk's {self.chunk_tokens}, but is {tokens.tokens_each}")
            num_tokens = len(tokens.values) * tokens.tokens_each
            self._check_length(num_tokens)
            digests = keys.hash_digests(tokens, self.chunk_tokens, salt)
        else:
            ids = _integers(tokens, "tokens")
            num_tokens = len(ids)
            self._check_length(num_tokens)
            if not 0 <= int(np.bitwise_or.reduce(ids)) < 1 << 32:
                raise UsageError(f"tokens must be from 0 to 2**32 - 1, but run from {ids.min()} to {ids.max()}")
            digests = keys.token_digests(ids.astype("<u4").tobytes(), self.chunk_tokens, salt)
        shards = self.shards
        if kv is not self.kv:
            shards = [
                replace(shard, spec=_spec_of(kv.groups[name], self.chunk_tokens))
                for name, shard in zip(self._group_names, self.shards, strict=True)
            ]
        return CheckedTokens(PrefixKeys(shards, digests), num_tokens)

    def check_blocks(self, blocks: Any, num_chunks: int, kv: PagedKV) -> list[ChunkBatch]:
        """Return each group's blocks, with a row for each chunk."""
        names = self._group_names
        if not isinstance(blocks, Mapping) and len(names) == 1:
            blocks = {names[0]: blocks}
        if not isinstance(blocks, Mapping) or blocks.keys() != set(names):
            raise UsageError(f"blocks must map each of the groups {names} to its block ids")
        batches = []
        for name, shard in zip(names, self.shards, strict=True):
            group = kv.groups[name]
            label = "blocks" if len(names) == 1 else f"blocks[{name!r}]"
            table = self._block_table(group, _integers(blocks[name], label), num_chunks, label)
            # A chunk of recurrent state is the one block at its end.
            batches.append(ChunkBatch(group, shard.format, table[:, -1:] if group.state else table))
        return batches

    def check_layers(self, layers: range | None) -> None:
        if layers is None:
            return
        first = min(shard.layer_ids[0] for shard in self.shards)
        end = max(shard.layer_ids[-1] for shard in self.shards) + 1
        if not (isinstance(layers, range) and layers.step == 1 and first <= layers.start < layers.stop <= end):
            raise UsageError(f"layers must be a part of range({first}, {end}), not {layers!r}")

    def _next_shard(self, name: str, model: str) -> DeviceShard:
        group = self.kv.groups[name]
        format = ChunkFormat(group, self.chunk_tokens)
        first_layer = sum(len(shard.layer_ids) for shard in self.shards)
        layer_ids = [*map(int, group._layer_ids or range(first_layer, first_layer + len(format.segments)))]
        layers = [[layer, *astuple(segment)] for layer, segment in zip(layer_ids, format.segments, strict=True)]
        layout = {
            "shard": str(self.kv.shard),
            "chunk_tokens": self.chunk_tokens,
            "group": name,
            "window": group.window,
            "state": group.state,
        }
        return DeviceShard(
            group_id=len(self.shards),
            spec=_spec_of(group, self.chunk_tokens),
            # Stored chunks are found by this digest, so neither its fields nor their order may change.
            space=keys.space([VERSION, model, *layout.values(), layers]),
            layer_ids=group._layer_ids or range(first_layer, first_layer + len(layer_ids)),
            max_chunk_bytes=max_chunk_bytes(format),
            group=group,
            format=format,
            layout=layout | {"format": VERSION, "layer_ids": layer_ids, "layers": [*format.segments]},
        )

    def _shapes_of(self, kv: PagedKV) -> dict[str, tuple[object, ...]]:
        # Strides and block sizes are left out: chunks are in one canonical order, whichever layout saved them.
        return {
            name: (group.window, group.state, group._layer_ids, ChunkFormat.segments_of(group, self.chunk_tokens))
            for name, group in kv.groups.items()
        }

    def _check_length(self, num_tokens: int) -> None:
        limit = keys.MAX_KEYS // len(self.shards) * self.chunk_tokens
        if num_tokens > limit:
            raise UsageError(f"a prefix may have {limit:,} tokens at this chunk size, and this one has {num_tokens:,}")

    def _block_table(self, group: Group, ids: Array, num_chunks: int, label: str) -> Array:
        blocks_per_chunk = self.chunk_tokens // group.block_size
        num_blocks = num_chunks * blocks_per_chunk
        if len(ids) < num_blocks:
            raise UsageError(
                f"too few {label}: {num_chunks * self.chunk_tokens} tokens need {num_blocks} blocks of "
                f"{group.block_size}, but got {len(ids)}"
            )
        may_lack_blocks = group.state or group.window
        held = np.sort(ids[ids != NO_BLOCK] if may_lack_blocks else ids)
        if len(held) and not 0 <= held[0] <= held[-1] < group._blocks:
            wrong = held[0] if held[0] < 0 else held[-1]
            raise UsageError(f"block id {wrong} is out of range: {label} must be from 0 to {group._blocks - 1}")
        is_repeated = held[1:] == held[:-1]
        if np.count_nonzero(is_repeated):
            raise UsageError(f"block id {held[is_repeated.argmax()]} is repeated in {label}")
        # A copy, since the caller may change its array while the job waits.
        return ids[:num_blocks].astype(np.int32).reshape(num_chunks, blocks_per_chunk)


def _spec_of(group: Group, chunk_tokens: int) -> KVGroupSpec:
    return KVGroupSpec(chunk_tokens, group.block_size, 1 if group.state else group.window, group.state)


def _integers(values: Any, name: str) -> Array:
    try:
        if isinstance(values, list | tuple | range):
            return np.frombuffer(array("q", values), np.int64)
        found = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    except (TypeError, OverflowError, RuntimeError) as error:
        raise UsageError(f"{name} must be a flat sequence of integers: {error}") from None
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise UsageError(f"{name} must be a flat sequence of integers, not {found.dtype} of shape {found.shape}")
    return found if found.size else np.zeros(0, np.int64)
