"""kvlift's loads and saves beside the link and the peers, in one run.

python benchmarks/transfer.py REAL_KV [--json FILE] [--chart SVG] [--peers] [--only SECTION ...]

The arena is 4 GiB, and has turned over ten times under prefixes of random lengths before anything is timed. The link's
copies take turns with each row's, since its speed drifts. Restored KV is compared bit for bit. Packing's ceiling for
bf16 is 1.46x the link: the gap to it is the Python before the first DMA, and the pauses between DMAs.
LMCache 0.5.3 is its last release that is built for torch 2.11.
"""

import argparse
import json
import logging
import mmap
import random
import threading
import time
from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from chart import draw
from peers import PEERS
from synthetic import SYNTHETIC

import kvlift
from kvlift.tools.bench import LLAMA_3_8B, HostLink, KVShape, KVWorkload, timed
from kvlift.transfer import mover_for
from kvlift.transfer.chunk import ChunkFormat, StoredChunk
from kvlift.transfer.mover import ChunkBatch, ChunkRead
from kvlift.transfer.places import capacity, end_to_end
from kvlift.units import GIB, parse_size

MLA = KVShape(61, 1, 1, 576)
SMOLLM2 = KVShape(30, 2, 3, 64)
TURNOVERS = 10


class Run:
    def __init__(self, options):
        self.device, self.size, self.repeats = torch.device(options.device), options.size, options.repeats
        self.link = HostLink(self.size, self.device)
        real = torch.load(options.real_kv)
        self.real = real["kv"].to(self.device)
        card = torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU"
        self.results = {"device": card, "torch": torch.__version__, "bytes": self.size, "rows": []}
        self.results["kv_of"] = real["model"]

    def report(self, section, name, **figures):
        self.results["rows"].append({"section": section, "name": name, **figures})
        print(f"{section:9} {name:48}", *(f"{key} {value:.3f}" for key, value in figures.items()), flush=True)

    def report_rates(self, name, comparison, **figures):
        self.report("speed", name, **comparison.figures(), **figures)

    def tiled(self, layer, shape):
        """Real heads side by side, repeated along the tokens. Rows that have no V axis mix keys and values."""
        halves, tokens, heads, dim = shape
        real = self.real.movedim(1, 0).flatten(1, 2) if halves == 2 else self.real.flatten(0, 2)[None]
        count = heads * dim // real.shape[3]
        picked = real[:, (layer * count + torch.arange(count)) % real.shape[1]]
        return picked[:, :, torch.arange(tokens) % real.shape[2]].transpose(1, 2).reshape(shape)

    def workload(self, shape=LLAMA_3_8B, **options):
        return KVWorkload(shape, self.size, self.device, **{"values": self.tiled, **options})

    @contextmanager
    def aged(self, work, packing, **settings):
        """A cache whose arena has turned over, under prefixes of all lengths and hits that reorder them."""
        with kvlift.Cache(work.kv, "benchmark", host_size=4 * self.size, packing=packing, **settings) as cache:
            chance, recent, stored = random.Random(0), deque(maxlen=8), 0
            while stored < TURNOVERS * 4 * self.size:
                tokens = 64 * chance.randint(1, len(work.tokens) // 64)
                recent.append(work.save(cache, tokens))
                stats = cache.stats()
                stored += tokens * work.token_bytes * stats.stored_bytes / stats.kv_bytes
                cache.load(
                    work.tokens[: chance.randint(64, len(work.tokens))], work.target, chance.choice(recent)
                ).result()
            yield cache

    @contextmanager
    def long_prefix(self, **settings):
        """A lookup's cost doesn't depend on the size of chunks, and small ones let 128k tokens fit."""
        small, tokens = torch.zeros(1, 2048, 64, 8, device=self.device), np.arange(128 * 1024)
        with kvlift.Cache(kvlift.PagedKV(small, "block token dim"), "benchmark", host_size="64MB", **settings) as cache:
            cache.save(tokens, range(2048)).result()
            yield cache, tokens

    def cache_row(self, name, work, packing, layers=None):
        with self.aged(work, packing) as cache:
            comparison, stats = work.compare(cache, self.link, self.repeats, layers), cache.stats()
            salt, calls = work.save(cache), {"load": [], "save": []}
            for number in range(self.repeats):
                for operation, call in (
                    ("load", partial(cache.load, work.tokens, work.target, salt, layers=layers)),
                    ("save", partial(cache.save, work.tokens, work.source, f"call {number}")),
                ):
                    start = time.perf_counter()
                    job = call()
                    calls[operation].append((time.perf_counter() - start) * 1e3 * GIB / work.size)
                    job.result()
        costs = {f"{operation}_call_ms": median(times) for operation, times in calls.items()}
        self.report_rates(name, comparison, held=stats.kv_bytes / stats.capacity_bytes, **costs)

    def peers(self):
        for name, peer in PEERS.items():
            self.report_rates(name, peer(self.link, self.repeats))

    def raw(self):
        self.report_rates("link", self.link.beside(self.link.load, self.link.save, self.size, self.repeats))
        self.report_rates("raw, bare mover", self.bare_mover(self.workload()))
        self.cache_row("raw", self.workload(), "off")
        self.cache_row("raw, blocks of 1", self.workload(block_size=1), "off")
        self.cache_row("raw, MLA", self.workload(MLA), "off")

    def packed(self):
        self.cache_row("packed", self.workload(), "on")
        self.cache_row("packed, layer by layer", self.workload(), "on", layers=range(LLAMA_3_8B.layers))

    def shapes(self):
        def noise(layer, shape):
            return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=self.device).view(torch.bfloat16)

        self.cache_row("packed, blocks of 1", self.workload(block_size=1), "on")
        self.cache_row("packed, MLA", self.workload(MLA), "on")
        self.cache_row("packed, SmolLM2's shape", self.workload(SMOLLM2), "on")
        self.cache_row("packed, fp16", self.workload(dtype=torch.float16), "on")
        self.cache_row("packed, fp8 e4m3", self.workload(dtype=torch.float8_e4m3fn), "on")
        self.cache_row("packed, fp8 e5m2", self.workload(dtype=torch.float8_e5m2), "on")
        self.cache_row("packing on, random bits", self.workload(values=noise), "on")

    def bare_mover(self, work):
        mover, group = mover_for(work.kv.device, pin=True), work.kv.groups["kv"]
        format = ChunkFormat(group, 64)
        source, target = (
            blocks.astype(np.int32).reshape(-1, 64 // work.block_size) for blocks in (work.source, work.target)
        )
        keys, places = [bytes(32)] * len(source), end_to_end([format.raw_size] * len(source))
        chunks = [StoredChunk(place, format.raw_size, False) for place in places]
        mover.attach(memoryview(mmap.mmap(-1, sum(map(capacity, places)))))
        limit = mover.batch_limit(ChunkBatch(group, format, source))

        def save():
            fence = mover.fence()
            for start in range(0, len(source), limit):
                part = slice(start, start + limit)
                transfer = mover.stage(ChunkBatch(group, format, source[part]), keys[part], False, fence).write(
                    places[part]
                )
            transfer.wait(spin=True)

        def load():
            read = ChunkRead(ChunkBatch(group, format, target), chunks, range(work.shape.layers))
            mover.load([read], None, mover.fence()).wait(spin=True)

        comparison = self.link.beside(load, save, work.size, self.repeats)
        work.check(load)
        mover.close()
        return comparison

    def latency(self):
        work = self.workload()
        for packing in ("off", "on"):
            with self.aged(work, packing) as cache:
                load = partial(cache.load, work.tokens[:256], work.target[:16], work.save(cache))
                self.report(
                    "latency",
                    f"256-token load, packing {packing}",
                    ms=1e3 * median(timed(lambda load=load: load().result()) for _ in range(101)),
                )
        with self.long_prefix() as (cache, tokens):
            for name, salt, expected in (("hit", None, len(tokens)), ("miss", "other", 0)):
                assert cache.lookup(tokens, salt) == expected
                self.report(
                    "latency",
                    f"128k-token lookup, {name}",
                    ms=1e3 * median(timed(partial(cache.lookup, tokens, salt)) for _ in range(31)),
                )

    def policies(self):
        """What the default eviction costs against LRU. The two stores take turns, call by call."""
        work, times = self.workload(), defaultdict(lambda: defaultdict(list))
        with ExitStack() as stack:
            caches = {
                name: (
                    stack.enter_context(self.aged(work, "on", eviction=name)),
                    *stack.enter_context(self.long_prefix(eviction=name)),
                )
                for name in ("learned", "lru")
            }
            for number in range(4 * self.repeats):
                for name, (cache, small, tokens) in sorted(caches.items(), reverse=number % 2):
                    calls = {
                        "save": partial(cache.save, work.tokens, work.source, f"turn {number}"),
                        "load": partial(cache.load, work.tokens, work.target, f"turn {number}"),
                    }
                    for operation, call in calls.items():
                        # As in the other rows.
                        getattr(self.link, operation)()
                        times[operation][name].append(timed(lambda call=call: call().result()))
                    times["128k-token lookup, miss"][name].append(timed(partial(small.lookup, tokens, "other")))
                    times["128k-token lookup, hit"][name].append(timed(partial(small.lookup, tokens)))
            for cache, _, _ in caches.values():
                work.check(partial(work.load, cache, f"turn {number}"))
        for operation, by_policy in times.items():
            learned, lru = (1e3 * median(by_policy[name]) for name in caches)
            self.report("policies", operation, learned_ms=learned, lru_ms=lru, ratio=learned / lru)

    def capacity(self):
        for name, values in SYNTHETIC.items():
            work = self.workload(values=lambda layer, shape, values=values: values(shape, self.device))
            with self.aged(work, "on") as cache:
                stats = cache.stats()
            self.report(
                "capacity",
                name,
                held=stats.kv_bytes / stats.capacity_bytes,
                raw_share=stats.raw_chunks / stats.saved_chunks,
            )

    def beside(self):
        """What continuous loads cost the model, and what a busy engine thread costs a load."""
        work = self.workload()
        with self.aged(work, "on") as cache:
            salt = work.save(cache)
            for batch, rounds in ((8192, 50), (32, 1500)):
                model = _matmuls(batch)
                for name, layers in (("whole chunks", None), ("layer by layer", range(LLAMA_3_8B.layers))):
                    # The clocks settle under load, so each timing is set against one before and one after it.
                    model(2 * rounds)
                    ratios, rates, alone = [], [], [model(rounds)]
                    for _ in range(3):
                        with _loading(cache, work, salt, layers, rates):
                            beside = model(rounds)
                        alone.append(model(rounds))
                        ratios.append(2 * beside / sum(alone[-2:]))
                    self.report(
                        "beside",
                        f"matmul of batch {batch}, {name}",
                        slowdown=median(ratios),
                        load_gbps=median(rates) / 1e9,
                    )
            with _in_background(lambda: sum(range(1000))):
                rates = work.compare(cache, self.link, 3).measured
            self.report("beside", "a busy Python thread", load_gbps=rates.load / 1e9, save_gbps=rates.save / 1e9)


def _matmuls(batch):
    """Times rounds of four products with Llama-3-8B's MLP weights, replayed from a graph as engines do."""
    weights = torch.randn(4, 4096, 14336, dtype=torch.bfloat16, device="cuda")
    inputs = torch.randn(batch, 4096, dtype=torch.bfloat16, device="cuda")
    inputs @ weights[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            inputs @ weight

    def run(rounds, _alive=(weights, inputs)):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True, blocking=True)
        start.record()
        for _ in range(rounds):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return run


@contextmanager
def _loading(cache, work, salt, layers, rates):
    """Keep two loads in flight, from a stream of their own, and append the rate that they reach."""
    stream, jobs, ends = torch.cuda.Stream(), deque(), []

    def one_more():
        with torch.cuda.stream(stream):
            jobs.append(cache.load(work.tokens, work.target, salt, layers=layers))
        if len(jobs) > 1:
            assert jobs.popleft().result().tokens == len(work.tokens)
            ends.append(time.perf_counter())

    with _in_background(one_more):
        yield
        rates.append(work.size * (len(ends) - 1) / (ends[-1] - ends[0]))
    jobs.pop().result()


@contextmanager
def _in_background(action):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def main():
    sections = ["raw", "packed", "shapes", "latency", "policies", "capacity", "beside"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_kv", type=Path, help="from real_kv.py")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--peers", action="store_true", help="also time LMCache and SGLang, which must be importable")
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", type=parse_size, default=GIB)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    torch.manual_seed(0)
    run = Run(options)
    print(run.results["device"], "torch", torch.__version__, "KV of", run.results["kv_of"])
    for section in options.only + ["peers"] * options.peers:
        getattr(run, section)()
        if options.json:
            options.json.write_text(json.dumps(run.results, indent=1) + "\n")
    if options.chart:
        draw(run.results, options.chart)


if __name__ == "__main__":
    main()
