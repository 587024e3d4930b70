"""Why there are no hits: what namespaces are made of, and the line for each request."""

import json
import logging
import re
from contextlib import closing

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift import protocol
from kvlift.cli import top_screen
from kvlift.client import BlockingClient
from kvlift.core.namespaces import MAX_FIELDS, EngineIdentity, differing_fields
from kvlift.engines.transformers import PrefixCache
from kvlift.store import names
from kvlift.units import MIB
from tests.integration import test_top
from tests.integration.test_top import BLOCKS, TOKENS
from tests.integration.transformers.test_prefix_cache import C, ids, tiny
from tests.support import ROOT, faulty_tier
from tests.support.commands import kvlift, namespaces
from tests.support.kv import Pool, store_process
from tests.support.sglang_linker import Linked, hashes
from tests.support.simulated_engine import Engine, group_spec
from tests.support.waiting import eventually

folder = test_top.folder

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.just("x" * 300),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=150), inner, max_size=3),
    max_leaves=6,
)


def fields(**model):
    return EngineIdentity("engine", "", model).fields()


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "kvlift")

    def take():
        taken = [text.removeprefix("kvlift: ") for text in caplog.messages if "request=" in text]
        caplog.clear()
        return taken

    return take


@settings(max_examples=40)
@given(values)
def test_a_store_accepts_the_fields_of_any_model_and_a_change_shows(value):
    said = protocol.IntroduceRequest("run", "cpu", EngineIdentity("engine", "run", {"a": value}).fields())
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(said), type=protocol.AnyRequest) == said
    assert all(text.isascii() and text.isprintable() for texts in said.fields.values() for text in texts)
    assert differing_fields(said.fields, fields(a=[value, 1]))


def test_a_config_too_large_to_list_still_shows_a_change():
    large = {f"part{n}": dict.fromkeys(map(str, range(100)), 0) for n in range(9)}
    assert len(fields(**large)) <= MAX_FIELDS
    assert differing_fields(fields(**large, last=1), fields(**large, last=2)) == ["others"]


@pytest.mark.parametrize(
    "holder",
    [
        lambda secret: {"hf_token": secret},
        lambda secret: {"kwargs": {"headers": {"X-Own": secret}}},
        lambda secret: {"api_keys": [secret]},
        lambda secret: {"cache_salt": int(secret)},
        lambda secret: {"source": f"https://user:{secret}@host/model"},
        lambda secret: {"overrides": json.dumps({"anything": secret})},
    ],
)
def test_what_may_be_a_secret_is_compared_but_not_shown(holder):
    ours, theirs = fields(**holder("8675309")), fields(**holder("5551212"))
    assert "8675309" not in str(ours)
    assert len(differing_fields(ours, theirs)) == 1


def test_stats_names_the_field_in_which_two_caches_differ(folder):
    pool = Pool()
    with pool.cache("org/a") as first, pool.cache("org/a", store=first.store):
        first.save(TOKENS, BLOCKS, salt="tenant-7").result()
        with Pool(heads=4).cache("org/a", store=first.store) as second:
            assert second.lookup(TOKENS, salt="tenant-7") == 0
            ours, theirs = namespaces()
            text = kvlift("stats", "--namespaces")
        assert (ours["clients"], ours["chunks"], theirs["chunks"]) == (2, {"host": 4}, {"host": 0})
        assert ours["differs"] == {theirs["id"]: ["layers.heads"]}
        assert f"{theirs['id']} differs from {ours['id']} in layers.heads (4 against 2)" in text
        assert {"model=org/a", "chunk_tokens=64", "layers.dtype=bfloat16", "layers.count=2"} <= {*text.split()}
        assert "tenant-7" not in text
        # It has no clients now, and no chunks.
        assert [namespace["id"] for namespace in namespaces()] == [ours["id"]]


def test_the_disk_remembers_what_an_earlier_run_was_made_of(folder):
    pool, disk = Pool(), folder / "disk"
    for _ in range(2):
        with pool.cache(disk_path=disk) as cache:
            cache.save(TOKENS, BLOCKS)
    with pool.cache(disk_path=disk, chunk_tokens=128) as cache:
        assert cache.lookup(TOKENS) == 0
        assert "in chunk_tokens (128 against 64)" in kvlift("stats")
    assert [namespace["chunks"]["disk"] for namespace in namespaces("--disk-path", disk)] == [4]
    kvlift("clear", "--disk-path", disk)
    assert namespaces("--disk-path", disk) == []


def test_namespaces_are_bounded_in_number_and_size(folder):
    large = {str(n): ["x" * 200] + [str(m) * 50 for m in range(10, 14)] for n in range(MAX_FIELDS)}
    tier = faulty_tier.FaultyTier(folder)
    with faulty_tier.serving(tier, MIB) as path:
        stores = [BlockingClient.connect(path) for _ in range(names.MAX_NAMESPACES + 2)]
        for number, store in enumerate(stores):
            store.send(protocol.ModelNameRequest([bytes([number]) * 16], "model"))
            store.send(
                protocol.IntroduceRequest("", "cpu", {"n": [str(number)], "long": ["x" * 200, "y" * 200, "z" * 200]})
            )
            store.gauges()
        with closing(BlockingClient.connect(path)) as store:
            store.send(protocol.ModelNameRequest([bytes(16)], "model"))
            store.send(protocol.IntroduceRequest("", "cpu", large))
            seen = store.activity().namespaces
        for store in stores:
            store.close()
    assert [namespace.fields["n"] for namespace in seen] == [[str(n + 2)] for n in range(names.MAX_NAMESPACES)]
    assert names.KEPT_BYTES * 0.9 < len(tier.model_names[b""]) <= names.KEPT_BYTES


def test_a_transformers_model_is_described_as_it_changes(folder, lines):
    model, prompt = tiny(), ids(2 * C + 1)
    with PrefixCache(model, host_size="8MB", chunk_tokens=C, log_requests=True) as cache:
        for _ in range(2):
            cache.generate(prompt, max_new_tokens=1, salt="tenant-7")
        cache.generate(prompt, max_new_tokens=1, position_ids=2 * torch.arange(2 * C + 1)[None])
        assert lines() == [
            f"request='lookup' tokens={2 * C} engine=0 matched=0 ended=absent",
            f"request='lookup' tokens={2 * C} engine=0 matched={2 * C} host={2 * C} ended=tail",
            f"request='uncached' tokens={2 * C + 1} engine=0 matched=0 ended=skipped",
        ]
        next(model.parameters()).data += 1
        cache.generate(prompt, max_new_tokens=1, salt="tenant-7")
        eventually(lambda: len(namespaces()) == 2)
        before, after = namespaces()
    assert before["differs"] == {after["id"]: ["weights", "epoch"]}
    assert (after["fields"]["engine"], after["fields"]["config.hidden_size"]) == (["Transformers"], ["32"])
    assert "tenant-7" not in str(after)


def test_a_cache_logs_each_prompt_once(folder, lines):
    pool = Pool()
    with pool.cache(disk_path=folder / "disk") as cache:
        cache.save(TOKENS[:128], BLOCKS).result()
        cache.lookup(TOKENS)
    assert lines() == []
    with pool.cache(disk_path=folder / "disk", log_requests=True) as cache:
        pool.assert_restores(cache, range(70), pool[BLOCKS[:4]], tier="disk")
        eventually(lambda: lines() == ["request='load' tokens=70 engine=0 matched=64 disk=64 ended=tail"])
        assert cache.lookup(TOKENS) == 128
        assert lines() == ["request='lookup' tokens=256 engine=0 matched=128 host=64 disk=64 ended=absent"]
        assert cache.load(TOKENS, BLOCKS).result().tokens == cache.lookup(TOKENS[:128]) == 128
        assert lines() == ["request='lookup' tokens=128 engine=0 matched=128 host=128 ended=tail"]
        kvlift("clear")
        assert cache.load(TOKENS, BLOCKS).result().tokens == 0
        assert lines() == ["request='load' tokens=128 engine=0 matched=0 ended=load_failed"]


def test_a_cache_says_that_its_store_is_down(folder, lines):
    pool = Pool()
    with pool.cache() as owner, pool.cache(store=owner.store, log_requests=True) as cache:
        store = store_process(owner)
        owner.close()
        assert not store.is_running()
        assert cache.lookup(TOKENS) == cache.load(range(1, 65), BLOCKS).result().tokens == 0
        assert [line.split()[-1] for line in lines()] == ["ended=store_down"] * 2


def test_a_scheduler_logs_each_request_on_one_line(lines):
    engine = Engine([group_spec(4, 2)])
    engine.serve([1] * 9)
    assert lines() == []
    engine.scheduler._request_counter._log_requests = True
    engine.serve([1] * 14)
    engine.scheduler._request_counter.count(
        "a\nb\x1b" + "c" * 999, num_tokens=3, max_hit_tokens=0, cached_tokens=0, tokens_by_tier={}, miss_reason="absent"
    )
    ordinary, odd = lines()
    assert ordinary == "request='1' tokens=14 engine=0 matched=8 host=8 ended=absent"
    assert re.fullmatch(r"request='a\\nb\\x1bc{196}' tokens=3 engine=0 matched=0 ended=tail", odd)


def test_sglangs_linker_says_when_the_disk_came_too_late(folder, lines, monkeypatch):
    monkeypatch.setattr("kvlift.engines.sglang.linker_scheduler.WAIT_SECONDS", 0.05)
    keys = hashes("a", 8)
    with Linked(disk_path=folder / "disk") as linked:
        linked.save(keys, range(8))
    tier = faulty_tier.FaultyTier(folder / "disk")
    tier.faults["read"] = faulty_tier.slow(0.5)
    with faulty_tier.serving(tier, 8 * MIB) as path, Linked(store=path) as linked:
        linked.linker._request_counter._log_requests = True
        # The second lookup of a request doesn't ask the disk.
        assert [linked.lookup(keys), linked.lookup(keys)] == [0, 0]
        linked.linker.count_prompt("r", 129, 0, 0)
        assert lines() == ["request='r' tokens=129 engine=0 matched=0 ended=late"]


def test_top_has_a_hint_for_each_reason_in_the_manual():
    page = (ROOT / "docs/metrics.md").read_text()
    assert {*re.findall(r"^\| `(\w+)` \| [A-Z]", page, re.MULTILINE)} == top_screen.HINTS.keys()


def test_prompts_that_begin_alike_each_count_once(folder, lines):
    pool, other = Pool(), [*range(64), *range(1000, 1192)]
    with pool.cache(log_requests=True) as cache:
        cache.save(TOKENS, BLOCKS).result()
        assert (cache.lookup(other), cache.lookup(TOKENS)) == (64, 256)
        assert [cache.load(tokens, BLOCKS).result().tokens for tokens in (other, TOKENS)] == [64, 256]
    assert [line.rpartition("=")[2] for line in lines()] == ["absent", "tail"]
