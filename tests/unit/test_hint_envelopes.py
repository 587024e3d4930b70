"""Reading vLLM's envelope of hints from JSON that anybody may have written."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.core.hints import MAX_ACTIONS, parse_hints, retention_name
from tests.support.direct_store import context_of

CONTEXT = context_of("salt", "chat")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "1", "request", "\ud800", 10**400]),
    lambda values: (
        st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(["ttl_s", "lease_id", "scope"]), values)
    ),
    max_leaves=4,
)


def action(kind, name="a", version="1", **payload):
    return {"action_id": name, "action_type": f"cpu.{kind}", "action_version": version, "payload": payload}


def parse(*actions, context=CONTEXT, version="0.1"):
    return parse_hints({"protocol_version": version, "message_id": "m", "actions": [*actions]}, context)


@settings(max_examples=100)
@given(st.sampled_from(["retain", "release", "invalidate", "prefetch"]), st.sampled_from([*action("")]), JSON, JSON)
def test_any_json_is_counted_and_never_raises(kind, field, value, payload):
    for hints in (parse_hints(value, CONTEXT), parse(value), parse(action(kind) | {"payload": payload, field: value})):
        assert hints.outcomes.total() <= 1
        assert all(0 < seconds <= 3600 for seconds in hints.retain_seconds.values())
    assert parse(action(kind) | {"payload": payload}).outcomes.total() == 1


@pytest.mark.parametrize(
    "hints",
    [
        parse(action("retain", ttl_s=True)),
        parse(action("retain", ttl_s=float("inf"))),
        parse(action("retain", lease_id="x" * 257)),
        parse(action("retain", version="2")),
        parse(action("retain"), version="0.2"),
        parse(action("retain"), context=context_of("salt")),
        parse(action("invalidate")),
        parse(action("invalidate", scope="request", lease_id="chat")),
        parse(*[action("release", str(number)) for number in range(MAX_ACTIONS + 1)]),
    ],
)
def test_a_bad_hint_asks_for_nothing(hints):
    assert [outcome for _, outcome in hints.outcomes] == ["ignored"]
    assert (hints.on_arrival, hints.retain_seconds, hints.forbids_saves) == ([], {}, False)


def test_actions_follow_each_other_as_in_vllm():
    name = CONTEXT.session
    assert parse(action("retain", ttl_s=9), action("retain", "b", ttl_s=1)).retain_seconds == {name: 9}
    assert parse(action("retain"), action("release")).retain_seconds == {name: 300}
    ended = parse(action("retain"), action("release", "b"))
    assert (ended.retain_seconds, ended.final_releases) == ({}, [name])
    assert parse(action("release"), action("release", "b")).on_arrival == [("release", name)]
    renewed = parse(action("release"), action("retain", "b"))
    assert (renewed.on_arrival, renewed.final_releases) == ([("release", name)], [])


def test_no_other_session_or_tenant_can_name_a_lease():
    contexts = [context_of(salt, session) for salt in ("salt", None) for session in ("chat", "other", None)]
    assert len({retention_name(context, "chat") for context in contexts}) == 6
