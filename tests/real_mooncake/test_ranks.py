"""Engines of several ranks on two hosts of one pool."""

from contextlib import ExitStack

import pytest
import torch

from tests.integration.test_ranks import Host, shard
from tests.real_mooncake.servers import MIB
from tests.support.kv import bits, gaussian


@pytest.mark.parametrize(("parts", "copies"), [([0, 0, 0, 0], 1), ([0, 1, 2, 3], 4)])
def test_equal_shards_are_in_the_pool_once(cluster, parts, copies):
    """Case 18."""
    saved = [gaussian((2, 32, 1, 32, 576), seed=part) for part in parts]
    loaded = [*map(torch.zeros_like, saved)]

    def engine(name, tensors):
        shards = [[shard(tensors[n], part, parts.index(part) == n)] for n, part in enumerate(parts)]
        return Host(stack, shards, name, **cluster.settings(cluster_segment_size=32 * MIB))

    with ExitStack() as stack:
        saver, loader = engine("saver", saved), engine("loader", loaded)
        saver.save([*range(8)])
        saver.flush()
        assert len(cluster.page("get_all_keys")) == 4 * copies
        assert loader.load([*range(8, 16)]) == 256
        assert loader.gauges()["cluster_memory_chunks"] == 4 * copies
    assert all(torch.equal(bits(a[:, :8]), bits(b[:, 8:16])) for a, b in zip(saved, loaded, strict=True))
