"""A planner, a real store and several ranks in one process: what an engine's adapter puts together."""

import os
import select
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from hashlib import sha256
from itertools import count

import psutil
import pytest
import torch

import kvlift
from kvlift.cache.rank import Rank
from kvlift.cache.shares import Share
from kvlift.config import Settings
from kvlift.planner import Planner
from kvlift.store import directory as directories
from kvlift.store.client import Connection, Holding
from kvlift.store.directory import StoreDirectory
from kvlift.store.launch import EngineStore
from kvlift.store.protocol import MAX_KEYS
from kvlift.store.server import Server
from kvlift.units import MIB
from tests import faulty
from tests.simulated import lane
from tests.support import bits, eventually, gaussian

LANE = lane(64, 32)
AXES = "block head token dim"


class Prompt:
    length, loads, save_limit = 257, True, 256

    def __init__(self, seed=0):
        self.hashes = lambda epoch: (sha256(b"%d %d" % (seed, n)).digest()[:16] for n in count())
        self.saved = self.closed = self.hold = self.release = lambda *_: None


class Host:
    def __init__(self, stack, shares_by_rank, name="engine", **settings):
        settings = Settings(host_size=16 * MIB, **settings)
        self.ranks = [stack.enter_context(closing(Rank(shares, settings, name, "model"))) for shares in shares_by_rank]
        introductions = [rank.introduce() for rank in self.ranks]
        (self.path,) = {own.store for own in introductions}
        self.directory = stack.enter_context(closing(StoreDirectory(self.path)))
        spaces = [*{space: None for own in introductions for space in own.spaces}]
        self.planner = Planner([LANE], [spaces], len(self.ranks), self.directory, Prompt())

    def save(self, blocks, seed=0):
        self.planner.arrive("save", Prompt(seed), 0)
        self.planner.advance("save", 0, 256, lambda: [blocks])
        self.planner.finish("save", 0, list)
        self.run()

    def load(self, blocks, seed=0, local=0):
        self.planner.arrive("load", Prompt(seed), 256)
        eventually(lambda: self.planner.lookup("load", local, 256) is not None)
        if hit := self.planner.lookup("load", local, 256):
            self.planner.admit("load", hit, [blocks])
            self.run()
            assert [rank.progress() for rank in self.ranks] == [({"load"}, set())] * len(self.ranks)
        self.planner.finish("load", 0, list)
        return hit

    def run(self):
        orders = self.planner.orders(idle=True)
        for rank in self.ranks:
            for load in orders.loads:
                rank.load(load, rank.fence())
            if orders.save:
                rank.save(orders.save, rank.fence())
            rank.drain()
            for job, ok in rank.take_ended().items():
                self.planner.report(job, ok)
        assert not self.planner.busy

    def changes(self, evictions=False):
        self.directory.ask_changes(evictions)
        eventually(lambda: self.directory.poll() or not self.directory.waiting)
        return self.directory.take_changes()[-1]

    def flush(self):
        with closing(Connection.to(self.path)) as store:
            store.flush()

    def store(self):
        (pid,) = {c.pid for c in psutil.net_connections("unix") if c.laddr == str(self.path) and c.pid}
        return psutil.Process(pid)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def share(tensor, shard="", saves=True, block_size=32):
    return Share(0, LANE, kvlift.Group(tensor, AXES, block_size=block_size), "model", shard, saves)


def freeze(process):
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def plain_host(stack, name="engine"):
    tensor = gaussian((2, 32, 2, 32, 64))
    host = Host(stack, [[share(tensor)]], name)
    host.restores = lambda: host.load([*range(8, 16)]) == 256 and torch.equal(tensor[:, :8], tensor[:, 8:16])
    return host


@pytest.mark.parametrize(("shards", "copies"), [([0, 0, 0, 0], 1), ([0, 0, 1, 1], 2), ([0, 1, 2, 3], 4)])
def test_equal_shards_are_stored_once(stack, device, tmp_path, shards, copies):
    """Case 18."""
    tensors = [gaussian((2, 32, 1, 32, 576), device=device, seed=shard) for shard in shards]
    shares = [[share(tensors[n], shard, shards.index(shard) == n)] for n, shard in enumerate(shards)]
    host = Host(stack, shares, disk_path=(tmp_path,))
    host.save([*range(8)])
    host.flush()
    gauges = host.changes().gauges
    assert gauges["chunks"] == gauges["disk_chunks"] == 4 * copies
    assert host.load([*range(8, 16)]) == 256
    assert all(torch.equal(bits(tensor[:, :8]), bits(tensor[:, 8:16])) for tensor in tensors)


def test_an_indexer_of_another_shape_and_kernel_blocks(stack, device):
    """Case 12. The main KV's blocks are split in two, and the indexer has one row for four tokens."""
    main = gaussian((2, 64, 1, 16, 576), device=device)
    indexer = gaussian((2, 32, 1, 8, 132), torch.uint8, device)
    host = Host(stack, [[share(main, "main", block_size=16), share(indexer, "indexer")]])
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0)).tolist()
    host.save(source := order[:8])
    views = [bits(main).view(2, 32, -1), indexer]
    expected = [view.clone() for view in views]
    # The first block is the engine's own, though it is in the first chunk.
    target = order[8:16]
    assert host.load(target, local=32) == 224
    for view, wanted in zip(views, expected, strict=True):
        wanted[:, target[1:]] = wanted[:, source[1:]]
        assert torch.equal(view, wanted)


@pytest.mark.gpu
def test_an_eager_load_is_reported_at_once_and_holds_back_the_callers_stream(stack):
    tensor = gaussian((2, 32, 2, 32, 64), device="cuda")
    host = Host(stack, [[share(tensor)]])
    (rank,) = host.ranks
    host.save([*range(8)])
    host.planner.arrive("load", Prompt(), 256)
    eventually(lambda: host.planner.lookup("load", 0, 256))
    host.planner.admit("load", 256, [[*range(8, 16)]])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        late = rank.fence()
    rank.load(*host.planner.orders(idle=True).loads, late)
    assert (rank.progress(), rank.take_ended()) == (({"load"}, set()), {})
    assert torch.equal(bits(tensor[:, :8]), bits(tensor[:, 8:16]))


def test_engines_of_one_name_share_a_store_that_leaves_with_the_last():
    with ExitStack() as second:
        with ExitStack() as first:
            one, same, other = plain_host(first), plain_host(second), plain_host(first, "other")
            store = one.store()
            assert store not in psutil.Process().children(recursive=True)
            assert os.getsid(store.pid) != os.getsid(0)
            one.save([*range(8)])
            assert other.load([*range(8)]) == 0
        assert same.restores()
    eventually(lambda: not same.path.exists())


def test_ranks_that_start_together_start_one_store():
    script = "from kvlift.store.launch import *; store = EngineStore('race', Settings(1 << 20)).start()"
    script += "; print(os.fstat(store._memory).st_ino); input()"
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        ranks = [stack.enter_context(subprocess.Popen([sys.executable, "-uc", script], **pipes)) for _ in range(4)]
        (arena,) = {rank.stdout.readline() for rank in ranks}
        assert int(arena)
        for rank in ranks:
            rank.kill()
    eventually(lambda: not EngineStore("race", Settings()).path.exists())


def test_a_killed_store_is_replaced_while_the_engine_idles(stack):
    host = plain_host(stack)
    host.save([*range(8)])
    host.store().kill()
    eventually(lambda: host.ranks[0].metrics.total("reconnects"))
    eventually(lambda: host.directory.poll() or (host.directory.up and not host.directory.waiting))
    assert host.load([*range(8)]) == 0
    host.save([*range(8)])
    assert host.restores()


def test_a_frozen_store_is_asked_later_and_then_not_at_all(stack, monkeypatch):
    host = plain_host(stack)
    host.save([*range(8)])
    directory, store, key = host.directory, host.store(), bytes(32)
    host.changes()
    freeze(store)
    monkeypatch.setattr(directories, "SILENCE_SECONDS", 1000)
    # More than the socket takes, which a blocking send would wait for.
    questions = [directory.ask([key] * 10_000) for _ in range(10)]
    assert [*map(directory.answer, questions)] == [None] * 10
    monkeypatch.setattr(directories, "SILENCE_SECONDS", 0)
    assert directory.answer(questions[0]) == directory.answer(directory.ask([key])) == b""
    monkeypatch.undo()
    store.resume()
    eventually(lambda: directory.answer(questions[-1]) == bytes(10_000))
    assert host.restores()


def test_an_answer_that_lay_unread_through_a_slow_step_costs_no_save(stack, monkeypatch):
    host = plain_host(stack)
    directory, store = host.directory, host.store()
    host.changes()
    freeze(store)
    directory.ask_changes(evictions=False)
    store.resume()
    assert select.select([directory._sock], [], [], 30)[0]
    monkeypatch.setattr(directories, "SILENCE_SECONDS", 0)
    host.save([*range(8)])
    monkeypatch.undo()
    assert host.restores()


def test_the_largest_lookup_needs_few_steps(stack, monkeypatch):
    directory = plain_host(stack).directory
    monkeypatch.setattr(directories, "SPIN_SECONDS", 0.5)
    monkeypatch.setattr(directories, "SILENCE_SECONDS", 10)
    question = directory.ask([bytes(32)] * MAX_KEYS)
    assert not directory._outbox
    eventually(lambda: directory.answer(question) == bytes(MAX_KEYS))


def test_the_gauges_count_a_release_that_came_while_the_store_was_busy(monkeypatch):
    selected, go_on, attend = threading.Event(), threading.Event(), Server._attend
    with (
        faulty.serving(None, MIB) as path,
        closing(Connection.to(path)) as worker,
        closing(StoreDirectory(path)) as directory,
    ):
        eventually(lambda: directory.poll() or not directory.waiting)
        with Holding(worker) as holding:
            holding.add([bytes(32)])
            monkeypatch.setattr(Server, "_attend", lambda *own: (selected.set(), go_on.wait(30), attend(*own)))
            directory.touch([bytes(32)])
            directory.poll()
            assert selected.wait(30)
        directory.ask_changes(evictions=False)
        go_on.set()
        eventually(lambda: directory.poll() or directory._changes)
        assert [own.gauges["leases"] for own in directory.take_changes()] == [0]


def test_evictions_are_told_to_whoever_asked_for_them(stack):
    host = plain_host(stack)
    assert host.changes(evictions=True).evicted is None
    for seed in range(160):
        host.save([*range(8)], seed)
    changed = host.changes(evictions=False)
    assert len(set(changed.evicted)) == 4 * 160 - changed.gauges["chunks"] > 0
    assert host.changes().evicted is None
