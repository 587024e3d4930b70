"""The eviction policy's hit ratios and costs.

Usage: python -m benchmarks.eviction PART [TRACE], from the repository's root.

  workloads      the default less LRU on made-up loads; it fails if that is under -0.5 points
  hybrid [TRACE] the same for models with windows or recurrent state, in a store's index; by default on those loads
  store TRACE    `kvlift plan` beside a real store, by each kind of client
  scale          the cost of a chunk in a store of 10,000 and of 1,000,000
  calls          the store's time for each call, by policy
  length TRACE   the time of `kvlift plan` for a trace, and for one ten times as long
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
from bisect import bisect
from collections import defaultdict, deque
from functools import partial
from itertools import accumulate, islice, product
from pathlib import Path

from benchmarks.workloads import agents, chat, generate, rag, reversing, scans
from kvlift import protocol
from kvlift.core.places import PAGE
from kvlift.eviction import POLICIES, EvictionOrder

SEEDS = (101, 102)
CAPACITIES = (1000, 4000, 16000)
HYBRID_CAPACITIES = (2000, 8000, 32000, 128000)
"""In blocks of full attention alone."""
MAX_HYBRID_BLOCKS = 60000
"""A made-up load is cut off after so many."""
LOADS = {
    "coding agents": ("agents", {"gap": 15, "seconds": 2400}),
    "coding agents, longer and slower": ("agents", {"turns": 120, "pause": 12, "context": 400, "gap": 60}),
    "RAG": ("rag", {"skew": 1.1}),
    "RAG, flat popularity": ("rag", {"skew": 0.3, "documents": 800, "max_per_prompt": 1}),
    "chat with nothing to learn": ("chat", {"stay": 0.75, "pause": 120}),
    "chat with one-off scans": ("scans", {"every": 300}),
    "RAG, agents, then scans": ("shifting", {"seconds": 1200}),
    "five phases of ten minutes": ("shifting", {"seconds": 600, "phases": (scans, agents, reversing, chat, rag)}),
    "a reversal midway": ("reversing", {"pause": 120}),
}


def workloads():
    """Each cell has LRU's hit ratio and the default's gain over it, for the seed with the smaller gain."""
    from tests.support.trace_replay import planned

    worst_gain = 0
    _print_row("load", *(f"{capacity:,}" for capacity in CAPACITIES))
    for title, (name, parameters) in LOADS.items():
        traces = []
        for seed in SEEDS:
            traces.append([prompt for _, prompt in generate(name, seed, **parameters)])
        cells = []
        for capacity in CAPACITIES:
            results = []
            for trace in traces:
                lru_ratio = planned(trace, capacity, "lru")
                results.append((planned(trace, capacity) - lru_ratio, lru_ratio))
            gain, lru_ratio = min(results)
            worst_gain = min(worst_gain, gain)
            cells.append(f"{100 * lru_ratio:.1f} {100 * gain:+.1f}")
        _print_row(title, *cells)
    if worst_gain < -0.005:
        sys.exit(f"{100 * worst_gain:.2f} points below LRU")


def hybrid(path=None):
    """Each cell has LRU's hit ratio and the default's gain over it."""
    from tests.support.hybrid_replay import LAYOUTS, hybrid_hit_ratio

    traces = {}
    capacities = HYBRID_CAPACITIES
    if path:
        traces[Path(path).stem] = _read_prompts(path)
    else:
        capacities = HYBRID_CAPACITIES[:2]
        for title, (name, parameters) in LOADS.items():
            prompts = [prompt for _, prompt in generate(name, SEEDS[0], **parameters)]
            num_requests = bisect(list(accumulate(map(len, prompts))), MAX_HYBRID_BLOCKS)
            traces[title] = prompts[:num_requests]
    worst_gain = 0
    _print_row("load", "layout", *(f"{capacity:,}" for capacity in capacities))
    for (title, prompts), (layout_name, layout) in product(traces.items(), LAYOUTS.items()):
        cells = []
        for capacity in capacities:
            lru_ratio = hybrid_hit_ratio(prompts, layout, capacity, "lru")
            gain = hybrid_hit_ratio(prompts, layout, capacity, "learned") - lru_ratio
            worst_gain = min(worst_gain, gain)
            cells.append(f"{100 * lru_ratio:.1f} {100 * gain:+.2f}")
        _print_row(title, layout_name, *cells)
    if worst_gain < -0.005:
        sys.exit(f"{100 * worst_gain:.2f} points below LRU")


def store(path, requests=4000, capacity=4000):
    from tests.support.trace_replay import by_cache, by_linker, by_scheduler, planned

    logging.getLogger("kvlift").setLevel(logging.WARNING)
    prompts = _read_prompts(path)[: int(requests)]
    num_blocks = sum(map(len, prompts))
    capacity = int(capacity)
    print(f"planner: {planned(prompts, capacity):.2%}, by LRU {planned(prompts, capacity, 'lru'):.2%}")
    with tempfile.TemporaryDirectory() as folder:
        for name, replay, options in (
            ("Cache", by_cache, {}),
            ("Cache, two groups", by_cache, {"groups": 2}),
            ("Cache, on disk", by_cache, {"disk": folder}),
            ("as vLLM", by_scheduler, {}),
            ("as SGLang", by_linker, {}),
        ):
            hit_blocks = replay(prompts, capacity, **options).total()
            print(f"{name}: {hit_blocks / num_blocks:.2%}", flush=True)


def scale():
    _print_row("chunks", "policy", "µs a chunk", "a request, µs: median, 99.9%, worst", "peak memory, MiB")
    for capacity in (10_000, 1_000_000):
        for policy_name in POLICIES:
            # Each has a process, whose memory is then this store's.
            child = multiprocessing.get_context("fork").Process(target=_print_costs, args=(policy_name, capacity))
            child.start()
            child.join()


def _print_costs(policy_name, capacity):
    peak_kib_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    chunk_counts, micros = zip(*_time_requests(policy_name, capacity), strict=True)
    added_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib_before
    micros_per_chunk = sum(micros) / sum(chunk_counts)
    sorted_micros = sorted(micros)
    quantiles = [sorted_micros[int(fraction * (len(micros) - 1))] for fraction in (0.5, 0.999, 1)]
    shown_quantiles = ", ".join(f"{quantile:.0f}" for quantile in quantiles)
    _print_row(f"{capacity:,}", policy_name, f"{micros_per_chunk:.2f}", shown_quantiles, added_kib >> 10)


def _time_requests(policy_name, capacity):
    """Run conversations in a full store with a full history. Yield each request's chunks and CPU microseconds."""
    policy = POLICIES[policy_name]()
    order = EvictionOrder()
    stored = set()
    rng = random.Random(0)
    # Only the conversations' ids are kept, so that the keys in memory are the policy's.
    open_conversations = deque(maxlen=capacity // 50)
    num_warm_up_requests = max(4000, capacity // 6)
    for index in range(num_warm_up_requests + 6000):
        if open_conversations and rng.random() < 0.4:
            conversation, num_chunks = open_conversations.popleft()
            continue_probability = 0.7
        else:
            conversation = rng.randbytes(28)
            num_chunks = 120
            continue_probability = 0.3
        if rng.random() < continue_probability:
            open_conversations.append((conversation, num_chunks + 16))
        prefix = _keys(conversation, num_chunks)
        hit = [key for key in prefix if key in stored]
        missing = [key for key in prefix if key not in stored]
        num_excess = max(0, len(stored) + len(missing) - capacity)

        start = time.thread_time()
        order.touch(hit)
        victims = list(islice(order.victims(), num_excess))
        for key in victims:
            order.forget(key)
        order.touch(prefix)
        order.apply_ttls(prefix, policy.assign_ttls(prefix, capacity))
        seconds = time.thread_time() - start

        stored.difference_update(victims)
        stored.update(missing)
        if index >= num_warm_up_requests:
            yield num_chunks, 1e6 * seconds


class _TimedStore:
    """A store that is called through its own dispatch, without a socket."""

    def __init__(self, policy_name, capacity):
        from kvlift.store.config import StoreConfig
        from kvlift.store.connection import ClientConnection
        from kvlift.store.server import StoreServer

        server = StoreServer(StoreConfig(capacity * PAGE, eviction=policy_name), [])
        self._handle = partial(server._handler.handle, ClientConnection(None, operator_only=False))
        self.micros_by_label = defaultdict(list)

    def serve(self, keys):
        """Make the calls of one request: a lookup, a load if that hit, and a save."""
        tier_flags = self._call(protocol.LookupRequest(keys), "lookup")
        if all(tier_flags):
            self._call(protocol.PromiseRequest(keys), "after a lookup: promise")
            lease = self._call(protocol.LeaseRequest(keys), "load: lease").lease
            self._call(protocol.ReleaseRequest(lease), "after a load: release")

        lease = self._call(protocol.LeaseRequest(keys)).lease
        missing = keys[sum(tier_flags) :]
        reserve = protocol.ReserveRequest(lease, missing, [PAGE] * len(missing), kv_bytes=1)
        commit = protocol.CommitRequest(lease, True)
        # Only the saves of whole prefixes are timed.
        if len(missing) == len(keys):
            self._call(reserve, "save: reserve")
            self._call(commit, "after a save: commit")
        else:
            self._call(reserve)
            self._call(commit)

    def _call(self, request, label=None):
        start = time.thread_time()
        reply = self._handle(request)
        seconds = time.thread_time() - start
        if label:
            self.micros_by_label[label].append(1e6 * seconds)
        return reply


def calls(chunks=128, capacity=8192):
    rng = random.Random(0)
    stores = [_TimedStore(policy_name, int(capacity)) for policy_name in POLICIES]
    open_conversations = deque(maxlen=100)
    for _ in range(3000):
        if len(open_conversations) > 20 and rng.random() < 0.5:
            conversation = open_conversations.popleft()
            continue_probability = 0.8
        else:
            conversation = rng.randbytes(28)
            continue_probability = 0.3
        if rng.random() < continue_probability:
            open_conversations.append(conversation)
        # Each store goes first as often, and gets keys of its own, whose hashes Python has not cached yet.
        for timed_store in rng.sample(stores, len(stores)):
            timed_store.serve(_keys(conversation, int(chunks)))

    _print_row(f"call, {chunks} chunks, µs", *POLICIES)
    for label in stores[0].micros_by_label:
        medians = [statistics.median(timed_store.micros_by_label[label]) for timed_store in stores]
        _print_row(label, *(f"{median:.0f}" for median in medians))


def length(path):
    prompts = _read_prompts(path)
    once = _time_plan(prompts, num_copies=1)
    tenfold = _time_plan(prompts, num_copies=10)
    print(f"{once:.1f} s of CPU, and {tenfold:.1f} s for ten times as much: {tenfold / once:.1f}x")


def _time_plan(prompts, num_copies):
    """Return the CPU seconds of `kvlift plan` for copies of a trace that share no blocks."""
    num_ids = 1 + max(map(max, prompts))
    with tempfile.NamedTemporaryFile("w") as file:
        for copy in range(num_copies):
            for prompt in prompts:
                hash_ids = [copy * num_ids + block_id for block_id in prompt]
                print(json.dumps({"hash_ids": hash_ids}), file=file)
        file.flush()
        command = [sys.executable, "-m", "kvlift.cli", "plan", file.name, "--capacity-blocks=4000", "--json"]
        seconds_before = _children_cpu_seconds()
        subprocess.run(command, check=True, capture_output=True)
        return _children_cpu_seconds() - seconds_before


def _children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _keys(conversation, num_chunks):
    return [conversation + chunk.to_bytes(4) for chunk in range(num_chunks)]


def _read_prompts(path):
    return [json.loads(line)["hash_ids"] for line in Path(path).read_text().splitlines()]


def _print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (workloads, hybrid, store, scale, calls, length)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    parts[sys.argv[1]](*sys.argv[2:])
