"""A hybrid model's trace through a store's own index and the rule for a hit, with vLLM's calls but without any KV."""

from typing import NamedTuple

from kvlift import protocol
from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.match import match_prefix
from kvlift.core.places import PAGE
from kvlift.core.prefix import PrefixKeys
from tests.support.direct_store import DirectStore


class HybridLayout(NamedTuple):
    """Beside a group of full attention, whose chunks take one page."""

    lookback_chunks: int
    pages: int
    is_state: bool = False
    """A state is saved where the prompt ends and where the answer does. The last block stands for the answer."""


LAYOUTS = {
    "window": HybridLayout(lookback_chunks=2, pages=5),
    "state": HybridLayout(lookback_chunks=1, pages=3, is_state=True),
}


def hybrid_hit_ratio(prompts, layout, num_pages, eviction, num_ranks=1):
    store = DirectStore(num_ranks * num_pages, eviction=eviction)
    specs = [KVGroupSpec(1, 1), KVGroupSpec(1, 1, layout.lookback_chunks, layout.is_state)]
    shards = [
        GroupShard(group_id=group_id, spec=spec, space=bytes([group_id, rank] * 8))
        for group_id, spec in enumerate(specs)
        for rank in range(num_ranks)
    ]
    hit_blocks = 0
    for prompt in prompts:
        prefix = PrefixKeys(shards, [block.to_bytes(16) for block in prompt])
        hit_blocks += _serve(store, prefix, len(prompt), layout)
    return hit_blocks / sum(map(len, prompts))


def _serve(store, prefix, num_chunks, layout):
    """Look a request up, load its hit, and save what it computes. Return the hit's length."""
    keys = prefix.keys(num_chunks)
    hit_chunks = match_prefix(prefix, store.send(protocol.LookupRequest(keys))).num_chunks
    load = store.send(protocol.LeaseRequest(prefix.needed_keys(hit_chunks))).lease
    store.send(protocol.ReleaseRequest(load, loaded=True))

    missing = []
    sizes = []
    for index, shard in enumerate(prefix.shards):
        first_chunk = max(hit_chunks, num_chunks - 2) if shard.spec.is_state else hit_chunks
        computed = prefix.keys(num_chunks, first_chunk)[index :: len(prefix.shards)]
        own_missing = [key for key in computed if key not in store.index.keys]
        missing += own_missing
        sizes += [PAGE * (layout.pages if shard.group_id else 1)] * len(own_missing)
    save = store.send(protocol.LeaseRequest(missing)).lease
    store.send(protocol.ReserveRequest(save, missing, sizes, PAGE))
    store.send(protocol.CommitRequest(save))
    store.send(protocol.TouchRequest(prefix.needed_keys(num_chunks), finished=True))
    return hit_chunks
