"""The SGLang linker's loads and saves beside SGLang's own HiCache kernels and the link, in one run.

python benchmarks/engine_sglang.py [--peers] [--json FILE]

The linker gets the calls that SGLang's scheduler makes, on pools in its layout, with Gaussian bf16 in
Llama-3-8B's shape. Only --peers needs SGLang, and of that only its kernels.
These loads are slower than transfer.py's: one by layer can't start before every chunk is leased and checked, and its
small pieces cross the link by a kernel, which is slower than DMA.
"""

import argparse
import json
import os
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import peers
import torch

from kvlift.client.launch import PrivateStore
from kvlift.config import load_settings
from kvlift.engines.sglang.linker_methods import LinkerMethods
from kvlift.engines.sglang.pools import FULL, LayerBuffer, capture_pools
from kvlift.tools.bench import LLAMA_3_8B, HostLink, KVWorkload
from kvlift.units import GIB, parse_size
from kvlift.worker import OffloadWorker

# By page size: the least multiple of SGLang's speed, for loads and for saves.
TARGETS = {16: (1.25, 1.25), 1: (0.9, 1.5)}
WARM_UP = 4


def linker(link, options, page, chunk_tokens, repeats):
    """A load is timed from its lookup until every layer has arrived, and a save until it is acknowledged."""
    work = KVWorkload(LLAMA_3_8B, options.size, options.device, block_size=page)
    on_gpu = options.device.type == "cuda"
    buffers = [LayerBuffer(FULL, number, tuple(layer)) for number, (layer,) in enumerate(work.kv.groups["kv"]._tensors)]
    captured = capture_pools(buffers, page, None, chunk_tokens, "benchmark", 0, 1)
    source, target = (
        (page * torch.from_numpy(pages)[:, None] + torch.arange(page)).flatten().to(options.device)
        for pages in (work.source, work.target)
    )
    unseen = [[os.urandom(32).hex() for _ in work.source] for _ in range(WARM_UP + repeats + 1)]
    saved, forward = [], torch.cuda.Stream() if on_gpu else None

    def save():
        saved.append(unseen.pop())
        methods.offload([SimpleNamespace(name="kv", keys=saved[-1], device_indices=source)])
        while not methods.num_completed_offloads():
            time.sleep(50e-6)
        assert methods.pop_completed_offload()

    def load():
        transfers = [SimpleNamespace(name="kv", keys=saved[-1], device_indices=target)]
        assert methods.lookup("request", transfers)[-1] == len(saved[-1])
        assert methods.load("request", transfers)
        counter.set_consumer(index := methods.start_layer_wise_loading())
        with torch.cuda.stream(forward):
            for layer in range(counter.num_layers):
                counter.wait_until(layer)
        assert methods.finish_layer_wise_loading(index)
        if on_gpu:
            forward.synchronize()

    settings = load_settings({"host_size": 2 * options.size})
    with (
        closing(OffloadWorker(captured.shards, settings, PrivateStore(settings), "", for_engine=True)) as worker,
        closing(LinkerMethods(worker, captured, forward_stream=forward)) as methods,
    ):
        counter = methods.layer_done_counter
        # Until the arena is pinned and full, so that each timed save evicts.
        for _ in range(WARM_UP):
            save()
        comparison = link.beside(load, save, work.size, repeats)
        work.check(load)
    return comparison


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="also time SGLang's kernels, on 1 GiB")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--size", type=parse_size, default=GIB)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    torch.manual_seed(0)
    card = torch.cuda.get_device_name() if options.device.type == "cuda" else "CPU"
    link, results = HostLink(options.size, options.device), {"device": card, "torch": torch.__version__, "rows": []}
    print(card, "torch", torch.__version__)

    def report(name, comparison, peer=None):
        figures = comparison.figures()
        if peer:
            figures |= {
                "load_to_sglang": comparison.measured.load / peer.load,
                "save_to_sglang": comparison.measured.save / peer.save,
            }
        results["rows"].append({"name": name, **figures})
        print(f"{name:42}", *(f"{key} {value:.3f}" for key, value in figures.items()), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
        return figures

    report("link", link.beside(link.load, link.save, options.size, options.repeats))
    theirs = {}
    for page, targets in TARGETS.items():
        if options.peers:
            report(f"SGLang, pages of {page}", peer := peers.sglang(link, options.repeats, page))
            theirs[page] = peer.measured
        ours = report(f"kvlift, pages of {page}", linker(link, options, page, 64, options.repeats), theirs.get(page))
        for way, least in zip(("load", "save"), targets, strict=True) if options.peers else ():
            print(f"  {way}: the target of {least}x is {'met' if ours[f'{way}_to_sglang'] >= least else 'MISSED'}")
    # Models with windows or recurrent state have one page a chunk.
    for page, chunk_tokens, repeats in ((16, 256, options.repeats), (16, 16, options.repeats), (1, 1, 3)):
        comparison = linker(link, options, page, chunk_tokens, repeats)
        report(f"kvlift, pages of {page}, chunks of {chunk_tokens}", comparison, theirs.get(page))


if __name__ == "__main__":
    main()
