"""Each kind of model and of parallelism: a hit is exact, and a zeroed one is not."""

import os

import pytest

from kvlift.engines.releases import VLLM, parse_version
from tests.real_vllm.conftest import ON_GPU
from tests.real_vllm.engine import C, Engine, in_child, sampling
from tests.support.real_engines import tokens

drafting = pytest.mark.skipif(not ON_GPU and "TRITON_INTERPRET" not in os.environ, reason="drafting needs Triton")
recurrent = pytest.mark.skipif(
    not ON_GPU and parse_version(VLLM.installed()) >= (0, 36), reason="the CPU kernels are those of an older release"
)


@pytest.mark.each_release
@pytest.mark.parametrize("kind", ["llama", "window"])
@in_child
def test_a_hit_is_exact_in_every_group(models, kind):
    engine, prompt = Engine(models[kind]), tokens(4 * C + 1)
    reference = engine.assert_exact_hit(prompt, 4 * C)
    for group_id in range(len(engine.kvlift.offload._groups)):
        engine.workers("zero_store", group_id)
        answer, counted = engine.replay(prompt)
        assert counted["loaded_tokens[host]"] == 4 * C
        assert answer != reference
        reference = answer


@in_child
def test_the_whole_prompt_is_never_claimed(models):
    """Case 17: with none, some and all of it on the device."""
    engine = Engine(models["llama"])
    for length in (1, C - 1, C, C + 1, 4 * C):
        prompt, most = tokens(length, seed=length), (length - 1) // C * C
        engine.answer(prompt)
        reference = engine.answer(prompt)
        for local in sorted({0, most // C // 2 * C, most}):
            engine.forget()
            if local:
                engine.answer(prompt[: local + 1], sampling(1))
            engine.counted()
            assert engine.answer(prompt) == reference
            counted = engine.counted()
            assert (counted["engine_tokens"], counted["loaded_tokens[host]"]) == (local, most - local)
            assert counted["missed_tokens[tail]"] == length - most >= 1
    engine.assert_clean()
    engine.assert_zeros_show(prompt, reference)


@in_child
def test_a_window_loads_its_last_blocks_only_and_never_the_placeholder(models):
    """Case 15, with the smallest blocks that the CPU has. `test_scheduler.py` tries every length."""
    options = {"block_size": 32, "hf_overrides": {"sliding_window": 64}, "prefix_cache_retention_interval": None}
    engine = Engine(models["window"], {"chunk_tokens": 32}, **options)
    for length in (1, 32, 33, 64, 65, 66, 97, 128, 129, 200):
        prompt, hit = tokens(length, seed=length), (length - 1) // 32 * 32
        reference = engine.assert_exact_hit(prompt, hit)
    moved = engine.replay(prompt)[1]["moved_bytes[load]"]
    assert moved == (hit + 64) * 2 * 128 * 2
    assert engine.workers("placeholder_is_empty") == [True]
    engine.assert_zeros_show(prompt, reference)


@in_child
def test_a_window_shorter_than_a_chunk_is_stored_short_and_while_decoding(models):
    options = {"block_size": 32, "hf_overrides": {"sliding_window": 32}}
    engine, prompt = Engine(models["window"], {"chunk_tokens": 128}, **options), tokens(20)
    prompt += [token for token, _ in engine.answer(prompt, sampling(109))]
    assert engine.metrics()["kv_bytes"] == (128 + 32) * 2 * 128 * 2
    reference = engine.assert_exact_hit(prompt, 128)
    engine.assert_zeros_show(prompt, reference)


def start_recurrent(models):
    if ON_GPU:
        from triton.runtime import Autotuner

        # Compiling every variant of vLLM's recurrent kernels takes minutes.
        Autotuner.prune_configs = lambda tuner, _: tuner.configs[:1]
    return Engine(models["mamba"], **{"gdn_prefill_backend": "triton"} if ON_GPU else {})


@pytest.mark.each_release
@recurrent
@in_child
def test_recurrent_state_is_resumed_at_a_chunk_and_bounds_the_hit(models):
    """Cases 13 and 14."""
    engine = start_recurrent(models)
    chunk = engine.chunk
    for length, hit in ((2 * chunk - 1, chunk), (2 * chunk, chunk), (2 * chunk + 1, 2 * chunk)):
        prompt = tokens(length, seed=length)
        reference = engine.assert_exact_hit(prompt, hit)

    # Attention is stored up to the end, but the state only at two chunks and at four.
    longer = prompt + tokens(2 * chunk)
    engine.answer(longer)
    _, counted = engine.replay([*longer[: 3 * chunk + 1], 5])
    assert (counted["loaded_tokens[host]"], counted["missed_tokens[incomplete]"]) == (2 * chunk, chunk)
    assert engine.hit([*longer[: chunk + 1], 5]) == 0
    engine.assert_zeros_show(
        prompt, reference, group_id=[spec.is_state for spec in engine.kvlift.offload._groups].index(True)
    )


@pytest.mark.each_release
@recurrent
@in_child
def test_a_chat_with_recurrent_state_hits_as_far_as_on_the_device(models):
    engine = start_recurrent(models)
    prompt = tokens(2 * engine.chunk - 4)
    prompt += [token for token, _ in engine.answer(prompt, sampling(8))]
    engine.counted()
    # It saves nothing itself, so the replay finds only what the first turn left.
    params = sampling(2, extra_args={"kv_transfer_params": {"max_offload_tokens": 0}})
    reference, on_device = engine.answer(prompt, params), engine.counted()["engine_tokens"]
    answer, counted = engine.replay(prompt, params)
    assert (answer, counted["loaded_tokens[host]"]) == (reference, on_device)
    engine.assert_zeros_show(prompt, reference, params, group_id=0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.cpu)])
@in_child
def test_latent_kv_is_stored_once_and_restored_on_every_rank(models, ranks):
    """Case 18. On a CPU without AMX this model has no cache of its own to compare with, so pages are."""
    engine = Engine(models["mla"], tensor_parallel_size=ranks, block_size=C if ON_GPU else 16)
    assert engine.workers("unknown_loaders") == [[]] * ranks
    prompt, params = tokens(4 * C + 1), sampling(1)
    engine.answer(prompt, params)
    computed = engine.workers("pages")
    assert engine.metrics()["kv_bytes"] == 4 * C * 576 * 2 * 2
    answer, counted = engine.replay(prompt, params)
    assert counted["loaded_tokens[host]"] == 4 * C
    pages = 2 * 4 * C // engine.kvlift.offload._groups[0].block_size
    for before, after in zip(computed, engine.workers("pages"), strict=True):
        assert len(set(before) & set(after)) >= pages
    engine.assert_zeros_show(prompt, answer, params)


@pytest.mark.each_release
@drafting
@in_child
def test_drafts_are_accepted_as_often_after_a_host_hit(models):
    """Case 16. The model is its own drafter, so drafts are accepted exactly as long as the drafter's KV is right."""
    draft = {"method": "draft_model", "model": models["llama"], "num_speculative_tokens": 3}
    engine, params = Engine(models["llama"], speculative_config=draft), sampling(24)
    prompts = [tokens(4 * C + 9, seed) for seed in range(20 if ON_GPU else 2)]

    def accepted():
        engine.counted()
        answers = [engine.answer(prompt, params) for prompt in prompts]
        counted = engine.counted()
        return answers, counted["spec_decode_num_accepted_tokens"], counted["loaded_tokens[host]"]

    accepted()
    reference, from_gpu, _ = accepted()
    engine.forget()
    assert accepted() == (reference, from_gpu, len(prompts) * 4 * C)
    assert from_gpu > len(prompts) * 12
    engine.assert_zeros_show(prompts[0], reference[0], params)


@pytest.mark.each_release
@drafting
@in_child
def test_rejected_drafts_are_never_stored(models):
    """Case 16. The drafter is another model, and so nearly always wrong."""
    draft = {"method": "draft_model", "model": models["stranger"], "num_speculative_tokens": 3}
    engine = Engine(models["llama"], speculative_config=draft)
    # Only drafts ever reach the end of this one's chunk.
    engine.answer(tokens(C - 3, seed=1), sampling(2))
    counted = engine.counted()
    assert (counted["spec_decode_num_draft_tokens"], counted["spec_decode_num_accepted_tokens"]) == (3, 0)
    assert not engine.metrics()["chunks"]

    prompt = tokens(C - 4)
    prompt += [token for token, _ in engine.answer(prompt, sampling(8))]
    params = sampling(2, extra_args={"kv_transfer_params": {"max_offload_tokens": 0}})
    engine.assert_zeros_show(prompt, engine.assert_exact_hit(prompt, C, params), params)


@pytest.mark.gpu
@in_child
def test_fp8_is_exact_and_packs(models):
    engine = Engine(models["llama"], {"packing": "on", "chunk_tokens": 256}, kv_cache_dtype="fp8")
    prompt = tokens(513)
    reference = engine.assert_exact_hit(prompt, 512)
    assert engine.metrics()["saved_chunks[packed]"] == 2
    engine.assert_zeros_show(prompt, reference)


@pytest.mark.cpu
@in_child
def test_tensor_parallel_ranks_store_their_own_shards_and_fail_together(models):
    """Cases 18, 26 and 36."""
    engine, prompt = Engine(models["window"], tensor_parallel_size=2), tokens(4 * C + 1)
    reference = engine.assert_exact_hit(prompt, 4 * C)
    assert engine.metrics()["chunks"] == 4 * 2 * 2

    engine.workers("slow_down", "_load", 0.2, 1)
    assert engine.replay(prompt)[0] == reference
    engine.assert_zeros_show(prompt, reference)

    cold = engine.answer(other := tokens(4 * C + 1, seed=1))
    engine.workers("refuse_chunks", 1)
    answer, counted = engine.replay(other)
    assert answer == cold
    assert (counted["loaded_tokens[host]"], counted["missed_tokens[load_failed]"]) == (0, 4 * C)
    engine.assert_clean()

    metrics = engine.metrics()
    parts = [value for name, value in metrics.items() if name.startswith(("loaded_", "engine_tokens", "missed_"))]
    assert sum(parts) == metrics["prompt_tokens"]


@pytest.mark.cpu
@in_child
def test_one_kv_head_is_stored_once_and_restored_on_both_ranks(models):
    engine, prompt = Engine(models["one_kv_head"], tensor_parallel_size=2), tokens(4 * C + 1)
    reference = engine.assert_exact_hit(prompt, 4 * C)
    metrics = engine.metrics()
    assert (metrics["chunks"], metrics["moved_bytes[load]"]) == (4, 2 * metrics["moved_bytes[save]"])
    engine.assert_zeros_show(prompt, reference)


@pytest.mark.cpu
@in_child
def test_pipeline_stages_store_their_own_layers(models):
    engine, prompt = Engine(models["llama"], pipeline_parallel_size=2), tokens(4 * C + 1)
    engine.workers("warm_up")
    reference = engine.assert_exact_hit(prompt, 4 * C)
    assert engine.metrics()["chunks"] == 4 * 2
    engine.assert_zeros_show(prompt, reference)
