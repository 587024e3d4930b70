"""Whether time and memory grow faster than the work: with ten times the prefix, and with up to 16 clients.

Usage: python benchmarks/scale.py [PART...], of cache, hybrid, disk, scheduler, linker and clients. It needs no GPU.

A token is 32 bytes, so what is measured is kvlift's bookkeeping and not the copies. Time is CPU time, the least of
three runs. "Growth" is the cost of one unit of work at the large size over that at the small: 1 is linear.
"""

import logging
import multiprocessing
import sys
import tempfile
import time
import tracemalloc
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch

import kvlift
from kvlift.client.launch import NamedStore, PrivateStore
from kvlift.client.nonblocking import NonBlockingClient
from kvlift.config import Settings
from kvlift.core import keys
from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import KVGroupSpec
from kvlift.core.places import PAGE
from kvlift.engines.sglang.linker_scheduler import ChunksToSave, LinkerScheduler
from kvlift.engines.vllm.job_runner import JobRunner
from kvlift.scheduler.scheduler import OffloadScheduler
from kvlift.units import MIB
from kvlift.worker import OffloadWorker
from kvlift.worker.shards import engine_shard

SMALL, LARGE, REPEATS = 102_400, 1_024_000, 3
BLOCK, CHUNK, STEP, AXES = 16, 64, 8192, "block token dim"
SPEC = KVGroupSpec(CHUNK, BLOCK, None)
CLIENTS, REQUESTS, REQUEST_TOKENS = (1, 2, 4, 8, 16), 40, 8192


class Store:
    def __init__(self, tokens, **settings):
        """With room for so many tokens of one group."""
        self._launcher = PrivateStore(Settings(host_size=tokens // CHUNK * PAGE, **settings))
        self._owner, self.path = self._launcher.start(), self._launcher.path
        self._process = psutil.Process(self._launcher._process.pid)
        self._before = self._private()

    @property
    def seconds(self):
        """Once it has read all that it was sent. `cpu_times` counts in steps of 10 ms."""
        self._owner.gauges()
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    @property
    def memory(self):
        """What it has taken since it started, besides the arena."""
        return self._private() - self._before

    def close(self):
        self._owner.close()
        self._launcher.reap()

    def _private(self):
        used = self._process.memory_info()
        return used.rss - used.shared


def pages(tokens):
    return torch.ones((1, tokens // BLOCK, BLOCK, 16), dtype=torch.bfloat16)


# Each of these yields its store, and then the name of each step once it is done.


def cache(length, groups=(("full", {}),)):
    kv = kvlift.PagedKV({name: kvlift.Group(pages(length), AXES, **rule) for name, rule in groups})
    tokens, blocks = np.arange(length), dict.fromkeys(kv.groups, np.arange(length // BLOCK))
    with closing(Store(length * len(groups))) as store, kvlift.Cache(kv, "m", store=store.path) as cache:
        yield store
        assert cache.save(tokens, blocks).result().tokens == length
        yield "save"
        assert cache.lookup(tokens) == length
        yield "lookup"
        assert cache.load(tokens, blocks).result().by_tier == {"host": length}
        yield "load"
        assert cache.save(tokens, blocks, "another").result().tokens == length
        yield "save that evicts"


def disk(length):
    kv, tokens, blocks = kvlift.PagedKV(pages(length), AXES), np.arange(length), np.arange(length // BLOCK)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Store(SMALL // 4, disk_path=(Path(folder),), disk_size=256 * MIB)) as store,
        kvlift.Cache(kv, "m", store=store.path) as cache,
    ):
        yield store
        assert cache.save(tokens, blocks).result().tokens == length
        cache.flush()
        yield "save through 25k tokens of RAM"
        assert cache.lookup(tokens) == length
        yield "lookup"
        loaded = cache.load(tokens, blocks).result()
        assert loaded.tokens == length
        assert loaded.by_tier["disk"] >= length - SMALL // 4
        yield "load"


def scheduler(length):
    shard, table = engine_shard(0, SPEC, kvlift.Group(pages(length), AXES), "m", 0, True), [[*range(length // BLOCK)]]
    engine = SimpleNamespace(num_prompt_tokens=length + 1, may_load=True, max_save_tokens=length)
    engine.digests = partial(keys.token_digests, np.arange(length, dtype="<u4").tobytes(), CHUNK)
    engine.context = NO_REQUEST
    engine.on_saved = engine.on_closed = engine.hold = engine.release = lambda *_: None
    with (
        closing(Store(length)) as store,
        closing(JobRunner(OffloadWorker.for_rank([shard], Settings(store=store.path), "", "m"))) as rank,
        closing(NonBlockingClient(store.path)) as client,
    ):
        offload = OffloadScheduler([SPEC], [shard], 1, client, engine)

        def step():
            orders = offload.take_jobs(step_tokens=0)
            for load in orders.loads:
                rank.start_load(load, None)
            if orders.save:
                rank.start_save(orders.save, None)
            rank.drain()
            for job, ok in rank.take_ended_jobs().items():
                assert ok
                offload.report_job(job, ok)
            client.poll()
            while client.has_pending_io or client._outbox:
                time.sleep(0.001)
                client.poll()

        def look_up(name):
            offload.add_request(name, engine, length)
            while (hit := offload.lookup(name, 0, length)) is None:
                time.sleep(0.001)
            return hit

        yield store
        assert look_up("first") == 0
        for start in range(0, length, STEP):
            offload.on_step("first", start, min(length, start + STEP), lambda: table)
            step()
        offload.finish_request("first", length, lambda: table)
        step()
        yield f"save in steps of {STEP}"
        assert look_up("second") == length
        yield "lookup"
        assert offload.schedule_load("second", length, table) == {"host": length}
        step()
        yield "load"


def linker(length):
    shard, blocks = engine_shard(0, SPEC, kvlift.Group(pages(length), AXES), "m", 0, True), np.arange(length // BLOCK)
    digests = [*keys.token_digests(np.arange(length, dtype="<u4").tobytes(), CHUNK, None)]
    with (
        closing(Store(length)) as store,
        closing(OffloadWorker([shard], Settings(), NamedStore(store.path), "m")) as worker,
        closing(LinkerScheduler(worker, 1)) as linker_scheduler,
    ):
        yield store
        linker_scheduler.save(lambda: {0: ChunksToSave(digests, blocks)}, len(digests))
        assert linker_scheduler.pop_save()
        yield "save"
        assert linker_scheduler.lookup("", digests)[0][-1] == len(digests)
        yield "lookup"
        assert (
            linker_scheduler.load([linker_scheduler.accept(digests[-1], length)], [{0: blocks}], None).result().tokens
        )
        yield "load"


def measure(steps):
    """For each step: the client's seconds, the store's, the client's peak of memory, and the store's memory."""
    store, costs = next(steps), {}
    while True:
        tracemalloc.reset_peak()
        theirs, memory, ours = store.seconds, tracemalloc.get_traced_memory()[0], time.process_time()
        if not (name := next(steps, None)):
            return costs
        ours, memory = time.process_time() - ours, tracemalloc.get_traced_memory()[1] - memory
        costs[name] = ours, store.seconds - theirs, memory, store.memory


def costs_of(part, length):
    timed = [measure(part(length)) for _ in range(REPEATS)]
    tracemalloc.start()
    traced = measure(part(length))
    tracemalloc.stop()
    least = {name: np.min([run[name] for run in timed], 0) for name in traced}
    return {name: (*1000 * own[:2], traced[name][2] / MIB, own[3] / MIB) for name, own in least.items()}


def prefixes(title, part):
    small, large = costs_of(part, SMALL), costs_of(part, LARGE)
    for name in small:
        cells = [
            f"{few:.1f} → {many:.1f} ({many / few * SMALL / LARGE:.1f})"
            for few, many in zip(small[name], large[name], strict=True)
        ]
        print(f"| {title}: {name} | {' | '.join(cells)} |", flush=True)


def client(number, store, gate, results):
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    tokens, blocks = np.arange(REQUEST_TOKENS), np.arange(REQUEST_TOKENS // BLOCK)
    with kvlift.Cache(kvlift.PagedKV(pages(REQUEST_TOKENS), AXES), "m", store=store) as cache:
        gate.wait()
        began = time.process_time()
        for salt in (f"{number} {request}" for request in range(REQUESTS)):
            cache.save(tokens, blocks, salt).result()
            assert cache.lookup(tokens, salt) == REQUEST_TOKENS
            assert cache.load(tokens, blocks, salt).result().by_tier == {"host": REQUEST_TOKENS}
        used = psutil.Process().memory_info()
        results.put((time.process_time() - began, used.rss - used.shared))
        gate.wait()


def crowd(count):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "kvlift.cache"])
    gate, results = processes.Barrier(count + 1, timeout=300), processes.Queue()
    with closing(Store(count * REQUESTS * REQUEST_TOKENS)) as store:
        clients = [processes.Process(target=client, args=(n, store.path, gate, results)) for n in range(count)]
        for own in clients:
            own.start()
        while gate.n_waiting < count and all(own.is_alive() for own in clients):
            time.sleep(0.05)
        began = store.seconds
        gate.wait()
        seconds, memory = np.mean([results.get(timeout=300) for _ in clients], 0)
        costs = 1000 * seconds / REQUESTS, 1000 * (store.seconds - began) / REQUESTS / count
        costs += memory / MIB, store.memory / MIB / count
        gate.wait()
        for own in clients:
            own.join()
    return costs


def main(wanted):
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    hybrid = partial(cache, groups=(("full", {}), ("window", {"window": 4096})))
    parts = {"cache": cache, "hybrid": hybrid, "disk": disk, "scheduler": scheduler, "linker": linker}
    if unknown := {*wanted} - {*parts, "clients"}:
        sys.exit(f"there is no part {unknown.pop()!r}")
    if chosen := [name for name in parts if name in (wanted or parts)]:
        print("| 100k → 1M tokens (growth) | client, ms | store, ms | client's peak, MiB | store, MiB |")
        print("|---|---|---|---|---|")
    for name in chosen:
        prefixes(name, parts[name])
    if not wanted or "clients" in wanted:
        print(f"\nEach client saves, looks up and loads {REQUESTS} prefixes of {REQUEST_TOKENS} tokens.\n")
        print("| clients | client, ms a prefix | store, ms a prefix | a client, MiB | store, MiB a client |")
        print("|---|---|---|---|---|")
        for count in CLIENTS:
            costs = np.min([crowd(count) for _ in range(REPEATS)], 0)
            print(f"| {count} | {' | '.join(f'{cost:.2f}' for cost in costs)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
