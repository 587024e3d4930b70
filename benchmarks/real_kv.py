"""Compute a trained model's KV, for transfer.py and packing.py. The text is a third each of law, prose and code.

python benchmarks/real_kv.py FILE [--model MODEL] [--tokens N]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

ROOT = Path(__file__).parents[1]
TEXTS = ["LICENSE", "docs/architecture.md", "src/kvlift/store/index.py"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tokens", type=int, default=1152)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens_per_text = options.tokens // len(TEXTS) + 1
parts = [tokenizer((ROOT / name).read_text(), return_tensors="pt").input_ids[:, :tokens_per_text] for name in TEXTS]
tokens = torch.cat(parts, 1)[:, : options.tokens]
# Most CPUs are far slower in bfloat16.
model = AutoModel.from_pretrained(options.model, dtype=torch.float32)
with torch.no_grad():
    cache = model(tokens, use_cache=True).past_key_values
# [layer, kv, head, token, dim]
kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
torch.save({"model": options.model, "kv": kv.bfloat16()}, options.file)
