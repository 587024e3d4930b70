"""`kvlift top`, and how it, `stats` and `clear` find stores."""

import os
import pty
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift import protocol
from kvlift.client import BlockingClient, StoreDown, launch
from kvlift.core.namespaces import EngineIdentity, private_epoch
from kvlift.errors import KVLiftError
from kvlift.store.activity import MAX_NAMES, RECENT_SECONDS, ActivityCounters
from kvlift.store.names import shown_name
from kvlift.units import MIB
from tests.integration.test_serve import KVLIFT, serving
from tests.support import faulty_tier
from tests.support.commands import kvlift, namespaces, reading, report
from tests.support.kv import Pool, store_process
from tests.support.waiting import eventually

TOKENS, BLOCKS = range(256), range(16)
KV_BYTES = 4 * 64 * 1024


@pytest.fixture
def folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield Path(name)


def test_it_shows_what_clients_and_tiers_have_done(folder):
    pool, model = Pool(), "[red]org/a\x1b"
    with pool.cache(model, disk_path=folder / "disk", packing="on") as cache:
        cache.save(TOKENS, BLOCKS)
    with pool.cache(model, disk_path=folder / "disk", packing="on") as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")
        assert cache.lookup(range(394)) == 256
        pool.assert_restores(cache, TOKENS, pool[BLOCKS])
        cache.save(range(1, 257), BLOCKS)
        cache.flush()
        eventually(lambda: reading()["total"]["tiers"]["host"]["write"]["bytes"] == KV_BYTES)
        figures, stats, screen = reading(), cache.stats(), kvlift("top")

    total = figures["total"]
    host, disk = total["tiers"].values()
    assert total["missed_tokens"] == {"absent": 128, "tail": 10}
    assert (total["hit_ratio"], host["hit_ratio"], disk["hit_ratio"]) == (512 / 650, 256 / 650, 256 / 650)
    assert host["read"]["bytes"] == 2 * KV_BYTES
    assert (disk["read"]["bytes"], disk["write"]["bytes"]) == (stats.disk_read_bytes, stats.disk_written_bytes)
    for transfers in (host["read"], host["write"], disk["read"], disk["write"]):
        assert transfers["bytes_per_second"] == transfers["bytes"] / total["seconds"]
        assert 0 < transfers["mean_seconds"] < total["seconds"]
    assert figures["tiers"]["host"] == {"capacity_bytes": 8 * MIB, "stored_bytes": stats.stored_bytes, "chunks": 8}
    assert figures["packing_ratio"] == stats.kv_bytes / stats.stored_bytes > 1.1
    assert figures["breakers"] == {"disk reads": "closed", "disk writes": "closed"}
    (client,) = figures["clients"]
    assert [client[key] for key in ("engine", "role", "model", "pid")] == ["Cache", "cpu", model, os.getpid()]
    for text in (r"[red]org/a\x1b", "79% in all", "tokens: absent", "disk reads closed"):
        assert text in screen


def test_a_failing_disk_opens_its_breaker_and_evictions_are_counted(folder):
    tier, pool = faulty_tier.FaultyTier(folder), Pool()
    tier.faults["write"] = faulty_tier.failing
    with faulty_tier.serving(tier, MIB) as path, pool.cache(store=path) as cache:
        cache.save(TOKENS, BLOCKS).result()
        eventually(lambda: reading("--store", path)["breakers"] == {"disk reads": "closed", "disk writes": "open"})
        assert "disk writes are paused: an injected fault" in kvlift("top", "--store", path)
        for first in range(1, 5):
            cache.save(range(first, first + 256), BLOCKS).result()
        figures = reading("--store", path)
        assert figures["total"]["evicted_chunks"] == 20 - figures["tiers"]["host"]["chunks"] > 0


def test_several_stores_are_found_wherever_they_listen_even_if_frozen(folder):
    pool = Pool()
    with serving("--store", folder / "elsewhere") as standalone:
        alone = report("stats")
        assert alone.keys() == {"tiers", "models", "tenants", "problems"}
        with pool.cache() as private_epoch, pool.cache(store=standalone.path):
            private_epoch.save(TOKENS, BLOCKS).result()
            found = {store.pop("store"): store for store in report("stats")["stores"]}
            assert found == {
                str(standalone.path): alone,
                str(private_epoch.store): report("stats", "--store", private_epoch.store),
            }
            assert "is in two stores, which share nothing" in kvlift("stats")
            with pytest.raises(KVLiftError, match="choose one of your stores"):
                kvlift("clear")
            store_process(private_epoch).suspend()
            try:
                problems = {store["store"]: store["problems"] for store in report("top")["stores"]}
            finally:
                store_process(private_epoch).resume()
            assert problems == {
                str(standalone.path): [],
                str(private_epoch.store): ["it doesn't answer: it missed its deadline"],
            }
        assert report("clear") == {"chunks": 0}
    # It was killed, and has left its sign.
    with pytest.raises(KVLiftError, match="found no store"):
        kvlift("top")


def test_in_a_terminal_it_follows_the_store_until_ctrl_c(folder):
    pool, (ours, theirs) = Pool(), pty.openpty()
    command, environment = [*KVLIFT, "top", "--interval", "0.1"], os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with open(ours, "rb", 0) as terminal, pool.cache() as cache:

        def shows(text):
            seen = b""
            while text.encode() not in seen:
                seen += terminal.read(1 << 16)

        with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as top:
            os.close(theirs)
            try:
                shows("hits - now")
                cache.lookup(TOKENS)
                shows("tokens: absent")
                cache.close()
                shows("No store of yours is running.")
                top.send_signal(signal.SIGINT)
                shows("\x1b[?1049l")  # the shell's screen is back
                assert top.wait(30) == 0
            finally:
                top.kill()


@pytest.mark.parametrize("counters", [{"errors": float("nan")}, {"errors": -1}, dict.fromkeys(map(str, range(65)), 1)])
def test_counters_that_make_no_sense_cost_their_sender_the_connection(folder, counters):
    with (
        faulty_tier.serving(faulty_tier.FaultyTier(folder), MIB) as path,
        closing(BlockingClient.connect(path)) as store,
    ):
        store.send(protocol.CountersRequest(counters))
        with pytest.raises(StoreDown):
            store.gauges()
        assert reading("--store", path)["total"]["hit_ratio"] is None


@pytest.mark.parametrize("arguments", [("--interval", "0"), ("--interval", "nan"), ("--store", "./none")])
def test_bad_input_is_named(folder, monkeypatch, arguments):
    monkeypatch.chdir(folder)
    with pytest.raises(KVLiftError, match=r"--interval must be|can't use the store .*none"):
        kvlift("top", *arguments)


@given(st.lists(st.tuples(st.floats(0, 8), st.integers(0, 9))))
def test_recent_sums_are_those_of_the_seconds_that_they_claim(steps):
    now, added = 0.0, []
    activity = ActivityCounters(lambda: now)
    for wait, amount in steps:
        activity.add({"tokens": amount})
        added.append((now, amount))
        now += wait
        sums, seconds = activity.recent()
        assert min(now, RECENT_SECONDS) <= seconds < RECENT_SECONDS + 1
        assert sums["tokens"] == sum(count for then, count in added if then >= round(now - seconds))
    assert activity.totals["tokens"] == sum(count for _, count in added)


def test_clients_cannot_make_it_count_without_end():
    activity = ActivityCounters()
    activity.add(dict.fromkeys(map(str, range(2 * MAX_NAMES)), 1))
    assert len(activity.totals) == len(activity.recent()[0]) == MAX_NAMES


def test_a_store_that_listens_elsewhere_has_its_memory_set_aside(folder):
    with serving("--store", folder / "elsewhere"), pytest.raises(KVLiftError, match="set aside for other"):
        launch.arena_size(1 << 60)


def test_a_password_in_a_models_name_is_neither_shown_nor_kept(folder):
    model = "s3://me:a/hunter@hunter@bucket/llama@main?X-Amz-Signature=hunter"
    with Pool().cache(model, disk_path=folder / "kv") as cache:
        cache.save(TOKENS, BLOCKS).result()
        cache.flush()
        shown = kvlift("stats") + kvlift("stats", "--json") + kvlift("top")
        assert "s3://***@bucket/llama@main" in shown
        assert "hunter" not in shown
        assert not any(b"hunter" in file.read_bytes() for file in (folder / "kv").iterdir())
        kvlift("clear", "--model", model)
        assert cache.lookup(TOKENS) == 0


@pytest.mark.parametrize("name", ["hf://org/gpt2@main", "http://h:80/m@v1", "http://h/m?revision=2", "s3://***@b/m"])
def test_a_name_without_a_password_stays_as_it_is(name):
    assert shown_name(name) == name


@pytest.mark.parametrize(
    ("epoch", "said"), [("weights #1a", "has changed its weights"), (private_epoch("a"), "was reset")]
)
def test_changed_weights_and_resets_are_named_as_causes_of_misses(folder, epoch, said):
    with faulty_tier.serving(faulty_tier.FaultyTier(folder), MIB) as path, Pool().cache("org/a", store=path) as cache:
        assert reading("--store", path)["miss_causes"] == []
        cache._worker.set_identity(EngineIdentity("vLLM", "a", {"epoch": epoch}))
        eventually(lambda: f"of org/a {said}" in kvlift("top", "--store", path))


def test_what_divides_engines_comes_before_their_many_ranks(folder):
    pool = Pool()
    with pool.cache() as first, pool.cache(store=first.store, chunk_tokens=128):
        eventually(lambda: "differs from" in kvlift("top").partition("leases")[0])


def test_the_doctors_chunks_are_compared_with_no_engine(folder):
    pool = Pool()
    with pool.cache() as first, pool.cache("kvlift doctor", store=first.store):
        eventually(lambda: "of kvlift doctor" in kvlift("stats"))
        assert "differs from" not in kvlift("stats")


def test_an_engine_that_is_back_at_its_first_weights_is_no_longer_said_to_have_changed():
    with (
        faulty_tier.serving(None, MIB) as path,
        closing(BlockingClient.connect(path)) as scheduler,
        closing(BlockingClient.connect(path)) as worker,
    ):

        def causes_after(client, **fields):
            client.introduce(EngineIdentity("vLLM", "run", fields), "cpu")
            client.gauges()
            return reading("--store", path)["miss_causes"]

        worker.name_model([bytes(16)], "org/a")
        assert causes_after(worker) == causes_after(scheduler) == []
        first = namespaces("--store", path)
        assert "has changed its weights" in causes_after(scheduler, epoch="weights #1a")[0]
        # A vLLM worker never names the epoch, so its silence changes nothing.
        assert causes_after(worker)
        assert causes_after(scheduler) == []
        assert namespaces("--store", path) == first
