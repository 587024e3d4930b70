"""Each kind of cache layer, alone and in batches, against a cold `model.generate`."""

import pytest
import torch
from transformers import LogitsProcessorList

from kvlift import Cache, PagedKV
from kvlift.engines.transformers import PrefixCache
from kvlift.engines.transformers.checks import RESUMABLE_MODEL_TYPES
from kvlift.engines.transformers.recording_cache import RecordingCache
from kvlift.engines.transformers.reference_run import timed_reply
from kvlift.engines.transformers.slots import CACHE_ARGUMENT
from tests.integration.transformers.test_prefix_cache import HYBRID, C, from_host, ids, restores, tiny

PAD = 0
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
DEEPSEEK = LATENT | EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
# With fewer heads, many scores tie at 0, and which of them are picked depends on the length of the pass.
SPARSE = DEEPSEEK | {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 32}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = LINEAR | {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
DELTA_EXPERTS = DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
CONV = {"layer_types": ["conv", "full_attention"]}
MAIN = {
    "llama": {},
    "gemma3_text": {"sliding_window": C + 2, "layer_types": HYBRID, "tie_word_embeddings": False},
    "qwen3_5_text": DELTA,
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": SPARSE,
}
OTHERS = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"]},
    "granitemoehybrid": MAMBA | LINEAR | {"num_local_experts": 4},
    "kimi_linear": DEEPSEEK | LINEAR | {"num_experts": 4, "linear_head_dim": 8, "linear_num_heads": 2},
    "lfm2": CONV,
    "lfm2_moe": CONV | EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
    "nemotron_h": {
        "hybrid_override_pattern": "M-*",
        "num_hidden_layers": 3,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "olmo_hybrid": DELTA,
    "qwen3_5_moe_text": DELTA_EXPERTS,
    "qwen3_next": DELTA_EXPERTS,
}


def build(model_type, **config):
    model = tiny(model_type, **(MAIN | OTHERS)[model_type] | config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # As initialised, most heads forget their state within a token.
            weight.data.fill_(-4)
    return model


def left_padded(*prompts, extra=0):
    width = max(prompt.shape[1] for prompt in prompts) + extra
    batch = torch.cat([torch.nn.functional.pad(prompt, (width - prompt.shape[1], 0), value=PAD) for prompt in prompts])
    return {"input_ids": batch, "attention_mask": batch.ne(PAD).long()}


def run(generate, *prompt, **arguments):
    torch.manual_seed(1)
    output = generate(*prompt, **{"max_new_tokens": 3} | arguments, output_logits=True, return_dict_in_generate=True)
    return output.sequences, torch.stack(output.logits)


def agree(first, second):
    """The same tokens, and logits that differ by no more than a prefill in other pieces rounds."""
    return torch.equal(first[0], second[0]) and torch.allclose(first[1], second[1], atol=1e-4, rtol=0)


def assert_as_cold(model, cache, restored, *prompt, salt=None, **arguments):
    ours = run(cache.generate, *prompt, salt=salt, **arguments)
    assert (cache.last.tokens, cache.last.by_tier) == (restored, from_host(restored))
    assert agree(ours, run(model.generate, *prompt, **arguments))


def zero_on_restore(monkeypatch, chosen):
    restore = RecordingCache.restore

    def restore_zeros(recorder, spans, end):
        for slot in filter(chosen, spans):
            for tensor in spans[slot].tensors:
                tensor.zero_()
        restore(recorder, spans, end)

    monkeypatch.setattr(RecordingCache, "restore", restore_zeros)


@pytest.fixture(scope="module")
def attach():
    """Opens caches on one store, which spares each a process."""
    with Cache(PagedKV([torch.zeros(1, 1, 8)], axes="block token dim"), model="owner", host_size="64MB") as owner:
        yield lambda model: PrefixCache(model, store=owner.store, chunk_tokens=C)


@pytest.fixture(scope="module", params=MAIN)
def family(request, attach):
    model = build(request.param)
    with attach(model) as cache:
        yield model, cache


@pytest.fixture(scope="module")
def qwen(attach):
    model = build("qwen3_5_text", seed=1)
    with attach(model) as cache:
        yield model, cache


@pytest.mark.parametrize("length", [1, *(n * C + off for n in (1, 2, 3) for off in (-1, 0, 1))])
def test_a_restored_prefix_gives_a_cold_runs_tokens(family, length):
    model, cache = family
    prompt, salt = ids(length), f"repeat {length}"
    cold = run(model.generate, prompt)
    for restored in (0, (length - 1) // C * C):
        assert agree(run(cache.generate, prompt, salt=salt), cold)
        assert cache.last.by_tier == from_host(restored)


def test_zeroing_any_kind_of_restored_tensor_shows(family):
    model, cache = family
    prompt = ids(2 * C + 2, seed=1)
    cold = run(model.generate, prompt, max_new_tokens=8)
    cache.generate(prompt, max_new_tokens=1)
    for kind in {(slot.kind, slot.window) for slot in cache._template}:
        with pytest.MonkeyPatch.context() as patch:
            zero_on_restore(patch, lambda slot, kind=kind: (slot.kind, slot.window) == kind)
            tokens, _ = run(cache.generate, prompt, max_new_tokens=8)
        assert cache.last.by_tier == {"host": 2 * C}
        assert not torch.equal(tokens, cold[0]), kind


def test_a_restore_is_bit_for_bit_a_cache_that_stayed_in_place(family):
    model, cache = family
    prompt = ids(C + 5, seed=2)
    cache.generate(prompt[:, :C], max_new_tokens=1)
    kept = model.generate(prompt[:, :C], max_new_tokens=1, return_dict_in_generate=True)[CACHE_ARGUMENT]
    restored = timed_reply(cache.generate, prompt, 3)
    assert cache.last.by_tier == {"host": C}
    assert restored.equals(timed_reply(model.generate, prompt, 3, **{CACHE_ARGUMENT: kept}))


def test_the_next_turn_restores_the_reply_or_only_the_prompt(family):
    model, cache = family
    prompt = ids(C, seed=3)
    chat = cache.generate(prompt, max_new_tokens=2 * C + 3)
    assert_as_cold(model, cache, 3 * C, torch.cat([chat, ids(4)], dim=1))
    assert_as_cold(model, cache, C, torch.cat([prompt, ids(4)], dim=1))


def test_each_row_of_a_padded_batch_hits_by_itself(family):
    model, cache = family
    known, new = ids(3 * C + 4, seed=4), ids(2 * C + 1, seed=5)
    cache.generate(known, max_new_tokens=1)
    shares_with_a_row = torch.cat([new[:, :C], ids(3)], dim=1)
    batch = left_padded(ids(1), known, new, known[:, : 2 * C], shares_with_a_row, ids(5), extra=2)
    assert_as_cold(model, cache, (3 + 1 + 1) * C, **batch)
    assert_as_cold(model, cache, 2 * C, new)


def test_a_zeroed_batch_differs(family, monkeypatch):
    model, cache = family
    batch = left_padded(ids(C + 1, seed=6), ids(2 * C + 1, seed=7))
    assert_as_cold(model, cache, 0, **batch)
    zero_on_restore(monkeypatch, lambda _: True)
    assert not agree(run(cache.generate, **batch), run(model.generate, **batch))
    assert cache.last.by_tier == {"host": 3 * C}


def test_several_samples_of_each_prompt_share_one_restore(family):
    model, cache = family
    prompt, sampling = ids(2 * C + 1, seed=8), {"do_sample": True, "num_return_sequences": 3}
    assert_as_cold(model, cache, 0, prompt, **sampling)
    assert_as_cold(model, cache, 3 * C, **left_padded(prompt, prompt[:, : C + 2]), **sampling)


def test_a_streamer_gets_the_prompt_and_each_sampled_token(family):
    model, cache = family
    prompt, pieces = ids(C + 1, seed=9), []
    streamer = type("Streamer", (), {"put": pieces.append, "end": lambda _: pieces.append(None)})()
    cache.generate(prompt, max_new_tokens=1)
    streamed = run(cache.generate, prompt, do_sample=True, streamer=streamer)
    assert cache.last.by_tier == {"host": C}
    assert agree(streamed, run(model.generate, prompt, do_sample=True))
    assert pieces.pop() is None
    assert torch.equal(torch.cat([piece.flatten() for piece in pieces]), streamed[0][0])


@pytest.mark.parametrize("model_type", sorted(RESUMABLE_MODEL_TYPES - MAIN.keys()))
def test_every_other_type_with_state_or_an_indexer_resumes(attach, monkeypatch, model_type):
    model, prompt = build(model_type), ids(2 * C + 3)
    with attach(model) as cache:
        assert_as_cold(model, cache, 0, prompt)
        assert_as_cold(model, cache, 2 * C, prompt)
        assert_as_cold(model, cache, 3 * C, **left_padded(prompt, prompt[:, : C + 1], ids(1)))
        zero_on_restore(monkeypatch, lambda slot: slot.kind != "kv")
        assert not agree(run(cache.generate, prompt), run(model.generate, prompt))


def test_padding_is_inferred_as_transformers_does(qwen):
    model, cache = qwen
    prompt = ids(C + 1, seed=10)
    assert_as_cold(model, cache, 0, left_padded(prompt, extra=3)["input_ids"], pad_token_id=PAD)
    assert_as_cold(model, cache, C, prompt)


def test_prompts_too_short_to_share_run_as_one_batch(qwen):
    model, cache = qwen
    batch = left_padded(ids(C), ids(1))
    assert all(map(torch.equal, run(cache.generate, **batch), run(model.generate, **batch)))


@pytest.mark.parametrize(("shared", "restored"), [(2, 0), (3, 3), (17, 15), (18, 18), (19, 19), (20, 20)])
def test_a_long_prompt_resumes_from_the_nearest_of_its_few_snapshots(qwen, shared, restored):
    model, cache = qwen
    first, salt = ids(20 * C + 1), f"snapshots {shared}"
    before = cache.stats().saved_chunks
    cache.generate(first, max_new_tokens=1, salt=salt)
    assert cache.stats().saved_chunks - before == 20 + 8
    assert_as_cold(model, cache, restored * C, torch.cat([first[:, : shared * C], ids(3, seed=1)], dim=1), salt=salt)


def test_state_lost_after_the_lookup_is_recomputed(qwen, monkeypatch):
    model, cache = qwen
    prompt = ids(3 * C + 2, seed=11)
    cache.generate(prompt[:, : 2 * C + 1], max_new_tokens=1)
    monkeypatch.setattr(Cache, "lookup", lambda *_: 3 * C)
    assert_as_cold(model, cache, 0, prompt)


def test_the_callers_logits_processors_still_run_and_are_left_alone(qwen):
    _, cache = qwen
    processors = LogitsProcessorList([lambda _, scores: scores.index_fill(1, torch.tensor([7]), 1e9)])
    assert cache.generate(ids(C), max_new_tokens=2, logits_processor=processors)[0, C:].tolist() == [7, 7]
    assert len(processors) == 1


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "deepseek_v32"])
def test_state_and_indexer_keys_come_back_from_disk_in_bfloat16(tmp_path, model_type):
    model, prompt, replies = build(model_type, dtype=torch.bfloat16), ids(2 * C + 1), []
    for tier in ("host", "disk"):
        with PrefixCache(model, host_size="64MB", chunk_tokens=C, disk_path=[tmp_path], disk_size="64MB") as cache:
            if tier == "host":
                assert restores(cache, prompt) == {}
            replies.append(timed_reply(cache.generate, prompt, 3))
            assert cache.last.by_tier == {tier: 2 * C}
    assert replies[0].equals(replies[1])
