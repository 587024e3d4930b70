"""Packed chunks from S3 into host memory, beside the same client's bare parallel GETs of the same objects.

Usage, with SeaweedFS's `weed` on the PATH: tests/real_mooncake/isolated python -m benchmarks.object_tier [--json FILE]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

import kvlift
from benchmarks.fetching import time_fetch
from kvlift.client import BlockingClient
from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.tenants import tenant_of
from kvlift.units import GIB, MIB
from tests.real_fleet.servers import SeaweedFS, aws_variables

# Llama-3-8B's shape.
LAYERS, HEADS, DIM, CHUNK_TOKENS = 32, 8, 128, 64
NUM_CHUNKS = 128
KV_BYTES = NUM_CHUNKS * LAYERS * 2 * CHUNK_TOKENS * HEADS * DIM * 2
TOKENS = range(NUM_CHUNKS * CHUNK_TOKENS)
BARE_THREADS = (4, 32)


def gaussian_kv():
    generator = torch.Generator().manual_seed(0)
    shape = (2, NUM_CHUNKS, CHUNK_TOKENS, HEADS, DIM)
    return torch.stack([torch.randn(shape, generator=generator).bfloat16() for _ in range(LAYERS)])


def bare_gets(bucket, names, num_threads, buffers=None):
    """Nothing is checked. Each object is copied to its buffer, if it has one, and otherwise dropped as it arrives."""

    def get(name):
        content = bucket.client.get(name).bytes()
        if buffers:
            buffers[name][:] = memoryview(content)
        return len(content)

    with ThreadPoolExecutor(num_threads) as threads:
        start = time.perf_counter()
        assert all(threads.map(get, names))
        return time.perf_counter() - start


def first_load(kv, stack, settings):
    """A function that times a fetch in a store that knows nothing of the objects, as on a new host."""
    # An arena of 2 GiB reads as far ahead as any larger one. The part that isn't reserved here holds less than the
    # prefix, so each chunk has been evicted before its turn comes again.
    cache = stack.enter_context(kvlift.Cache(kv, "bench", host_size=2 * GIB, **settings))
    store = stack.enter_context(closing(BlockingClient.connect(cache.store)))
    filler = stack.enter_context(store.lease(NO_REQUEST))
    filler.add([bytes(32)])
    assert filler.reserve([bytes(32)], [2 * GIB - 600 * MIB], 1, lambda: None).places
    keys = cache._layout.check_tokens(TOKENS, None, kv).prefix.keys(NUM_CHUNKS)

    def run():
        # A lookup under another tenant finds nothing, so the store forgets the objects and their sizes.
        time.sleep(1)
        store.lookup(keys, RequestContext(tenant=tenant_of("nobody")))
        return time_fetch(store, keys, "object")

    return cache, run


def measure(server, key_file, num_rounds):
    tensor = gaussian_kv()
    kv = kvlift.PagedKV(tensor, "kv block token head dim")
    bucket = server.bucket()
    plain = {"object_url": bucket.url}
    encrypted = {"object_url": server.bucket().url, "encryption_key_file": key_file}
    for settings in (plain, encrypted):
        with kvlift.Cache(kv, "bench", host_size=KV_BYTES, packing="on", **settings) as saver:
            saver.save(TOKENS, range(NUM_CHUNKS)).result()
    sizes = {name: size for name, size in bucket.sizes().items() if "/chunks/" in name}
    assert len(sizes) == NUM_CHUNKS
    stored_bytes = sum(sizes.values())

    buffers = {name: memoryview(bytearray(size)) for name, size in sizes.items()}
    contenders = {}
    for count in BARE_THREADS:
        contenders[f"bare and dropped, {count} at once"] = partial(bare_gets, bucket, [*sizes], count)
        contenders[f"bare and kept, {count} at once"] = partial(bare_gets, bucket, [*sizes], count, buffers)
    with ExitStack() as stack:
        _, contenders["kvlift"] = first_load(kv, stack, plain)
        cache, contenders["kvlift, encrypted"] = first_load(kv, stack, encrypted)
        rounds = [{name: stored_bytes / run() / 1e9 for name, run in contenders.items()} for _ in range(1 + num_rounds)]
        expected = tensor.clone()
        tensor.zero_()
        start = time.perf_counter()
        assert cache.load(TOKENS, range(NUM_CHUNKS)).result().by_tier == {"object": len(TOKENS)}
        unpacked_rate = stored_bytes / (time.perf_counter() - start) / 1e9
        assert torch.equal(tensor.view(torch.int16), expected.view(torch.int16))

    rates = {name: [rates[name] for rates in rounds[1:]] for name in contenders}
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ratios = {}
    for bare in ("bare and dropped", "bare and kept"):
        best_bare = max(rate for name, rate in medians.items() if name.startswith(bare))
        ratios[bare] = {name: medians[name] / best_bare for name in ("kvlift", "kvlift, encrypted")}
    return {
        "GB/s of stored bytes: median, least, most": {
            name: [medians[name], min(values), max(values)] for name, values in rates.items()
        },
        "kvlift / the best bare": ratios,
        "packing": KV_BYTES / stored_bytes,
        "GB/s of stored bytes, encrypted, with unpacking on the CPU": unpacked_rate,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(SeaweedFS(Path(folder))) as server:
        os.environ.update(aws_variables(server.port))
        key_file = Path(folder, "key")
        key_file.write_text(os.urandom(32).hex())
        report = json.dumps(measure(server, key_file, args.rounds), indent=1)
    print(report)
    if args.json:
        args.json.write_text(report)


if __name__ == "__main__":
    main()
