"""Real engines of tensor-parallel sizes 1 and 2 on one `kvlift serve` store."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import QKVParallelLinear

from kvlift.core.namespaces import EngineIdentity
from kvlift.engines.vllm.identity import VllmModelName, name_at_own_size
from kvlift.engines.vllm.kv_heads import heads_at_any_size
from tests.real_vllm.engine import C, Engine, assert_close, elsewhere, in_child
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.cpu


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


@pytest.mark.parametrize("mode", ["plain", "batch-invariant", "quantized while loading"])
def test_sizes_stay_apart_where_their_kv_must_not_mix(monkeypatch, mode):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(mode == "batch-invariant")))
    quantization = "fp8" if mode == "quantized while loading" else None
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=None, quantization=quantization),
        parallel_config=SimpleNamespace(tensor_parallel_size=2, decode_context_parallel_size=1),
        speculative_config=None,
    )

    def bare(module_class, **attributes):
        module = module_class.__new__(module_class)
        torch.nn.Module.__init__(module)
        vars(module).update(attributes)
        return module

    attention = bare(Attention, layer_name="attn", num_kv_heads=2)
    projection = bare(QKVParallelLinear, tp_size=2, num_kv_heads=2, total_num_kv_heads=4, total_num_heads=8)
    modules = [torch.nn.ModuleList([attention, projection])]
    assert heads_at_any_size(config, modules) == ({"attn": (8, 4)} if mode == "plain" else {})

    model = VllmModelName("model", "former", True, EngineIdentity("vLLM", "run", {}))
    latent = name_at_own_size(config, [SimpleNamespace(max_tp_shards=1)], model)
    assert (latent == model) == (mode == "plain")
    assert latent.former == "former"
    assert name_at_own_size(config, [SimpleNamespace(max_tp_shards=None)], model) == model
    # Size 2 adopts all that is stored under the former name, so size 1 must not save there.
    config.parallel_config.tensor_parallel_size = 1
    at_size_1 = name_at_own_size(config, [SimpleNamespace(max_tp_shards=1)], model)
    assert len({model.current, latent.current, at_size_1.current}) == (1 if mode == "plain" else 3)
    config.parallel_config.tensor_parallel_size = 2
    config.parallel_config.decode_context_parallel_size = 2
    assert heads_at_any_size(config, modules) == {}
