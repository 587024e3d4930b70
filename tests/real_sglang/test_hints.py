"""Hints through SGLang's HTTP API, with two ranks, each of which saves and retains its own part of a prefix."""

import json

from tests.real_sglang.client import connect, report
from tests.real_sglang.server import Server
from tests.real_sglang.test_engines import assert_exact_hit, write_model
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

SYSTEM = tokens(128)
CHAT = SYSTEM + tokens(72, seed=1)
SHORT = tokens(5, seed=2)
"""A request with this prompt only carries a hint."""


def hints(*actions):
    """An envelope of (type, payload) pairs."""
    entries = [
        {"action_id": str(number), "action_type": f"cpu.{action}", "action_version": "1", "payload": payload}
        for number, (action, payload) in enumerate(actions)
    ]
    return {"protocol_version": "0.1", "message_id": "m", "actions": entries}


def flood(server, seed):
    """Save more than host memory holds, and wait until the disk has it."""
    for number in range(3):
        server.answer(tokens(900, seed=seed + number))
        server.flush()
        with connect() as store:
            store.flush()


def settled(server):
    """The store's gauges, once the server has sent all saves and hints."""
    server.flush()
    return report()


def assert_a_session_is_retained_released_and_prefetched(server):
    session = {"cache_salt": "agent", "session_id": "chat"}
    assert_exact_hit(server, CHAT, 192, cache_salt="zeroed")
    reference = server.reference(CHAT, 192, **session, kv_hints=hints(("retain", {"ttl_s": 600})))
    flood(server, seed=10)
    assert server.replay(CHAT, "host", 192, **session) == reference

    # Another tenant's session of the same name is another session.
    server.answer(SHORT, session_id="chat", kv_hints=hints(("release", {})))
    assert settled(server)["retained_bytes"]
    server.answer(SHORT, **session, kv_hints=hints(("release", {})))
    assert not settled(server)["retained_bytes"]
    flood(server, seed=20)
    assert server.replay(CHAT, "disk", 192, **session) == reference

    flood(server, seed=30)
    read_bytes = report()["disk_read_bytes"]
    server.answer(SHORT, **session, kv_hints=hints(("prefetch", {})))
    eventually(lambda: report()["disk_read_bytes"] > read_bytes and not report()["open_prefetches"])
    read_bytes = report()["disk_read_bytes"]
    assert server.replay(CHAT, "host", 192, **session) == reference
    assert report()["disk_read_bytes"] == read_bytes


def assert_an_invalidation_takes_only_what_its_session_alone_has_used(server):
    server.answer(CHAT, cache_salt="team", session_id="first")
    # SGLang's own cache has all of this, so nothing is loaded or saved for it.
    assert server.answer([*SYSTEM, 1], cache_salt="team", session_id="second").cached == 128
    server.flush()
    invalidate = hints(("invalidate", {"lease_id": "first"}))
    server.answer(SHORT, cache_salt="team", session_id="first", kv_hints=invalidate)
    server.replay(CHAT, "host", 128, cache_salt="team", session_id="first")

    # The request that carries one saves its own KV, on all ranks, unless it asks not to.
    prompt = tokens(200, seed=3)
    server.miss(prompt, session_id="first", kv_hints=hints(("invalidate", {"scope": "request"})))
    server.miss(prompt, session_id="first", kv_hints=invalidate)
    server.replay(prompt, "host", 192)


def assert_the_openai_api_takes_hints_as_text_and_ignores_bad_ones(server):
    def complete(kv_hints):
        request = {"model": "any", "prompt": CHAT, "max_tokens": 1, "session_id": "openai", "cache_salt": "openai"}
        server.post("v1/completions", **request, custom_params={"kv_hints": kv_hints})

    before = server.metrics()
    retain = json.dumps(hints(("retain", {})))
    bad_envelopes = ["{", "[" * 5000, 7, {"actions": "none"}, retain + " " * 20000]
    for bad in (*bad_envelopes, json.dumps(hints(("retain", {"ttl_s": -1})))):
        complete(bad)
    assert not settled(server)["retained_bytes"]
    complete(retain)
    assert settled(server)["retained_bytes"]
    complete(json.dumps(hints(("release", {}))))
    assert not settled(server)["retained_bytes"]
    counted = {name: count for name, count in (server.metrics() - before).items() if name.startswith("hints")}
    assert counted == {
        "hints[unknown][ignored]": len(bad_envelopes),
        "hints[retain][ignored]": 1,
        "hints[retain][accepted]": 1,
        "hints[release][accepted]": 1,
    }


def test_hints(tmp_path, smollm2):
    """One server for all, since two ranks take long to start."""
    settings = {"host_size": "4MB", "eviction": "lru", "disk_path": tmp_path / "disk", "disk_size": "256MB"}
    # The OpenAI API needs a tokenizer, and any will do.
    flags = ["--tokenizer-path", smollm2, "--page-size", 16, "--tp", 2]
    with Server(write_model(tmp_path / "model"), *flags, **settings) as server:
        assert_a_session_is_retained_released_and_prefetched(server)
        assert_an_invalidation_takes_only_what_its_session_alone_has_used(server)
        assert_the_openai_api_takes_hints_as_text_and_ignores_bad_ones(server)
