"""KV that has the right shape and could still be the wrong KV, with a real scheduler and store."""

import random
from contextlib import ExitStack, closing
from itertools import islice, pairwise

import pytest
import torch

import kvlift
from kvlift.client import BlockingClient
from kvlift.core.places import PLACE
from kvlift.protocol import DiscardRequest, LeaseReply, LeaseRequest, ReleaseRequest
from kvlift.worker.shards import engine_shard
from tests.integration.test_ranks import SPEC, Host, Prompt, shard
from tests.support.kv import bits, gaussian


def test_swapped_axes_of_one_size_are_read_right_and_another_stage_misses():
    """Case 6. There are as many heads as tokens in a block, so no shape tells them apart."""
    layer, block, head, token = torch.meshgrid(*map(torch.arange, (2, 8, 32, 32)), indexing="ij")
    truth = (((layer * 8 + block) * 32 + head) * 32 + token + 1).short()[..., None].repeat(1, 1, 1, 1, 8)

    def read(axes, layers):
        tensor = torch.zeros_like(truth)
        own = engine_shard(0, SPEC, kvlift.Group(tensor, axes, block_size=32), "model", layers, True)
        return Host(stack, [[own]]).load([*range(8)]), tensor

    with ExitStack() as stack:
        Host(stack, [[shard(truth, [0, 1])]]).save([*range(8)])
        hit, tensor = read("block token head dim", [0, 1])
        assert hit == 256
        assert torch.equal(tensor, truth.transpose(2, 3))
        hit, tensor = read("block head token dim", [2, 3])
        assert (hit, bool(tensor.any())) == (0, False)


@pytest.mark.parametrize("seed", range(2))
def test_main_kv_and_an_indexer_with_the_hosts_and_the_devices_room_shuffled(seed):
    """Case 12."""
    chance = random.Random(seed)
    main, indexer = gaussian((2, 32, 1, 32, 576)), gaussian((2, 32, 1, 8, 132), torch.uint8)
    shards = [shard(main, "main"), shard(indexer, "indexer")]

    def keys(prompt):
        return [own.space + digest for own in shards for digest in islice(Prompt(prompt).digests(""), 4)]

    with ExitStack() as stack:
        host = Host(stack, [shards])
        store = stack.enter_context(closing(BlockingClient.connect(host.path)))
        # More than the arena holds, and then holes all over it.
        for prompt in range(1, 41):
            host.save([*range(8)], prompt)
        for key in chance.sample([key for prompt in range(1, 41) for key in keys(prompt)], 60):
            store.send(DiscardRequest(key))

        order = chance.sample(range(32), 16)
        source, target = order[:8], order[8:]
        host.save(source)
        leased = store.ask(LeaseRequest(keys(0)), LeaseReply)
        store.send(ReleaseRequest(leased.lease))
        starts = [place[0] for place in PLACE.iter_unpack(leased.places)][:4]
        assert len({later - earlier for earlier, later in pairwise(starts)}) > 1

        expected = [bits(main).clone(), indexer.clone()]
        assert host.load(target) == 256
        for found, wanted in zip((bits(main), indexer), expected, strict=True):
            wanted[:, target] = wanted[:, source]
            assert torch.equal(found, wanted)
