"""The rule for a hit, which all engines share: it is the longest prefix that every shard can restore."""

from collections.abc import Sequence
from typing import NamedTuple

from kvlift.core.groups import KVGroupSpec, ceil_div
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tiers import ABSENT, IN_HOST, TIER_FLAGS

Flags = bytes | bytearray


class MatchResult(NamedTuple):
    prefix: PrefixKeys
    tier_flags: Flags
    num_chunks: int
    """The length of the hit."""

    @property
    def num_tokens(self) -> int:
        return self.num_chunks * self.prefix.chunk_tokens

    @property
    def miss_reason(self) -> str:
        """Why the hit is no longer, as a label of the metric `missed_tokens`."""
        if not self.tier_flags:
            return "store_down"
        num_shards = len(self.prefix.shards)
        next_chunk = self.tier_flags[self.num_chunks * num_shards : (self.num_chunks + 1) * num_shards]
        return "incomplete" if any(next_chunk) else "absent"

    def tokens_by_tier(self, start_token: int = 0, end_token: int | None = None) -> dict[str, int]:
        """How many of the hit's tokens each tier serves. Tiers that serve none are left out.

        A chunk counts for the slowest tier that any of its shards comes from. `start_token` leaves out what the
        engine has already, and `end_token` cuts the hit short. Both may lie within a chunk.
        """
        if end_token is None:
            end_token = self.num_tokens
        if end_token <= start_token:
            return {}
        if not self.tier_flags.translate(None, delete=bytes([ABSENT, IN_HOST])):
            return {"host": end_token - start_token}
        chunk_tokens = self.prefix.chunk_tokens
        chunk_flags = self._slowest_tier_flags(start_token // chunk_tokens, ceil_div(end_token, chunk_tokens))
        tokens_by_flag = {flag: chunk_flags.count(flag) * chunk_tokens for flag in TIER_FLAGS.values()}
        tokens_by_flag[chunk_flags[0]] -= start_token % chunk_tokens
        tokens_by_flag[chunk_flags[-1]] -= -end_token % chunk_tokens
        return {tier: tokens_by_flag[flag] for tier, flag in TIER_FLAGS.items() if tokens_by_flag[flag]}

    def _slowest_tier_flags(self, start_chunk: int, hit_chunks: int) -> bytearray:
        """One flag for each chunk of a hit, from `start_chunk` on."""
        num_shards = len(self.prefix.shards)
        positions = self.prefix.needed_positions(hit_chunks, start_chunk)
        chunk_flags = bytearray([IN_HOST]) * hit_chunks
        for position in positions:
            chunk = position // num_shards
            chunk_flags[chunk] = max(chunk_flags[chunk], self.tier_flags[position])
        # A model without full attention reads nothing of the earlier chunks. Its first window stands in for them.
        first_read = positions[0] // num_shards
        chunk_flags[:first_read] = [chunk_flags[first_read]] * first_read
        return chunk_flags[start_chunk:]


def match_prefix(
    prefix: PrefixKeys, tier_flags: Flags, start_chunk: int = 0, has_block: Sequence[bytes | None] | None = None
) -> MatchResult:
    """Find the longest hit, given a lookup's flag for each key. Empty flags mean that the store gave no answer.

    The engine already has the chunks before `start_chunk`. For each shard, `has_block` may flag the blocks that
    there are to load into: a hit can't end where its window lacks one.
    """
    num_chunks = len(tier_flags) // len(prefix.shards)
    stored_chunks = _split_by_shard(prefix, tier_flags, min(start_chunk, num_chunks))
    return MatchResult(prefix, tier_flags, _longest_hit(prefix, stored_chunks, has_block, num_chunks))


def valid_hit_lengths(prefix: PrefixKeys, tier_flags: Flags) -> list[int]:
    """Every length in chunks at which a hit can end, ascending. With windows, a shorter hit is not always valid."""
    stored_chunks = _split_by_shard(prefix, tier_flags, 0)
    descending: list[int] = []
    longest = _longest_hit(prefix, stored_chunks, None, len(stored_chunks[0]))
    while longest:
        # Shorter hits are valid too, until one's window reaches back to a missing chunk.
        shortest = 1
        for shard, stored in zip(prefix.shards, stored_chunks, strict=True):
            gap = stored.rfind(ABSENT, 0, longest)
            if gap >= 0:
                shortest = max(shortest, gap + 1 + len(shard.spec.needed_chunks(longest)))
        descending += range(longest, shortest - 1, -1)
        longest = _longest_hit(prefix, stored_chunks, None, shortest - 1)
    return descending[::-1]


def _split_by_shard(prefix: PrefixKeys, tier_flags: Flags, start_chunk: int) -> list[bytes]:
    """For each shard, a flag for each chunk. Those before `start_chunk` count as stored."""
    num_shards = len(prefix.shards)
    in_engine = bytes([IN_HOST]) * start_chunk
    return [in_engine + tier_flags[start_chunk * num_shards + index :: num_shards] for index in range(num_shards)]


def _longest_hit(
    prefix: PrefixKeys, stored_chunks: Sequence[bytes], has_block: Sequence[bytes | None] | None, max_chunks: int
) -> int:
    hit_chunks = max_chunks
    # One shard's gap shortens the hit, which moves the windows of the others. So go round until all agree.
    while True:
        before = hit_chunks
        for index, shard in enumerate(prefix.shards):
            blocks = has_block[index] if has_block else None
            hit_chunks = _cut_at_gap(shard.spec, stored_chunks[index], blocks, hit_chunks)
        if hit_chunks == before or not prefix.has_windows:
            return hit_chunks


def _cut_at_gap(spec: KVGroupSpec, stored: bytes, blocks: bytes | None, hit_chunks: int) -> int:
    """Return `hit_chunks` if the shard can restore such a hit. Otherwise, the next shorter length that it might."""
    if spec.lookback_tokens is None:
        gap = stored.find(ABSENT, 0, hit_chunks)
        return hit_chunks if gap < 0 else gap
    first_token = spec.first_needed_token(hit_chunks)
    gap = stored.rfind(ABSENT, first_token // spec.chunk_tokens, hit_chunks)
    if gap >= 0:
        return gap
    if blocks is not None:
        missing_block = blocks.rfind(0, first_token // spec.block_size, hit_chunks * spec.blocks_per_chunk)
        if missing_block >= 0:
            return missing_block // spec.blocks_per_chunk
    return hit_chunks
