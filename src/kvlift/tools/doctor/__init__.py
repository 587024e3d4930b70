"""What `kvlift doctor` checks. A check takes the settings and yields findings, in a process of its own."""

from collections.abc import Iterator
from functools import partial

from kvlift.config import Settings
from kvlift.tools.doctor import cluster, disk, gpu, host, releases, trip
from kvlift.tools.doctor.apart import run_apart
from kvlift.tools.doctor.finding import Finding

# Long enough to import torch from a cold network drive, or to compile the kernels.
DEADLINE_SECONDS = 90.0

CHECKS = {
    "settings": host.notices,
    "memory": host.memory,
    "locked memory": host.locked_memory,
    "numa": host.nodes,
    "gpu": gpu.check,
    "engines": releases.check,
    "disk": disk.check,
    "cluster": cluster.check,
    "round trip": trip.check,
}


def examine(settings: Settings) -> Iterator[tuple[str, Finding]]:
    for name, check in CHECKS.items():
        for finding in run_apart(partial(check, settings), DEADLINE_SECONDS):
            yield name, finding
