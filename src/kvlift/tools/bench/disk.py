"""Timing the disk tier beside plain parallel O_DIRECT on the same drive."""

import mmap
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch

from kvlift.cache import Cache
from kvlift.tools.bench.link import timed
from kvlift.tools.bench.workload import LLAMA_3_8B, Workload
from kvlift.transfer.chunk import round_up
from kvlift.units import MIB

PIECE, THREADS = 4 * MIB, 8


class PlainDisk:
    """The ceiling: threads that each move 4 MiB at a time, in one file that is already allocated."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self.size = path, round_up(size, PIECE)
        self._memory = memoryview(mmap.mmap(-1, self.size))
        # Random, in case the drive compresses.
        for at in range(0, self.size, PIECE):
            self._memory[at : at + PIECE] = os.urandom(PIECE)

    def write(self) -> float:
        self._path.unlink(missing_ok=True)
        return self._seconds(write=True)

    def read(self) -> float:
        return self._seconds(write=False)

    def _seconds(self, write: bool) -> float:
        descriptor, call = (
            os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600),
            os.pwritev if write else os.preadv,
        )

        def move() -> None:
            with ThreadPoolExecutor(THREADS) as pool:
                list(
                    pool.map(
                        lambda at: call(descriptor, [self._memory[at : at + PIECE]], at), range(0, self.size, PIECE)
                    )
                )
            if write:
                os.fdatasync(descriptor)

        try:
            os.posix_fallocate(descriptor, 0, self.size)
            return timed(move)
        finally:
            os.close(descriptor)


def survey_disk(size: int, device: torch.device, folder: Path, repeats: int = 3) -> dict[str, float]:
    """Stored bytes a second, from a save's call to the end of its flush and from a cold load's call to its result."""
    work, rounds = Workload(LLAMA_3_8B, size, device), []
    with tempfile.TemporaryDirectory(prefix="kvlift-bench-", dir=folder) as scratch:
        plain = PlainDisk(Path(scratch, "plain"), work.size)
        # RAM holds half a prefix, so each way has to stream, and each prefix pushes the one before it out.
        sizes = {"host_size": max(work.size // 2, 9 * MIB), "disk_size": (repeats + 3) * work.size + 16 * MIB}
        with Cache(
            work.kv, "bench", disk_path=[Path(scratch, "kvlift")], chunk_tokens=64, cluster_master="off", **sizes
        ) as cache:
            salts = [work.save(cache)]
            cache.flush()

            def save() -> None:
                salts.append(work.save(cache))
                cache.flush()

            for _ in range(repeats):
                start = cache.stats()
                plain_write, writing = plain.size / plain.write(), timed(save)
                plain_read, reading = plain.size / plain.read(), timed(partial(work.load, cache, salts[-2]))
                end = cache.stats()
                read, written = (
                    end.disk_read_bytes - start.disk_read_bytes,
                    end.disk_written_bytes - start.disk_written_bytes,
                )
                rounds.append((read / reading, plain_read, written / writing, plain_write, work.size / written))
            work.check(partial(work.load, cache, salts[0]))
    read, plain_read, write, plain_write, packing = map(median, zip(*rounds, strict=True))
    return {
        "read_gbps": read / 1e9,
        "write_gbps": write / 1e9,
        "read_to_disk": read / plain_read,
        "write_to_disk": write / plain_write,
        "packing": packing,
    }
