"""The SGLang linker's transfer path without SGLang: pools in its layout, and the calls that its scheduler makes."""

from contextlib import ExitStack
from types import SimpleNamespace

import torch

from kvlift.cache.crew import Crew
from kvlift.config import load_settings
from kvlift.engines.sglang.bridge import Bridge
from kvlift.engines.sglang.pools import FULL, Buffer, capture
from kvlift.store.launch import NamedStore, PrivateStore
from kvlift.store.protocol import Name, Report
from tests.support import bits, eventually, gaussian


def hashes(name, count):
    return [f"{name} {page}" for page in range(count)]


class Linked(ExitStack):
    """`tensor` is [layer, kv, page, token, head, dim]. Its last layer is a draft's."""

    def __init__(self, device="cpu", page=16, pages=64, layers=3, heads=2, forward_stream=None, **settings):
        super().__init__()
        self.page, self.tensor = page, gaussian((layers, 2, pages, page, heads, 64), device=device)
        buffers = [Buffer(FULL, min(number, layers - 2), tuple(own)) for number, own in enumerate(self.tensor)]
        captured, config = (
            capture(buffers, page, None, 64, "test", 0, 1),
            load_settings({"host_size": "8MB"} | settings),
        )
        launcher = NamedStore(config.store) if config.store else PrivateStore(config)
        groups = [(share.group, share.format) for share in captured.shares]
        self.crew = Crew(self.tensor.device, groups, config, launcher, Name([], ""), for_engine=True)
        self.callback(self.crew.close)
        self.bridge = Bridge(self.crew, captured, forward_stream=forward_stream)
        self.callback(self.bridge.close)

    def __getitem__(self, pages):
        return bits(self.tensor)[:, :, list(pages)].cpu()

    def transfers(self, keys, pages=()):
        slots = self.page * torch.tensor([*pages], dtype=torch.int64)[:, None] + torch.arange(self.page)
        return [SimpleNamespace(name="kv", keys=keys, device_indices=slots.flatten().to(self.tensor.device))]

    def save(self, keys, pages):
        assert self.bridge.offload(self.transfers(keys, pages))
        return self.saved()

    def saved(self):
        eventually(self.bridge.num_completed_offloads)
        return self.bridge.pop_completed_offload()

    def lookup(self, keys, on_device=0, request="r"):
        self.bridge.expect_lookup(on_device * self.page)
        return max(self.bridge.lookup(request, self.transfers(keys[on_device:])), default=0)

    def queue(self, keys, pages, on_device=0, request="r"):
        assert self.lookup(keys, on_device, request) == len(pages)
        assert self.bridge.load(request, self.transfers(keys[on_device:][: len(pages)], pages))

    def finish(self):
        """Run the queued loads. Returns the tokens that each tier has served since the last call."""
        assert self.bridge.finish_layer_wise_loading(self.bridge.start_layer_wise_loading())
        return self.crew.metrics.take()["loaded_tokens"]

    def report(self):
        with self.crew.link.use() as attached:
            return attached.store.ask(Report(), dict[str, int])
