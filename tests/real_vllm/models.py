"""Tiny checkpoints of each kind of model. Their weights are random, but large enough that attention matters."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.real_vllm.engine import VOCABULARY, in_child
from tests.support.engines import SIZES

COMMON = SIZES | {"vocab_size": VOCABULARY, "tie_word_embeddings": False}
KINDS = {
    "llama": ("llama", {}),
    "retrained": ("llama", {"initializer_range": 0.07}),
    "one_kv_head": ("llama", {"num_key_value_heads": 1}),
    "experts": ("qwen3_moe", {"head_dim": 64, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "stranger": ("llama", {"num_hidden_layers": 1, "intermediate_size": 64}),
    "window": (
        "gemma3_text",
        {
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 128,
            "layer_types": ["sliding_attention", "full_attention"],
            "tie_word_embeddings": True,
        },
    ),
    "mamba": (
        "qwen3_next",
        {
            "head_dim": 64,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "mlp_only_layers": [0],
            "num_experts": 2,
            "num_experts_per_tok": 1,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "prefix_lm": ("hrm_text", {"head_dim": 64, "num_key_value_heads": 4, "H_cycles": 1, "L_cycles": 2}),
    "mla": (
        "deepseek_v2",
        {
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "kv_lora_rank": 512,
            "q_lora_rank": None,
            "first_k_dense_replace": 2,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
}


class Models:
    def __init__(self, folder):
        self._folder = folder

    def __getitem__(self, kind):
        path = self._folder / kind
        if not path.exists():
            in_child(_write)(path, kind)
        return str(path)


def _write(path, kind):
    torch.manual_seed(0)
    model_type, own = KINDS[kind]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | own), dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            # So that the recurrent state forgets slowly, and the answer depends on it.
            weight.data.fill_(-6)
    model.save_pretrained(path)


@in_child
def write_adapter(path, seed):
    """A LoRA adapter of the llama's values."""
    torch.manual_seed(seed)
    shapes = {"A": (8, 256), "B": (128, 8)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": torch.randn(shape) / 8
        for layer in range(2)
        for side, shape in shapes.items()
    }
    path.mkdir(exist_ok=True)
    save_file(tensors, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))
