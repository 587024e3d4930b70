"""One layer's swap-in, beside SGLang's HiSparse kernel and the bare fetch of the same rows.

    python benchmarks/sparse_swap.py [--peer] [--json FILE]

A request's top-k is a window that slides over a shuffle of its positions, so each step misses a set number of rows.
All three read the same positions from a CUDA graph of 12 steps, and take turns. Their rows are checked.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
import triton
import triton.language as tl

from kvlift.sparse import SparseKV

ROW, TOP_K, HOT, TOKENS, STEPS, REPEATS = 1152, 2048, 4096, 32768, 12, 15
WORDS, RESIDENT = ROW // 4, 8192
INTS = {"dtype": torch.int32, "device": "cuda"}


def numbered(first, count):
    """Rows whose every word is the row's number."""
    return torch.arange(first, first + count, **INTS)[:, None].repeat(1, WORDS)


class Kvlift:
    def __init__(self, batch):
        # The last rows of a request stay resident, so it gets more than are ever asked for.
        tokens = TOKENS + RESIDENT
        self.kv = kv = SparseKV(
            layers=1, row_bytes=ROW, top_k=TOP_K, hot_rows=HOT, max_requests=batch, max_tokens=tokens,
            host_size=batch * tokens * ROW, resident_size=RESIDENT * ROW, **INTS,
        )  # fmt: skip
        requests = [kv.open(tokens) for _ in range(batch)]
        for entry, request in enumerate(requests):
            for rows in numbered(entry * TOKENS, tokens).split(kv.max_append):
                kv.begin({request: len(rows)})
                kv.append(0, rows)
        kv.begin(dict.fromkeys(requests, 0))
        self.rows = kv.rows[0]

    def step(self, positions, _):
        return self.kv.resolve(0, positions)


class Sglang:
    """Called as SGLang 0.5.23's coordinator calls it."""

    def __init__(self, batch, host):
        from sglang.kernels.ops.kvcache.hisparse import load_cache_to_device_buffer_mla

        width = HOT + 64
        self._swap_in, self.rows = load_cache_to_device_buffer_mla, torch.zeros(batch * width, WORDS, **INTS)
        self._found = torch.empty(batch, TOP_K, **INTS)
        self._arguments = (
            torch.full((batch, width), -1, **INTS),
            torch.arange(batch * TOKENS, device="cuda").view(batch, -1),
            torch.arange(batch * width, **INTS).view(batch, -1),
            *(rows.view(torch.bfloat16)[:, None] for rows in (host, self.rows)),
            self._found,
            torch.arange(batch, device="cuda"),
            torch.full((batch,), TOKENS, **INTS),
            torch.arange(HOT, dtype=torch.int16, device="cuda").repeat(batch, 1),
            *(ROW, TOP_K, HOT, 1, 960),
            torch.tensor([batch], **INTS),
        )

    def step(self, positions, _):
        self._swap_in(positions, *self._arguments)
        return self._found


@triton.jit
def _fetch(host, rows, positions, misses, TOP_K: tl.constexpr, TOKENS: tl.constexpr, WORDS: tl.constexpr):
    unit = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
    k, word = TOP_K - misses + unit // (WORDS // 4), unit % (WORDS // 4) * 4 + tl.arange(0, 4)[None, :]
    entry = tl.program_id(1)
    source = entry * TOKENS + tl.load(positions + entry * TOP_K + k, k < TOP_K)
    tl.store(rows + (entry * TOP_K + k) * WORDS + word, tl.load(host + source * WORDS + word, k < TOP_K), k < TOP_K)


class BareFetch:
    """Is told which positions are new, and only copies those."""

    def __init__(self, batch, host):
        self._host, self.rows = host, torch.zeros(batch * TOP_K, WORDS, **INTS)
        self._found = torch.arange(batch * TOP_K, **INTS).view(batch, -1)

    def step(self, positions, misses):
        grid = max(triton.cdiv(misses * WORDS // 4, 256), 1), len(positions)
        _fetch[grid](self._host, self.rows, positions, misses, TOP_K, TOKENS, WORDS)
        return self._found


def compare(contenders, batch, misses):
    """Microseconds a step."""
    shuffle = torch.stack([torch.randperm(TOKENS - 1) for _ in range(batch)]).to(**INTS)
    windows = torch.arange(STEPS, device="cuda")[:, None] * misses + torch.arange(TOP_K, device="cuda")
    positions = shuffle[:, windows].transpose(0, 1).contiguous()
    graphs, found, times = {}, {}, {name: [] for name in contenders}
    for name, contender in contenders.items():
        contender.step(positions[0], misses)
        with torch.cuda.graph(graphs.setdefault(name, torch.cuda.CUDAGraph())):
            found[name] = [contender.step(step, misses) for step in positions][-1]

    for repeat in range(REPEATS + 1):
        positions.copy_(shuffle[:, (windows + repeat * STEPS * misses) % (TOKENS - 1)].transpose(0, 1))
        before = contenders["kvlift"].kv.stats().misses
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(200_000)  # So that the graph is queued before its turn.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / STEPS)
    if contenders["kvlift"].kv.stats().misses - before != STEPS * batch * misses:
        raise AssertionError("the pattern did not miss as often as it was made to")

    expected = (positions[-1] + torch.arange(batch, **INTS)[:, None] * TOKENS)[..., None]
    for name, contender in contenders.items():
        first = TOP_K - misses if isinstance(contender, BareFetch) else 0
        if not (contender.rows[found[name]] == expected)[:, first:].all():
            raise AssertionError(f"{name} gave wrong rows")
    return {name: round(statistics.median(samples[1:]), 1) for name, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="store_true", help="SGLang's kernels must be importable")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    results = []
    for batch in (1, 8, 32):
        host = numbered(0, batch * TOKENS).cpu().pin_memory()
        contenders = {"kvlift": Kvlift(batch), "bare fetch": BareFetch(batch, host)}
        if arguments.peer:
            contenders["SGLang"] = Sglang(batch, host)
        for misses in (0, 102, 410, 2048):
            results.append({"batch": batch, "misses": misses, **compare(contenders, batch, misses)})
            print(json.dumps(results[-1]), flush=True)
        contenders["kvlift"].kv.close()
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
