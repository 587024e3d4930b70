"""PrefixCache on a GPU, where saves and loads run on other streams than the model."""

import pytest
import torch

from kvlift.engines.transformers import PrefixCache
from kvlift.engines.transformers.identity import LiveModelIdentity
from kvlift.engines.transformers.reference_run import kept_in_place, prefill, repeatable, timed_reply
from kvlift.engines.transformers.slots import CACHE_ARGUMENT
from tests.integration.transformers.test_families import (
    MAIN,
    agree,
    assert_as_cold,
    build,
    left_padded,
    run,
    zero_on_restore,
)
from tests.integration.transformers.test_prefix_cache import HYBRID, assert_resumes, ids, restores, tiny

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
    restored = timed_reply(cache.generate, prompt, 3)
    assert cache.last.by_tier == {"host": 64}
    zeroed = [(keys, torch.zeros_like(values)) for keys, values in prefill(model, prompt)]
    assert not restored.equals(timed_reply(kept_in_place(model, zeroed, 64), prompt, 3))


def test_the_identity_is_the_same_as_on_the_cpu_and_sees_one_changed_weight():
    model = tiny(dtype=torch.bfloat16)
    identity = LiveModelIdentity(model)
    on_cpu = identity.current()
    model.to(DEVICE)
    assert identity.current() == on_cpu
    model.model.layers[0].self_attn.k_proj.weight.data[3, 5] += 1
    assert identity.current() != on_cpu


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "deepseek_v3", "deepseek_v32"])
@repeatable()
def test_state_latents_and_indexer_keys_are_restored_exactly(model_type, monkeypatch):
    model, prompt = build(model_type, dtype=torch.bfloat16).to(DEVICE), ids(70).to(DEVICE)
    kept = model.generate(prompt[:, :64], max_new_tokens=1, return_dict_in_generate=True)[CACHE_ARGUMENT]
    reference = timed_reply(model.generate, prompt, 3, **{CACHE_ARGUMENT: kept})
    with PrefixCache(model, host_size="64MB") as cache:
        assert restores(cache, prompt[:, :64]) == {}
        assert timed_reply(cache.generate, prompt, 3).equals(reference)
        assert cache.last.by_tier == {"host": 64}
        zero_on_restore(monkeypatch, lambda slot: slot.kind != "kv" or model_type == "deepseek_v3")
        assert not timed_reply(cache.generate, prompt, 3).equals(reference)


@pytest.mark.parametrize("model_type", MAIN)
def test_a_padded_batch_gives_a_cold_runs_tokens(model_type, monkeypatch):
    model = build(model_type).to(DEVICE)
    batch = {name: rows.to(DEVICE) for name, rows in left_padded(ids(130), ids(65, seed=1), ids(3)).items()}
    # In TF32, cuDNN's convolutions round by more than `agree` allows.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with PrefixCache(model, host_size="64MB") as cache:
        assert_as_cold(model, cache, 0, **batch)
        assert_as_cold(model, cache, 192, **batch)
        zero_on_restore(monkeypatch, lambda _: True)
        assert not agree(run(cache.generate, **batch), run(model.generate, **batch))
