"""A load that meets a chunk which the store has not heard of. The pool is a stand-in that injects faults."""

import threading

import pytest

from kvlift.store.index import Hold
from kvlift.store.levels import Levels
from kvlift.tiers import guard
from kvlift.tiers.tier import Chunk, Missing, Operation
from kvlift.units import MIB
from tests.support import eventually

KEYS = [bytes([number]) * 32 for number in range(3)]


class LyingPool:
    """Its master lists every chunk, and no read finds one."""

    name, threads, pages, problem = "cluster", 1, 1 << 20, None

    def __init__(self):
        self.keys, self.finds = set(), 0
        self.may_answer, self.may_read = threading.Event(), threading.Event()

    def find(self, keys):
        self.finds += 1
        return Operation(self.may_answer.wait, lambda _: self.keys.update(keys))

    def describe(self, key):
        return Chunk(1, 0, 0.0)

    def read(self, key, into, request):
        def run():
            self.may_read.wait()
            raise Missing

        return Operation(run, lambda _: self.keys.discard(key))

    def upkeep(self, durable):
        return None


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(guard, "LOOKUP_DEADLINE_SECONDS", 60)
    pool, arena = LyingPool(), memoryview(bytearray(MIB))
    levels = Levels(arena, [], pool, {"cluster": "none"}, None, "lru", None, lambda: None, lambda _: None, None)

    def is_gone():
        levels.pump()
        return levels.fetch(Hold(), KEYS, "")[2]

    yield pool, is_gone
    pool.may_answer.set()
    pool.may_read.set()


def test_a_load_polls_while_the_pool_is_asked_and_asks_only_once(rig, monkeypatch):
    pool, is_gone = rig
    assert not any(is_gone() for _ in range(5))
    pool.may_answer.set()
    pool.may_read.set()
    eventually(is_gone)
    assert is_gone()
    assert pool.finds == 1

    monkeypatch.setattr(guard, "INQUIRY_SECONDS", 0)
    assert not is_gone()
    assert pool.finds == 2


def test_a_chunk_that_is_forgotten_while_it_is_read_is_waited_for(rig):
    pool, is_gone = rig
    pool.may_answer.set()
    eventually(lambda: not is_gone() and pool.keys)
    pool.keys.clear()
    assert not is_gone()
    pool.may_read.set()
    eventually(is_gone)
