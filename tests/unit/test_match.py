"""The rule for a hit, against a definition that goes token by token."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.match import match_prefix, valid_hit_lengths
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tiers import TIER_FLAGS

CHUNK_TOKENS = 32
NUM_CHUNKS = 7
TIERS = {flag: tier for tier, flag in TIER_FLAGS.items()}


@st.composite
def flags_with_gaps(draw, count, values=(1,)):
    gaps = draw(st.sets(st.integers(0, count - 1), max_size=3))
    flags = draw(st.lists(st.sampled_from(values), min_size=count, max_size=count)) if values[1:] else values * count
    return bytes(0 if index in gaps else flag for index, flag in enumerate(flags))


@st.composite
def shard_cases(draw):
    """A spec, a tier flag for each chunk, and for a window a flag for each block that there is to load into."""
    spec = KVGroupSpec(CHUNK_TOKENS, draw(st.sampled_from([1, 16, 32])), draw(st.none() | st.integers(1, 200)))
    held = spec.lookback_tokens and draw(flags_with_gaps(NUM_CHUNKS * spec.blocks_per_chunk))
    return spec, draw(flags_with_gaps(NUM_CHUNKS, (*TIERS,))), held


cases = st.lists(shard_cases(), min_size=1, max_size=3)


def prefix_and_flags(shards):
    group_shards = [GroupShard(group_id=n, spec=spec, space=bytes([n])) for n, (spec, _, _) in enumerate(shards)]
    prefix = PrefixKeys(group_shards, (bytes([chunk]) for chunk in range(NUM_CHUNKS)))
    return prefix, bytes(flags[chunk] for chunk in range(NUM_CHUNKS) for _, flags, _ in shards)


def needed_tokens(spec, hit):
    return range(hit * CHUNK_TOKENS)[-(spec.lookback_tokens or hit * CHUNK_TOKENS) :]


def is_restorable(shards, hit, start_chunk=0, check_held=False):
    return all(
        (token < start_chunk * CHUNK_TOKENS or flags[token // CHUNK_TOKENS])
        and not (check_held and held and not held[token // spec.block_size])
        for spec, flags, held in shards
        for token in needed_tokens(spec, hit)
    )


@settings(max_examples=200)
@given(cases, st.integers(0, NUM_CHUNKS))
def test_the_hit_is_the_longest_length_at_which_every_needed_token_is_there(shards, start_chunk):
    prefix, tier_flags = prefix_and_flags(shards)
    hit = match_prefix(prefix, tier_flags, start_chunk, [held for _, _, held in shards]).num_chunks
    assert hit == max(n for n in range(NUM_CHUNKS + 1) if is_restorable(shards, n, start_chunk, check_held=True))
    needed = {
        (token // CHUNK_TOKENS, number)
        for number, (spec, _, _) in enumerate(shards)
        for token in needed_tokens(spec, hit)
    }
    assert prefix.needed_keys(hit) == [bytes([number, chunk]) for chunk, number in sorted(needed)]


@settings(max_examples=200)
@given(cases)
def test_the_valid_lengths_are_all_that_can_be_restored(shards):
    expected = [hit for hit in range(1, NUM_CHUNKS + 1) if is_restorable(shards, hit)]
    assert valid_hit_lengths(*prefix_and_flags(shards)) == expected


@settings(max_examples=200)
@given(cases, st.data())
def test_each_token_counts_for_the_slowest_tier_that_its_chunk_is_read_from(shards, data):
    match = match_prefix(*prefix_and_flags(shards))
    start = data.draw(st.integers(0, match.num_tokens))
    end = data.draw(st.integers(max(start, match.num_tokens - CHUNK_TOKENS + 1), match.num_tokens))
    slowest = {}
    for spec, flags, _ in shards:
        for token in needed_tokens(spec, match.num_chunks):
            chunk = token // CHUNK_TOKENS
            slowest[chunk] = max(slowest.get(chunk, 0), flags[chunk])
    # A model without full attention reads nothing of its first chunks.
    expected = Counter(TIERS[slowest[max(token // CHUNK_TOKENS, min(slowest))]] for token in range(start, end))
    assert match.tokens_by_tier(start, end) == expected


def test_the_reason_for_a_miss():
    prefix, _ = prefix_and_flags([(KVGroupSpec(CHUNK_TOKENS, 16), bytes(NUM_CHUNKS), None)] * 2)
    reasons = [match_prefix(prefix, bytes(flags)).miss_reason for flags in ([1, 1, 0, 0], [1, 1, 0, 2], [])]
    assert reasons == ["absent", "incomplete", "store_down"]
