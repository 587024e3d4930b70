"""A scheduler's client for the real stores of three hosts, with the engine's steps made by hand."""

import pickle
import random
import time
from contextlib import ExitStack, closing

import pytest

from kvlift.client import nonblocking, relay
from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.groups import KVGroupSpec
from kvlift.core.host_clock import TOLERANCE_SECONDS, HostClock
from kvlift.core.jobs import GroupChunks, SaveJob
from kvlift.core.keys import SPACE_BYTES
from kvlift.metrics.host_reports import HostReports
from kvlift.scheduler import store_watcher
from kvlift.scheduler.hosts import EngineHosts, HostInfo, HostRelay, with_host_times
from kvlift.scheduler.store_watcher import StoreWatcher
from tests.support.buckets import clear, host_with, publish
from tests.support.kv import Pool, keys_of
from tests.support.router import Router, describer
from tests.support.waiting import eventually

PROMPT = range(256)
"""Of four chunks."""


class Engine:
    """Each cache stands for one host's rank. The last two are replicas."""

    def __init__(self, stack):
        self.caches = [stack.enter_context(host_with(Pool(), model)) for model in ("first", "second", "second")]
        self.spaces = [keys_of(cache, PROMPT)[0][:SPACE_BYTES] for cache in self.caches]
        infos = [
            HostInfo(cache.store, {space}, time.monotonic())
            for cache, space in zip(self.caches, self.spaces, strict=True)
        ]
        self.hosts = EngineHosts(infos)
        self.relays = {
            host: stack.enter_context(closing(HostRelay(host, infos[host].store_path, "run"))) for host in (1, 2)
        }
        self.client = stack.enter_context(closing(self.hosts.connect()))

    def step(self):
        for host, message in pickle.loads(pickle.dumps(self.hosts.take_messages(None))).items():
            self.relays[host].forward(message)
        replies = [reply for host_relay in self.relays.values() for reply in host_relay.take_replies()]
        self.hosts.accept(pickle.loads(pickle.dumps(replies)))
        self.client.poll()

    def settle(self):
        eventually(lambda: self.step() or not (self.hosts.needs_steps or self.client.has_pending_io))

    def start_lookup(self, prompt):
        by_shard = [keys_of(cache, prompt) for cache in self.caches[:2]]
        keys = [key for chunk in zip(*by_shard, strict=True) for key in chunk]
        return self.client.start_lookup(keys, NO_REQUEST, [0, 0])


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(nonblocking, "SPIN_SECONDS", 0.9)
    monkeypatch.setattr(store_watcher, "POLL_SECONDS", 0.01)
    with ExitStack() as stack:
        yield Engine(stack)


def test_after_one_step_a_chunk_is_found_if_every_host_that_needs_it_has_it(engine):
    for seed in range(12):
        prompt = range(1000 * seed, 1000 * seed + 256)
        lengths = [random.Random(3 * seed + host).randint(1, 4) for host in range(3)]
        for cache, num_chunks in zip(engine.caches, lengths, strict=True):
            publish(cache, prompt[: 64 * num_chunks])
        lookup = engine.start_lookup(prompt)
        assert engine.client.poll_lookup(lookup) is None
        engine.step()
        expected = [chunk < length for chunk in range(4) for length in (lengths[0], min(lengths[1:]))]
        assert engine.client.poll_lookup(lookup) == bytes(expected)
    engine.settle()
    assert engine.hosts.take_messages(None) == {}
    assert not any(host_relay.take_replies() for host_relay in engine.relays.values())


def test_a_miss_on_the_schedulers_host_waits_for_no_step(engine):
    assert engine.client.poll_lookup(engine.start_lookup(PROMPT)) == bytes(8)


def test_steps_that_are_lost_end_in_a_miss_and_the_next_one_mends_it(engine, monkeypatch):
    for cache in engine.caches:
        publish(cache, PROMPT)
    lookup = engine.start_lookup(PROMPT)
    monkeypatch.setattr(relay, "SILENCE_SECONDS", 0)
    for _ in range(relay.SILENT_STEPS + 1):
        assert engine.client.poll_lookup(lookup) is None
        engine.hosts.take_messages(None)
    assert engine.client.poll_lookup(lookup) == b""
    assert not engine.client.is_up
    assert not engine.hosts.needs_steps
    lookup = engine.start_lookup(PROMPT)
    engine.step()
    assert engine.client.poll_lookup(lookup) == bytes([1] * 8)
    assert engine.client.is_up


@pytest.mark.parametrize("is_delivered", [False, True], ids=["its step", "its output"])
def test_a_lost_lookup_ends_in_a_miss_while_other_replies_keep_coming(engine, is_delivered):
    for cache in engine.caches:
        publish(cache, PROMPT)
    lookup = engine.start_lookup(PROMPT)
    messages = engine.hosts.take_messages(None)
    if is_delivered:
        for host, message in messages.items():
            engine.relays[host].forward(message)
            engine.relays[host].take_replies()
    engine.client.request_gauges()
    engine.step()
    assert engine.client.poll_lookup(lookup) == b""


def test_routers_hear_of_a_chunk_while_all_hosts_have_it(engine):
    router = Router()
    names = [key[SPACE_BYTES:].hex() for key in keys_of(engine.caches[0], PROMPT)]
    with closing(StoreWatcher(engine.hosts.connect(), [KVGroupSpec(64, 16)], [engine.spaces[:2]])) as watcher:

        def hears(num_chunks):
            engine.step()
            router.hear(watcher.take_announcements())
            return router.match(names) == (num_chunks, num_chunks)

        for cache, num_chunks in zip(engine.caches, (4, 4, 2), strict=True):
            publish(cache, PROMPT[: 64 * num_chunks])
        watcher.announcer.track_prefix([*map(bytes.fromhex, names)], describer(names))
        eventually(lambda: hears(2), 20)
        publish(engine.caches[2], PROMPT)
        watcher.announcer.track_prefix([*map(bytes.fromhex, names)], describer(names))
        eventually(lambda: hears(4), 20)
        clear(engine.caches[1])
        eventually(lambda: hears(0), 20)


def test_a_requests_start_reaches_each_host_by_its_own_clock(tmp_path):
    """A store that took it for later would keep what a request saves after a clear."""
    spaces = {bytes(SPACE_BYTES)}
    hosts = EngineHosts([HostInfo(tmp_path / "none", spaces, 0), HostInfo(tmp_path, spaces, time.monotonic() + 1e6)])
    context = RequestContext.for_request("request")
    with closing(hosts.connect()) as client:
        client.touch([bytes(32)], context)
    save = SaveJob(0, [GroupChunks(0, [], [], context), GroupChunks(0, [], [])])
    message = hosts.take_messages(save)[1]
    (touch,) = message.relayed[0].requests.values()
    assert [group.context for group in with_host_times(save, message).groups] == [touch.context, NO_REQUEST]
    assert 1e6 - 60 < touch.context.started_at - context.started_at <= 1e6


@pytest.mark.parametrize("drift", [-1e-4, 1e-4])
def test_a_hosts_clock_is_followed_but_no_time_is_ever_translated_anew(drift):
    start = time.monotonic()

    def host_time(now):
        return 5e5 + (now - start) * (1 + drift)

    clock = HostClock(host_time(start - 30))
    rng = random.Random(0)
    translated = {}
    for second in range(100, 5000, 5):
        now = start + second
        translated[now] = clock.translate(now)
        clock.adjust(now, host_time(now + rng.uniform(0, 0.002)), now + 0.002)
        assert abs(clock.translate(now + 1) - host_time(now + 1)) < 2 * TOLERANCE_SECONDS
    assert {now: clock.translate(now) for now in translated} == translated


def test_the_hosts_reports_are_joined_and_a_new_store_takes_nothing_back():
    reports = HostReports()
    reports.add(0, {"chunks": 3, "disk_read_bytes": 100, "object_up": 1, "object_capacity_bytes": 50})
    reports.add(1, {"chunks": 4, "disk_read_bytes": 70, "object_up": 1, "object_capacity_bytes": 50})
    reports.add(1, {"chunks": 1, "disk_read_bytes": 5, "object_up": 0, "object_capacity_bytes": 50})
    assert reports.joined() == {"chunks": 4, "disk_read_bytes": 175, "object_up": 0, "object_capacity_bytes": 50}
