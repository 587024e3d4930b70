"""The first token of an agent's turn in real SGLang servers: kvlift's linker beside HiCache, with the same RAM.

python -m benchmarks.sglang_turns [--json FILE] [-- MORE OF SGLANG'S FLAGS]

A turn is a cached prefix plus new tokens, and the prefix comes from the GPU or from RAM. Both servers stay up on one
GPU and take turns, so they need about 50 GB of it. The model has Llama-3-8B's shape and random weights.
"""

import argparse
import json
import shlex
import signal
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.engine_vllm import LLAMA_8B, text, write_model
from benchmarks.sglang_server import KVLIFT, ROOT, Server
from benchmarks.turns import median_and_range

LONG = 32768
TURNS = [(LONG, 1), (LONG, 512), (8192, 1)]
"""The tokens of the prefix, and the new ones."""
HOST_GB = 14
FLAGS = shlex.split(f"""
    --skip-tokenizer-init --grammar-backend none --max-total-tokens {LONG + 2048} --context-length {LONG + 1024}
    --mem-fraction-static 0.95 --max-running-requests 8 --cuda-graph-max-bs-prefill 512
""")
SERVERS = {
    # What goes before SGLang's command, and its further flags.
    "kvlift": ([*KVLIFT, "run", "--host-size", str(HOST_GB * 10**9), "--"], []),
    "hicache": ([], ["--enable-hierarchical-cache", "--hicache-size", str(HOST_GB)]),
}
PREFIXES = {length: text(length, ("prefix", length)) for length, _ in TURNS}
FILLER = [1, *text(LONG, "filler")]
"""It pushes a prefix out of the GPU's pool, and overwrites its slots. A flush would empty HiCache's RAM too."""
UNUSED_TOKENS = count(2)
"""New tokens start with one of these, or an earlier round's would be cached too."""
REPORT_SECONDS = 0.6
"""By then, kvlift's metrics have all that has happened."""


def new_tokens(length):
    first = next(UNUSED_TOKENS)
    return [first, *text(length - 1, first)]


def hit(server, source, prefix, new, **options):
    """The answer to a turn whose whole prefix, and nothing else, must come from that source."""
    answer = server.ask(prefix + new, **options)
    expected = {"gpu": (len(prefix), 0), "host": (0, len(prefix))}[source]
    assert answer.cached == expected, f"(GPU, RAM) served {answer.cached} tokens, and not {expected}"
    return answer


def host_hit_is_exact(server, prefix):
    """Whether its tokens and logprobs are a GPU hit's."""
    server.ask(FILLER)
    new = new_tokens(1)
    answers = [hit(server, source, prefix, new, num_tokens=8, with_logprobs=True) for source in ("host", "gpu")]
    from_host, from_gpu = (answer.info["output_token_logprobs"] for answer in answers)
    return len(from_host) == 8 and from_host == from_gpu


def one_round(servers, turn):
    """Seconds, by server and item."""
    prefix_length, num_new = turn
    for server in servers.values():
        server.ask(FILLER)
    time.sleep(REPORT_SECONDS)
    before = servers["kvlift"].metrics()
    seconds = {}
    for name, server in servers.items():
        for source in ("host", "gpu"):
            answer = hit(server, source, PREFIXES[prefix_length], new_tokens(num_new))
            seconds[name, f"{source} hit"] = answer.seconds
            # This is where the prefix is looked up, and gets its slots.
            seconds[name, f"{source} hit: queue and lookup"] = answer.info["queue_time"]
        if name == "kvlift":
            reported_at = time.monotonic() + REPORT_SECONDS
    time.sleep(max(0, reported_at - time.monotonic()))
    change = servers["kvlift"].metrics() - before
    seconds["kvlift", "host hit: transfer"] = change["kvlift_transfer_seconds_sum", "load"]
    seconds["kvlift", "host hit: wait after forward launch"] = change["linker_finish_wait_seconds_sum"]
    return seconds


def time_turn(servers, turn, repeats):
    """For each server and item, the median, least and most milliseconds. The first round warms up."""
    rounds = [one_round(servers, turn) for _ in range(1 + repeats)][1:]
    report = defaultdict(dict)
    for name, item in sorted(rounds[0]):
        report[name][item] = median_and_range([1000 * seconds[name, item] for seconds in rounds])
    report["times sooner"] = round(report["hicache"]["host hit"][0] / report["kvlift"]["host hit"][0], 2)
    return report


def fill_ram(servers):
    """Compute every prompt once. Return how well kvlift has packed their KV."""
    for prompt in [*(prefix + new_tokens(1) for prefix in PREFIXES.values()), FILLER]:
        for server in servers.values():
            server.ask(prompt)
    time.sleep(2 * REPORT_SECONDS)
    metrics = servers["kvlift"].metrics()
    return round(metrics["kvlift_kv_bytes"] / metrics["kvlift_stored_bytes"], 2)


def compare_logprobs(servers):
    is_exact = {name: host_hit_is_exact(server, PREFIXES[LONG]) for name, server in servers.items()}
    assert all(is_exact.values()), is_exact
    return is_exact


def measure(servers, args, started):
    """Print each result as it comes. Return whether all checks held: one that fails doesn't stop the others."""
    parts = {"packing": fill_ram, "a host hit equals a GPU hit": compare_logprobs}
    for number in range(1, args.passes + 1):
        for turn in TURNS:
            parts[f"pass {number}, {turn[0]} + {turn[1]}"] = partial(time_turn, turn=turn, repeats=args.repeats)
    report = {}
    is_sound = True
    for title, part in parts.items():
        try:
            report[title] = part(servers)
        except AssertionError as error:
            report[title] = f"FAILED: {error}"
            is_sound = False
        print(f"[{time.monotonic() - started:.0f} s] {title}:", json.dumps(report[title]), flush=True)
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))
    return is_sound


def start_servers(stack, args):
    model = args.model or write_model("llama-8b", LLAMA_8B)
    args.logs.mkdir(parents=True, exist_ok=True)
    servers = {}
    for port, (name, (launcher, own_flags)) in enumerate(SERVERS.items(), args.port):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = ["--model-path", model, *FLAGS, *own_flags, *args.flags]
        servers[name] = stack.enter_context(closing(Server(launcher, flags, port, folder, args.logs / f"{name}.log")))
    return servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flags", nargs="*", help="for both servers")
    parser.add_argument("--repeats", type=int, default=5)
    # For a minute after several engines have started, a GPU has been seen to be three times as slow.
    parser.add_argument("--passes", type=int, default=3, help="how often all turns are measured")
    parser.add_argument("--model", help="a folder with another config.json")
    parser.add_argument("--port", type=int, default=21500, help="the first of two")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "sglang-turns")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    # The servers have sessions of their own, and would outlive this process.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    started = time.monotonic()
    with ExitStack() as stack:
        servers = start_servers(stack, args)
        while sum(server.is_up() for server in servers.values()) < len(servers):
            time.sleep(0.2)
        print(f"[{time.monotonic() - started:.0f} s] both are up", flush=True)
        is_sound = measure(servers, args, started)
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
