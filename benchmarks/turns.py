"""The first token of an agent's turn in real vLLM: a cached prefix plus new tokens, from the GPU and from RAM.

python -m benchmarks.turns [--engines kvlift offloading simple kvlift:fp8 ...] [--json FILE]

The engines stay up on one GPU and take turns. Each needs about 18 GB of it and room for its longest prompt, so the
default ones need an H200. The model has Llama-3-8B's shape and random weights.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import count, islice
from pathlib import Path

from benchmarks.engine_vllm import LLAMA_8B, Remote, connector_config, write_model
from kvlift.units import KIB

TURNS = [(8192, 1024), (32768, 64), (32768, 512), (32768, 2048)]
"""The tokens of the prefix, and the new ones."""
LONGEST_TURN = (131072, 2048)
"""Only kvlift runs it, for want of GPU memory."""
ENGINES = ["kvlift", "offloading", "simple", "kvlift:fp8", "offloading:fp8"]
UNUSED_SEEDS = count()
"""New tokens that an earlier round has sent would be cached too."""


def turns_of(name):
    return [*TURNS, LONGEST_TURN] if name.startswith("kvlift") else TURNS


def start(folder, name):
    connector, _, dtype = name.partition(":")
    max_tokens = sum(turns_of(name)[-1]) + 256
    bytes_per_token = 64 * KIB if dtype == "fp8" else 128 * KIB
    pool_bytes = (max_tokens + 4096) * bytes_per_token
    options = {"kv_cache_dtype": dtype or "auto", "max_model_len": max_tokens, "kv_cache_memory_bytes": pool_bytes}
    return Remote(folder, connector_config(connector, host_bytes=2 * pool_bytes), options)


def measure(engines, turn, repeats):
    """For each engine and source, the median, least and most milliseconds. The first round warms up."""
    names = [name for name in engines if turn in turns_of(name)]
    seeds = islice(UNUSED_SEEDS, 1 + repeats)
    rounds = [{name: engines[name]("first_token", *turn, seed) for name in names} for seed in seeds]
    report = {name: {} for name in names}
    for name in names:
        for source in ("gpu", "host"):
            times = [round(1000 * seconds[name][source], 1) for seconds in rounds[1:]]
            report[name][source] = [statistics.median(times), min(times), max(times)]
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=ENGINES, metavar="CONNECTOR[:fp8]")
    parser.add_argument("--repeats", type=int, default=5)
    # For a minute after several engines have started, a GPU has been seen to be three times as slow.
    parser.add_argument("--warm-up-seconds", type=float, default=60)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_model(folder, LLAMA_8B | {"max_position_embeddings": 2 * LONGEST_TURN[0]})
        engines = {name: stack.enter_context(closing(start(folder, name))) for name in args.engines}
        report = {"exact": {name: engine("hit_is_exact") for name, engine in engines.items()}}
        print("A host hit equals a GPU hit:", report["exact"], flush=True)
        warm_at = time.monotonic() + args.warm_up_seconds
        while time.monotonic() < warm_at:
            measure(engines, TURNS[0], repeats=1)
        for turn in [*TURNS, LONGEST_TURN]:
            title = f"{turn[0]} + {turn[1]}"
            report[title] = measure(engines, turn, args.repeats)
            print(title, json.dumps(report[title]), flush=True)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
