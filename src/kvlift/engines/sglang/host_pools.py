"""SGLang's host pools, captured once as shards. A page is copied as it lies, so its layout is part of its key."""

import ctypes
from typing import Any, NamedTuple

import torch

from kvlift.core.groups import KVGroupSpec
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.transfer.chunk import MAX_SEGMENT
from kvlift.worker.shards import DeviceShard, engine_shard

# Subclasses can't be trusted to be the same on all ranks, so each is listed.
_REPLICATED_POOLS = ("MLATokenToKVPoolHost", "DSAIndexerPoolHost")
_POOLS_OF_HEADS = ("MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost")


class ParallelRank(NamedTuple):
    """Where a rank stands in tensor, pipeline and context parallelism."""

    tp_rank: int
    tp_size: int
    pp_rank: int
    pp_size: int
    cp_rank: int
    cp_size: int


class _HostPoolPart(NamedTuple):
    """Which part of the model a host pool holds. Keys depend on the fields' order. `kvlift stats` shows their names."""

    pool: str
    pool_class: str
    dtype: str
    rank: int
    ranks: int
    pp_rank: int
    pp_size: int
    cp_rank: int
    cp_size: int


def is_replicated(pool: Any) -> bool:
    """Whether, in a model with MLA, all tensor-parallel ranks have the same data in this pool."""
    return type(pool).__name__ in _REPLICATED_POOLS


def holds_kv_heads(pool: Any) -> bool:
    """Whether ranks with the same KV heads have the same data in this pool."""
    return type(pool).__name__ in _POOLS_OF_HEADS


def capture_host_pool(
    pool_name: str, pool: Any, model_name: str, rank: ParallelRank, former_model_name: str | None, saves: bool = True
) -> DeviceShard:
    """A chunk is one page, since SGLang doesn't tell a storage backend where in a prefix its pages are."""
    page_size = pool.page_size
    group = Group(_page_views(pool), f"block opaque:{pool.layout}", state=pool_name == "mamba", block_size=page_size)
    spec = KVGroupSpec(chunk_tokens=page_size, block_size=page_size)
    part = _HostPoolPart(pool_name, type(pool).__name__, str(pool.dtype), *rank)
    return engine_shard(0, spec, group, model_name, part, saves, former_model_name)


def _page_views(pool: Any) -> list[torch.Tensor]:
    """View the pool's memory as tensors of bytes, each with a row for each page.

    SGLang describes a page as a list of pieces, by address and length. Each piece becomes one tensor, or several if it
    is too long for a segment of a chunk.
    """
    pool_class = type(pool).__name__
    page_size = pool.page_size
    num_pages = pool.size // page_size

    def locate(page: int) -> Any:
        return pool.get_page_buffer_meta(torch.arange(page * page_size, (page + 1) * page_size))

    try:
        in_first_page, lengths = locate(0)
        in_second_page, _ = locate(1)
        in_last_page, _ = locate(num_pages - 1)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as problem:
        raise LayoutError(f"kvlift can't address the pages of {pool_class} ({problem}): try another layout") from None

    views: list[torch.Tensor] = []
    for first, second, last, length in zip(in_first_page, in_second_page, in_last_page, lengths, strict=True):
        stride = second - first
        if last != first + (num_pages - 1) * stride:
            raise LayoutError(f"kvlift can't serve {pool_class}, whose pages are unevenly spaced: run without kvlift")
        memory = (ctypes.c_uint8 * (last + length - first)).from_address(first)
        rows = torch.frombuffer(memory, dtype=torch.uint8).as_strided((num_pages, length), (stride, 1))
        views += torch.split(rows, MAX_SEGMENT // 2, dim=1)
    return views
