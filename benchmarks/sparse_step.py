"""How many requests of 128k tokens fit in a fixed amount of GPU memory, and what a step of attention then takes.

    python benchmarks/sparse_step.py [--budget 64GB] [--json FILE]

The geometry is DeepSeek-V3.2's. Four of its 61 layers run, in that share of the budget, since the host would otherwise
need 9 GiB a request. The indexer's keys take their memory. Its scoring is the same on both sides, and is not run.

The top-k pattern is synthetic. Every token has a Gaussian score for each request and layer, with a correlation of
`rho` from one step to the next, and a step takes the 2,048 highest.
"""

import argparse
import json
import statistics
from itertools import pairwise
from pathlib import Path

import torch

from kvlift.sparse import SparseKV
from kvlift.units import parse_size

ALL_LAYERS, LAYERS, HEADS, WIDTH, LATENT, INDEXER_BYTES = 61, 4, 128, 576, 512, 132
CONTEXT, TOP_K, HOT, RESIDENT, WARM_UP, STEPS = 128 * 1024, 2048, 4096, 8192, 24, 64
RHOS = (0.999, 0.99, 0.97)
ROW, TOKENS = 2 * WIDTH, CONTEXT + 1024
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


def attend(queries, kv, indices):
    rows = kv.index_select(0, indices.flatten()).view(*indices.shape, WIDTH)
    return torch.softmax(queries @ rows.mT * WIDTH**-0.5, -1) @ rows[..., :LATENT]


def prompt(entry):
    return torch.randn(LAYERS, CONTEXT, WIDTH, generator=torch.Generator("cuda").manual_seed(entry), **BF16)


class OnDevice:
    request_bytes, fixed_bytes = TOKENS * ROW, 0

    def __init__(self, batch):
        self.rows = torch.empty(LAYERS, batch, TOKENS, WIDTH, **BF16)
        for entry in range(batch):
            self.rows[:, entry, :CONTEXT] = prompt(entry)
        self._starts = torch.arange(batch, device="cuda") * TOKENS
        self._last = torch.full((1,), CONTEXT - 1, device="cuda")

    def begin(self, batch):
        self._last += bool(batch)

    def read(self, layer, new, positions):
        rows, starts = self.rows[layer].flatten(0, 1), self._starts[: len(new)]
        rows.index_copy_(0, starts + self._last, new)
        return rows, starts[:, None] + positions


class Sparse:
    # A hot buffer with its tags, stamps and lists, and two bytes for each host row.
    request_bytes, fixed_bytes = HOT * (ROW + 16) + 2 * TOKENS, RESIDENT * (ROW + 4)

    def __init__(self, batch):
        self.kv = kv = SparseKV(
            layers=LAYERS, row_bytes=ROW, top_k=TOP_K, hot_rows=HOT, max_requests=batch, max_tokens=TOKENS,
            host_size=LAYERS * batch * TOKENS * ROW, resident_size=LAYERS * RESIDENT * ROW, **BF16,
        )  # fmt: skip
        self._requests = [kv.open(TOKENS) for _ in range(batch)]
        for entry, request in enumerate(self._requests):
            for part in prompt(entry).split(kv.max_append, 1):
                kv.begin({request: part.shape[1]})
                for layer, rows in enumerate(part):
                    kv.append(layer, rows)

    def begin(self, batch):
        self.kv.begin(dict.fromkeys(self._requests[:batch], 1))

    def read(self, layer, new, positions):
        self.kv.append(layer, new)
        return self.kv.rows[layer], self.kv.resolve(layer, positions)


def decode(side, batch, rho):
    """Microseconds a layer, the share of positions that missed, and the last step's output."""
    torch.manual_seed(0)
    queries, new = torch.randn(LAYERS, batch, HEADS, WIDTH, **BF16), torch.randn(LAYERS, batch, WIDTH, **BF16)
    scores = torch.randn(LAYERS, batch, CONTEXT, device="cuda")
    positions = scores.topk(TOP_K).indices.int()
    side.begin(0)
    attend(queries[0], new[0], torch.zeros_like(positions[0]))  # cuBLAS can't start up within a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = [attend(queries[n], *side.read(n, new[n], positions[n])) for n in range(LAYERS)]
    times, misses = [], []
    for _ in range(WARM_UP + STEPS):
        scores = rho * scores + (1 - rho**2) ** 0.5 * torch.randn_like(scores)
        positions.copy_(scores.topk(TOP_K).indices)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2_000_000)  # As in an engine, the host prepares a step while the GPU runs the last.
        start.record()
        side.begin(batch)
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / LAYERS)
        misses.append(side.kv.stats().misses if isinstance(side, Sparse) else 0)
    missed = statistics.mean(later - earlier for earlier, later in pairwise(misses[WARM_UP:])) / positions.numel()
    return statistics.mean(times[WARM_UP:]), missed, torch.stack(output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=parse_size, default="64GB", help="GPU memory for the KV of all 61 layers")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    budget, results, expected = arguments.budget // ALL_LAYERS, [], None
    fit = {k: (budget - k.fixed_bytes) // (k.request_bytes + TOKENS * INDEXER_BYTES) for k in (OnDevice, Sparse)}
    for kind in (OnDevice, Sparse):
        before = torch.cuda.memory_allocated()
        side, indexer = (
            kind(fit[kind]),
            torch.empty(LAYERS, fit[kind], TOKENS, INDEXER_BYTES, dtype=torch.uint8, device="cuda"),
        )
        if (used := (torch.cuda.memory_allocated() - before) / (budget * LAYERS)) > 1:
            raise AssertionError(f"{kind.__name__} takes {used:.3f} of the budget")
        for batch in sorted({fit[OnDevice], fit[kind]}):
            for rho in RHOS if kind is Sparse else RHOS[:1]:
                microseconds, missed, output = decode(side, batch, rho)
                if kind is OnDevice:
                    expected = output
                elif (batch, rho) == (fit[OnDevice], RHOS[0]) and not torch.equal(output, expected):
                    raise AssertionError("the two sides' attention differs")
                row = {"kv": kind.__name__, "fit": fit[kind], "budget_used": round(used, 3), "batch": batch, "rho": rho}
                results.append(row | {"missed": round(missed, 3), "us_a_layer": round(microseconds, 1)})
                print(json.dumps(results[-1]), flush=True)
        del side, indexer
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
