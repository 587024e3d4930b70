"""A rank finds its heads in the shards of any other tensor-parallel size, under the names that their savers gave."""

import random
from itertools import permutations
from math import lcm

import pytest
import torch

from kvlift.core.places import PAGE
from kvlift.transfer.cpu import CpuMover
from tests.support.kv import Bench, gaussian
from tests.support.simulated_engine import group_spec
from tests.support.tp_engine import Rank

SIZES = range(1, 17)


def assert_loads(bench, device, layers, saver_size, rank, loader_size, pack, by_layer=False):
    """The first half of the blocks is one chunk. Return whether it was packed."""
    num_blocks, _, block_size, _ = layers[0].shape
    blocks = [*range(num_blocks // 2)]
    tokens = len(blocks) * block_size
    specs = [group_spec(tokens, block_size)]
    num_query_heads = lcm(saver_size, loader_size, *(layer.shape[1] for layer in layers))
    loader = Rank([layers], specs, rank, loader_size, num_query_heads, device)
    loader.wipe()
    unloaded = {shard.space: shard for shard in loader.other_sizes()[saver_size]}
    saving = Bench(CpuMover(), len(bench.arena))
    packed = []
    # Its heads are on these ranks, or on the first replica of one.
    for saver_rank in reversed(range(-(-(rank + 1) * saver_size // loader_size))):
        (saved,) = Rank([layers], specs, saver_rank, saver_size, num_query_heads).shards
        if saved.saves and saved.space in unloaded:
            (place,) = saving.save(saved.group, blocks, tokens, pack)
            bench.arena[: PAGE * place[1]] = saving.arena[: PAGE * place[1]]
            layer_ids = range(len(layers)) if by_layer else None
            (chunk,) = bench.load(unloaded.pop(saved.space).group, blocks, tokens, [place], layer_ids)
            packed.append(bool(chunk.packing))
        if not unloaded:
            break
    assert not unloaded
    assert loader.has(blocks)
    return all(packed)


def test_every_pair_of_sizes(any_mover):
    mover, device = any_mover
    if device == "cpu" and not isinstance(mover, CpuMover):
        pytest.skip("the interpreter is too slow for so many")
    bench = Bench(mover, 1 << 20)
    rng = random.Random(0)
    for saver_size, loader_size in permutations(SIZES, 2):
        most = lcm(saver_size, loader_size)
        counts = [
            num_heads
            for num_heads in (*range(1, 19), most)
            if all(num_heads % size == 0 or size % num_heads == 0 for size in (saver_size, loader_size))
        ]
        # As with a drafter, the layers may differ in their heads.
        layers = [gaussian((2, rng.choice(counts), 2, 8), seed=seed) for seed in range(2)]
        assert_loads(bench, device, layers, saver_size, rng.randrange(loader_size), loader_size, pack=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("num_heads", "width", "saver_size", "loader_size"),
    [(6, 40, 2, 3), (8, 256, 2, 8), (8, 256, 16, 4), (3, 160, 1, 3)],
)
def test_packed_tiles_with_heads_of_other_ranks(any_mover, dtype, num_heads, width, saver_size, loader_size):
    mover, device = any_mover
    is_interpreted = device == "cpu" and not isinstance(mover, CpuMover)
    if is_interpreted and (width > 40 or dtype != torch.bfloat16):
        pytest.skip("the interpreter takes a third of a second a tile")
    bench = Bench(mover, 1 << 20)
    layers = [gaussian((8, num_heads, 16, width), seed=seed) for seed in range(1 if is_interpreted else 2)]
    # So few magnitudes pack in any dtype.
    layers = [(layer.sign() + layer / 8).abs().to(dtype) for layer in layers]
    for pack in (False, True):
        assert assert_loads(bench, device, layers, saver_size, 1, loader_size, pack, by_layer=pack) == pack


def test_only_sizes_that_the_heads_allow_are_looked_for():
    layers = [[gaussian((2, 6, 16, 8))]]
    assert [*Rank(layers, [group_spec(16, 16)], 0, 2, 24).other_sizes()] == [1, 3, 6, 12]


def test_sizes_stay_apart_unless_every_layer_can_be_split_by_head():
    attention = gaussian((2, 2, 16, 8))
    full = group_spec(16, 16)
    assert Rank([[attention]], [full], 0, 1, 4).other_sizes()
    assert not Rank([[attention]], [full], 0, 1, 4, backend="FLEX_ATTENTION").other_sizes()
    assert not Rank([[attention.to(torch.uint8)]], [full], 0, 1, 4).other_sizes()
    assert not Rank([[attention], [attention[:, :1]]], [full, group_spec(16, 16, state=True)], 0, 1, 4).other_sizes()
    with_unknown_layer = Rank([[attention, attention]], [full], 0, 1, 4)
    with_unknown_layer.heads.popitem()
    assert not with_unknown_layer.other_sizes()
