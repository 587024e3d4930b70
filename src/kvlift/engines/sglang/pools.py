"""SGLang's device pools, captured once as the shards that a rank loads and saves. This imports no SGLang.

`find_layer_buffers` finds the tensors in SGLang's pools, and `capture_pools` groups them into shards.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kvlift.core.groups import KVGroupSpec
from kvlift.engines.naming.replicas import replica_role
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.transfer.chunk import round_up
from kvlift.worker.shards import DeviceShard, engine_shard

# The ids of the KV groups: full attention, a sliding window, and recurrent state. Stored keys depend on them.
FULL = 0
WINDOW = 1
STATE = 2
GROUP_IDS = {"kv": FULL, "swa": WINDOW, "mamba": STATE}
"""By SGLang's name for the pool."""

# Pools are known by their exact class: subclasses add scales, or spread a page over ranks.
_ATTENTION_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool")


class LayerBuffer(NamedTuple):
    """One layer's tensors in one pool, with pages along their first axis."""

    group_id: int
    layer_id: int
    """The forward pass waits for the layer under this number."""
    tensors: tuple[torch.Tensor, ...]
    axes: str = "block token head dim"
    is_replicated: bool = False
    """Whether all tensor-parallel ranks have the same data."""

    @property
    def num_pages(self) -> int:
        return len(self.tensors[0])

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device


class CapturedPools(NamedTuple):
    page_size: int
    shards: list[DeviceShard]
    num_parts: list[int]
    """For each shard, how many different parts of its layers the host's ranks have. 1 if they are replicated."""
    num_layers: int


class _DevicePoolPart(NamedTuple):
    """Which part of the model a shard holds. Keys depend on the fields' order. `kvlift stats` shows their names."""

    lane: int
    """The group's id. It keeps this name because `kvlift stats` shows it as a JSON key."""
    layers: list[int]
    rank: int
    ranks: int


def find_layer_buffers(params: Any, has_state: bool) -> list[LayerBuffer]:
    """List the buffers in SGLang's `CacheInitParams`: the target model's by layer, and then those of its drafts.

    A draft's buffers get the id of the target's last layer, and so arrive with it.
    """
    targets = _target_buffers(params, has_state)
    drafts = _draft_buffers(params, targets)
    for draft in drafts:
        _check_draft(draft, targets)
    buffers = sorted(targets, key=lambda buffer: buffer.layer_id)
    last_layer_id = buffers[-1].layer_id
    return buffers + [draft._replace(layer_id=last_layer_id) for draft in drafts]


def capture_pools(
    buffers: Sequence[LayerBuffer],
    page_size: int,
    window_tokens: int | None,
    chunk_tokens: int,
    model_name: str,
    rank: int,
    num_ranks: int,
    former_model_name: str | None = None,
    ranks_on_host: range | None = None,
    head_replicas: int = 1,
) -> CapturedPools:
    """Make one shard of each group's replicated buffers, and one of its others.

    `rank` is the tensor-parallel one. By default, all ranks are on this host, and no two have the same KV head.
    """
    ranks_on_host = ranks_on_host or range(num_ranks)
    if all(buffer.group_id == FULL for buffer in buffers):
        chunk_tokens = round_up(chunk_tokens, page_size)
    else:
        # SGLang keeps windows and states only where a prompt or an answer ends, which may be at any page.
        chunk_tokens = page_size
    lookback_tokens = {FULL: None, WINDOW: window_tokens, STATE: 1}

    buffers_by_shard: dict[tuple[int, bool], list[LayerBuffer]] = defaultdict(list)
    for buffer in buffers:
        buffers_by_shard[buffer.group_id, buffer.is_replicated].append(buffer)

    shards = []
    num_parts_by_shard = []
    for (group_id, is_replicated), shard_buffers in sorted(buffers_by_shard.items()):
        spec = KVGroupSpec(chunk_tokens, page_size, lookback_tokens[group_id], is_state=group_id == STATE)
        group = _as_group(shard_buffers, spec)
        layer_ids = [buffer.layer_id for buffer in shard_buffers]
        if is_replicated:
            role = replica_role(rank, num_ranks, ranks_on_host)
            part = _DevicePoolPart(group_id, layer_ids, rank=0, ranks=1)
        else:
            role = replica_role(rank, 1 if group_id == STATE else head_replicas, ranks_on_host)
            part = _DevicePoolPart(group_id, layer_ids, role.first_replica, num_ranks)
        shards.append(engine_shard(group_id, spec, group, model_name, part, role.saves, former_model_name))
        num_parts_by_shard.append(role.num_parts_on_host)
    num_layers = max(buffer.layer_id for buffer in buffers) + 1
    return CapturedPools(page_size, shards, num_parts_by_shard, num_layers)


def _as_group(buffers: Sequence[LayerBuffer], spec: KVGroupSpec) -> Group:
    # A draft's pool may have more pages than the target's.
    num_pages = min(buffer.num_pages for buffer in buffers)
    layers = []
    for buffer in buffers:
        layers.append([tensor[:num_pages] for tensor in buffer.tensors])
    return Group(
        layers,
        [buffer.axes for buffer in buffers],
        state=spec.is_state,
        block_size=spec.block_size,
        layer_ids=[buffer.layer_id for buffer in buffers],
    )


def _target_buffers(params: Any, has_state: bool) -> list[LayerBuffer]:
    kv_pool = params.token_to_kv_pool_allocator.get_kvcache()
    buffers = [*_attention_buffers(kv_pool, params.page_size)]
    if has_state:
        request_pool = params.req_to_token_pool
        if request_pool.mamba_ckpt_pool is not None:
            raise _unservable("int8 Mamba checkpoints")
        buffers += _state_buffers(request_pool.mamba_pool)
    return buffers


def _draft_buffers(params: Any, targets: Sequence[LayerBuffer]) -> list[LayerBuffer]:
    buffers: list[LayerBuffer] = []
    for pool in params.mtp_draft_mamba_pools:
        buffers += _state_buffers(pool)
    for pool in (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        if pool.page_size != params.page_size:
            first_buffer = next(_attention_buffers(pool, pool.page_size))
            raise _mismatched_draft(first_buffer, targets[0])
        buffers += _attention_buffers(pool, params.page_size)
    return buffers


def _check_draft(draft: LayerBuffer, targets: Sequence[LayerBuffer]) -> None:
    """A draft is addressed by the target's page ids, so it must have each page that the target has in its group."""
    in_same_group = [target for target in targets if target.group_id == draft.group_id]
    if not in_same_group:
        raise _mismatched_draft(draft, targets[0])
    smallest = min(in_same_group, key=lambda target: target.num_pages)
    if draft.num_pages < smallest.num_pages or draft.device != smallest.device:
        raise _mismatched_draft(draft, smallest)


def _attention_buffers(
    pool: Any, page_size: int, group_id: int = FULL, layer_ids: Sequence[int] | None = None
) -> Iterator[LayerBuffer]:
    """`layer_ids` are given for a pool within another: they are the model's numbers for its layers."""
    pool_class = type(pool).__name__
    if pool_class == "SWAKVPool":
        is_window_by_layer = {layer_id: is_window for layer_id, (_, is_window) in pool.layers_mapping.items()}
        full_layer_ids = [layer_id for layer_id, is_window in is_window_by_layer.items() if not is_window]
        window_layer_ids = [layer_id for layer_id, is_window in is_window_by_layer.items() if is_window]
        yield from _attention_buffers(pool.full_kv_pool, page_size, FULL, full_layer_ids)
        yield from _attention_buffers(pool.swa_kv_pool, page_size, WINDOW, window_layer_ids)
        return
    if pool_class == "HybridLinearKVPool":
        yield from _attention_buffers(pool.full_kv_pool, page_size, FULL, [*pool.full_attention_layer_id_mapping])
        return
    if pool_class not in _ATTENTION_POOLS:
        raise _unservable(f"the pool {pool_class}")
    if pool.page_size != page_size:
        raise _unservable(f"a pool with pages of {pool.page_size} tokens in a cache with pages of {page_size}")
    if layer_ids is None:
        layer_ids = range(pool.layer_num)
    for index, layer_id in enumerate(layer_ids):
        if pool_class == "MHATokenToKVPool":
            yield _mha_buffer(pool, index, group_id, layer_id)
        else:
            yield from _mla_buffer(pool, index, group_id, layer_id)
        if pool_class == "DSATokenToKVPool":
            yield from _indexer_buffer(pool, index, group_id, layer_id)


def _mha_buffer(pool: Any, index: int, group_id: int, layer_id: int) -> LayerBuffer:
    if pool.is_quantized_kv_cache:
        raise _unservable("KV with scales of its own")
    keys = _with_dtype(pool, pool.k_buffer[index])
    values = _with_dtype(pool, pool.v_buffer[index])
    if pool.kv_cache_layout == "hnd":
        return LayerBuffer(group_id, layer_id, (keys, values), "block head token dim")
    if pool.kv_cache_layout != "nhd":
        raise _unservable(f"the layout {pool.kv_cache_layout}")
    return LayerBuffer(group_id, layer_id, (_by_page(keys, pool.page_size), _by_page(values, pool.page_size)))


def _mla_buffer(pool: Any, index: int, group_id: int, layer_id: int) -> Iterator[LayerBuffer]:
    """Yields nothing for a layer that reads another's KV."""
    rows = pool.kv_buffer[index]
    # In fp8, a sparse model's rows hold their scales and a bf16 part too, so they stay bytes.
    if not pool.dsa_kv_cache_store_fp8:
        rows = _with_dtype(pool, rows)
    if len(rows):
        yield LayerBuffer(group_id, layer_id, (_by_page(rows, pool.page_size),), is_replicated=True)


def _indexer_buffer(pool: Any, index: int, group_id: int, layer_id: int) -> Iterator[LayerBuffer]:
    """The keys by which sparse attention selects tokens. Yields nothing for a layer that reuses another's selection."""
    if pool.index_kpool != 1:
        raise _unservable("pooled index keys")
    index_keys = pool.index_k_with_scale_buffer[index]
    if len(index_keys):
        yield LayerBuffer(group_id, layer_id, (index_keys,), "block opaque:indexer", is_replicated=True)


def _state_buffers(pool: Any) -> Iterator[LayerBuffer]:
    (info,) = pool.get_device_pool_infos()
    pool_class = type(pool).__name__
    if pool_class != "MambaPool" or info.buffer_info.extra_checkpoint_buffers:
        raise _unservable(f"the side states of this model's {pool_class}")
    for index, layer_id in enumerate(info.layer_ids):
        for state in (info.buffer_info.temporal, *info.buffer_info.conv):
            if state.numel():
                yield LayerBuffer(STATE, layer_id, (state[index],), "block opaque:state")


def _with_dtype(pool: Any, rows: torch.Tensor) -> torch.Tensor:
    """SGLang holds fp8 as bytes. With its real dtype, it can be packed."""
    return rows.view(pool.dtype)


def _by_page(rows: torch.Tensor, page_size: int) -> torch.Tensor:
    """Split the axis of tokens into pages and the tokens of a page."""
    num_pages = len(rows) // page_size
    return rows[: num_pages * page_size].view(num_pages, page_size, *rows.shape[1:])


def _unservable(what: str) -> LayoutError:
    return LayoutError(f"kvlift can't serve {what}: run without kvlift")


def _mismatched_draft(draft: LayerBuffer, target: LayerBuffer) -> LayoutError:
    return LayoutError(
        f"the draft's pages, {_describe(draft)}, don't follow the target's, {_describe(target)}: "
        "run without one or the other"
    )


def _describe(buffer: LayerBuffer) -> str:
    return f"{tuple(buffer.tensors[0].shape)} on {buffer.device}"
