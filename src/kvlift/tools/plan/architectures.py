"""The architectures whose KV follows from their config.json, by `model_type`.

Each keeps one entry of one shape for every token in every layer. A test compares each with Transformers' own cache.
"""

LATENT = {"deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "mistral4"}
"""MLA: one latent and one rotary key a token."""

HEADS_SPLIT_HIDDEN_SIZE = {
    *("falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "olmoe", "opt", "qwen2_5_vl_text", "qwen2_vl_text"),
    "stablelm",
}
"""These take no `head_dim`."""

NEED_HEAD_DIM = {
    *("ernie4_5", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "gpt_oss", "llama4_text", "minimax_m2"),
    *("ministral", "ministral3", "qwen3", "qwen3_vl_text", "seed_oss"),
}
"""For these, a missing `head_dim` is not the hidden size over the heads."""

KV_HEADS_DEFAULT_TO_HEADS = {
    *("apertus", "cohere", "cohere2", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "granite", "granitemoe"),
    *("llama", "olmo", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3"),
}
"""All others need a `num_key_value_heads`."""

NEED_MULTI_QUERY = {"falcon", "gpt_bigcode"}

TEXT = {
    *LATENT,
    *HEADS_SPLIT_HIDDEN_SIZE,
    *NEED_HEAD_DIM,
    *KV_HEADS_DEFAULT_TO_HEADS,
    *("ernie4_5_moe", "exaone4", "glm4_moe", "mistral", "mixtral", "phimoe", "qwen2", "qwen2_moe"),
    *("qwen3_moe", "qwen3_vl_moe_text", "smollm3", "starcoder2"),
}

MULTIMODAL = {
    **dict.fromkeys(("idefics3", "llava", "llava_next"), "llama"),
    **{name: f"{name}_text" for name in ("gemma3", "llama4", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")},
    "kimi_k25": "kimi_k2",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
}
"""These give an image's tokens to a text model like any others. Each with its usual text model."""
