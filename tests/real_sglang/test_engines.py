"""Tiny models with random weights, in the kinds of engine that the CPU can run."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvlift.engines.sglang import hash_cache
from tests.real_sglang import on_cpu
from tests.real_sglang.client import clear_salt, report, zero_store
from tests.real_sglang.server import Server, forked
from tests.support.engines import SIZES, stores
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

KINDS = {
    "llama": {},
    "cohere2": {
        # These give the windowed layer a pool of its own.
        "is_hybrid_swa": True,
        "hybrid_layer_pattern": [1, 0],
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 96,
    },
    "deepseek_v2": {
        "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048},
        "moe_layer_freq": 1,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "first_k_dense_replace": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
    },
}
TINY = ["--skip-tokenizer-init", "--page-size", 16]


def write_model(path, kind="llama", seed=0, **sizes):
    def write():
        torch.manual_seed(seed)
        config = AutoConfig.for_model(kind, **SIZES | KINDS[kind] | sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(path)

    forked(write).join()
    return path


def write_adapter(path, seed):
    torch.manual_seed(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{part}_proj.lora_{side}.weight": torch.randn(shape) / 8
        for layer in range(2)
        for part, width in (("q", 256), ("k", 128), ("v", 128))
        for side, shape in (("A", (8, 256)), ("B", (width, 8)))
    }
    path.mkdir(exist_ok=True)
    save_file(tensors, path / "adapter_model.safetensors")
    modules = '["q_proj", "k_proj", "v_proj"]'
    (path / "adapter_config.json").write_text(
        f'{{"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": {modules}}}'
    )


def assert_exact_hit(server, prompt, hit, **options):
    reference = server.reference(prompt, hit, **options)
    assert server.replay(prompt, "host", hit, **options) == reference
    zero_store()
    assert server.replay(prompt, "host", hit, **options) != reference


def assert_close(scored, reference):
    """For answers that were computed in other steps, and so rounded differently."""
    assert [token for token, _ in scored] == [token for token, _ in reference]
    assert [logprob for _, logprob in scored] == pytest.approx([logprob for _, logprob in reference], abs=1e-3)


@pytest.mark.each_release
def test_pages_of_one_token_are_stored_in_chunks_wherever_prompts_part(tmp_path, monkeypatch):
    shared = tokens(100)
    first, second = shared + tokens(110, seed=1), shared + tokens(110, seed=2)
    # So that these short prompts' hashes are cached.
    monkeypatch.setattr(hash_cache, "MIN_SPAN_TOKENS", 64)
    with Server(write_model(tmp_path), "--skip-tokenizer-init", "--chunked-prefill-size", 80) as server:
        cold = server.answer(first).scored
        warm = server.answer(second)
        assert warm.cached == 100
        eventually(lambda: report()["chunks"] == 1 + 2 * 2)
        assert_close(server.replay(second, "host", 192), warm.scored)

        # The device has 100 tokens, so this load starts within a chunk.
        answer = server.answer(first)
        assert answer.cached == 192
        server.expect(host=92)
        assert_close(answer.scored, cold)

        server.flush()
        both = server.answers([first, second, tokens(70, seed=3)])
        assert [own.cached for own in both] == [192, 192, 0]
        assert_close(both[0].scored, cold)
        assert_close(both[1].scored, warm.scored)
        metrics = server.metrics()
        assert (metrics["saved_chunks[raw]"], metrics["leases"]) == (6, 0)
        counted = [metrics[name] for name in ("engine_tokens", "missed_tokens[absent]", "missed_tokens[tail]")]
        assert counted == [2 * 100, 192 + 92 + 64, 6 * 18 + 6]
        assert sum(counted) + metrics["loaded_tokens[host]"] == 6 * 210 + 70

        for length, hit in ((1, 0), (63, 0), (64, 0), (65, 64), (128, 64), (129, 128)):
            server.flush()
            assert server.answer(first[:length]).cached == hit


def test_a_frozen_store_costs_a_recompute(tmp_path):
    prompt = tokens(200)
    with Server(write_model(tmp_path), *TINY) as server:
        reference = server.reference(prompt, 192)
        server.flush()
        (store,) = stores()
        store.suspend()
        try:
            answer = server.answer(prompt)
        finally:
            store.resume()
        assert answer.cached == 0
        assert_close(answer.scored, reference)
        eventually(lambda: server.metrics()["reconnects"] == 1)
        server.flush()
        assert_exact_hit(server, tokens(200, seed=1), 192)
        assert server.metrics()["errors"] == 1


def test_an_adapter_is_named_by_its_contents(tmp_path):
    prompt, model, adapter = tokens(200), write_model(tmp_path / "model"), tmp_path / "adapter"

    def server():
        flags = ["--lora-paths", f"x={adapter}", "--lora-backend", "torch_native"]
        return Server(model, *TINY, *flags, inside=on_cpu.unpin, disk_path=tmp_path / "disk")

    write_adapter(adapter, seed=0)
    with server() as first:
        reference = first.reference(prompt, 192, lora_path="x")
        assert first.miss(prompt) != reference
    with server() as same:
        assert same.replay(prompt, "disk", 192, lora_path="x") == reference
    write_adapter(adapter, seed=1)
    with server() as changed:
        changed.miss(prompt, lora_path="x")


def test_salts_and_adapters_never_run_together(tmp_path):
    """Case 4."""
    for seed, name in enumerate(["c", "bc"]):
        write_adapter(tmp_path / name, seed)
    flags = ["--lora-paths", f"c={tmp_path / 'c'}", f"bc={tmp_path / 'bc'}", "--lora-backend", "torch_native"]
    with Server(write_model(tmp_path / "model"), *TINY, *flags, inside=on_cpu.unpin) as server:
        prompt, own = tokens(200), {"cache_salt": "ab", "lora_path": "c"}
        reference = server.reference(prompt, 192, **own)
        for other in ({"cache_salt": "a", "lora_path": "bc"}, own | {"cache_salt": "b"}, {"lora_path": "c"}):
            server.miss(prompt, **other)
        assert server.replay(prompt, "host", 192, **own) == reference
        zero_store()
        assert server.replay(prompt, "host", 192, **own) != reference
        # The tenant is the salt alone.
        assert [clear_salt(salt) for salt in ("abc", "ab", "a", None)] == [0, 3, 3, 3]


def test_an_embedding_waits_for_its_hit(tmp_path):
    prompt = tokens(200)
    with Server(write_model(tmp_path), *TINY, "--is-embedding") as server:
        cold = server.post("encode", input_ids=prompt).json()["embedding"]
        server.flush()
        restored = server.post("encode", input_ids=prompt).json()["embedding"]
        server.expect(host=192)
        assert restored == pytest.approx(cold, abs=1e-5)


@pytest.mark.each_release
def test_a_sliding_window(tmp_path):
    with Server(write_model(tmp_path, "cohere2"), *TINY) as server:
        assert "hybrid_swa=True" in server.log
        assert_exact_hit(server, tokens(330), 320)


@pytest.mark.parametrize(("kind", "copies"), [("llama", 2), ("deepseek_v2", 1)])
def test_two_ranks_store_each_different_shard_once(tmp_path, kind, copies):
    with Server(write_model(tmp_path, kind), *TINY, "--tp", 2) as server:
        assert_exact_hit(server, tokens(200), 192)
        assert server.metrics()["saved_chunks[raw]"] == report()["chunks"] == 3 * copies


@pytest.mark.each_release
def test_data_parallel_attention_shares_one_store(tmp_path):
    prompt = tokens(200)
    with Server(write_model(tmp_path, "deepseek_v2"), *TINY, "--tp", 2, "--attn-dp-size", 2) as server:
        reference = server.reference(prompt, 192, routed_dp_rank=0)
        assert server.replay(prompt, "host", 192, routed_dp_rank=1) == reference
        zero_store()
        assert server.replay(prompt, "host", 192, routed_dp_rank=1) != reference
        assert len(stores()) == 1
        assert server.addresses() == {"127.0.0.1"}
