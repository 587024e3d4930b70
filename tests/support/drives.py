"""Real file systems that are small, full or limited, and files that are damaged."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def small_file_system(folder, options, kind="tmpfs"):
    if subprocess.run(["mount", "-t", kind, "-o", options, "none", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


def fill(drive):
    """As another program would, to the last page."""
    with suppress(OSError), (drive / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))


def flip(path, offset):
    """Damage one bit of a file."""
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)
