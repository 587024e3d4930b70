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
_REPLICATED = ("MLATokenToKVPoolHost", "DSAIndexerPoolHost")


class _Shard(NamedTuple):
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
    return type(pool).__name__ in _REPLICATED


def shard_of(name: str, pool: Any, model: str, shard: list[int], former_model: str | None) -> DeviceShard:
    """A chunk is one page, since SGLang doesn't tell a storage backend where in a prefix its pages are."""
    kind, size, state = type(pool).__name__, pool.page_size, name == "mamba"
    pages = pool.size // size
    try:
        (starts, lengths), (seconds, _), (lasts, _) = (
            pool.get_page_buffer_meta(torch.arange(page * size, (page + 1) * size)) for page in (0, 1, pages - 1)
        )
    except (AttributeError, NotImplementedError, TypeError, ValueError) as problem:
        raise LayoutError(f"kvlift can't address the pages of {kind} ({problem}): try another layout") from None
    layers: list[torch.Tensor] = []
    for start, second, last, length in zip(starts, seconds, lasts, lengths, strict=True):
        if last - start != (pages - 1) * (second - start):
            raise LayoutError(f"kvlift can't serve {kind}, whose pages are unevenly spaced: run without kvlift")
        memory = torch.frombuffer((ctypes.c_uint8 * (last + length - start)).from_address(start), dtype=torch.uint8)
        layers += torch.split(memory.as_strided((pages, length), (second - start, 1)), MAX_SEGMENT // 2, dim=1)
    group = Group(layers, f"block opaque:{pool.layout}", state=state, block_size=size)
    lane, part = KVGroupSpec(size, size), _Shard(name, kind, str(pool.dtype), *shard)
    return engine_shard(0, lane, group, model, part, saves=True, former_model=former_model)
