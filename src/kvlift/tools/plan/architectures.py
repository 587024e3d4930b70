"""The architectures whose KV follows from their config.json, by `model_type`.

Each keeps one entry of one shape for every token in every layer. A test compares each with Transformers' own cache.
"""

LATENT = {
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe_lite",
    "kimi_k2",
    "mistral4",
}
"""These use MLA, which keeps one latent and one rotary key for each token."""

HEADS_SPLIT_HIDDEN_SIZE = {
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "gptj",
    "olmoe",
    "opt",
    "qwen2_5_vl_text",
    "qwen2_vl_text",
    "stablelm",
}
"""These ignore `head_dim`: a head's width is always the hidden size over the number of heads."""

NEED_HEAD_DIM = {
    "ernie4_5",
    "gemma",
    "gemma2",
    "gemma3_text",
    "glm",
    "glm4",
    "gpt_oss",
    "llama4_text",
    "minimax_m2",
    "ministral",
    "ministral3",
    "qwen3",
    "qwen3_vl_text",
    "seed_oss",
}
"""These need a `head_dim`: without one, a head's width is not the hidden size over the number of heads."""

KV_HEADS_DEFAULT_TO_HEADS = {
    "apertus",
    "cohere",
    "cohere2",
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "gptj",
    "granite",
    "granitemoe",
    "llama",
    "olmo",
    "olmo2",
    "olmo3",
    "olmoe",
    "opt",
    "phi",
    "phi3",
}
"""These have a KV head for each attention head by default. All others need a `num_key_value_heads`."""

NEED_MULTI_QUERY = {"falcon", "gpt_bigcode"}
"""These say by `multi_query` whether they have one KV head or as many as attention heads."""

TEXT = {
    *LATENT,
    *HEADS_SPLIT_HIDDEN_SIZE,
    *NEED_HEAD_DIM,
    *KV_HEADS_DEFAULT_TO_HEADS,
    "ernie4_5_moe",
    "exaone4",
    "glm4_moe",
    "mistral",
    "mixtral",
    "phimoe",
    "qwen2",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_vl_moe_text",
    "smollm3",
    "starcoder2",
}
"""All the text models that can be sized."""

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "kimi_k25": "kimi_k2",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
"""Maps each model to its usual text model, which takes an image's tokens like any others."""
