"""Times the disk tier against plain parallel O_DIRECT on the same drive."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from kvlift.cache import Cache
from kvlift.tools.bench.link import timed
from kvlift.tools.bench.rounds import TierRound, median_figures
from kvlift.tools.bench.workload import CHUNK_TOKENS, LLAMA_3_8B, KVWorkload
from kvlift.transfer.chunk import round_up
from kvlift.units import MIB

IO_BYTES = 4 * MIB
NUM_THREADS = 8


class PlainDisk:
    """The ceiling: threads that each move 4 MiB at a time, in one file that is already allocated."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = round_up(size, IO_BYTES)
        self._memory = memoryview(mmap.mmap(-1, self._size))
        # Random, in case the drive compresses.
        for offset in range(0, self._size, IO_BYTES):
            self._memory[offset : offset + IO_BYTES] = os.urandom(IO_BYTES)

    def write_rate(self) -> float:
        """Write and sync a new file, and return the bytes a second."""
        self._path.unlink(missing_ok=True)
        with self._open() as descriptor:
            return self._size / timed(partial(self._write_and_sync, descriptor))

    def read_rate(self) -> float:
        """Read the file that was written last, and return the bytes a second."""
        with self._open() as descriptor:
            return self._size / timed(partial(self._transfer, os.preadv, descriptor))

    @contextmanager
    def _open(self) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, self._size)
            yield descriptor
        finally:
            os.close(descriptor)

    def _write_and_sync(self, descriptor: int) -> None:
        self._transfer(os.pwritev, descriptor)
        os.fdatasync(descriptor)

    def _transfer(self, read_or_write: Callable[[int, list[memoryview], int], int], descriptor: int) -> None:
        def transfer_piece(offset: int) -> None:
            read_or_write(descriptor, [self._memory[offset : offset + IO_BYTES]], offset)

        with ThreadPoolExecutor(NUM_THREADS) as pool:
            # Taking the results raises any thread's error here.
            list(pool.map(transfer_piece, range(0, self._size, IO_BYTES)))


def measure_disk(size: int, device: torch.device, folder: Path, repeats: int = 3) -> dict[str, float]:
    """Measure stored bytes a second, from a save's call to the end of its flush, and over a whole cold load."""
    workload = KVWorkload(LLAMA_3_8B, size, device)
    with tempfile.TemporaryDirectory(prefix="kvlift-bench-", dir=folder) as scratch:
        plain_disk = PlainDisk(Path(scratch, "plain"), workload.size)
        settings = {
            # RAM holds half a prefix, so loads and saves have to stream, and each prefix evicts the one before it.
            "host_size": max(workload.size // 2, 9 * MIB),
            "disk_size": (repeats + 3) * workload.size + 16 * MIB,
            "disk_path": [Path(scratch, "kvlift")],
            "chunk_tokens": CHUNK_TOKENS,
            "cluster_master": "off",
        }
        with Cache(workload.kv, "bench", **settings) as cache:
            rounds = _run_rounds(workload, cache, plain_disk, repeats)
    return median_figures(rounds, baseline="disk")


def _run_rounds(workload: KVWorkload, cache: Cache, plain_disk: PlainDisk, repeats: int) -> list[TierRound]:
    """Each round saves a new prefix, and then loads the one before it, which is only on disk by then."""
    salts = []

    def save_and_flush() -> None:
        salts.append(workload.save(cache))
        cache.flush()

    save_and_flush()
    rounds = []
    for _ in range(repeats):
        before = cache.stats()
        plain_write_rate = plain_disk.write_rate()
        write_seconds = timed(save_and_flush)
        plain_read_rate = plain_disk.read_rate()
        read_seconds = timed(partial(workload.load, cache, salts[-2]))
        after = cache.stats()
        read_bytes = after.disk_read_bytes - before.disk_read_bytes
        written_bytes = after.disk_written_bytes - before.disk_written_bytes
        rounds.append(
            TierRound(
                read_rate=read_bytes / read_seconds,
                plain_read_rate=plain_read_rate,
                write_rate=written_bytes / write_seconds,
                plain_write_rate=plain_write_rate,
                packing_ratio=workload.size / written_bytes,
            )
        )
    workload.check(partial(workload.load, cache, salts[0]))
    return rounds
