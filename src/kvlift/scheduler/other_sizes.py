"""Lengthening a hit with the chunks that engines of other tensor-parallel sizes have saved.

A lookup probes each other size with one key, where the engine's own chunks end. Only a size that has that chunk is
asked about the rest. An engine saves what it has loaded that way under its own keys. So each size has its prefixes from
their first chunk on, and no hit needs more than one other size.
"""

from collections.abc import Mapping, Sequence

from kvlift.client.multi_host import SchedulerClient
from kvlift.core.groups import GroupShard, ceil_div
from kvlift.core.jobs import OtherSizeTail
from kvlift.core.keys import MAX_KEYS
from kvlift.core.match import MatchResult, match_prefix
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tiers import slower_tier
from kvlift.scheduler.request import OtherSizeHit, OtherSizeLookup, RequestLookup, RequestState

ShardsBySize = Mapping[int, Sequence[GroupShard]]
"""By tensor-parallel size: the shards of all ranks, each once, and those of the scheduler's host first."""


def join_ranks(ranks: Sequence[ShardsBySize]) -> ShardsBySize:
    """The sizes that every rank can load, with the shards that any of them needs."""
    joined = {}
    for tp_size in ranks[0]:
        if all(tp_size in rank for rank in ranks):
            shards_by_space = {shard.space: shard for rank in ranks for shard in rank[tp_size]}
            joined[tp_size] = [*shards_by_space.values()]
    return joined


class OtherSizes:
    def __init__(self, shards_by_size: ShardsBySize, client: SchedulerClient) -> None:
        self.probe_spaces = [_probe_space(shards) for shards in shards_by_size.values()]
        self._shards_by_size = shards_by_size
        self._client = client

    def ask(self, request: RequestState, lookup: RequestLookup, own_chunks: int) -> bool:
        """Ask each size whose probe has hit about what follows `own_chunks`. Return whether all have answered."""
        for (tp_size, shards), probe_flag in zip(self._shards_by_size.items(), lookup.probe_flags, strict=True):
            num_chunks = min(lookup.num_chunks, MAX_KEYS // len(shards))
            earlier = lookup.other_sizes.get(tp_size)
            if not probe_flag or num_chunks <= own_chunks or (earlier and earlier.start_chunk <= own_chunks):
                continue
            prefix = PrefixKeys(shards, request.prefix.digests(num_chunks))
            keys = prefix.keys(num_chunks, own_chunks)
            pending = self._client.start_lookup(keys, request.context, prefix.lookback_chunks)
            lookup.other_sizes[tp_size] = OtherSizeLookup(pending, prefix, own_chunks)
        for other in lookup.other_sizes.values():
            if other.tier_flags is None:
                other.tier_flags = self._client.poll_lookup(other.pending)
        return all(other.tier_flags is not None for other in lookup.other_sizes.values())

    @staticmethod
    def extend(own: MatchResult, lookup: RequestLookup, start_chunk: int) -> tuple[MatchResult, OtherSizeHit | None]:
        """The longest hit that begins with the engine's `own`. The engine has all before `start_chunk`."""
        longest = own
        other_size_hit = None
        for tp_size, other in lookup.other_sizes.items():
            match = match_prefix(own.prefix, _joined_flags(own, other), start_chunk)
            if match.num_chunks > longest.num_chunks:
                longest = match
                other_size_hit = OtherSizeHit(tp_size, other.prefix, own.num_chunks)
        return longest, other_size_hit


def take_tail(request: RequestState, end_token: int) -> OtherSizeTail | None:
    """The part of a load up to `end_token` that is another size's. The request will tell the store of that use."""
    hit = request.other_size_hit
    if not hit:
        return None
    stop_chunk = ceil_div(end_token, hit.prefix.chunk_tokens)
    if stop_chunk <= hit.start_chunk:
        return None
    request.other_size_keys = hit.prefix.needed_keys(stop_chunk)
    return OtherSizeTail(hit.tp_size, stop_chunk - hit.start_chunk)


def _probe_space(shards: Sequence[GroupShard]) -> bytes:
    """One of full attention if there is any, since only that is stored for every chunk."""
    full_attention = [shard for shard in shards if shard.spec.lookback_tokens is None]
    return (full_attention or shards)[0].space


def _joined_flags(own: MatchResult, other: OtherSizeLookup) -> bytes:
    """Flags for the engine's own keys. Beyond its `own` hit, each stands for all of the other size's in its group."""
    own_shards = own.prefix.shards
    other_shards = other.prefix.shards
    if not other.tier_flags:
        return b""
    other_flags = other.tier_flags[(own.num_chunks - other.start_chunk) * len(other_shards) :]
    flags_by_group: dict[int, bytes] = {}
    for index, shard in enumerate(other_shards):
        flags = other_flags[index :: len(other_shards)]
        flags_by_group[shard.group_id] = bytes(map(slower_tier, flags, flags_by_group.get(shard.group_id, flags)))
    tail_flags = bytearray(len(other_flags) // len(other_shards) * len(own_shards))
    for index, shard in enumerate(own_shards):
        tail_flags[index :: len(own_shards)] = flags_by_group[shard.group_id]
    joined = bytes(own.tier_flags[: own.num_chunks * len(own_shards)] + tail_flags)
    return joined[: len(own.tier_flags)]
