"""What only a GPU has: CUDA graphs, asynchronous scheduling, layouts and sleep."""

import json
import os

import pytest

from benchmarks.engine_vllm import LLAMA_8B
from tests.real_vllm.engine import C, Engine, in_child, sampling
from tests.support.real_engines import tokens

pytestmark = pytest.mark.gpu


def llama_8b(folder, blocks, **options):
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    engine = Engine(
        str(folder),
        {"host_size": "4GB"},
        load_format="dummy",
        enforce_eager=False,
        max_model_len=blocks * C // 2,
        max_num_batched_tokens=4096,
        kv_cache_memory_bytes=blocks * (8 << 20),
        num_gpu_blocks_override=blocks,
        **options,
    )
    engine.workers("randomise")
    config = engine.frontend.vllm_config
    assert config.scheduler_config.async_scheduling
    assert config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return engine


@pytest.mark.parametrize("dtype", ["auto", "fp8"])
@in_child
def test_llama_8b_is_exact_alone_and_under_preemption(tmp_path, dtype):
    """Case 21, with asynchronous scheduling."""
    # Otherwise the logprobs would depend on which requests happen to share a step.
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    engine = llama_8b(tmp_path, 72, kv_cache_dtype=dtype)
    prompts, params = [tokens(16 * C + 1, seed) for seed in range(6)], sampling(160)
    references = [engine.assert_exact_hit(prompt, 16 * C, params) for prompt in prompts[:1]]
    for prompt in prompts[1:]:
        engine.answer(prompt, sampling(1))
        references.append(engine.answer(prompt, params))

    engine.forget()
    engine.workers("slow_down", "stage", 0.02)
    engine.counted()
    assert engine.answers(prompts, params) == references
    counted = engine.counted()
    assert counted["loaded_tokens[host]"] == 6 * 16 * C
    assert counted["num_preemptions"]
    assert counted["resumed_tokens[host]"]
    engine.assert_clean()
    engine.assert_zeros_show(prompts[0], references[0], params)


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC", "BLNHC", "BLHNC"])
@in_child
def test_each_layout(models, layout):
    os.environ["VLLM_KV_CACHE_LAYOUT"] = layout
    engine, prompt = Engine(models["llama"], block_size=16), tokens(4 * C + 1)
    assert engine.scheduler.kv_cache_config.kv_cache_layout == layout
    engine.assert_zeros_show(prompt, engine.assert_exact_hit(prompt, 4 * C))


@in_child
def test_sleep_right_after_a_request(models):
    """Case 27, with vLLM's default way of sizing and allocating its cache. It must have the GPU to itself."""
    engine = Engine(models["llama"], enable_sleep_mode=True, kv_cache_memory_bytes=None, gpu_memory_utilization=0.03)
    for cycle in range(10):
        prompt = tokens(20 * C + 1, cycle)
        engine.llm.generate({"prompt_token_ids": prompt}, sampling(1), use_tqdm=False)
        engine.llm.sleep()
        engine.llm.wake_up()
        # Sleep resets the connector, for the weights may be new on waking.
        assert engine.hit(prompt) == 0
        reference = engine.assert_exact_hit(prompt, 20 * C)
    engine.assert_zeros_show(prompt, reference)


@in_child
def test_resets_right_after_a_request(models):
    """Case 27's second half."""
    engine = Engine(models["llama"])
    for cycle in range(10):
        prompt, forgets = tokens(20 * C + 1, cycle), bool(cycle % 2)
        engine.llm.generate({"prompt_token_ids": prompt}, sampling(1), use_tqdm=False)
        assert engine.llm.reset_prefix_cache(reset_connector=forgets)
        engine.assert_clean()
        assert engine.hit(prompt) == (0 if forgets else 20 * C)
        reference = engine.assert_exact_hit(prompt, 20 * C)
    engine.assert_zeros_show(prompt, reference)
