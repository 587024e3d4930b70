"""Packed chunks from a Mooncake pool into the host tier, beside a bare batched get of the raw KV and a plain socket.

Usage: tests/real_mooncake/isolated python -m benchmarks.cluster [--json FILE]
"""

import argparse
import json
import mmap
import os
import socket
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

import kvlift
from kvlift.store.client import POLL_SECONDS, Connection, Holding
from kvlift.store.protocol import Probe
from kvlift.units import MIB
from tests.real_mooncake.servers import Cluster

# Llama-3-8B's shape.
LAYERS, HEADS, DIM, CHUNK = 32, 8, 128, 64
CHUNK_BYTES = LAYERS * 2 * CHUNK * HEADS * DIM * 2
CHUNKS, PREFIXES, ROUNDS = 32, 4, 5
BATCHES = (4, 16, 32)


class Bare:
    def __init__(self, cluster, kv):
        os.environ.update(MC_LOG_LEVEL="ERROR", MC_STORE_CLIENT_METRIC="0")
        from mooncake.store import MooncakeDistributedStore

        self.client = MooncakeDistributedStore()
        assert not self.client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", cluster.address)
        self._expected = kv.view(torch.uint8).flatten().numpy()
        # As large as the working set, like the arena, so that neither is helped by the CPU's cache.
        self._memory = np.frombuffer(mmap.mmap(-1, PREFIXES * len(self._expected)), np.uint8).reshape(PREFIXES, -1)
        self._memory[:] = self._expected
        assert not self.client.register_buffer(self._memory.ctypes.data, self._memory.size)
        for prefix in range(PREFIXES):
            assert not any(self.client.batch_put_from(*self._objects(prefix, range(CHUNKS))))

    def get(self, batch):
        self._memory[:] = 0
        start = time.perf_counter()
        for prefix in range(PREFIXES):
            for first in range(0, CHUNKS, batch):
                sizes = self.client.batch_get_into(*self._objects(prefix, range(first, first + batch)))
                assert sizes == [CHUNK_BYTES] * batch
        seconds = time.perf_counter() - start
        assert all(np.array_equal(own, self._expected) for own in self._memory)
        return seconds

    def _objects(self, prefix, chunks):
        start = self._memory[prefix].ctypes.data
        places = [start + CHUNK_BYTES * chunk for chunk in chunks]
        return [f"raw/{prefix}/{chunk}" for chunk in chunks], places, [CHUNK_BYTES] * len(chunks)


def bring_up(store, prefixes):
    """What a load asks of the store, without the copy to a device that follows."""
    start = time.perf_counter()
    for keys in prefixes:
        assert all(store.ask(Probe(keys), bytes))
        while keys:
            with Holding(store, spin=False) as holding:
                places, tiers, gone = holding.fetch(keys)
            assert not gone
            assert {*tiers} <= {"cluster"}
            keys = keys[len(places) :]
            if not places:
                time.sleep(POLL_SECONDS)
    return time.perf_counter() - start


def plain_socket(size):
    memory = memoryview(bytearray(b"\1") * size)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (pid := os.fork()):
            socket.create_connection(listener.getsockname()).sendall(bytes(memory))
            os._exit(0)
        target, (peer, _) = memoryview(bytearray(b"\2") * size), listener.accept()
        with peer:
            done, start = peer.recv_into(target), time.perf_counter()
            while done < size:
                done += peer.recv_into(target[done:])
            seconds = time.perf_counter() - start
        os.waitpid(pid, 0)
    return seconds


def measure(cluster):
    tensor = torch.randn(LAYERS, 2, CHUNKS, CHUNK, HEADS, DIM, generator=torch.Generator().manual_seed(0)).bfloat16()
    kv, tokens = kvlift.PagedKV(tensor, "kv block token head dim"), range(CHUNKS * CHUNK)
    size, salts = PREFIXES * CHUNKS * CHUNK_BYTES, [*map(str, range(PREFIXES))]
    cluster.owner(2 * size + 256 * MIB)
    bare = Bare(cluster, tensor)
    with kvlift.Cache(kv, "bench", host_size=size, packing="on", **cluster.settings()) as saver:
        for salt in salts:
            saver.save(tokens, range(CHUNKS), salt).result()
        saver.flush()
        packing = size / saver.stats().cluster_written_bytes

    # Its RAM holds a little less than the four prefixes, so each has been evicted before its turn comes again.
    with (
        kvlift.Cache(kv, "bench", host_size=int(0.75 * size / packing), **cluster.settings()) as loader,
        closing(Connection.to(loader.store)) as store,
    ):
        prefixes = [loader._geometry.prefix(tokens, salt, kv).keys(CHUNKS) for salt in salts]
        contenders = {f"bare get, {batch} at a time": lambda batch=batch: bare.get(batch) for batch in BATCHES}
        contenders |= {"kvlift": lambda: bring_up(store, prefixes), "plain socket": lambda: plain_socket(size)}
        rounds = [{name: size / run() / 1e9 for name, run in contenders.items()} for _ in range(1 + ROUNDS)][1:]
        expected = tensor.clone()
        tensor.zero_()
        assert loader.load(tokens, range(CHUNKS), salts[0]).result().by_tier == {"cluster": len(tokens)}
        assert torch.equal(tensor.view(torch.int16), expected.view(torch.int16))
    bare.client.close()
    rates = {
        name: [own(found[name] for found in rounds) for own in (statistics.median, min, max)] for name in rounds[0]
    }
    best = max(rate for name, (rate, *_) in rates.items() if name.startswith("bare"))
    return {"GB/s of KV: median, least, most": rates, "packing": packing, "ratio": rates["kvlift"][0] / best}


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
