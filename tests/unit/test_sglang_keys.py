"""The keys of SGLang's two classes are those that release 07e2d2f computes. Stored KV is found by these bytes."""

import torch

from kvlift.engines.sglang.host_pools import ParallelRank, capture_host_pool
from kvlift.engines.sglang.page_hashes import digests_of
from kvlift.engines.sglang.pools import FULL, STATE, WINDOW, LayerBuffer, capture_pools


class MHATokenToKVPoolHost:
    """Has the name and the calls of SGLang's host pool: 4 pages of 16 tokens, each with a K and a V of 2 KiB."""

    page_size = 16
    size = 64
    dtype = torch.bfloat16
    layout = "page_first"

    def __init__(self):
        self.memory = torch.zeros(2, 4, 2048, dtype=torch.uint8)

    def get_page_buffer_meta(self, slots):
        page = int(slots[0]) // self.page_size
        return [half[page].data_ptr() for half in self.memory], [2048, 2048]


def keys_and_values():
    return tuple(torch.zeros(2, 4, 16, 2, 64, dtype=torch.bfloat16))


def test_the_linkers_space_for_full_attention():
    buffers = [LayerBuffer(FULL, layer, keys_and_values()) for layer in range(2)]
    captured = capture_pools(buffers, 16, None, 64, "model", 1, 2)
    assert [shard.space.hex() for shard in captured.shards] == ["fbc648dac25305022f310104eb77b04b"]


def test_the_linkers_spaces_for_replicated_layers_windows_and_states():
    buffers = [
        LayerBuffer(FULL, 0, keys_and_values()),
        LayerBuffer(FULL, 1, (torch.zeros(4, 16, 1, 576, dtype=torch.bfloat16),), is_replicated=True),
        LayerBuffer(WINDOW, 2, keys_and_values()),
        LayerBuffer(STATE, 3, (torch.zeros(4, 8, 32),), "block opaque:state"),
    ]
    captured = capture_pools(buffers, 16, 40, 64, "model", 1, 2)
    assert [shard.space.hex() for shard in captured.shards] == [
        "4e3e61554ec004efe87f2031e29ec237",
        "5f20021c0f2604796f0dd22459e2a5f9",
        "152a54eeb50ea44998a4bed6da9e82ff",
        "cae0dbe6400c8c5b7c970ea3342d1e5c",
    ]


def test_the_storage_backends_space():
    shard = capture_host_pool("kv", MHATokenToKVPoolHost(), "model", ParallelRank(1, 2, 0, 1, 0, 1), None)
    assert shard.space.hex() == "73f84cbb3f0334267349e7c2b5327064"


def test_the_digests_of_page_hashes():
    assert [digest.hex() for digest in digests_of(["ab12", "cd34"], "")] == [
        "59d937723564937cd1441370c7c7cd9f",
        "a8029a93550a429807340d6beb4cb52b",
    ]
    assert [digest.hex() for digest in digests_of(["ab12"], "fingerprint")] == ["1d1494d8bf3c3f0618bf0afc55d5a48f"]
