"""Real engines of tensor-parallel sizes 1 and 2 on one `kvlift serve` store."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.models import mimo_v2
from vllm.model_executor.models.llama import LlamaForCausalLM

from kvlift.engines.vllm import kv_heads
from kvlift.engines.vllm.kv_heads import heads_at_any_size, kv_head_replicas
from tests.real_vllm.engine import C, Engine, assert_close, elsewhere, in_child, sampling
from tests.real_vllm.inside import ScaledLlama
from tests.support.commands import namespaces
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.cpu
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with subprocess.Popen(
        [sys.executable, "-m", "kvlift.cli", "serve", "--store", path, "--host-size", "64MB"]
    ) as serve:
        try:
            eventually(path.exists)
            yield path
        finally:
            serve.kill()


class PagedEngine(Engine):
    def run(self, prompt):
        """With nothing on the device: the answer, the tokens from the store, and each head's pages of the prompt."""
        answer, counted = self.replay(prompt)
        self.assert_clean()
        digests_by_rank = self.workers("head_pages")
        return answer, counted["loaded_tokens[host]"], {page for digests in digests_by_rank for page in digests}


def test_each_size_hits_the_very_bytes_that_the_other_saved(models, store):
    # Two layers of two heads.
    pages_per_chunk = 4

    @in_child
    def at_size_1(size_2):
        size_1 = PagedEngine(models["llama"], {"store": store}, dtype="float32")
        assert size_2.recv() == "ready"
        # So a quantised Llama would share too.
        assert size_1.workers("unknown_loaders") == [[]]

        def on_size_2(*call):
            size_2.send(call)
            return size_2.recv()

        def on_size_1(method, *arguments):
            return getattr(size_1, method)(*arguments)

        for seed, (saver, loader) in enumerate([(on_size_2, on_size_1), (on_size_1, on_size_2)]):
            prompt = tokens(6 * C + 1, seed)
            _, loaded, saved_pages = saver("run", prompt[: 3 * C + 1])
            assert loaded == 0
            loaders_answer, loaded, pages = loader("run", prompt)
            assert loaded == 3 * C
            assert len(pages & saved_pages) >= 3 * pages_per_chunk
            # Its own three chunks, and three that the other size has computed.
            answer, loaded, pages_in_parts = saver("run", prompt)
            assert loaded == 6 * C
            assert len(pages_in_parts & pages) >= 6 * pages_per_chunk
            assert_close([answer], [loaders_answer])

            # The control: all that the saver has stored is zeroed.
            other = tokens(3 * C + 1, seed + 2)
            answer, _, saved_pages = saver("run", other)
            saver("workers", "zero_store")
            zeroed_answer, loaded, pages = loader("run", other)
            assert loaded == 3 * C
            assert [token for token, _ in zeroed_answer] != [token for token, _ in answer]
            assert len(pages & saved_pages) < pages_per_chunk

    with elsewhere(PagedEngine, models["llama"], {"store": store}, dtype="float32", tensor_parallel_size=2) as size_2:
        at_size_1(size_2)


@in_child
def test_mla_that_may_be_quantised_by_rank_has_its_size_in_its_name(models, store, monkeypatch):
    monkeypatch.setattr(kv_heads, "may_quantize_by_rank", lambda *_: True)
    engine = Engine(models["mla"], {"store": store}, block_size=16)
    engine.answer(tokens(C + 1), sampling(1))
    (namespace,) = namespaces("--store", store)
    assert namespace["fields"]["tensor_parallel_size"] == ["1"]


def bare(module_class, **attributes):
    module = module_class.__new__(module_class)
    torch.nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def engine_config(quantization=None, stored=None, dcp_size=1):
    """`stored` is the checkpoint's own quantisation config."""
    return SimpleNamespace(
        model_config=SimpleNamespace(hf_config=SimpleNamespace(quantization_config=stored), quantization=quantization),
        parallel_config=SimpleNamespace(tensor_parallel_size=2, decode_context_parallel_size=dcp_size),
        speculative_config=None,
    )


def shares_kv(config, model_class=LlamaForCausalLM, dtype=torch.bfloat16):
    """Whether a model with one KV head shares it between sizes, and between its two ranks."""
    attention = bare(Attention, layer_name="attn", num_kv_heads=1)
    heads = {"num_kv_heads": 1, "total_num_kv_heads": 1, "total_num_heads": 8, "num_kv_head_replicas": 2}
    projection = bare(QKVParallelLinear, tp_size=2, **heads)
    projection.weight = torch.nn.Parameter(torch.zeros(1, dtype=dtype), requires_grad=False)
    model = bare(model_class)
    model.self_attn = torch.nn.ModuleDict({"attn": attention, "qkv_proj": projection})
    modules = [*model.modules()]
    between_sizes = heads_at_any_size(config, modules) == {"attn": (8, 1)}
    return between_sizes, kv_head_replicas(config, modules) == {"attn": 2}


def compressed_tensors(weight_bits, activations):
    scheme = {"weights": {"num_bits": weight_bits}, "input_activations": activations}
    return engine_config("compressed-tensors", {"config_groups": {"group_0": scheme}})


@pytest.mark.parametrize(
    ("config", "is_shared"),
    [
        (engine_config(), True),
        (engine_config("fp8", FP8_BLOCKS), True),
        (compressed_tensors(8, {"num_bits": 8}), True),
        (compressed_tensors(4, None), True),
        (compressed_tensors(4, {"num_bits": 8}), False),
        (engine_config("fp8"), False),
        (engine_config("a_new_method", {"quant_method": "a_new_method"}), False),
    ],
)
def test_only_methods_that_slice_the_checkpoint_share_kv(config, is_shared):
    assert shares_kv(config) == (is_shared, is_shared)


def test_mimo_requantises_by_size_and_so_shares_no_kv():
    generator = torch.Generator().manual_seed(0)
    # Two chunks, each with two query heads and one KV head of 96 rows, which straddle the blocks of 128.
    weight = torch.randn(768, 128, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(6, 1, generator=generator)

    def first_key_head(tp_size):
        sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 96, "v_head_dim": 96, "ckpt_tp": 2}
        rows, row_scales = mimo_v2._shard_fp8_qkv_proj(weight, scales, tp_rank=0, tp_size=tp_size, **sizes)
        values = rows.float() * row_scales.repeat_interleave(128, dim=0)[: len(rows)]
        return values[384 // tp_size :][:96]

    error = (first_key_head(1) - first_key_head(2)).norm() / first_key_head(2).norm()
    assert 0.01 < error < 0.1
    assert shares_kv(engine_config("fp8", FP8_BLOCKS), mimo_v2.MiMoV2ForCausalLM) == (False, False)
    assert shares_kv(engine_config(), mimo_v2.MiMoV2ForCausalLM) == (True, True)


def test_a_plugins_model_shares_no_kv_once_it_holds_quantised_weights():
    assert shares_kv(engine_config(), ScaledLlama) == (True, True)
    assert shares_kv(engine_config(), ScaledLlama, torch.float8_e4m3fn) == (False, False)
    assert shares_kv(engine_config("fp8", FP8_BLOCKS), ScaledLlama) == (False, False)


def test_settings_that_keep_sizes_apart(monkeypatch):
    assert shares_kv(engine_config(dcp_size=2)) == (False, True)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert shares_kv(engine_config()) == (False, True)
    assert shares_kv(engine_config("fp8", FP8_BLOCKS)) == (False, False)
