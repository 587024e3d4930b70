"""The size of a token that `kvlift plan --model` reads, against the cache that Transformers really fills."""

import json
from contextlib import suppress

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, DynamicCache

from kvlift import UsageError
from kvlift.engines.transformers.slots import CACHE_ARGUMENT, read_cache
from kvlift.tools.plan import architectures
from kvlift.tools.plan.model import read_model

TOKENS = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {"intermediate_size": 8, "moe_intermediate_size": 8, "intermediate_size_mlp": 8, "ffn_dim": 8, "rotary_dim": 4}
SHAPE = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 32, "dtype": "bfloat16"}
LATENT = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "num_key_value_heads": 32}


def shapes(model_type):
    """The first has all that the type needs. The others leave something to its defaults."""
    if model_type in architectures.LATENT:
        return [LATENT | {"num_experts_per_tok": 2}]
    if model_type in architectures.NEED_MULTI_QUERY:
        return [{"multi_query": True}, {"multi_query": False}, {}]
    if model_type in architectures.HEADS_SPLIT_HIDDEN_SIZE:
        return [{}] if "gpt" in model_type or model_type == "opt" else [{"num_key_value_heads": 2}, {}]
    return [{"num_key_value_heads": 2, "head_dim": 32}, {"num_key_value_heads": 2}, {"head_dim": 32}]


def cached_bytes(model_type, config):
    config = AutoConfig.for_model("deepseek_v3" if model_type == "kimi_k2" else model_type, **config)
    if "vl" in model_type:
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        config.rope_parameters["mrope_section"] = [width // 2 - 2, 1, 1]
    model, cache = AutoModel.from_config(config).eval(), DynamicCache()
    model(input_ids=torch.ones(1, 1, dtype=torch.long), use_cache=True, **{CACHE_ARGUMENT: cache})
    return sum(tensor.nbytes for tensors in read_cache(cache).values() for tensor in tensors)


@pytest.mark.parametrize("model_type", sorted(architectures.TEXT))
def test_a_known_architecture_is_sized_rightly_or_refused_for_a_missing_key(tmp_path, model_type):
    sized = 0
    for shape in shapes(model_type):
        config = TOKENS | SMALL | SHAPE | shape
        (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        with suppress(UsageError):
            planned = read_model(tmp_path).token_bytes
            assert planned == cached_bytes(model_type, config), shape
            sized += 1
    assert sized


@pytest.mark.parametrize(("outer", "usual"), architectures.MULTIMODAL.items())
def test_a_multimodal_type_has_its_usual_text_model(outer, usual):
    if outer not in CONFIG_MAPPING:
        pytest.skip("this release of Transformers lacks the type")
    assert AutoConfig.for_model(outer).text_config.model_type == usual.replace("kimi_k2", "deepseek_v3")
