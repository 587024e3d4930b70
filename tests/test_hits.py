from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.planner import Rule, longest_hit

CHUNK, CHUNKS = 32, 7


def flags(count):
    return st.sets(st.integers(0, count - 1), max_size=3).map(lambda gaps: bytes(n not in gaps for n in range(count)))


@st.composite
def groups(draw):
    block, reach = draw(st.sampled_from([1, 16, 32])), draw(st.none() | st.integers(1, 200))
    return Rule(CHUNK, block, reach), draw(flags(CHUNKS)), reach and draw(flags(CHUNKS * CHUNK // block))


@settings(max_examples=300)
@given(st.lists(groups(), min_size=1, max_size=3))
def test_the_hit_is_the_longest_length_at_which_every_needed_token_is_there(cases):
    def tokens(rule, hit):
        return range(hit * CHUNK)[-(rule.reach or hit * CHUNK) :]

    def restorable(hit):
        return all(
            stored[token // CHUNK] and (held is None or held[token // rule.block_size])
            for rule, stored, held in cases
            for token in tokens(rule, hit)
        )

    hit = longest_hit(*zip(*cases, strict=True))
    assert hit == max(filter(restorable, range(CHUNKS + 1)))
    for rule, _, _ in cases:
        assert set(rule.needed(hit)) == {token // CHUNK for token in tokens(rule, hit)}
