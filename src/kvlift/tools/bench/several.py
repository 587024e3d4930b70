"""Timing several devices at once through one store, as an engine's ranks use it.

Each device has a process, since threads would share one GIL. All are told each step together, and a step lasts from
the first one's start to the last one's end. Usage: python -m kvlift.tools.bench.several DEVICE SIZE STORE NAME
"""

import json
import logging
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch

from kvlift.cache import Cache
from kvlift.client.launch import PrivateStore, child_environment
from kvlift.config import Settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.host import memory, numa
from kvlift.tools.bench.link import Comparison, Link, Rates
from kvlift.tools.bench.single import check_room, device_name, report_rows
from kvlift.tools.bench.workload import LLAMA_3_8B, Workload
from kvlift.units import format_size

STEP_SECONDS = 300.0
WAYS = "plain save", "save", "plain load", "load"
# The arena holds two rounds, so after these every page of it has been touched and pinned.
WARM_ROUNDS = 2

_Span = Sequence[float]


class _Worker:
    def __init__(self, device: str, size: int, store: Path, number: int) -> None:
        self._device = device
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, device, str(size), store, f"bench {number}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
            env=child_environment(),
        )

    def tell(self, step: str) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(f"{step}\n".encode())
        except BrokenPipeError:
            return  # `hear` says why

    def hear(self) -> Any:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], STEP_SECONDS)[0]:
            raise KVLiftError(f"the process of {self._device} gave no answer for {STEP_SECONDS:.0f} seconds")
        if not (line := self._process.stdout.readline()):
            raise KVLiftError(f"the process of {self._device} ended with the status {self._process.wait()}")
        if isinstance(answer := json.loads(line), str):
            raise KVLiftError(f"{self._device}: {answer}")
        return answer

    def close(self) -> None:
        with self._process:
            self._process.kill()


def survey_all(size: int, devices: Sequence[str], repeats: int = 5) -> dict[str, Any]:
    """As `survey`, for all devices together, with each one's share of it under "gpus"."""
    if (needed := 3 * size * len(devices)) > (room := memory.available()):
        raise UsageError(f"this takes {format_size(needed)} of RAM, of {format_size(room)}: lower --size")
    with ExitStack() as stack:
        store = PrivateStore(Settings(host_size=2 * size * len(devices)))
        stack.callback(store.reap)
        stack.enter_context(closing(store.start()))
        workers = [stack.enter_context(closing(_Worker(own, size, store.path, n))) for n, own in enumerate(devices)]
        gpus = [worker.hear() for worker in workers]

        def together(step: str) -> list[_Span]:
            for worker in workers:
                worker.tell(step)
            return [worker.hear() for worker in workers]

        measured = []
        for packing in ("off", "on"):
            together(f"packing {packing}")
            measured.append([[together(way) for way in WAYS] for _ in range(WARM_ROUNDS + repeats)][WARM_ROUNDS:])
            together("check")

    def rows(chosen: slice) -> dict[str, Any]:
        moved = sum(gpu["bytes"] for gpu in gpus[chosen])
        return {"bytes": moved} | report_rows(*(_compare(rounds, chosen, moved) for rounds in measured))

    names = " and ".join(dict.fromkeys(gpu["device"] for gpu in gpus))
    shares = [gpu | rows(slice(number, number + 1)) for number, gpu in enumerate(gpus)]
    return {"device": f"{len(gpus)} x {names}"} | rows(slice(None)) | {"gpus": shares}


def _compare(rounds: list[list[list[_Span]]], chosen: slice, size: int) -> Comparison:
    def seconds(spans: list[_Span]) -> float:
        return max(end for _, end in spans[chosen]) - min(start for start, _ in spans[chosen])

    plain_save, save, plain_load, load = (size / median(map(seconds, way)) for way in zip(*rounds, strict=True))
    return Comparison(Rates(load, save), Rates(plain_load, plain_save))


@contextmanager
def _running_on(node: int | None, root: Path = Path("/")) -> Iterator[None]:
    """Memory comes from the node of the CPU that first touches it."""
    allowed = os.sched_getaffinity(0)
    near = {int(cpu.name[3:]) for cpu in root.glob(f"sys/devices/system/node/node{node}/cpu[0-9]*")}
    os.sched_setaffinity(0, near & allowed or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _work(device: torch.device, size: int, store: str, model: str) -> Iterator[object]:
    """Who this is, and then when each step from standard input began and ended."""
    node = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
        node = numa.node_of(numa.address_of(torch.cuda.get_device_properties(device.index)))
    check_room(size, device)
    work = Workload(LLAMA_3_8B, size, device)
    # A ceiling that crossed the sockets' link would flatter kvlift.
    with _running_on(node):
        link = Link(work.size, device)
    caches: list[Cache] = []
    salts: list[str] = []

    def start(packing: str) -> None:
        if caches:
            caches.pop().close()
        caches.append(Cache(work.kv, model, store=store, packing=packing, chunk_tokens=64, cluster_master="off"))

    def load() -> None:
        work.load(caches[0], salts[-1])

    steps: dict[str, Callable[[], object]] = {
        "packing off": lambda: start("off"),
        "packing on": lambda: start("on"),
        "plain save": link.save,
        "save": lambda: salts.append(work.save(caches[0])),
        "plain load": link.load,
        "load": load,
        "check": lambda: work.check(load),
    }
    yield {"device": device_name(device), "bytes": work.size}
    for line in sys.stdin:
        # The same clock in all processes.
        began = time.monotonic()
        steps[line.strip()]()
        yield began, time.monotonic()


if __name__ == "__main__":
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    # Whatever a library prints must not pass for an answer.
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        try:
            for told in _work(torch.device(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]):
                print(json.dumps(told), file=answers, flush=True)
        except KVLiftError as error:
            print(json.dumps(str(error)), file=answers, flush=True)
