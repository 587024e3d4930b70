"""A load that meets a chunk which the store has not heard of. The pool is a stand-in that injects faults."""

import threading

import pytest

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.protocol import FetchRequest, LookupRequest, PromiseRequest
from kvlift.store.connection import ClientConnection
from kvlift.store.entries import StoreLease
from kvlift.store.handler import RequestHandler
from kvlift.store.tiering import TieringManager
from kvlift.tiers import executor, operation_queue
from kvlift.tiers.tier import ChunkInfo, ChunkMissing, TierOperation
from kvlift.units import MIB
from tests.support.waiting import eventually

KEYS = [bytes([number]) * 32 for number in range(3)]


class LyingPool:
    """Its master lists every chunk, and no read finds one."""

    name, num_threads, capacity_pages, problem = "cluster", 1, 1 << 20, None
    num_lookup_threads = 4

    def __init__(self):
        self.keys, self.finds, self.stalls = set(), 0, 0
        self.may_answer, self.may_read = threading.Event(), threading.Event()

    def is_worth_asking(self, query):
        return True

    def is_worth_reading(self, key, context):
        return True

    def find(self, query):
        keys = query.missing_keys
        self.finds += 1

        def run():
            self.may_answer.wait()
            if self.finds <= self.stalls:
                raise TimeoutError

        return TierOperation(run, lambda ok: self.keys.update(keys if ok else ()))

    def describe(self, key):
        return ChunkInfo(1, 0, 0.0)

    def read(self, key, into, context):
        def run():
            self.may_read.wait()
            raise ChunkMissing

        return TierOperation(run, lambda _: self.keys.discard(key))

    def upkeep(self, durable):
        return None


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(executor, "LOOKUP_DEADLINE_SECONDS", 60)
    pool, arena = LyingPool(), memoryview(bytearray(MIB))
    tiering = TieringManager(arena, [], [pool], {"cluster": "none"}, None, "lru", None, lambda: None, None)

    def is_gone():
        tiering.poll()
        return tiering.fetch(StoreLease(), KEYS, NO_REQUEST)[1]

    yield pool, is_gone, tiering
    pool.may_answer.set()
    pool.may_read.set()


def test_a_load_polls_while_the_pool_is_asked_and_asks_only_once(rig, monkeypatch):
    pool, is_gone, _ = rig
    assert not any(is_gone() for _ in range(5))
    pool.may_answer.set()
    pool.may_read.set()
    eventually(is_gone)
    assert is_gone()
    assert pool.finds == 1

    monkeypatch.setattr(executor, "INQUIRY_SECONDS", 0)
    assert not is_gone()
    assert pool.finds == 2


def test_a_chunk_that_is_forgotten_while_it_is_read_is_waited_for(rig):
    pool, is_gone, _ = rig
    pool.may_answer.set()
    eventually(lambda: not is_gone() and pool.keys)
    pool.keys.clear()
    assert not is_gone()
    pool.may_read.set()
    eventually(is_gone)


def test_a_load_waits_out_a_stall_of_the_master_and_asks_again(rig, monkeypatch):
    pool, is_gone, tiering = rig
    monkeypatch.setattr(operation_queue, "OPEN_SECONDS", 0.2)
    pool.stalls = 1
    pool.may_answer.set()
    gone = []
    eventually(lambda: gone.append(is_gone()) or pool.keys)
    assert not any(gone)
    assert (pool.finds, tiering.executors[-1].num_errors) == (2, 1)


@pytest.mark.parametrize(
    ("request_type", "queue"), [(LookupRequest, "lookups"), (FetchRequest, "lookups"), (PromiseRequest, "reads")]
)
def test_the_log_names_the_request_whose_timeout_pauses_a_tier(rig, monkeypatch, caplog, request_type, queue):
    pool, _, tiering = rig

    def time_out():
        raise TimeoutError("no answer")

    monkeypatch.setattr(pool, "find", lambda *_: TierOperation(time_out))
    monkeypatch.setattr(pool, "read", lambda *_: TierOperation(time_out))
    monkeypatch.setattr(pool, "touch", lambda _: None, raising=False)
    if queue == "reads":
        pool.keys.update(KEYS)
    request = request_type(KEYS, context=RequestContext("chat\n7"))
    RequestHandler(tiering, None).handle(ClientConnection(None, operator_only=False), request)
    eventually(lambda: tiering.poll() or caplog.messages)
    assert caplog.messages == [f"kvlift pauses its cluster {queue}: no answer (for request 'chat\\n7')"]


def test_a_load_does_not_wait_for_a_pool_that_cant_be_read(rig):
    pool, is_gone, _ = rig
    pool.capacity_pages = 0
    assert is_gone()
    assert not pool.finds


def test_a_chunk_whose_disk_came_back_this_instant_is_waited_for(rig, monkeypatch):
    pool, is_gone, tiering = rig
    monkeypatch.setattr(tiering.lookup, "_not_on_this_host", lambda keys: [])
    assert not is_gone()
    assert not pool.finds
