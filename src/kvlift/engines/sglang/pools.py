"""SGLang's device pools, captured once as the shards that a rank loads and saves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kvlift.core.groups import KVGroupSpec
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.transfer.chunk import round_up
from kvlift.worker.shards import DeviceShard, engine_shard

FULL, WINDOW, STATE = range(3)
GROUP_IDS = {"kv": FULL, "swa": WINDOW, "mamba": STATE}
"""By SGLang's name for the pool."""
ROWS = "block token head dim"


class Buffer(NamedTuple):
    """One layer's tensors in one pool, with pages along their first axis."""

    lane: int
    layer: int
    """The forward pass waits for it under this number."""
    tensors: tuple[torch.Tensor, ...]
    axes: str = ROWS
    replicated: bool = False
    """Whether all tensor-parallel ranks have the same data."""


class _Shard(NamedTuple):
    lane: int
    layers: list[int]
    rank: int
    ranks: int


class CapturedPools(NamedTuple):
    page_size: int
    shards: list[DeviceShard]
    num_copies: list[int]
    """Of each share, how many different ones the ranks have."""
    num_layers: int


def buffers_of(params: Any, has_state: bool) -> list[Buffer]:
    """From SGLang's `CacheInitParams`. A draft's layers come last, and arrive with the target's last."""
    target = [*_attention(params.token_to_kv_pool_allocator.get_kvcache(), params.page_size)]
    if has_state:
        requests = params.req_to_token_pool
        if requests.mamba_ckpt_pool is not None:
            raise _unknown("int8 Mamba checkpoints")
        target += _states(requests.mamba_pool)
    drafts = [own for pool in params.mtp_draft_mamba_pools for own in _states(pool)]
    for pool in (*params.mtp_draft_device_pools, *params.sidecar_draft_device_pools):
        if pool.page_size != params.page_size:
            raise _bad_draft(next(_attention(pool, pool.page_size)), target[0])
        drafts += _attention(pool, params.page_size)
    for draft in drafts:
        peer = min((own for own in target if own.lane == draft.lane), key=_pages, default=None)
        if peer is None or _pages(draft) < _pages(peer) or draft.tensors[0].device != peer.tensors[0].device:
            raise _bad_draft(draft, peer or target[0])
    last = max(own.layer for own in target)
    return sorted(target, key=lambda own: own.layer) + [draft._replace(layer=last) for draft in drafts]


def capture(
    buffers: Sequence[Buffer],
    page_size: int,
    window: int | None,
    chunk_tokens: int,
    model: str,
    rank: int,
    ranks: int,
    former_model: str | None = None,
) -> CapturedPools:
    alike: dict[tuple[int, bool], list[Buffer]] = defaultdict(list)
    for buffer in buffers:
        alike[buffer.lane, buffer.replicated].append(buffer)
    # SGLang keeps windows and states only where a prompt or an answer ends, which may be at any page.
    chunk_tokens = page_size if any(lane != FULL for lane, _ in alike) else round_up(chunk_tokens, page_size)
    shards, copies = [], []
    for (number, replicated), own in sorted(alike.items()):
        lane = KVGroupSpec(chunk_tokens, page_size, (None, window, 1)[number], is_state=number == STATE)
        pages, layers = min(map(_pages, own)), [buffer.layer for buffer in own]
        tensors = [[tensor[:pages] for tensor in buffer.tensors] for buffer in own]
        group = Group(
            tensors, [buffer.axes for buffer in own], state=lane.is_state, block_size=page_size, layer_ids=layers
        )
        copies.append(1 if replicated else ranks)
        shard = _Shard(number, layers, rank % copies[-1], copies[-1])
        shards.append(
            engine_shard(number, lane, group, model, shard, saves=rank < copies[-1], former_model=former_model)
        )
    return CapturedPools(page_size, shards, copies, max(buffer.layer for buffer in buffers) + 1)


def _attention(pool: Any, page_size: int, lane: int = FULL, layers: Sequence[int] | None = None) -> Iterator[Buffer]:
    # By the exact class: subclasses add scales, or spread a page over ranks.
    kind = type(pool).__name__
    if kind == "SWAKVPool":
        for own, windowed in ((pool.full_kv_pool, False), (pool.swa_kv_pool, True)):
            numbers = [layer for layer, (_, is_swa) in pool.layers_mapping.items() if is_swa == windowed]
            yield from _attention(own, page_size, WINDOW if windowed else FULL, numbers)
        return
    if kind == "HybridLinearKVPool":
        yield from _attention(pool.full_kv_pool, page_size, FULL, [*pool.full_attention_layer_id_mapping])
        return
    if kind not in ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool"):
        raise _unknown(f"the pool {kind}")
    if pool.page_size != page_size:
        raise _unknown(f"a pool with pages of {pool.page_size} tokens in a cache with pages of {page_size}")
    for index, layer in enumerate(range(pool.layer_num) if layers is None else layers):
        if kind == "MHATokenToKVPool":
            yield _heads(pool, index, lane, layer)
            continue
        # In fp8, a sparse model's rows hold their scales and a bf16 part too.
        rows = pool.kv_buffer[index] if pool.dsa_kv_cache_store_fp8 else _typed(pool, pool.kv_buffer[index])
        # A layer that reads another's KV has no rows.
        if len(rows):
            yield Buffer(lane, layer, (_paged(rows, page_size),), replicated=True)
        if kind == "DSATokenToKVPool":
            if pool.index_kpool != 1:
                raise _unknown("pooled index keys")
            # A layer that reuses another's selection has no pages.
            if len(keys := pool.index_k_with_scale_buffer[index]):
                yield Buffer(lane, layer, (keys,), "block opaque:indexer", replicated=True)


def _heads(pool: Any, index: int, lane: int, layer: int) -> Buffer:
    if pool.is_quantized_kv_cache:
        raise _unknown("KV with scales of its own")
    halves = _typed(pool, pool.k_buffer[index]), _typed(pool, pool.v_buffer[index])
    if pool.kv_cache_layout == "hnd":
        return Buffer(lane, layer, halves, "block head token dim")
    if pool.kv_cache_layout != "nhd":
        raise _unknown(f"the layout {pool.kv_cache_layout}")
    return Buffer(lane, layer, tuple(_paged(half, pool.page_size) for half in halves))


def _states(pool: Any) -> Iterator[Buffer]:
    (info,) = pool.get_device_pool_infos()
    if type(pool).__name__ != "MambaPool" or info.buffer_info.extra_checkpoint_buffers:
        raise _unknown(f"the side states of this model's {type(pool).__name__}")
    for index, layer in enumerate(info.layer_ids):
        for state in (info.buffer_info.temporal, *info.buffer_info.conv):
            if state.numel():
                yield Buffer(STATE, layer, (state[index],), "block opaque:state")


def _typed(pool: Any, rows: torch.Tensor) -> torch.Tensor:
    """SGLang holds fp8 as bytes. Knowing better lets it be packed."""
    return rows.view(pool.dtype)


def _paged(rows: torch.Tensor, page_size: int) -> torch.Tensor:
    pages = len(rows) // page_size
    return rows[: pages * page_size].view(pages, page_size, *rows.shape[1:])


def _pages(buffer: Buffer) -> int:
    return len(buffer.tensors[0])


def _unknown(what: str) -> LayoutError:
    return LayoutError(f"kvlift can't serve {what}: run without kvlift")


def _bad_draft(draft: Buffer, target: Buffer) -> LayoutError:
    ours, theirs = (f"{tuple(own.tensors[0].shape)} on {own.tensors[0].device}" for own in (draft, target))
    return LayoutError(f"the draft's pages, {ours}, don't follow the target's, {theirs}: run without one or the other")
