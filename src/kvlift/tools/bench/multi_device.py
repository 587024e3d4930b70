"""Times several devices at once through one store, as an engine's ranks use it.

Each device has a process, since threads would share one GIL. All are sent each step together, and a step lasts from
the first one's start to the last one's end.
"""

import json
import select
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from kvlift.client.launch import PrivateStore, child_environment
from kvlift.config import Settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.host import memory
from kvlift.tools.bench import device_process
from kvlift.tools.bench.link import LinkComparison, TransferRates
from kvlift.tools.bench.single_device import report_rows
from kvlift.units import format_size

STEP_DEADLINE_SECONDS = 300.0
TIMED_STEPS = ("plain save", "save", "plain load", "load")
# The arena holds two rounds, so after these every page of it has been touched and pinned.
WARM_UP_ROUNDS = 2

_Interval = Sequence[float]
"""When a process began a step, and when it ended it."""
_Round = dict[str, list[_Interval]]
"""For each of the timed steps: each device's interval."""


class _DeviceProcess:
    """Starts a `device_process`, and talks to it."""

    def __init__(self, device: str, size: int, store: Path, index: int) -> None:
        self._device = device
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", device_process.__name__, device, str(size), store, f"bench {index}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
            env=child_environment(),
        )

    def send(self, step: str) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(f"{step}\n".encode())
        except BrokenPipeError:
            return  # `receive` will say why.

    def receive(self) -> Any:
        assert self._process.stdout
        readable, _, _ = select.select([self._process.stdout], [], [], STEP_DEADLINE_SECONDS)
        if not readable:
            raise KVLiftError(f"the process of {self._device} gave no answer for {STEP_DEADLINE_SECONDS:.0f} seconds")
        line = self._process.stdout.readline()
        if not line:
            raise KVLiftError(f"the process of {self._device} ended with the status {self._process.wait()}")
        reply = json.loads(line)
        if isinstance(reply, str):
            raise KVLiftError(f"{self._device}: {reply}")
        return reply

    def close(self) -> None:
        with self._process:
            self._process.kill()


def measure_devices(size: int, devices: Sequence[str], repeats: int = 5) -> dict[str, Any]:
    """Return the report of `kvlift bench` for all devices together, with each device's own report under "gpus"."""
    needed_bytes = 3 * size * len(devices)
    free_bytes = memory.available()
    if needed_bytes > free_bytes:
        raise UsageError(f"this takes {format_size(needed_bytes)} of RAM, of {format_size(free_bytes)}: lower --size")

    with ExitStack() as stack:
        store = PrivateStore(Settings(host_size=2 * size * len(devices)))
        stack.callback(store.reap)
        stack.enter_context(closing(store.start()))
        processes = []
        for index, device in enumerate(devices):
            process = _DeviceProcess(device, size, store.path, index)
            stack.callback(process.close)
            processes.append(process)
        gpus = [process.receive() for process in processes]
        raw_rounds = _run_rounds(processes, packing="off", repeats=repeats)
        packed_rounds = _run_rounds(processes, packing="on", repeats=repeats)

    def report_for(chosen_devices: slice) -> dict[str, Any]:
        moved_bytes = sum(gpu["bytes"] for gpu in gpus[chosen_devices])
        raw = _compare(raw_rounds, chosen_devices, moved_bytes)
        packed = _compare(packed_rounds, chosen_devices, moved_bytes)
        return {"bytes": moved_bytes, **report_rows(raw, packed)}

    distinct_names = dict.fromkeys(gpu["device"] for gpu in gpus)
    return {
        "device": f"{len(gpus)} x {' and '.join(distinct_names)}",
        **report_for(slice(None)),
        "gpus": [gpu | report_for(slice(index, index + 1)) for index, gpu in enumerate(gpus)],
    }


def _run_rounds(processes: Sequence[_DeviceProcess], packing: str, repeats: int) -> list[_Round]:
    """Return the rounds after the warm-up. Raises unless every device's KV comes back bit for bit."""
    _run_step(processes, f"packing {packing}")
    rounds = []
    for _ in range(WARM_UP_ROUNDS + repeats):
        rounds.append({step: _run_step(processes, step) for step in TIMED_STEPS})
    _run_step(processes, "check")
    return rounds[WARM_UP_ROUNDS:]


def _run_step(processes: Sequence[_DeviceProcess], step: str) -> list[_Interval]:
    for process in processes:
        process.send(step)
    return [process.receive() for process in processes]


def _compare(rounds: Sequence[_Round], chosen_devices: slice, moved_bytes: int) -> LinkComparison:
    def median_rate(step: str) -> float:
        durations = []
        for intervals_by_step in rounds:
            starts, ends = zip(*intervals_by_step[step][chosen_devices], strict=True)
            durations.append(max(ends) - min(starts))
        median_seconds: float = median(durations)
        return moved_bytes / median_seconds

    return LinkComparison(
        measured=TransferRates(load=median_rate("load"), save=median_rate("save")),
        link=TransferRates(load=median_rate("plain load"), save=median_rate("plain save")),
    )
