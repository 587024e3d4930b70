"""The process that `kvlift bench --all-gpus` starts for each device.

Usage: python -m kvlift.tools.bench.device_process DEVICE SIZE STORE MODEL

It reads the name of one step a line, and writes one JSON value a line: first its device and its prefix's size, and
then when each step began and ended. A string is an error, after which it exits.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from kvlift.cache import Cache
from kvlift.errors import KVLiftError
from kvlift.host import numa
from kvlift.tools.bench.link import HostLink
from kvlift.tools.bench.single_device import check_free_memory, device_name
from kvlift.tools.bench.workload import CHUNK_TOKENS, LLAMA_3_8B, KVWorkload


class _DeviceBench:
    def __init__(self, device: torch.device, size: int, store: str, model: str) -> None:
        node = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            node = numa.node_of(numa.pci_address(torch.cuda.get_device_properties(device.index)))
        check_free_memory(size, device)
        self.workload = KVWorkload(LLAMA_3_8B, size, device)
        # A ceiling that crossed the link between CPU sockets would flatter kvlift.
        with _running_on(node):
            link = HostLink(self.workload.size, device)
        self._store = store
        self._model = model
        self._cache: Cache | None = None
        self._last_salt = ""
        self.steps: dict[str, Callable[[], object]] = {
            "packing off": partial(self._open_cache, packing="off"),
            "packing on": partial(self._open_cache, packing="on"),
            "plain save": link.save,
            "save": self._save,
            "plain load": link.load,
            "load": self._load,
            "check": partial(self.workload.check, self._load),
        }

    def _open_cache(self, packing: str) -> None:
        if self._cache is not None:
            self._cache.close()
        settings = {"store": self._store, "packing": packing, "chunk_tokens": CHUNK_TOKENS, "cluster_master": "off"}
        self._cache = Cache(self.workload.kv, self._model, **settings)

    def _save(self) -> None:
        assert self._cache is not None
        self._last_salt = self.workload.save(self._cache)

    def _load(self) -> None:
        assert self._cache is not None
        self.workload.load(self._cache, self._last_salt)


@contextmanager
def _running_on(node: int | None, root: Path = Path("/")) -> Iterator[None]:
    """Run on a NUMA node's CPUs, if any is allowed. Memory comes from the node of the CPU that first touches it."""
    allowed_cpus = os.sched_getaffinity(0)
    cpu_folders = root.glob(f"sys/devices/system/node/node{node}/cpu[0-9]*")
    node_cpus = {int(folder.name.removeprefix("cpu")) for folder in cpu_folders}
    if node_cpus & allowed_cpus:
        os.sched_setaffinity(0, node_cpus & allowed_cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed_cpus)


def _run_steps(device: torch.device, size: int, store: str, model: str) -> Iterator[object]:
    """Yield the replies to write."""
    bench = _DeviceBench(device, size, store, model)
    yield {"device": device_name(device), "bytes": bench.workload.size}
    for line in sys.stdin:
        # This clock is the same in all processes.
        start = time.monotonic()
        bench.steps[line.strip()]()
        yield start, time.monotonic()


def main() -> None:
    device, size, store, model = sys.argv[1:]
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    with open(os.dup(1), "w") as replies:
        # Whatever a library prints must not pass for a reply.
        os.dup2(2, 1)
        try:
            for reply in _run_steps(torch.device(device), int(size), store, model):
                print(json.dumps(reply), file=replies, flush=True)
        except KVLiftError as error:
            print(json.dumps(str(error)), file=replies, flush=True)


if __name__ == "__main__":
    main()
