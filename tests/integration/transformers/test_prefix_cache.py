"""PrefixCache against real Transformers, on tiny random models."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, DynamicCache

from kvlift import Cache, ConfigError, LayoutError, PagedKV, UsageError
from kvlift.client import BlockingClient
from kvlift.core.tenants import tenant_of
from kvlift.engines.transformers import PrefixCache, prompt_timer
from kvlift.engines.transformers.identity import LiveModelIdentity
from kvlift.engines.transformers.recording_cache import RecordingCache
from kvlift.engines.transformers.reference_run import kept_in_place, prefill, timed_reply
from kvlift.engines.transformers.slots import CACHE_ARGUMENT

C = 16
SHAPE = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
HYBRID = ["sliding_attention", "full_attention"]
FAMILIES = {
    "full": {"model_type": "llama"},
    "window-of-two-chunks": {"model_type": "mistral", "sliding_window": 2 * C},
    # Through two layers, a window must reach back past the recomputed tail, or the restored KV would not matter.
    "window-within-a-chunk": {"model_type": "mistral", "sliding_window": C - 1},
    "hybrid": {"model_type": "gemma3_text", "sliding_window": C + 2, "layer_types": HYBRID},
}


def tiny(model_type="llama", *, seed=0, dtype=torch.float32, **config):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SHAPE | config))
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def ids(length, seed=0):
    return torch.randint(1, 128, (1, length), generator=torch.Generator().manual_seed(seed))


def open_cache(model):
    return PrefixCache(model, host_size="64MB", chunk_tokens=C)


def from_host(tokens):
    return {"host": tokens} if tokens else {}


def restores(cache, prompt, **arguments):
    cache.generate(prompt, max_new_tokens=1, **arguments)
    return cache.last.by_tier


def assert_resumes(cache, model, prompt, kv, tokens, **arguments):
    restored = timed_reply(cache.generate, prompt, 3, **arguments)
    assert (cache.last.tokens, cache.last.by_tier) == (tokens, from_host(tokens))
    assert restored.equals(timed_reply(kept_in_place(model, kv, tokens), prompt, 3))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    model = tiny(**FAMILIES[request.param])
    with open_cache(model) as cache:
        yield model, cache


@pytest.fixture(scope="module")
def llama():
    model = tiny()
    with open_cache(model) as cache:
        yield model, cache


@pytest.mark.parametrize("length", [1, C - 1, C, C + 1, 2 * C, 2 * C + 1, 3 * C + 1, 4 * C, 5 * C - 1])
def test_a_repeated_prompt_is_restored_but_for_its_last_token(family, length):
    model, cache = family
    prompt, salt = ids(length), f"repeat {length}"
    cold = timed_reply(cache.generate, prompt, 3, salt=salt)
    assert cache.last.by_tier == {}
    assert cold.equals(timed_reply(model.generate, prompt, 3))
    assert_resumes(cache, model, prompt, prefill(model, prompt), (length - 1) // C * C, salt=salt)


@pytest.mark.parametrize("shared", [C - 1, C, 2 * C + 3, 3 * C, 5 * C + 1])
def test_another_question_resumes_far_behind_the_window(family, shared):
    model, cache = family
    first, salt = ids(9 * C), f"question {shared}"
    cache.generate(first, max_new_tokens=2, salt=salt)
    second = torch.cat([first[:, :shared], (first[:, shared : shared + 7] + 1) % 128], dim=1)
    assert_resumes(cache, model, second, prefill(model, first), shared // C * C, salt=salt)


def test_each_turn_of_a_chat_restores_the_prompts_and_replies_before_it(family):
    model, cache = family
    chat, kept = ids(C + 3, seed=1), DynamicCache(config=model.config)
    for turn in range(3):
        known = kept.get_seq_length()
        # Each reply ends one token past a chunk, so the kept cache holds just what can be restored.
        new_tokens = 2 * C - chat.shape[1] % C + 1
        answer = timed_reply(cache.generate, chat, new_tokens)
        assert cache.last.by_tier == from_host(known)
        assert answer.equals(timed_reply(model.generate, chat, new_tokens, **{CACHE_ARGUMENT: kept}))
        chat = torch.cat([chat, torch.tensor([answer.tokens]), ids(C + 5, seed=turn)], dim=1)
    assert known == 6 * C


def test_zeroed_kv_fails_the_comparison(family, monkeypatch):
    model, cache = family
    prompt, restore = ids(3 * C + 2, seed=2), RecordingCache.restore

    def restore_zeros(recorder, spans, end):
        for span in spans.values():
            span.tensors[1].zero_()
        restore(recorder, spans, end)

    cache.generate(prompt, max_new_tokens=1)
    monkeypatch.setattr(RecordingCache, "restore", restore_zeros)
    zeroed = timed_reply(cache.generate, prompt, 3)
    assert cache.last.by_tier == {"host": 3 * C}
    assert not zeroed.equals(timed_reply(kept_in_place(model, prefill(model, prompt), 3 * C), prompt, 3))


@pytest.mark.parametrize("stored", [0, 2 * C])
def test_chunks_lost_after_the_lookup_are_recomputed(family, monkeypatch, stored):
    model, cache = family
    prompt, salt = ids(3 * C + 2), f"lost {stored}"
    first = prompt[:, : stored + 1]
    cache.generate(first, max_new_tokens=1, salt=salt)
    monkeypatch.setattr(Cache, "lookup", lambda *_: 3 * C)
    restored = timed_reply(cache.generate, prompt, 3, salt=salt)
    # There was room only for the window before the promised end, so window models get nothing.
    tokens = stored if model.config.model_type == "llama" else 0
    assert cache.last.by_tier == from_host(tokens)
    assert restored.equals(timed_reply(kept_in_place(model, prefill(model, first), tokens), prompt, 3))


def test_bfloat16_is_restored_exactly():
    model, prompt = tiny(**FAMILIES["hybrid"], dtype=torch.bfloat16, head_dim=64), ids(4 * C + 1)
    with open_cache(model) as cache:
        cache.generate(prompt, max_new_tokens=1)
        assert_resumes(cache, model, prompt, prefill(model, prompt), 4 * C)


def test_sampling_draws_the_same_tokens(llama):
    model, cache = llama
    prompt = ids(2 * C + 1, seed=3)
    cache.generate(input_ids=prompt, max_new_tokens=1)
    outputs = []
    for generate in (cache.generate, kept_in_place(model, prefill(model, prompt), 2 * C)):
        torch.manual_seed(1)
        outputs.append(generate(prompt, max_new_tokens=8, do_sample=True))
    assert cache.last.by_tier == {"host": 2 * C}
    assert torch.equal(*outputs)


def test_the_save_begins_after_the_reply(llama, monkeypatch):
    _, cache = llama
    events, save = [], Cache.save
    monkeypatch.setattr(Cache, "save", lambda *args, **kwargs: events.append("save") or save(*args, **kwargs))
    note_token = lambda _, scores: events.append("token") or scores  # noqa: E731
    cache.generate(ids(C, seed=4), max_new_tokens=2, logits_processor=[note_token])
    assert events == ["token", "token", "save"]


def test_overwriting_the_returned_kv_does_not_reach_the_store(llama):
    model, cache = llama
    prompt = ids(8 * C + 1, seed=5)
    output = cache.generate(prompt, max_new_tokens=1, return_dict_in_generate=True)
    for layer in output[CACHE_ARGUMENT].layers:
        layer.values.zero_()
    assert_resumes(cache, model, prompt, prefill(model, prompt), 8 * C)


def test_threads_take_turns(llama):
    _, cache = llama
    prompt, before = ids(2 * C + 1, seed=6), cache.stats().loaded_tokens
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: cache.generate(prompt, max_new_tokens=3).tolist(), range(4)))
    assert outputs == [outputs[0]] * 4
    assert cache.stats().loaded_tokens - before == 3 * 2 * C


def test_salts_share_nothing(llama):
    model, cache = llama
    prompt, salts = ids(C + 1, seed=7), [None, "", "None", "a", "b", "../a/b"]
    assert [restores(cache, prompt, salt=salt) for salt in salts] == [{}] * len(salts)
    assert [restores(cache, prompt, salt=salt) for salt in salts] == [{"host": C}] * len(salts)
    for salt in salts:
        assert_resumes(cache, model, prompt, prefill(model, prompt), C, salt=salt)


def test_a_salt_is_a_tenant_whatever_the_variant(llama):
    _, cache = llama
    prompt = ids(C + 1, seed=8)
    calls = [{"salt": "cleared"}, {"salt": "cleared", "variant": "x"}, {"salt": "kept"}, {}]
    for call in calls:
        restores(cache, prompt, **call)
    cache.stats()  # It waits for the last save.
    with closing(BlockingClient.connect(cache._cache.store)) as store:
        assert store.clear(None, tenants=[tenant_of("cleared")]) == 2
    assert [restores(cache, prompt, **call) for call in calls] == [{}, {}, {"host": C}, {"host": C}]


@pytest.mark.parametrize("num_rows", [1, 2])
def test_the_store_is_told_how_long_prompts_take_to_compute(monkeypatch, num_rows):
    """On a clock that only the model moves, by a second for each token."""
    model, seconds, contexts = tiny(), [], []
    monkeypatch.setattr(prompt_timer, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    lookup = BlockingClient.lookup

    def spy(client, keys, context, *arguments, **keywords):
        contexts.append(context)
        return lookup(client, keys, context, *arguments, **keywords)

    monkeypatch.setattr(BlockingClient, "lookup", spy)
    with open_cache(model) as cache:
        model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seconds.append(inputs[0].numel()))
        prompts = torch.cat([ids(600, seed) for seed in range(num_rows)])
        # The second call has a hit, whose tokens take no time.
        for length in (300, 600, 600):
            cache.generate(prompts[:, :length], max_new_tokens=20, variant="timed")
    assert contexts[0].chunk_seconds == 0
    assert contexts[-1].chunk_seconds == pytest.approx(C, rel=0.01)


def test_weights_edited_in_place_miss_until_they_are_put_back():
    model, prompt = tiny(), ids(C + 1)
    weight = model.model.embed_tokens.weight
    original = weight.detach().clone()
    edits = [  # No version counter sees an edit through `.data`, and no plain sum sees a reordering.
        lambda: weight.data[3, 5].add_(1e-3),
        lambda: weight.data.copy_(original.flip(0)),
        lambda: weight.data.copy_(original.roll(8, dims=1)),
        lambda: weight.detach()[:2].copy_(original[:2].flip(0)),
    ]
    with open_cache(model) as cache:
        assert restores(cache, prompt) == {}
        for edit in edits:
            edit()
            assert restores(cache, prompt) == {}
            weight.detach().copy_(original)
            assert restores(cache, prompt) == {"host": C}
            assert_resumes(cache, model, prompt, prefill(model, prompt), C)


def test_modules_changed_behind_the_configs_back_miss():
    model, prompt = tiny(), ids(C + 1)
    with open_cache(model) as cache:
        assert [restores(cache, prompt) for _ in range(2)] == [{}, {"host": C}]
        assert_resumes(cache, model, prompt, prefill(model, prompt), C)
        model.model.rotary_emb.attention_scaling = 1.3
        assert restores(cache, prompt) == {}
        model.model.layers[0].mlp.act_fn = torch.nn.ReLU().eval()
        assert restores(cache, prompt) == {}


def test_only_equal_models_share_kv_through_one_store():
    prompt, eager = ids(C + 1), tiny()
    eager.set_attn_implementation("eager")
    rope = {"rope_type": "default", "rope_theta": 500.0}
    others = [tiny(seed=1), tiny(rope_parameters=rope), tiny(rms_norm_eps=0.1), tiny().half(), eager]
    with torch.inference_mode():
        twin = tiny()

    def first_call(model, store):
        with PrefixCache(model, store=store, chunk_tokens=C) as cache:
            return restores(cache, prompt)

    kv = PagedKV([torch.zeros(1, 1, 8)], axes="block token dim")
    with Cache(kv, model="the store's owner", host_size="64MB") as owner:
        assert [first_call(model, owner.store) for model in (tiny(), *others)] == [{}] * 6
        assert first_call(twin, owner.store) == {"host": C}
        with PrefixCache(twin, store=owner.store, chunk_tokens=C) as cache:
            assert_resumes(cache, twin, prompt, prefill(twin, prompt), C)


def test_checkpoints_that_take_turns_at_one_path_differ(tmp_path):
    model, identities = tiny(hidden_size=36, dtype=torch.bfloat16, intermediate_size=7, mlp_bias=True), []
    for change in (0, 0, 1):
        model.model.layers[0].mlp.up_proj.bias.data[-1] += change  # In a last word that it only half fills.
        model.save_pretrained(tmp_path)
        identities.append(LiveModelIdentity(AutoModelForCausalLM.from_pretrained(tmp_path)).current())
    assert identities[0] == identities[1] != identities[2]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"inputs": ids(8)[0]}, r"shape \(8,\)"),
        ({"inputs": ids(0)}, r"shape \(1, 0\)"),
        ({"inputs": "text"}, "not str"),
        ({"past_key_values": DynamicCache()}, "past_key_values"),
        ({"num_beams": 2}, "num_beams"),
        ({"assistant_model": object()}, "assistant_model"),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"penalty_alpha": 0.5, "top_k": 4}, "contrastive search"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"use_cache": False}, "use_cache"),
        ({"prefill_chunk_size": 4}, "prefill_chunk_size"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"salt": 7}, "salt"),
    ],
)
def test_a_call_that_cannot_be_served_is_refused_by_name(llama, arguments, named):
    _, cache = llama
    with pytest.raises(UsageError, match=named):
        cache.generate(**{"inputs": ids(8), "max_new_tokens": 1} | arguments)


def test_what_changes_after_construction_is_refused_too():
    model = tiny("phi3", original_max_position_embeddings=C)
    with open_cache(model) as cache:
        with pytest.raises(UsageError, match="original_max_position_embeddings"):
            restores(cache, ids(C + 1))
        with torch.autocast("cpu"), pytest.raises(UsageError, match="autocast"):
            restores(cache, ids(8))
        model.generation_config.num_beams = 2
        with pytest.raises(UsageError, match="num_beams"):
            restores(cache, ids(8))
        model.half()
        with pytest.raises(UsageError, match="float16"):
            restores(cache, ids(8))
        model.train()
        with pytest.raises(LayoutError, match="training mode"):
            restores(cache, ids(8))
    cache.close()
    with pytest.raises(UsageError, match="closed"):
        restores(cache, ids(8))


def t5():
    config = AutoConfig.for_model("t5", vocab_size=16, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    return AutoModelForSeq2SeqLM.from_config(config).eval()


def prophetnet():
    sizes = {"vocab_size": 16, "hidden_size": 16, "decoder_ffn_dim": 8, "num_decoder_layers": 1}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("prophetnet", **sizes)).eval()


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0}


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (t5, "encoder-decoder"),
        (lambda: tiny("roformer", is_decoder=True), "built on an encoder"),
        (lambda: tiny().model, "can generate"),
        (lambda: tiny().to("meta"), "meta"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "'dynamic' RoPE"),
        (lambda: tiny(rope_parameters=LONGROPE), "'longrope' RoPE"),
        (lambda: tiny(**FAMILIES["hybrid"], use_bidirectional_attention=True), "bidirectional"),
        (lambda: tiny("bert-generation"), "bidirectional"),
        (lambda: tiny("mistral", sliding_window=1), "cached prefix differs"),
        (prophetnet, "cached prefix differs"),
        (lambda: tiny("mamba"), "LinearAttentionLayer"),
        (lambda: tiny("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=2), "untested"),
        (lambda: tiny("qwen3_5_text", layer_types=["linear_attention"] * 2), "no attention layer"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_name(build, named):
    with pytest.raises(LayoutError, match=named):
        open_cache(build())


def test_a_misspelt_setting_is_refused():
    with pytest.raises(ConfigError, match="host_size"):
        PrefixCache(tiny(), host_sise="64MB")
