"""What keeps the KV of tensor-parallel sizes apart where their shards have the same keys."""

from types import SimpleNamespace

import pytest

from kvlift.engines.naming.model_name import ModelName, name_with_sizes
from kvlift.engines.sglang.quantization import mla_differs_by_size

FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def test_no_size_keeps_the_name_whose_former_chunks_another_would_adopt():
    name = ModelName("model", "former", {}, leaves_weights_to_epoch=False)
    at_size_1 = name_with_sizes(name, tensor_parallel_size=1)
    at_size_2 = name_with_sizes(name, tensor_parallel_size=2)
    assert len({name.current, at_size_1.current, at_size_2.current}) == 3
    assert (at_size_2.former, at_size_2.parts) == ("former", {"tensor_parallel_size": 2})


def runner(quantization=None, stored=None, model_file="deepseek_v2", device="cuda", has_mla=True):
    """`stored` is the checkpoint's own quantisation config."""
    model_class = type("Model", (), {"__module__": f"sglang.srt.models.{model_file}"})
    model_config = SimpleNamespace(quantization=quantization, hf_config=SimpleNamespace(quantization_config=stored))
    return SimpleNamespace(model=model_class(), model_config=model_config, device=device, use_mla_backend=has_mla)


@pytest.mark.parametrize(
    ("runners", "differs"),
    [
        ([runner()], False),
        ([runner("fp8", FP8_BLOCKS)], False),
        ([runner("fp8", has_mla=False)], False),
        ([runner("fp8")], True),
        ([runner(), runner("fp8", has_mla=False)], True),
        ([runner("fp8", FP8_BLOCKS, device="cpu")], True),
        ([runner("fp8", FP8_BLOCKS, model_file="a_new_model")], True),
        ([runner("compressed-tensors", {"quant_method": "compressed-tensors"})], True),
    ],
)
def test_sglangs_quantised_mla_shares_between_sizes_only_if_it_is_known_to_be_sliced(runners, differs):
    assert mla_differs_by_size(runners) == differs
