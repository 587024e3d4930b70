"""Ranks of SGLang that have the same KV: which of them saves it on each host, and under whose keys."""

from itertools import product

import pytest
import torch

from kvlift.engines.naming.replicas import replica_role
from kvlift.engines.sglang.linker_scheduler import LinkerLookup
from kvlift.engines.sglang.miss_reasons import miss_reasons_of_all_ranks
from kvlift.engines.sglang.pools import FULL, STATE, LayerBuffer, capture_pools
from kvlift.engines.sglang.replicas import count_head_replicas


def test_each_host_saves_each_part_that_its_ranks_have_exactly_once():
    for num_replicas, start, num_on_host in product(range(1, 9), range(9), range(1, 9)):
        ranks_on_host = range(start, start + num_on_host)
        roles = [replica_role(rank, num_replicas, ranks_on_host) for rank in ranks_on_host]
        needed_parts = sorted({role.first_replica for role in roles})
        assert [role.first_replica for role in roles if role.saves] == needed_parts
        assert {role.num_parts_on_host for role in roles} == {len(needed_parts)}
        for rank, role in zip(ranks_on_host, roles, strict=True):
            assert role.first_replica == rank // num_replicas * num_replicas


def test_a_replicated_head_has_the_keys_that_its_first_rank_has_always_had_and_a_state_keeps_its_own():
    buffers = [
        LayerBuffer(FULL, 0, tuple(torch.zeros(2, 4, 16, 1, 64))),
        LayerBuffer(STATE, 1, (torch.zeros(4, 8, 32),), "block opaque:state"),
    ]

    def shards(rank, **options):
        return capture_pools(buffers, 16, None, 64, "model", rank, 4, **options).shards

    attention, state = shards(3, head_replicas=2)
    assert (attention.space, attention.saves) == (shards(2)[0].space, False)
    assert (state.space, state.saves) == (shards(3)[1].space, True)


class RadixAttention(torch.nn.Module):
    tp_k_head_num = 1


class QKVParallelLinear(torch.nn.Module):
    def __init__(self, num_heads, num_ranks=8):
        super().__init__()
        self.total_num_kv_heads = num_heads
        self.num_kv_head_replicas = max(1, num_ranks // num_heads)


def layer(num_heads, num_ranks=8):
    return torch.nn.Sequential(QKVParallelLinear(num_heads, num_ranks), RadixAttention())


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        pytest.param([layer(2), layer(2)], 4, id="alike"),
        pytest.param([layer(1), layer(4)], 2, id="unlike"),
        pytest.param([layer(2), layer(16)], 1, id="a draft with many heads"),
        pytest.param([layer(2), torch.nn.Sequential(QKVParallelLinear(16))], 4, id="a vision tower"),
        pytest.param([layer(2), torch.nn.Sequential(RadixAttention())], 1, id="an unknown projection"),
        pytest.param([layer(2, num_ranks=4)], 1, id="another group of ranks"),
        pytest.param([torch.nn.Identity()], 1, id="no attention"),
    ],
)
def test_heads_count_as_replicated_only_as_far_as_all_layers_agree(layers, expected):
    assert count_head_replicas([torch.nn.Sequential(*layers)], num_ranks=8) == expected


def test_a_drafts_replicas_say_nothing_of_a_target_whose_attention_is_not_among_its_modules():
    """SGLang's Transformers backend keeps its attention layers in a plain dict, and replicates no head."""
    target = torch.nn.Module()
    target.attention_instances = {0: RadixAttention()}
    assert count_head_replicas([target, layer(2)], num_ranks=8) == 1
    assert count_head_replicas([layer(1), layer(2)], num_ranks=8) == 4


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (([1, 2], "absent"), ([1, 2], "absent"), "absent"),
        (([1, 2], "absent"), ([1], "absent"), "incomplete"),
        (([1, 2], "late"), ([], "store_down"), "store_down"),
        (([], "absent"), ([], "store_down"), "store_down"),
        (([1, 2], "incomplete"), ([1], "late"), "late"),
        (([], "tail"), ([], "tail"), "tail"),
    ],
)
def test_a_miss_is_blamed_on_the_rank_with_the_shortest_hit(first, second, expected):
    tables = []
    miss_reasons_of_all_ranks([LinkerLookup(*second)], tables.append)
    assert miss_reasons_of_all_ranks([LinkerLookup(*first)], lambda table: table.clamp_(max=tables[0])) == [expected]
