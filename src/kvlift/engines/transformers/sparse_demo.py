"""The work of `kvlift demo --sparse`: one generation with all KV on the device, and one with most of it on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from kvlift.engines.transformers.reference_run import repeatable, timed_reply
from kvlift.engines.transformers.sparse import SparseModel

PROMPT_TOKENS = 1024
NEW_TOKENS = 32
RESIDENT_TOKENS = 96
TOP_K = 16
_MODEL_CONFIG = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_topk": TOP_K,
    "index_head_dim": 16,
    "index_n_heads": 16,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    # With the usual tiny weights, attention would hardly change the tokens, and wrong rows would pass.
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}


@dataclass(frozen=True)
class SparseReport:
    model: str
    random_weights: bool
    device: str
    prompt_tokens: int
    tokens: list[int]
    identical: bool
    device_bytes: int
    """The resident pages, the hot buffer, and the one layer that a prefill gathers at a time."""
    full_device_bytes: int
    host_bytes: int
    hot_hit_ratio: float
    """The fraction that the hot buffer had, of the positions that were not in a resident page."""


def random_model(model_type: str, device: str, **config_changes: Any) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(_MODEL_CONFIG | config_changes))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    return model.eval().to(device)


@repeatable()
def run(progress: Callable[[str], None]) -> SparseReport:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = random_model("deepseek_v32", device)
    prompt = torch.randint(1, model.config.vocab_size, (1, PROMPT_TOKENS)).to(device)
    max_tokens = PROMPT_TOKENS + NEW_TOKENS
    num_layers = model.config.num_hidden_layers
    row_bytes = (model.config.kv_lora_rank + model.config.qk_rope_head_dim) * model.dtype.itemsize
    resident_bytes = num_layers * RESIDENT_TOKENS * row_bytes
    sparse = SparseModel(model, max_tokens=max_tokens, resident_size=resident_bytes, hot_rows=4 * TOP_K, page_tokens=4)
    with sparse:
        progress("Generating with all KV on the device")
        # It prefills in the same parts, since other ones would round differently.
        dense_reply = timed_reply(model.generate, prompt, NEW_TOKENS, prefill_chunk_size=sparse.kv.max_append)
        progress("Generating with the KV on the host")
        sparse_reply = timed_reply(sparse.generate, prompt, NEW_TOKENS)
        stats = sparse.kv.stats()
    return SparseReport(
        model=f"deepseek_v32, {num_layers} layers, randomly initialised",
        random_weights=True,
        device=torch.cuda.get_device_name() if device == "cuda" else device,
        prompt_tokens=PROMPT_TOKENS,
        tokens=sparse_reply.tokens,
        identical=sparse_reply.tokens == dense_reply.tokens,
        device_bytes=stats.device_capacity_bytes + PROMPT_TOKENS * row_bytes,
        full_device_bytes=num_layers * (max_tokens - 1) * row_bytes,
        host_bytes=stats.host_capacity_bytes,
        hot_hit_ratio=stats.hot_hits / (stats.hot_hits + stats.misses),
    )
