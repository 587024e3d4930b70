"""Compute the real KV that transfer.py tiles: SmolLM2-135M's, for the first 512 tokens of LICENSE.

python benchmarks/real_kv.py FILE
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

text = (Path(__file__).parents[1] / "LICENSE").read_text()
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :512]
with torch.no_grad():
    cache = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)(tokens).past_key_values
# [layer, kv, head, token, dim]
torch.save(torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers]), sys.argv[1])
