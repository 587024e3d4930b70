"""Packed chunks from a Mooncake pool into the host tier, beside a bare batched get of the raw KV and a plain socket.

A "bare" client has Mooncake's defaults, and a "tuned" one the variables that kvlift gives its own.
Usage: tests/real_mooncake/isolated python -m benchmarks.cluster [--json FILE]
"""

import argparse
import json
import mmap
import multiprocessing
import os
import socket
import statistics
import tempfile
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from xxhash import xxh3_128

import kvlift
from benchmarks.fetching import time_fetch
from kvlift.client import BlockingClient
from kvlift.tiers.cluster.process import DEFAULT_VARIABLES
from kvlift.units import MIB
from tests.real_mooncake.servers import Cluster

# Llama-3-8B's shape.
LAYERS, HEADS, DIM, CHUNK = 32, 8, 128, 64
CHUNK_BYTES = LAYERS * 2 * CHUNK * HEADS * DIM * 2
CHUNKS, ROUNDS = 128, 7
SIZE = CHUNKS * CHUNK_BYTES
BATCHES = (4, 32)


def bare_client(pipe, master, variables):
    """Answers each batch size with the seconds that a get of all raw chunks takes."""
    os.environ.update(variables, MC_LOG_LEVEL="ERROR", MC_STORE_CLIENT_METRIC="0")
    from mooncake.store import MooncakeDistributedStore

    client, memory = MooncakeDistributedStore(), np.frombuffer(mmap.mmap(-1, SIZE), np.uint8)
    assert not client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", master)
    assert not client.register_buffer(memory.ctypes.data, SIZE)

    def objects(first, count):
        chunks = range(first, first + count)
        return (
            [f"raw/{n}" for n in chunks],
            [memory.ctypes.data + CHUNK_BYTES * n for n in chunks],
            [CHUNK_BYTES] * count,
        )

    memory.view(np.uint64)[:] = np.random.default_rng(0).integers(1 << 63, size=SIZE // 8)
    digest = xxh3_128(memory).digest()
    assert not any(client.batch_put_from(*objects(0, CHUNKS)))
    pipe.send("ready")
    for batch in iter(pipe.recv, None):
        memory[:] = 0
        start = time.perf_counter()
        for first in range(0, CHUNKS, batch):
            assert client.batch_get_into(*objects(first, batch)) == [CHUNK_BYTES] * batch
        seconds = time.perf_counter() - start
        assert xxh3_128(memory).digest() == digest
        pipe.send(seconds)
    pipe.send(None)
    os._exit(0)


def start_bare(master, variables):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=bare_client, args=(theirs, master, variables), daemon=True).start()
    theirs.close()
    ours.recv()
    return lambda batch: ours.send(batch) or ours.recv()


def gaussian_kv():
    generator = torch.Generator().manual_seed(0)
    return torch.stack(
        [torch.randn(2, CHUNKS, CHUNK, HEADS, DIM, generator=generator).bfloat16() for _ in range(LAYERS)]
    )


def plain_socket(source, target):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        done, start, (peer, _) = 0, time.perf_counter(), listener.accept()
        threading.Thread(target=sender.sendall, args=(source,)).start()
        with peer:
            while done < len(target):
                done += peer.recv_into(target[done:])
        return time.perf_counter() - start


def measure(cluster):
    tensor = gaussian_kv()
    kv, tokens = kvlift.PagedKV(tensor, "kv block token head dim"), range(CHUNKS * CHUNK)
    cluster.owner(2 * SIZE + 256 * MIB)
    gets = {"bare": start_bare(cluster.address, {}), "tuned": start_bare(cluster.address, DEFAULT_VARIABLES)}
    with kvlift.Cache(kv, "bench", host_size=SIZE, packing="on", **cluster.settings()) as saver:
        saver.save(tokens, range(CHUNKS)).result()
        saver.flush()
        packing = SIZE / saver.stats().cluster_written_bytes

    # Its RAM holds less than the prefix, so each chunk has been evicted before its turn comes again.
    with (
        kvlift.Cache(kv, "bench", host_size=SIZE // 2, **cluster.settings()) as loader,
        closing(BlockingClient.connect(loader.store)) as store,
    ):
        keys = loader._layout.check_tokens(tokens, None, kv).prefix.keys(CHUNKS)
        buffers = [memoryview(bytearray(b"\1") * SIZE) for _ in range(2)]
        contenders = {f"{name} get of {n}": partial(get, n) for name, get in gets.items() for n in BATCHES}
        contenders |= {
            "kvlift": partial(time_fetch, store, keys, "cluster"),
            "plain socket": partial(plain_socket, *buffers),
        }
        rounds = [{name: SIZE / run() / 1e9 for name, run in contenders.items()} for _ in range(1 + ROUNDS)][1:]
        expected = tensor.clone()
        tensor.zero_()
        assert loader.load(tokens, range(CHUNKS)).result().by_tier == {"cluster": len(tokens)}
        assert torch.equal(tensor.view(torch.int16), expected.view(torch.int16))
    for get in gets.values():
        get(None)
    rates = {
        name: [own(found[name] for found in rounds) for own in (statistics.median, min, max)] for name in contenders
    }
    ratios = {name: rates["kvlift"][0] / max(rates[f"{name} get of {n}"][0] for n in BATCHES) for name in gets}
    return {"GB/s of KV: median, least, most": rates, "packing": packing, "kvlift / the best batch size": ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(Path(folder))) as cluster:
        report = json.dumps(measure(cluster), indent=1)
    print(report)
    if args.json:
        args.json.write_text(report)


if __name__ == "__main__":
    main()
