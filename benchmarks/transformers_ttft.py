"""Time to the first token through PrefixCache, cold and restored, on a model of Llama-3-8B's shape.

    python benchmarks/transformers_ttft.py --json ttft.json
    python benchmarks/transformers_ttft.py --device cpu --tiny     # a rehearsal

The weights are random. That leaves the arithmetic as it is, but the packing ratio is that of random KV.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median

import torch
import transformers
from engine_vllm import LLAMA_8B
from transformers import AutoModelForCausalLM, LlamaConfig

from kvlift.engines.transformers import PrefixCache
from kvlift.engines.transformers.reference_run import kept_in_place, prefill, repeatable, timed_reply

# Without an end token, every reply has the same length.
FULL_SIZE = LLAMA_8B | {"eos_token_id": None}
TINY = FULL_SIZE | {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 2}
RUNS = 3
NEW_TOKENS = 4


def measure(model, cache, length):
    prompt = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    cold = []
    restored = []
    for run in range(1 + RUNS):  # The first is the warm-up. A new salt makes each begin cold.
        cold.append(timed_reply(cache.generate, prompt, NEW_TOKENS, salt=f"run {run}"))
        if cache.last.tokens:
            sys.exit(f"a cold run restored {cache.last}")
        restored.append(timed_reply(cache.generate, prompt, NEW_TOKENS, salt=f"run {run}"))
        hit = cache.last.tokens
        if not hit or cache.last.by_tier != {"host": hit} or hit < length - 256:
            sys.exit(f"of {length} tokens, only {cache.last} came back: {cache.stats()}")

    kv = prefill(model, prompt)
    kept = [timed_reply(kept_in_place(model, kv, hit), prompt, NEW_TOKENS) for _ in range(1 + RUNS)]
    # Timed with torch's own choice of attention, and compared with one that repeats.
    with repeatable():
        kv = prefill(model, prompt)
        reference = timed_reply(kept_in_place(model, kv, hit), prompt, NEW_TOKENS)
        second_reference = timed_reply(kept_in_place(model, kv, hit), prompt, NEW_TOKENS)
        timed_reply(cache.generate, prompt, NEW_TOKENS, salt="check")  # This one is cold, and saves the KV.
        checked = timed_reply(cache.generate, prompt, NEW_TOKENS, salt="check")
    stats = cache.stats()
    return {
        "prompt_tokens": length,
        "restored_tokens": hit,
        "ttft_cold_s": median(run.ttft_s for run in cold[1:]),
        "ttft_restored_s": median(run.ttft_s for run in restored[1:]),
        "ttft_kept_in_place_s": median(run.ttft_s for run in kept[1:]),
        "identical": cache.last.by_tier == {"host": hit} and checked.equals(reference),
        "reference_repeats": second_reference.equals(reference),
        "packing_ratio": stats.kv_bytes / stats.stored_bytes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a two-layer model and short prompts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    args = parser.parse_args()
    device = torch.device(args.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("no GPU found; rehearse with --device cpu --tiny")
    if args.tiny:
        config = LlamaConfig(**TINY)
        lengths = (512, 1024)
        host_size = "64MB"
    else:
        config = LlamaConfig(**FULL_SIZE)
        lengths = (8192, 32768)
        host_size = "9GB"

    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}; median of {RUNS}")
    print("  tokens    cold ms  restored ms  in place ms  sooner  packing  identical")
    results = []
    with PrefixCache(model, host_size=host_size) as cache:
        for length in lengths:
            row = measure(model, cache, length)
            results.append(row)
            cold, restored, kept = (row[f"ttft_{run}_s"] * 1e3 for run in ("cold", "restored", "kept_in_place"))
            print(
                f"{length:8,} {cold:10.1f} {restored:12.1f} {kept:12.1f} {cold / restored:6.1f}x"
                f" {row['packing_ratio']:7.2f}x  {row['identical']}",
                flush=True,
            )

    if args.json:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        report = {"device": card, "tiny": args.tiny, **versions, "results": results}
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if not all(row["reference_repeats"] for row in results):
        sys.exit("runs that kept their KV in place differ from each other: the model is not deterministic here")
    if not all(row["identical"] for row in results):
        sys.exit("the restored output differs from the run that kept its KV in place")


if __name__ == "__main__":
    main()
