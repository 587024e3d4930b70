"""The first half of vLLM's keys is what release 07e2d2f computes. `test_keys.py` pins the second half."""

from types import SimpleNamespace

import pytest
import torch

from kvlift.engines.vllm.groups import groups_of
from kvlift.engines.vllm.shards import TensorParallelRanks, shards_of
from kvlift.errors import ConfigError
from tests.support.simulated_engine import group_spec

pytestmark = pytest.mark.each_release

NUM_BLOCKS = 4
MODEL = SimpleNamespace(current="model", former=None)


def attention_layer(backend):
    return SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))


def spaces(group_spec, tensor, **options):
    """Of rank 1 of 2."""
    return [shard.space.hex() for shard in shards(group_spec, tensor, TensorParallelRanks(1, 0), **options)]


def shards(
    group_spec,
    tensor,
    ranks,
    tp=2,
    backend="FLASH_ATTN",
    cache_dtype="auto",
    max_tp_shards=None,
    replicas=(1, 1),
    dcp=1,
    interleave=1,
):
    """Of a model with two layers like `tensor`, each with so many `replicas` of its KV head."""
    names = ["layers.0.attn", "layers.1.attn"]
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(
            tensor_parallel_size=tp, decode_context_parallel_size=dcp, cp_kv_cache_interleave_size=interleave
        ),
        compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(names, attention_layer(backend))),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype),
    )
    group = SimpleNamespace(kv_cache_specs=dict.fromkeys(names, SimpleNamespace(max_tp_shards=max_tp_shards)))
    kv_cache_config = SimpleNamespace(kv_cache_groups=[group], num_blocks=NUM_BLOCKS)
    caches = {name: tensor.clone() for name in names}
    head_replicas = dict(zip(names, replicas, strict=True))
    return shards_of(config, kv_cache_config, {0: group_spec}, caches, MODEL, ranks, head_replicas)


def all_ranks(tp, ranks_per_host, **options):
    """The one shard of each rank."""
    tensor = torch.zeros(NUM_BLOCKS, 1, 16, 128, dtype=torch.bfloat16)
    spec = group_spec(64, 16 * options.get("dcp", 1))
    places = [TensorParallelRanks(rank, rank - rank % ranks_per_host) for rank in range(tp)]
    return [shard for ranks in places for shard in shards(spec, tensor, ranks, tp, **options)]


def test_full_attention():
    tensor = torch.zeros(NUM_BLOCKS, 2, 16, 128, dtype=torch.bfloat16)
    assert spaces(group_spec(64, 16), tensor) == ["2f1d4eb4cc93c2c0781652d4e08a7f3f"]
    assert spaces(group_spec(64, 16), tensor, backend="CPU_ATTN") == ["1d106be0808c55bbd444aabd11ef23ac"]
    assert spaces(group_spec(64, 16), tensor, max_tp_shards=1) == ["a72c7fd811de5f5cb32b47b25a78e8d0"]
    assert spaces(group_spec(64, 16), tensor.to(torch.uint8), cache_dtype="fp8") == ["0b840fe29f151b3ff7424095963d2b31"]


def test_a_window_and_a_state():
    tensor = torch.zeros(NUM_BLOCKS, 2, 16, 128, dtype=torch.bfloat16)
    assert spaces(group_spec(64, 16, reach=31), tensor) == ["4e5aaff50d7c227132bc53e9b8875bb7"]
    assert spaces(group_spec(64, 64, state=True), tensor) == ["087471c098b1bbe34ce1359e6a0c65ff"]


@pytest.mark.parametrize(
    ("replicas", "ranks_per_host", "named_as", "savers"),
    [
        ((4, 4), 8, [0, 0, 0, 0, 4, 4, 4, 4], [0, 4]),
        ((4, 4), 2, [0, 0, 0, 0, 4, 4, 4, 4], [0, 2, 4, 6]),
        ((8, 2), 8, [0, 0, 2, 2, 4, 4, 6, 6], [0, 2, 4, 6]),
        ((8, 1), 8, [*range(8)], [*range(8)]),
    ],
)
def test_replicas_of_a_head_have_the_first_ones_space_and_one_saver_on_each_host(
    replicas, ranks_per_host, named_as, savers
):
    as_released = all_ranks(8, 8)
    replicated = all_ranks(8, ranks_per_host, replicas=replicas)
    assert len({shard.space for shard in as_released}) == 8
    assert [shard.space for shard in replicated] == [as_released[rank].space for rank in named_as]
    assert [rank for rank, shard in enumerate(replicated) if shard.saves] == savers


def test_latent_kv_has_one_saver_on_each_host():
    assert [shard.saves for shard in all_ranks(4, 2, max_tp_shards=1)] == [True, False, True, False]


def test_latent_kv_has_one_space_at_every_size():
    assert len({shard.space for tp in (1, 2, 16) for shard in all_ranks(tp, 8, max_tp_shards=1)}) == 1


@pytest.mark.parametrize(
    ("options", "ranks_per_host", "same_as", "savers"),
    [
        ({"max_tp_shards": 1, "dcp": 4}, 4, [0, 1, 2, 3], [0, 1, 2, 3]),
        ({"max_tp_shards": 1, "dcp": 2}, 4, [0, 1, 0, 1], [0, 1]),
        ({"max_tp_shards": 1, "dcp": 2}, 2, [0, 1, 0, 1], [0, 1, 2, 3]),
        ({"replicas": (4, 4), "dcp": 2}, 4, [0, 1, 0, 1], [0, 1]),
        ({"replicas": (2, 2), "dcp": 2}, 4, [0, 1, 2, 3], [0, 1, 2, 3]),
        ({"dcp": 2}, 4, [0, 1, 2, 3], [0, 1, 2, 3]),
    ],
)
def test_context_parallel_ranks_are_replicas_only_with_the_same_heads_and_tokens(
    options, ranks_per_host, same_as, savers
):
    split = all_ranks(4, ranks_per_host, **options)
    names = [shard.space for shard in split]
    assert [names.index(name) for name in names] == same_as
    assert [rank for rank, shard in enumerate(split) if shard.saves] == savers
    assert {segment.rows for shard in split for segment in shard.format.segments} == {64 // options["dcp"]}
    for other in ({"dcp": 1}, {"interleave": 16}):
        assert not {shard.space for shard in all_ranks(4, ranks_per_host, **options | other)} & {*names}


def test_a_context_parallel_block_spans_all_ranks_pages_and_an_unsplit_group_is_refused():
    manager = SimpleNamespace(manager_cls=type("FullAttentionManager", (), {}), params=None)
    group = SimpleNamespace(manager_config=manager, block_size=64, dcp_sharded=True, host_resident=False)
    kv_cache_config = SimpleNamespace(kv_cache_groups=[group], prefix_cacheable_group_ids=[0])
    config = SimpleNamespace(parallel_config=SimpleNamespace(decode_context_parallel_size=4))
    assert groups_of(config, kv_cache_config, 64) == {0: group_spec(256, 256)}
    group.dcp_sharded = False
    with pytest.raises(ConfigError, match="only if it splits all layers"):
        groups_of(config, kv_cache_config, 64)
