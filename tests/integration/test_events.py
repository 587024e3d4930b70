"""From a real store's tiers to a model of routers: the part of KV events that all engines share."""

import shutil
from contextlib import ExitStack, closing

import pytest

from kvlift.client import NonBlockingClient
from kvlift.core.groups import KVGroupSpec
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.residency import BELOW_RAM, IN_RAM
from kvlift.scheduler import store_watcher
from kvlift.scheduler.store_watcher import StoreWatcher
from kvlift.store import residency_log
from kvlift.tiers.disk import tier as disk_tier
from tests.support.buckets import clear, host_with, publish
from tests.support.kv import Pool, keys_of
from tests.support.router import Router, describer
from tests.support.waiting import eventually

PROMPTS = [range(1000 * number, 1000 * number + 256) for number in range(4)]
"""Of four chunks each."""
SMALL = "1560KB"
"""Room for six chunks of eight layers."""


class Engine:
    """It follows prompts in a store. Each of `shards` is a cache that stands for one rank."""

    def __init__(self, *shards):
        self.cache = shards[0]
        spaces = [keys_of(shard, PROMPTS[0])[0][:SPACE_BYTES] for shard in shards]
        self.watcher = StoreWatcher(NonBlockingClient(self.cache.store), [KVGroupSpec(64, 16)], [spaces])
        self.router = Router()

    def names(self, prompt, salt):
        return [key[SPACE_BYTES:].hex() for key in keys_of(self.cache, prompt, salt)]

    def track(self, prompt, salt=None):
        names = self.names(prompt, salt)
        self.watcher.announcer.track_prefix([*map(bytes.fromhex, names)], describer(names))

    def hears(self, condition):
        def is_heard():
            self.router.hear(self.watcher.take_announcements())
            return condition()

        eventually(is_heard, 20)

    def await_match(self, prompt, in_ram, in_any_tier, salt=None):
        self.hears(lambda: self.router.match(self.names(prompt, salt)) == (in_ram, in_any_tier))

    def save(self, prompt, salt=None):
        publish(self.cache, prompt, salt)
        self.track(prompt, salt)
        self.await_match(prompt, 4, 4, salt)

    def close(self):
        self.watcher.close()


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(store_watcher, "POLL_SECONDS", 0.01)
    with ExitStack() as stack:
        yield stack


def start(stack, pool=None, **settings):
    cache = stack.enter_context(host_with(pool or Pool(layers=8), eviction="lru", **settings))
    return stack.enter_context(closing(Engine(cache)))


@pytest.mark.parametrize("tier", ["disk", "object"])
def test_a_prefix_is_followed_down_and_up_again_until_it_is_cleared(stack, tmp_path, tier):
    pool = Pool(layers=8)
    settings = {"disk_path": tmp_path} if tier == "disk" else {"object_url": f"file://{tmp_path}"}
    engine = start(stack, pool, host_size=SMALL, **settings)
    expected = pool[range(16)]
    engine.save(PROMPTS[0])
    engine.save(PROMPTS[1])
    engine.await_match(PROMPTS[0], 2, 4)
    engine.save(PROMPTS[2])
    engine.await_match(PROMPTS[0], 0, 4)

    pool.assert_restores(engine.cache, PROMPTS[0], expected, tier=tier)
    engine.await_match(PROMPTS[0], 4, 4)
    clear(engine.cache)
    engine.hears(lambda: not engine.router.held)


def test_a_chunk_needs_all_its_shards_and_each_engine_hears_of_it(stack):
    first = stack.enter_context(host_with(Pool(), "first"))
    second = stack.enter_context(Pool().cache("second", store=first.store))
    engines = [stack.enter_context(closing(Engine(first, second))) for _ in range(2)]
    publish(first, PROMPTS[0])
    publish(second, PROMPTS[0][:128])
    for engine in engines:
        engine.track(PROMPTS[0])
        engine.await_match(PROMPTS[0], 2, 2)
    clear(first, "second")
    for engine in engines:
        engine.hears(lambda engine=engine: not engine.router.held)


def test_a_log_that_overflows_loses_nothing(stack, monkeypatch):
    monkeypatch.setattr(residency_log, "MAX_CHANGED", 2)
    engine = start(stack, host_size=SMALL)
    engine.save(PROMPTS[0])
    client = engine.watcher._client
    eventually(lambda: client.poll() or not client.has_pending_io)
    publish(engine.cache, PROMPTS[1])
    (watcher,) = engine.cache.server._tiering.residency._watchers.values()
    eventually(lambda: watcher.missed_changes)
    assert not watcher.changed
    engine.await_match(PROMPTS[0], 2, 2)


def test_a_folder_that_goes_out_of_use_takes_its_chunks_along(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_tier, "CHECK_SECONDS", 0.05)
    folder = tmp_path / "disk"
    engine = start(stack, host_size=SMALL, disk_path=folder)
    engine.save(PROMPTS[0])
    engine.save(PROMPTS[1])
    engine.await_match(PROMPTS[0], 2, 4)
    shutil.rmtree(folder)
    engine.await_match(PROMPTS[0], 2, 2)


def test_all_is_taken_back_when_the_store_stops(stack):
    with host_with(Pool()) as cache:
        engine = stack.enter_context(closing(Engine(cache)))
        engine.save(PROMPTS[0])
    engine.hears(lambda: not engine.router.held)


def test_a_shared_tier_is_followed_by_tenant_and_across_hosts(stack, tmp_path, monkeypatch):
    settings = {"host_size": SMALL, "object_url": f"file://{tmp_path}"}
    pool = Pool(layers=8)
    saver = start(stack, **settings)
    for prompt, salt in zip(PROMPTS, ("a", "b", None, None), strict=True):
        saver.save(prompt, salt)
    saver.await_match(PROMPTS[0], 0, 4, "a")

    # The tier forgets what it has heard, as the cluster does after a while.
    tier = saver.cache.server._tiering.shared_tiers[-1]
    with monkeypatch.context() as silence:
        silence.setattr(tier, "on_change", lambda *_: None)
        tier._known.forget_if(lambda *_: True)
    clear(saver.cache, salts=["a"])
    saver.await_match(PROMPTS[0], 0, 0, "a")
    saver.await_match(PROMPTS[1], 0, 4, "b")

    other = start(stack, pool, **settings)
    pool.assert_restores(other.cache, PROMPTS[1], pool[range(16)], "b", tier="object")
    other.track(PROMPTS[1], "b")
    other.await_match(PROMPTS[1], 4, 4, "b")
    other.hears(lambda: {medium for _, _, medium in other.router.held} == {IN_RAM, BELOW_RAM})

    # Only a miss tells a host what another has cleared.
    clear(other.cache, salts=["b"])
    assert not saver.cache.lookup(PROMPTS[1], "b")
    saver.await_match(PROMPTS[1], 0, 0, "b")


def test_chunks_in_a_shared_tier_are_taken_back_at_max_age(stack, tmp_path):
    engine = start(stack, object_url=f"file://{tmp_path}", max_age=1.5)
    engine.save(PROMPTS[0])
    engine.hears(lambda: len(engine.router.held) == 8)
    engine.hears(lambda: not engine.router.held)


def test_a_store_keeps_nothing_for_events_while_nobody_asks(stack, tmp_path):
    engine = start(stack, object_url=f"file://{tmp_path}")
    log = engine.cache.server._tiering.residency
    engine.save(PROMPTS[0])
    assert any(log._shared_keys.values())
    engine.close()
    eventually(lambda: not log._watchers)
    publish(engine.cache, PROMPTS[1])
    assert not any(log._shared_keys.values())
