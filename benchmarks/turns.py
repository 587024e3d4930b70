"""kvlift in real vLLM, beside vLLM's two offloaders: the first token of an agent's turn, and the cost with no hits.

python -m benchmarks.turns [--fp8] [--only PART ...] [--json FILE]

A turn is a cached prefix plus new tokens, and the prefix comes from the GPU or from RAM. The engines stay up on one GPU
and take turns, so they need an H200. The model has Llama-3-8B's shape and random weights.
"""

import argparse
import json
import os
import statistics
import time
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

from benchmarks.engine_vllm import LLAMA_8B, LOCAL_ONLY, Remote, connector_config, write_model
from kvlift.units import KIB

TURNS = [(8192, 1024), (32768, 64), (32768, 512), (32768, 2048)]
"""The tokens of the prefix, and the new ones."""
LONGEST_TURN = (131072, 2048)
"""Only kvlift runs it, for want of GPU memory."""
MIN_POOL_TOKENS = 65536
"""With no hits, the requests that run at once need 43,000. So no engine is short of blocks."""
HOST_TOKENS = 160_000
"""What each connector's RAM holds unpacked."""
CONNECTORS = ["none", "kvlift", "offloading", "simple"]
UNUSED_SEEDS = count()
"""New tokens that an earlier round has sent would be cached too."""


def turns_of(connector):
    return [*TURNS, LONGEST_TURN] if connector == "kvlift" else TURNS


def start(connector, fp8):
    model = write_model("llama-8b-256k", LLAMA_8B | {"max_position_embeddings": 2 * LONGEST_TURN[0]})
    max_tokens = sum(turns_of(connector)[-1]) + 256
    bytes_per_token = 64 * KIB if fp8 else 128 * KIB
    options = {
        "kv_cache_dtype": "fp8" if fp8 else "auto",
        "max_model_len": max_tokens,
        "kv_cache_memory_bytes": max(max_tokens + 4096, MIN_POOL_TOKENS) * bytes_per_token,
    }
    return Remote(model, connector_config(connector, HOST_TOKENS * bytes_per_token), options)


@contextmanager
def running(engines):
    """They stop side by side."""
    try:
        yield engines
    finally:
        for engine in engines.values():
            engine.stop()
        for engine in engines.values():
            engine.join()


def median_and_range(values, digits=1):
    return [round(value, digits) for value in (statistics.median(values), min(values), max(values))]


def time_turn(engines, turn, repeats):
    """For each engine and source, the median, least and most milliseconds. The first round warms up."""
    names = [name for name in engines if name != "none" and turn in turns_of(name)]
    seeds = islice(UNUSED_SEEDS, 1 + repeats)
    rounds = [{name: engines[name]("first_token", *turn, seed) for name in names} for seed in seeds]
    report = {name: {} for name in names}
    for name in names:
        for source in ("gpu", "host"):
            report[name][source] = median_and_range([1000 * seconds[name][source] for seconds in rounds[1:]])
    return report


def first_tokens(engines, repeats):
    return {f"{turn[0]} + {turn[1]}": time_turn(engines, turn, repeats) for turn in [*TURNS, LONGEST_TURN]}


def no_hits(engines, repeats, num_prompts=384):
    """For each engine, the median, least and most tokens a second, and likewise its share of vLLM's alone."""
    rates = {name: [] for name in engines}
    for seed in islice(UNUSED_SEEDS, repeats):
        # Every other round goes backwards, so that a machine's drift favours no engine.
        for name in sorted(engines, reverse=bool(seed % 2)):
            rates[name].append(engines[name]("unique_prompts", num_prompts, seed))
    report = {name: {"tokens_per_second": median_and_range(rates[name], 0)} for name in engines}
    if "none" in engines:
        for name in engines:
            shares = [rate / alone for rate, alone in zip(rates[name], rates["none"], strict=True)]
            report[name]["share"] = median_and_range(shares, 4)
    return report


PARTS = {"first-tokens": first_tokens, "no-hits": no_hits}


def measure(engines, args):
    report = {}

    def add(title, result):
        report[title] = result
        print(title, json.dumps(result), flush=True)

    add("exact", {name: engine("hit_is_exact") for name, engine in engines.items() if name != "none"})
    warm_at = time.monotonic() + args.warm_up_seconds
    while time.monotonic() < warm_at:
        no_hits(engines, repeats=1, num_prompts=128)
    add("link GB/s", engines[args.connectors[0]]("in_worker", "link_speed") / 1e9)
    for part in args.only:
        add(part, PARTS[part](engines, args.repeats))
    add("metrics", {name: engine("own_metrics") for name, engine in engines.items()})
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connectors", nargs="+", choices=CONNECTORS, default=CONNECTORS)
    parser.add_argument("--fp8", action="store_true", help="keep the KV in fp8, not in bf16")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--repeats", type=int, default=5)
    # For a minute after several engines have started, a GPU has been seen to be three times as slow.
    parser.add_argument("--warm-up-seconds", type=float, default=60)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    os.environ.update(LOCAL_ONLY)
    with running({name: start(name, args.fp8) for name in args.connectors}) as engines:
        report = measure(engines, args)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
