"""The host pool: one memory file that all ranks map, and the counters through which its writer tells the others.

Nothing tells the writer where the readers are. It needs no telling, since a step of tensor parallelism ends in a
collective: by the time the writer's stream is past a step, every rank has read that step's rows.
"""

import os
import re
import secrets
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import torch

from kvlift.client.launch import arena_size
from kvlift.core import keys
from kvlift.core.places import PAGE
from kvlift.errors import ConfigError, KVLiftError
from kvlift.host.mapping import map_shared, populate
from kvlift.sparse.shape import MAX_REQUESTS, MAX_TOKENS, SparseShape
from kvlift.transfer.chunk import round_up
from kvlift.units import MIB

WRITER_SECONDS = 120.0
"""How long a rank waits for the one that writes. A fill from a slow disk must fit."""

_POPULATE_BYTES = 64 * MIB
_POPULATE_THREADS = 8
_FILL_COUNTERS = 2 * MAX_REQUESTS
_TOKEN_BITS = MAX_TOKENS.bit_length()


class HostPool:
    """Without a `handle`, this makes the pool and is its one writer. With the writer's, it maps that pool to read."""

    def __init__(self, shape: SparseShape, handle: str | None) -> None:
        self.is_writer = handle is None
        self.rows_offset = round_up(8 * (1 + _FILL_COUNTERS), PAGE)
        """The counters lie before this offset in `memory`, and the rows after it."""
        size = self.rows_offset + shape.host_pages * shape.page_bytes
        shape_digest = keys.space(astuple(shape)).hex()[:8]
        if handle is None:
            arena_size(size)  # Raises if the host hasn't that much memory.
            name = f"kvlift-rows-{shape_digest}-{secrets.token_hex(8)}"
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, size)
            handle = f"{os.getpid()}/{descriptor}/{name}"
        else:
            descriptor = _open_pool(handle, shape_digest)
        self.close = weakref.finalize(self, os.close, descriptor)
        self.handle = handle
        memory = np.frombuffer(map_shared(descriptor, size), np.uint8)
        self.counters = memory[: self.rows_offset].view(np.int64)
        """The number of the last mirror that has finished, and then a ring of the latest fills' results."""
        self.memory = torch.from_numpy(memory)

    def populate(self) -> None:
        """Fault the pages in. That is most of the work of pinning them, and unlike pinning it can use many threads."""
        address = self.memory.data_ptr()
        size = len(self.memory)
        with ThreadPoolExecutor(_POPULATE_THREADS) as threads:
            for offset in range(0, size, _POPULATE_BYTES):
                threads.submit(populate, address + offset, min(_POPULATE_BYTES, size - offset))

    @property
    def finished_mirror(self) -> int:
        return int(self.counters[0])

    def wait_for_mirror(self, number: int) -> None:
        self._wait_for_writer(lambda: self.finished_mirror >= number, poll_seconds=1e-5)

    def publish_fill(self, number: int, tokens: int) -> None:
        """Tell the readers how many tokens the writer's fill of this number has restored."""
        # It is one word, so that no reader sees half of it.
        self.counters[1 + number % _FILL_COUNTERS] = (number << _TOKEN_BITS) | tokens

    def wait_for_fill(self, number: int) -> int:
        """Return the tokens that the writer's fill of this number restored."""
        index = 1 + number % _FILL_COUNTERS
        self._wait_for_writer(lambda: self.counters[index] >> _TOKEN_BITS == number, poll_seconds=1e-3)
        return int(self.counters[index]) % (1 << _TOKEN_BITS)

    def _wait_for_writer(self, is_done: Callable[[], bool], poll_seconds: float) -> None:
        deadline = time.monotonic() + WRITER_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                raise KVLiftError(
                    f"the rank that writes the host pool has not kept up for {WRITER_SECONDS:g} s: "
                    "it has died, or the ranks don't make the same calls"
                )
            time.sleep(poll_seconds)


def _open_pool(handle: str, shape_digest: str) -> int:
    """Open the writer's memory file through /proc, and return the descriptor."""
    match = re.fullmatch(r"(\d+)/(\d+)/(kvlift-rows-(\w+)-\w+)", str(handle), re.ASCII)
    if not match:
        raise ConfigError(f"pool is {handle!r}: pass the `pool` of the first rank's SparseKV")
    process, descriptor, name, writers_digest = match.groups()
    if writers_digest != shape_digest:
        raise ConfigError("pool was made with other arguments: only device may differ between ranks")
    path = f"/proc/{process}/fd/{descriptor}"
    try:
        if os.readlink(path) == f"/memfd:{name} (deleted)":
            return os.open(path, os.O_RDWR)
        reason = "it has been closed"
    except OSError as error:
        reason = str(error.strerror)
    raise ConfigError(f"can't open the pool ({reason}): its maker must be alive, of this user and in this container")
