"""A scheduler, a real store and several ranks in one process: what an engine's adapter puts together."""

import os
import select
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from hashlib import sha256
from itertools import count, islice

import psutil
import pytest
import torch

import kvlift
from kvlift.client import BlockingClient, nonblocking
from kvlift.client.launch import EngineStore
from kvlift.client.nonblocking import NonBlockingClient
from kvlift.config import Settings
from kvlift.core.context import NO_REQUEST
from kvlift.core.jobs import GroupChunks, LoadJob
from kvlift.core.keys import MAX_KEYS
from kvlift.engines.vllm.job_runner import JobRunner
from kvlift.scheduler.scheduler import OffloadScheduler
from kvlift.store.runtime import start_lock
from kvlift.store.server import StoreServer
from kvlift.units import MIB
from kvlift.worker import OffloadWorker
from kvlift.worker.shards import engine_shard
from tests.support import faulty_tier
from tests.support.kv import bits, gaussian
from tests.support.simulated_engine import group_spec
from tests.support.waiting import eventually

SPEC = group_spec(64, 32)
AXES = "block head token dim"


class Prompt:
    num_prompt_tokens, may_load, max_save_tokens = 257, True, 256
    context = NO_REQUEST

    def __init__(self, seed=0):
        self.digests = lambda epoch: (sha256(b"%d %d" % (seed, n)).digest()[:16] for n in count())
        self.on_saved = self.on_closed = self.hold = self.release = lambda *_: None


class Host:
    def __init__(self, stack, shards_by_rank, name="engine", **settings):
        settings = Settings(host_size=16 * MIB, **settings)
        self.ranks = [
            stack.enter_context(closing(JobRunner(OffloadWorker.for_rank(shards, settings, name, "model"))))
            for shards in shards_by_rank
        ]
        introductions = [rank.rank_info() for rank in self.ranks]
        (self.path,) = {own.store_path for own in introductions}
        self.client = stack.enter_context(closing(NonBlockingClient(self.path)))
        shards = [*{shard.space: shard for info in introductions for shard in info.shards}.values()]
        self.scheduler = OffloadScheduler([SPEC], shards, len(self.ranks), self.client, Prompt())

    def save(self, blocks, seed=0):
        self.scheduler.add_request("save", Prompt(seed), 0)
        self.scheduler.on_step("save", 0, 256, lambda: [blocks])
        self.scheduler.finish_request("save", 0, list)
        self.run()

    def load(self, blocks, seed=0, local=0):
        self.scheduler.add_request("load", Prompt(seed), 256)
        eventually(lambda: self.scheduler.lookup("load", local, 256) is not None)
        if hit := self.scheduler.lookup("load", local, 256):
            self.scheduler.schedule_load("load", hit, [blocks])
            self.run()
            assert [rank.take_finished_loads() for rank in self.ranks] == [({"load"}, set())] * len(self.ranks)
        self.scheduler.finish_request("load", 0, list)
        return hit

    def run(self):
        orders = self.scheduler.take_jobs(step_tokens=0)
        for rank in self.ranks:
            for load in orders.loads:
                rank.start_load(load, rank.worker.fence())
            if orders.save:
                rank.start_save(orders.save, rank.worker.fence())
            rank.drain()
            for job, ok in rank.take_ended_jobs().items():
                self.scheduler.report_job(job, ok)
        assert not self.scheduler.has_jobs

    def gauges(self):
        self.client.request_gauges()
        eventually(lambda: self.client.poll() or not self.client.has_pending_io)
        return self.client.take_gauges()[-1]

    def flush(self):
        with closing(BlockingClient.connect(self.path)) as store:
            store.flush()

    def store(self):
        (pid,) = {c.pid for c in psutil.net_connections("unix") if c.laddr == str(self.path) and c.pid}
        return psutil.Process(pid)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def shard(tensor, part="", saves=True, block_size=32):
    return engine_shard(0, SPEC, kvlift.Group(tensor, AXES, block_size=block_size), "model", part, saves)


def freeze(process):
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def plain_host(stack, name="engine"):
    tensor = gaussian((2, 32, 2, 32, 64))
    host = Host(stack, [[shard(tensor)]], name)
    host.restores = lambda: host.load([*range(8, 16)]) == 256 and torch.equal(tensor[:, :8], tensor[:, 8:16])
    return host


@pytest.mark.parametrize(("parts", "copies"), [([0, 0, 0, 0], 1), ([0, 0, 1, 1], 2), ([0, 1, 2, 3], 4)])
def test_equal_shards_are_stored_once(stack, device, tmp_path, parts, copies):
    """Case 18."""
    tensors = [gaussian((2, 32, 1, 32, 576), device=device, seed=part) for part in parts]
    shards = [[shard(tensors[n], part, parts.index(part) == n)] for n, part in enumerate(parts)]
    host = Host(stack, shards, disk_path=(tmp_path,))
    host.save([*range(8)])
    host.flush()
    gauges = host.gauges()
    assert gauges["chunks"] == gauges["disk_chunks"] == 4 * copies
    assert host.load([*range(8, 16)]) == 256
    assert all(torch.equal(bits(tensor[:, :8]), bits(tensor[:, 8:16])) for tensor in tensors)


def test_an_indexer_of_another_shape_and_kernel_blocks(stack, device):
    """Case 12. The main KV's blocks are split in two, and the indexer has one row for four tokens."""
    main = gaussian((2, 64, 1, 16, 576), device=device)
    indexer = gaussian((2, 32, 1, 8, 132), torch.uint8, device)
    host = Host(stack, [[shard(main, "main", block_size=16), shard(indexer, "indexer")]])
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
    host = Host(stack, [[shard(tensor)]])
    (rank,) = host.ranks
    host.save([*range(8)])
    host.scheduler.add_request("load", Prompt(), 256)
    eventually(lambda: host.scheduler.lookup("load", 0, 256))
    host.scheduler.schedule_load("load", 256, [[*range(8, 16)]])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        late = rank.worker.fence()
    rank.start_load(*host.scheduler.take_jobs(step_tokens=0).loads, late)
    assert (rank.take_finished_loads(), rank.take_ended_jobs()) == (({"load"}, set()), {})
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
    script = "from kvlift.client.launch import *; store = EngineStore('race', Settings(1 << 20)).start()"
    script += "; print(os.fstat(store._arena_fd).st_ino); input()"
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
    host.gauges()
    host.store().kill()
    eventually(lambda: host.ranks[0].worker.metrics.total("reconnects"))
    # The scheduler's very first lookup is answered by the new store.
    lookup = host.client.start_lookup([bytes(32)], NO_REQUEST)
    eventually(lambda: host.client.poll_lookup(lookup) is not None)
    assert lookup.tier_flags == bytes(1)
    assert host.load([*range(8)]) == 0
    host.save([*range(8)])
    assert host.restores()


def test_a_store_that_misses_one_deadline_keeps_its_kv(stack):
    """Its only client is the rank, so it would exit if that closed its old connection before it had a new one."""
    tensor = gaussian((2, 32, 2, 32, 64))
    host = Host(stack, [[shard(tensor)]])
    host.save([*range(8)])
    host.client.close()
    worker, store = host.ranks[0].worker, host.store()
    freeze(store)
    try:
        # The start-up lock holds the new connection back, so the store has time to notice a closed one.
        with start_lock(30):
            assert worker.store_gauges() == {}
            store.resume()
            time.sleep(0.5)
    finally:
        store.resume()
    eventually(lambda: worker.metrics.total("reconnects") and (host.client.poll() or host.client.is_up))
    assert host.store() == store
    assert host.load([*range(8, 16)]) == 256
    assert torch.equal(tensor[:, :8], tensor[:, 8:16])


def test_an_interrupt_during_a_load_leaves_nothing_held(stack, monkeypatch):
    """vLLM's handler for SIGTERM raises `SystemExit` on the thread that leases."""

    def interrupt(*_):
        monkeypatch.undo()
        raise SystemExit

    host = plain_host(stack)
    host.save([*range(8)])
    (rank,) = host.ranks
    job = LoadJob(0, "load", NO_REQUEST, [GroupChunks(0, [*islice(Prompt().digests(""), 4)], [*range(8, 16)])], 0)
    monkeypatch.setattr("kvlift.client.spinning.receive", interrupt)
    with pytest.raises(SystemExit):
        rank.start_load(job, None)
    assert rank.worker._session._num_users == 0
    eventually(lambda: rank.worker.metrics.total("reconnects"))
    assert host.restores()


def test_a_chunk_that_left_host_memory_after_its_lookup_comes_from_disk(stack, tmp_path):
    tensor = gaussian((2, 32, 2, 32, 64))
    host = Host(stack, [[shard(tensor)]], disk_path=(tmp_path,))
    host.save([*range(8)])
    host.flush()
    digests = [*islice(Prompt().digests(""), 4)]
    for seed in range(1, 160):
        host.save([*range(16, 24)], seed)
        host.flush()
    (rank,) = host.ranks
    rank.start_load(LoadJob(0, "load", NO_REQUEST, [GroupChunks(0, digests, [*range(8, 16)])], 0), None)
    assert rank._running[0].parts[0].result().by_tier == {"disk": 256}
    assert torch.equal(tensor[:, :8], tensor[:, 8:16])


def test_a_frozen_store_is_asked_later_and_then_not_at_all(stack, monkeypatch):
    host = plain_host(stack)
    host.save([*range(8)])
    client, store, key = host.client, host.store(), bytes(32)
    host.gauges()
    freeze(store)
    monkeypatch.setattr(nonblocking, "SILENCE_SECONDS", 1000)
    # More than the socket takes, which a blocking send would wait for.
    questions = [client.start_lookup([key] * 10_000, NO_REQUEST) for _ in range(10)]
    assert [*map(client.poll_lookup, questions)] == [None] * 10
    monkeypatch.setattr(nonblocking, "SILENCE_SECONDS", 0)
    assert client.poll_lookup(questions[0]) == client.poll_lookup(client.start_lookup([key], NO_REQUEST)) == b""
    monkeypatch.undo()
    store.resume()
    eventually(lambda: client.poll_lookup(questions[-1]) == bytes(10_000))
    assert host.restores()


def test_an_answer_that_lay_unread_through_a_slow_step_costs_no_save(stack, monkeypatch):
    host = plain_host(stack)
    client, store = host.client, host.store()
    host.gauges()
    freeze(store)
    client.request_gauges()
    store.resume()
    assert select.select([client._sock], [], [], 30)[0]
    monkeypatch.setattr(nonblocking, "SILENCE_SECONDS", 0)
    host.save([*range(8)])
    monkeypatch.undo()
    assert host.restores()


def test_the_largest_lookup_needs_few_steps(stack, monkeypatch):
    client = plain_host(stack).client
    monkeypatch.setattr(nonblocking, "SPIN_SECONDS", 0.5)
    monkeypatch.setattr(nonblocking, "SILENCE_SECONDS", 10)
    question = client.start_lookup([bytes(32)] * MAX_KEYS, NO_REQUEST)
    assert not client._outbox
    eventually(lambda: client.poll_lookup(question) == bytes(MAX_KEYS))


def test_the_gauges_count_a_release_that_came_while_the_store_was_busy(monkeypatch):
    selected, go_on, attend = threading.Event(), threading.Event(), StoreServer._serve_client
    with (
        faulty_tier.serving(None, MIB) as path,
        closing(BlockingClient.connect(path)) as worker,
        closing(NonBlockingClient(path)) as client,
    ):
        eventually(lambda: client.poll() or not client.has_pending_io)
        with worker.lease(NO_REQUEST) as holding:
            holding.add([bytes(32)])
            monkeypatch.setattr(
                StoreServer, "_serve_client", lambda *own: (selected.set(), go_on.wait(30), attend(*own))
            )
            client.touch([bytes(32)], NO_REQUEST)
            client.poll()
            assert selected.wait(30)
        client.request_gauges()
        go_on.set()
        eventually(lambda: client.poll() or client._gauges)
        assert [own["leases"] for own in client.take_gauges()] == [0]
