"""PrefixCache on a GPU, where saves and loads run on other streams than the model."""

import pytest
import torch

from kvlift.engines.transformers import PrefixCache
from kvlift.engines.transformers.identity import Identity
from kvlift.engines.transformers.trial import kept_in_place, prefill, reply
from tests.test_transformers import HYBRID, assert_resumes, ids, restores, tiny

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
FAMILIES = {
    "full": {"model_type": "llama"},
    "hybrid": {"model_type": "gemma3_text", "sliding_window": 100, "layer_types": HYBRID},
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    model = tiny(**FAMILIES[request.param], dtype=torch.bfloat16, head_dim=128).to(DEVICE)
    with PrefixCache(model, host_size="64MB") as cache:
        yield model, cache


@pytest.mark.parametrize("length", [65, 512])
def test_a_repeated_prompt_is_restored_exactly(family, length):
    model, cache = family
    prompt = ids(length, seed=length).to(DEVICE)
    assert restores(cache, prompt) == {}
    assert_resumes(cache, model, prompt, prefill(model, prompt), (length - 1) // 64 * 64)


def test_a_background_save_outlives_the_models_kv(family):
    model, cache = family
    prompt = ids(512, seed=1).to(DEVICE)
    assert restores(cache, prompt) == {}
    prefill(model, ids(512, seed=2).to(DEVICE))  # Would reuse the KV's memory, had the save let go of it.
    assert_resumes(cache, model, prompt[:, :257], prefill(model, prompt), 256)


def test_zeroed_kv_fails_the_comparison(family):
    model, cache = family
    prompt = ids(65, seed=3).to(DEVICE)
    cache.generate(prompt, max_new_tokens=1)
    restored = reply(cache.generate, prompt, 3)
    assert cache.last.by_tier == {"host": 64}
    zeroed = [(keys, torch.zeros_like(values)) for keys, values in prefill(model, prompt)]
    assert not restored.equals(reply(kept_in_place(model, zeroed, 64), prompt, 3))


def test_the_identity_is_the_same_as_on_the_cpu_and_sees_one_changed_weight():
    model = tiny(dtype=torch.bfloat16)
    identity = Identity(model)
    on_cpu = identity.current()
    model.to(DEVICE)
    assert identity.current() == on_cpu
    model.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1
    assert identity.current() != on_cpu
