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
from kvlift.sparse.shape import MAX_REQUESTS, MAX_TOKENS, Shape
from kvlift.transfer.chunk import round_up
from kvlift.units import MIB

WRITER_SECONDS = 120.0
"""How long a rank waits for the one that writes. A fill from a slow disk must fit."""

_PIECE, _THREADS = 64 * MIB, 8
_FILLS, _TOKEN_BITS = 2 * MAX_REQUESTS, MAX_TOKENS.bit_length()


class HostPool:
    def __init__(self, shape: Shape, handle: str | None) -> None:
        self.writes = handle is None
        front = round_up(8 * (1 + _FILLS), PAGE)
        size = front + shape.host_pages * shape.page_bytes
        digest = keys.space(astuple(shape)).hex()[:8]
        if handle is None:
            arena_size(size)
            name = f"kvlift-rows-{digest}-{secrets.token_hex(8)}"
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, size)
            handle = f"{os.getpid()}/{descriptor}/{name}"
        else:
            descriptor = _open(handle, digest)
        self.close = weakref.finalize(self, os.close, descriptor)
        self.handle = handle
        memory = np.frombuffer(map_shared(descriptor, size), np.uint8)
        self.counters = memory[:front].view(np.int64)
        """The last mirror that has finished, then a ring of the latest fills."""
        self.memory = torch.from_numpy(memory)
        self.front = front

    def populate(self) -> None:
        """Faulting the pages in is most of the work of pinning them, and unlike that takes threads."""
        address, size = self.memory.data_ptr(), len(self.memory)
        with ThreadPoolExecutor(_THREADS) as threads:
            for start in range(0, size, _PIECE):
                threads.submit(populate, address + start, min(_PIECE, size - start))

    @property
    def mirrored(self) -> int:
        return int(self.counters[0])

    def await_mirror(self, number: int) -> None:
        self._await(lambda: self.mirrored >= number, pause=1e-5)

    def post_fill(self, number: int, tokens: int) -> None:
        # One word, so that no reader sees half of it.
        self.counters[1 + number % _FILLS] = number << _TOKEN_BITS | tokens

    def await_fill(self, number: int) -> int:
        """The tokens that the writer's fill of this number restored."""
        word = self.counters[1 + number % _FILLS :]
        self._await(lambda: word[0] >> _TOKEN_BITS == number, pause=1e-3)
        return int(word[0]) % (1 << _TOKEN_BITS)

    def _await(self, ready: Callable[[], bool], pause: float) -> None:
        deadline = time.monotonic() + WRITER_SECONDS
        while not ready():
            if time.monotonic() > deadline:
                raise KVLiftError(
                    f"the rank that writes the host pool has not kept up for {WRITER_SECONDS:g} s: "
                    "it has died, or the ranks don't make the same calls"
                )
            time.sleep(pause)


def _open(handle: str, digest: str) -> int:
    match = re.fullmatch(r"(\d+)/(\d+)/(kvlift-rows-(\w+)-\w+)", str(handle), re.ASCII)
    if not match:
        raise ConfigError(f"pool is {handle!r}: pass the `pool` of the first rank's SparseKV")
    process, descriptor, name, theirs = match.groups()
    if theirs != digest:
        raise ConfigError("pool was made with other arguments: only device may differ between ranks")
    path = f"/proc/{process}/fd/{descriptor}"
    try:
        if os.readlink(path) == f"/memfd:{name} (deleted)":
            return os.open(path, os.O_RDWR)
        reason = "it has been closed"
    except OSError as error:
        reason = str(error.strerror)
    raise ConfigError(f"can't open the pool ({reason}): its maker must be alive, of this user and in this container")
