"""What keeps the KV of parallel sizes apart where their shards have the same keys."""

from types import SimpleNamespace

import pytest

from kvlift.engines.naming.model_name import ModelName, name_with_expert_split, name_with_sizes
from kvlift.engines.sglang.quantization import expert_split, mla_differs_by_size
from kvlift.engines.vllm import engine_config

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


def names_for(splits):
    """Check that only the first split, which is the plain one, keeps the name and adopts the former one's chunks."""
    plain = ModelName("model", "former", {}, leaves_weights_to_epoch=False)
    names = [name_with_expert_split(plain, split) for split in splits]
    assert names[0] == plain
    assert {name.former for name in names[1:]} == {None}
    return {name.current for name in names}


def vllm_split(dp_size=1, pcp_size=1, expert_parallel=False):
    parallel = SimpleNamespace(
        data_parallel_size=dp_size, prefill_context_parallel_size=pcp_size, enable_expert_parallel=expert_parallel
    )
    return engine_config.expert_split(SimpleNamespace(parallel_config=parallel))


def test_each_of_vllms_splits_of_experts_has_its_own_name():
    splits = [
        vllm_split(),
        vllm_split(dp_size=2),
        vllm_split(dp_size=4),
        vllm_split(pcp_size=2),
        vllm_split(expert_parallel=True),
        vllm_split(dp_size=2, expert_parallel=True),
    ]
    assert len(names_for(splits)) == len(splits)


def test_each_of_sglangs_splits_of_quantised_experts_has_its_own_name():
    runners = [runner("fp8", has_mla=False)]
    splits = [
        expert_split(runners, {"ep_size": 1, "moe_dp_size": 1}, tp_size=2, attn_tp_size=2),
        expert_split(runners, {"ep_size": 2}, tp_size=2, attn_tp_size=2),
        expert_split(runners, {"moe_dp_size": 2}, tp_size=2, attn_tp_size=2),
        expert_split(runners, {"moe_dense_tp_size": 1}, tp_size=2, attn_tp_size=2),
        expert_split(runners, {}, tp_size=4, attn_tp_size=2),
        expert_split(runners, {}, tp_size=8, attn_tp_size=2),
    ]
    assert len(names_for(splits)) == len(splits)


@pytest.mark.parametrize("only_sliced", [runner(), runner("fp8", FP8_BLOCKS)])
def test_sglangs_weights_that_are_only_sliced_share_between_splits_of_experts(only_sliced):
    assert expert_split([only_sliced], {"ep_size": 4}, tp_size=4, attn_tp_size=1) == {}
