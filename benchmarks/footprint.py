"""What a cache costs at start: time to the first hit, memory, and the engine's latency while pinning goes on.

    python benchmarks/footprint.py HOST_SIZE

Run it once before, so that Triton's cache holds the kernels.
"""

import json
import sys
import time
from statistics import median

import psutil
import torch

import kvlift
from kvlift.tools.bench import LLAMA_3_8B, KVWorkload, timed
from kvlift.units import MIB, parse_size


def host_memory():
    """Of this process and its store, with each shared page counted once."""
    return sum(process.memory_full_info().pss for process in [psutil.Process(), *psutil.Process().children()])


def step():
    """Stands for a decode step: many small launches, then a wait."""
    for _ in range(200):
        inputs @ weight
    torch.cuda.synchronize()


size, device = parse_size(sys.argv[1]), torch.device("cuda")
work = KVWorkload(LLAMA_3_8B, 32 * MIB, device)
inputs, weight = (torch.randn(rows, 4096, dtype=torch.bfloat16, device=device) for rows in (32, 4096))
alone = median(timed(step) for _ in range(50))
torch.cuda.empty_cache()
host, free = host_memory(), torch.cuda.mem_get_info()[0]

start = time.perf_counter()
with kvlift.Cache(work.kv, "benchmark", host_size=size) as cache:
    work.load(cache, work.save(cache))
    first_hit, steps = time.perf_counter() - start, [timed(step)]
    while not all(cache._worker._mover._arena._pinned):
        steps.append(timed(step))
    figures = {
        "first_hit_s": first_hit,
        "pinned_s": time.perf_counter() - start,
        "step_alone_ms": 1e3 * alone,
        "step_while_pinning_median_ms": 1e3 * median(steps),
        "step_while_pinning_worst_ms": 1e3 * max(steps),
        "gpu_mib": (free - torch.cuda.mem_get_info()[0]) / MIB,
        "host_beyond_size_mib": (host_memory() - host - size) / MIB,
    }
print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
