"""What naming a checkpoint's files adds to an engine's first and second start: python -m benchmarks.naming [GB].

The files are sparse, so the first figure is the speed of the hash and the page cache, and not that of a drive.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from kvlift.engines.naming.checkpoint import Checkpoint
from kvlift.engines.naming.file_hashes import SETTLED_NS

SHARD_GB = 5


def seconds_to_name(folder):
    started = time.perf_counter()
    assert Checkpoint(str(folder), None, ["config.json"]).name(time.time_ns())
    return time.perf_counter() - started


def main(gigabytes=100):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        (folder := Path(scratch, "model")).mkdir()
        for shard in range(int(gigabytes) // SHARD_GB):
            (path := folder / f"model-{shard}.safetensors").touch()
            os.truncate(path, SHARD_GB * 10**9)
        time.sleep(SETTLED_NS / 1e9)
        first, second = seconds_to_name(folder), seconds_to_name(folder)
        print(f"{gigabytes} GB on {os.cpu_count()} cores: first start {first:.1f} s, second {1000 * second:.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
