"""The first half of vLLM's keys is what release 07e2d2f computes. `test_keys.py` pins the second half."""

from types import SimpleNamespace

import pytest
import torch

from kvlift.engines.vllm.shards import shards_of
from tests.support.simulated_engine import group_spec

pytestmark = pytest.mark.each_release

NUM_BLOCKS = 4
MODEL = SimpleNamespace(current="model", former=None)


def attention_layer(backend):
    return SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))


def spaces(group_spec, tensor, backend="FLASH_ATTN", cache_dtype="auto", max_tp_shards=None):
    """Of rank 1 of 2, for a model with two layers like `tensor`."""
    names = ["layers.0.attn", "layers.1.attn"]
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=2),
        compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(names, attention_layer(backend))),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype),
    )
    group = SimpleNamespace(kv_cache_specs=dict.fromkeys(names, SimpleNamespace(max_tp_shards=max_tp_shards)))
    kv_cache_config = SimpleNamespace(kv_cache_groups=[group], num_blocks=NUM_BLOCKS)
    caches = {name: tensor.clone() for name in names}
    return [shard.space.hex() for shard in shards_of(config, kv_cache_config, {0: group_spec}, caches, MODEL, 1)]


def test_full_attention():
    tensor = torch.zeros(NUM_BLOCKS, 2, 16, 128, dtype=torch.bfloat16)
    assert spaces(group_spec(64, 16), tensor) == ["2f1d4eb4cc93c2c0781652d4e08a7f3f"]
    assert spaces(group_spec(64, 16), tensor, backend="CPU_ATTN") == ["1d106be0808c55bbd444aabd11ef23ac"]
    assert spaces(group_spec(64, 16), tensor, max_tp_shards=1) == ["a72c7fd811de5f5cb32b47b25a78e8d0"]
    assert spaces(group_spec(64, 16), tensor.to(torch.uint8), cache_dtype="fp8") == ["0b840fe29f151b3ff7424095963d2b31"]


def test_a_window_and_a_state():
    tensor = torch.zeros(NUM_BLOCKS, 2, 16, 128, dtype=torch.bfloat16)
    assert spaces(group_spec(64, 16, reach=31), tensor) == ["4e5aaff50d7c227132bc53e9b8875bb7"]
    assert spaces(group_spec(64, 64, state=True), tensor) == ["087471c098b1bbe34ce1359e6a0c65ff"]
