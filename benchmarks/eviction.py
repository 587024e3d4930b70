"""The eviction policy's hit ratios and costs.

Usage: python -m benchmarks.eviction PART [TRACE], from the repository's root.

  workloads      the default less LRU on made-up loads; it fails if that is under -0.5 points
  store TRACE    the planner beside a real store, by each kind of client
  scale          the cost of a chunk in a store of 10,000 and of 1,000,000
  calls          the store's time for each call, by policy
  length TRACE   the planner's time for a trace, and for one ten times as long
"""

import json
import logging
import multiprocessing
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from itertools import islice
from pathlib import Path

from benchmarks.workloads import agents, chat, generate, rag, reversing, scans
from kvlift.eviction import POLICIES, Order

SEEDS, CAPACITIES = (101, 102), (1000, 4000, 16000)
LOADS = {
    "coding agents": ("agents", {"gap": 15, "seconds": 2400}),
    "coding agents, longer and slower": ("agents", {"turns": 120, "pause": 12, "context": 400, "gap": 60}),
    "RAG": ("rag", {"skew": 1.1}),
    "RAG, flat popularity": ("rag", {"skew": 0.3, "documents": 800, "each": 1}),
    "chat with nothing to learn": ("chat", {"stay": 0.75, "pause": 120}),
    "chat with one-off scans": ("scans", {"every": 300}),
    "RAG, agents, then scans": ("shifting", {"seconds": 1200}),
    "five phases of ten minutes": ("shifting", {"seconds": 600, "phases": (scans, agents, reversing, chat, rag)}),
    "a reversal midway": ("reversing", {"pause": 120}),
}


def workloads():
    from tests.support.trace_replay import planned

    worst = 0
    print("| load |", " | ".join(f"{capacity:,}" for capacity in CAPACITIES), "|")
    for title, (name, parameters) in LOADS.items():
        traces, cells = [[own for _, own in generate(name, seed, **parameters)] for seed in SEEDS], []
        for capacity in CAPACITIES:
            gain, lru = min((planned(own, capacity) - (lru := planned(own, capacity, "lru")), lru) for own in traces)
            worst = min(worst, gain)
            cells.append(f"{100 * lru:.1f} {100 * gain:+.1f}")
        print(f"| {title} |", " | ".join(cells), "|", flush=True)
    sys.exit(f"{100 * worst:.2f} points below LRU" if worst < -0.005 else 0)


def store(path, requests=4000, capacity=4000):
    from tests.support.trace_replay import by_cache, by_linker, by_scheduler, planned

    logging.getLogger("kvlift").setLevel(logging.WARNING)
    prompts = _prompts(path)[: int(requests)]
    blocks, capacity = sum(map(len, prompts)), int(capacity)
    print(f"planner: {planned(prompts, capacity):.2%}, by LRU {planned(prompts, capacity, 'lru'):.2%}")
    with tempfile.TemporaryDirectory() as folder:
        for name, client, options in (
            ("Cache", by_cache, {}),
            ("Cache, two groups", by_cache, {"groups": 2}),
            ("Cache, on disk", by_cache, {"disk": folder}),
            ("as vLLM", by_scheduler, {}),
            ("as SGLang", by_linker, {}),
        ):
            print(f"{name}: {client(prompts, capacity, **options).total() / blocks:.2%}", flush=True)


def scale():
    print("| chunks | policy | µs a chunk | a request, µs: median, 99.9%, worst | peak memory, MiB |", flush=True)
    for capacity in (10_000, 1_000_000):
        for name in POLICIES:
            # A process each, whose memory is then this store's.
            (child := multiprocessing.get_context("fork").Process(target=_scale, args=(name, capacity))).start()
            child.join()


def _scale(name, capacity):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    chunks, times = zip(*_churn(name, capacity), strict=True)
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    each, times = sum(times) / sum(chunks), sorted(times)
    spread = ", ".join(f"{times[int(part * (len(times) - 1))]:.0f}" for part in (0.5, 0.999, 1))
    print(f"| {capacity:,} | {name} | {each:.2f} | {spread} | {size >> 10} |", flush=True)


def _churn(name, capacity):
    """Conversations in a full store with a full history. Yields each request's chunks and the CPU's microseconds."""
    policy, order, stored, chance = POLICIES[name](), Order(), set(), random.Random(0)
    # Only seeds are kept, so that the keys in memory are the policy's.
    waiting = deque(maxlen=capacity // 50)
    for number in range(-max(4000, capacity // 6), 6000):
        returns = waiting and chance.random() < 0.4
        seed, length = waiting.popleft() if returns else (chance.randbytes(28), 120)
        waiting += [(seed, length + 16)] * (chance.random() < (0.7 if returns else 0.3))
        prefix = [seed + chunk.to_bytes(4) for chunk in range(length)]
        hit, new = [*filter(stored.__contains__, prefix)], [key for key in prefix if key not in stored]
        began = time.thread_time()
        order.touch(hit)
        for key in (victims := [*islice(order.victims(), max(0, len(stored) + len(new) - capacity))]):
            order.forget(key)
        order.touch(prefix)
        order.settle(prefix, policy.judge(prefix, capacity))
        spent = time.thread_time() - began
        stored.difference_update(victims)
        stored.update(new)
        if number >= 0:
            yield length, 1e6 * spent


def calls(chunks=128, capacity=8192):
    """Through the server's own dispatch, without a socket."""
    from kvlift import protocol as ask
    from kvlift.store.config import StoreConfig
    from kvlift.store.server import Server, _Client

    chance, times = random.Random(0), defaultdict(list)
    servers = {name: Server(StoreConfig(capacity * ask.PAGE, eviction=name), []) for name in POLICIES}
    clients, waiting = {name: _Client(None) for name in servers}, deque(maxlen=100)

    def call(name, label, request):
        began = time.thread_time()
        answer = servers[name]._answer(clients[name], request)
        times[label, name].append(1e6 * (time.thread_time() - began))
        return answer

    for _ in range(3000):
        returns = len(waiting) > 20 and chance.random() < 0.5
        seed = waiting.popleft() if returns else chance.randbytes(28)
        waiting += [seed] * (chance.random() < (0.8 if returns else 0.3))
        for name in chance.sample([*servers], len(servers)):
            keys = [seed + chunk.to_bytes(4) for chunk in range(chunks)]
            stored = call(name, "lookup: Probe", ask.LookupRequest(keys))
            if all(stored):
                call(name, "after a lookup: Promise", ask.PromiseRequest(keys))
                call(
                    name,
                    "after a load: Release",
                    ask.ReleaseRequest(call(name, "load: Lease", ask.LeaseRequest(keys)).lease),
                )
            lease, new = call(name, "", ask.LeaseRequest(keys)).lease, [*keys[sum(stored) :]]
            call(name, "save: Reserve" * (len(new) == chunks), ask.ReserveRequest(lease, new, [ask.PAGE] * len(new), 1))
            call(name, "after a save: Commit" * (len(new) == chunks), ask.CommitRequest(lease, True))
    print(f"| call, {chunks} chunks, µs |", " | ".join(servers), "|")
    for label in filter(None, dict.fromkeys(label for label, _ in times)):
        print(f"| {label} |", " | ".join(f"{statistics.median(times[label, own]):.0f}" for own in servers), "|")


def length(path):
    prompts, seconds = _prompts(path), []
    ids = 1 + max(map(max, prompts))
    for copies in (1, 10):
        with tempfile.NamedTemporaryFile("w") as file:
            for copy in range(copies):
                file.writelines(json.dumps({"hash_ids": [copy * ids + n for n in own]}) + "\n" for own in prompts)
            file.flush()
            command = [sys.executable, "-m", "kvlift.cli", "plan", file.name, "--capacity-blocks=4000", "--json"]
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    print(f"{seconds[0]:.1f} s of CPU, and {seconds[1]:.1f} s for ten times as much: {seconds[1] / seconds[0]:.1f}x")


def _prompts(path):
    return [json.loads(line)["hash_ids"] for line in Path(path).read_text().splitlines()]


if __name__ == "__main__":
    parts = {own.__name__: own for own in (workloads, store, scale, calls, length)}
    parts[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] and sys.argv[1] in parts else sys.exit(__doc__)
