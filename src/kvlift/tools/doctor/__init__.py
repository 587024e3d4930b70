"""What `kvlift doctor` checks. A check takes the settings and yields findings, and runs in a child process."""

from collections.abc import Iterator
from functools import partial

from kvlift.config import Settings
from kvlift.tools.doctor import cluster, disk, encryption, gpu, host, objects, releases, round_trip
from kvlift.tools.doctor.finding import Finding
from kvlift.tools.doctor.isolation import run_in_child

# Long enough to import torch from a cold network drive, or to compile the kernels.
DEADLINE_SECONDS = 90.0

CHECKS = {
    "settings": host.check_settings,
    "memory": host.check_memory,
    "locked memory": host.check_locked_memory,
    "numa": host.check_numa,
    "gpu": gpu.check,
    "engines": releases.check,
    "encryption": encryption.check,
    "disk": disk.check,
    "cluster": cluster.check,
    "object": objects.check,
    "round trip": round_trip.check,
}


def run_checks(settings: Settings) -> Iterator[tuple[str, Finding]]:
    """Run all checks, and yield each finding with its check's name."""
    for name, check in CHECKS.items():
        for finding in run_in_child(partial(check, settings), DEADLINE_SECONDS):
            yield name, finding
