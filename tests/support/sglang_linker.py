"""The SGLang linker's transfer path without SGLang: pools in its layout, and the calls that its scheduler makes."""

from contextlib import ExitStack
from types import SimpleNamespace

import torch

from kvlift.client.launch import NamedStore, PrivateStore
from kvlift.config import load_settings
from kvlift.core.context import RequestContext
from kvlift.engines.sglang.linker_methods import LinkerMethods
from kvlift.engines.sglang.pools import FULL, LayerBuffer, capture_pools
from kvlift.worker import OffloadWorker
from tests.support.kv import bits, gaussian
from tests.support.waiting import eventually


def hashes(name, count):
    return [f"{name} {page}" for page in range(count)]


class Linked(ExitStack):
    """`tensor` is [layer, kv, page, token, head, dim]. Its last layer is a draft's."""

    def __init__(self, device="cpu", page=16, pages=64, layers=3, heads=2, forward_stream=None, **settings):
        super().__init__()
        self.page, self.tensor = page, gaussian((layers, 2, pages, page, heads, 64), device=device)
        buffers = [LayerBuffer(FULL, min(number, layers - 2), tuple(layer)) for number, layer in enumerate(self.tensor)]
        captured = capture_pools(buffers, page, None, 64, "test", 0, 1)
        config = load_settings({"host_size": "8MB"} | settings)
        launcher = NamedStore(config.store) if config.store else PrivateStore(config)
        self.worker = OffloadWorker(captured.shards, config, launcher, "", for_engine=True)
        self.callback(self.worker.close)
        self.linker = LinkerMethods(self.worker, captured, forward_stream=forward_stream)
        self.callback(self.linker.close)

    def __getitem__(self, pages):
        return bits(self.tensor)[:, :, list(pages)].cpu()

    def transfers(self, keys, pages=()):
        slots = self.page * torch.tensor([*pages], dtype=torch.int64)[:, None] + torch.arange(self.page)
        return [SimpleNamespace(name="kv", keys=keys, device_indices=slots.flatten().to(self.tensor.device))]

    def save(self, keys, pages):
        assert self.linker.offload(self.transfers(keys, pages))
        return self.saved()

    def saved(self):
        eventually(self.linker.num_completed_offloads)
        return self.linker.pop_completed_offload()

    def lookup(self, keys, on_device=0, request="r"):
        self.linker.expect_lookup(on_device * self.page, RequestContext(request))
        return max(self.linker.lookup(request, self.transfers(keys[on_device:])), default=0)

    def queue(self, keys, pages, on_device=0, request="r"):
        assert self.lookup(keys, on_device, request) == len(pages)
        assert self.linker.load(request, self.transfers(keys[on_device:][: len(pages)], pages))

    def finish(self):
        """Run the queued loads. Returns the tokens that each tier has served since the last call."""
        assert self.linker.finish_layer_wise_loading(self.linker.start_layer_wise_loading())
        return self.worker.metrics.take()["loaded_tokens"]

    def report(self):
        return self.worker.store_gauges()
