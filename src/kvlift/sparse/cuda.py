"""The swapper for a GPU. Its kernels read and write the pinned host pool directly."""

import mmap
from collections import deque
from collections.abc import Sequence
from math import gcd
from typing import Any

import numpy as np
from torch import Tensor
from triton import cdiv, next_power_of_2

from kvlift.errors import ConfigError
from kvlift.sparse import kernels
from kvlift.sparse.host import HostPool
from kvlift.sparse.tables import Tables
from kvlift.transfer.codec import Array
from kvlift.transfer.cuda.driver import Driver, Event, Kernel, Stream
from kvlift.transfer.mover import DeviceError
from kvlift.units import MIB, format_size

LOOK_UP_BLOCK = 128
BLOCK = 256
"""Units of a row that a program of four warps moves at once."""
FETCH_PROGRAMS, LEAST_FETCH_PROGRAMS = 6144, 32
"""For a batch: more than the chip runs at once, so that none is left with a long tail. For a request: enough to fill
the link alone."""
MIRROR_PROGRAMS, MIRROR_BLOCK = 8, 2048


class _Mailbox:
    """Takes small arrays to one stream's kernels. The caller waits only if it gets half the box ahead of the GPU."""

    def __init__(self, driver: Driver, largest: int) -> None:
        self._halves = np.frombuffer(mmap.mmap(-1, 8 * max(largest, MIB // 4)), np.int32).reshape(2, -1)
        self._pinned = driver.mapped(self._halves)
        self._half = self._used = 0
        self._left: Event | None = None

    def post(self, stream: Stream, words: Array) -> int:
        if self._used + words.size > self._halves.shape[1]:
            if self._left:
                self._left.synchronize()
            self._half, self._used, self._left = 1 - self._half, 0, stream.record()
        room = self._halves[self._half, self._used : self._used + words.size]
        room[:] = words.ravel()
        self._used += words.size
        return int(room.ctypes.data)


class CudaSwapper:
    def __init__(self, tables: Tables, pool: HostPool, driver: Driver) -> None:
        self._tables, self._pool, self._driver = tables, pool, driver
        self._shape = shape = tables.shape
        if not driver.maps_host_memory:
            raise ConfigError("device: this GPU can't address the host's memory, which sparse decode needs")
        pool.populate()
        with driver:
            try:
                memory = driver.mapped(pool.memory.numpy())
            except DeviceError as error:
                raise ConfigError(
                    f"can't pin host_size's {format_size(len(pool.memory))} ({error}): "
                    "lower it, or raise the limit on locked memory"
                ) from None
            self._edits = _Mailbox(driver, 2 * len(tables.words))
            self._copies = _Mailbox(driver, 2 * shape.resident_pages)
            self._beside = driver.stream()
            self._compile()
        self.host = memory[pool.front :].view(shape.layers, -1, shape.row_bytes)
        self._mirrors: deque[tuple[int, Event]] = deque()

        self._scratch = tables.found.new_zeros(2, shape.max_requests * shape.hot_rows)
        self._counts = tables.totals.new_zeros(2, shape.max_requests)
        lists = [*(own.data_ptr() for own in self._scratch), self._counts[1].data_ptr()]
        self._layers = [(far.data_ptr(), near.data_ptr()) for far, near in zip(self.host, tables.rows, strict=True)]
        self._arguments = [self._arguments_of(plan, *lists) for plan in range(len(shape.leaders))]

    def edit(self, edits: Array) -> None:
        with self._driver:
            stream, count = self._driver.callers_stream(), edits.shape[1]
            arguments = self._edits.post(stream, edits), count, self._tables.words.data_ptr()
            stream.launch(self._edit, cdiv(count, BLOCK), 1, arguments)

    def append(self, layer: int, rows: Tensor) -> None:
        arguments = rows.data_ptr(), len(rows), self._tables.targets.data_ptr(), self._layers[layer][1]
        with self._driver:
            self._driver.callers_stream().launch(self._append, self._programs(len(rows)), 1, arguments)

    def resolve(self, plan: int, positions: Tensor) -> None:
        look_up, choose, fetch = self._arguments[plan]
        entries, count = len(positions), positions.numel() // len(positions)
        programs = min(self._programs(count), max(FETCH_PROGRAMS // entries, LEAST_FETCH_PROGRAMS))
        with self._driver:
            stream = self._driver.callers_stream()
            stream.launch(self._look_up, cdiv(count, LOOK_UP_BLOCK), entries, (positions.data_ptr(), count, *look_up))
            stream.launch(self._choose, entries, 1, choose)
            stream.launch(self._fetch, programs, entries, (count, *fetch))

    def gather(self, slot: int, layer: int, out: Tensor) -> None:
        arguments = out.data_ptr(), len(out), self._tables.pages.data_ptr(), slot, *self._layers[layer]
        with self._driver:
            self._driver.callers_stream().launch(self._gather, self._programs(len(out)), 1, arguments)

    def mirror(self, copies: Sequence[tuple[int, int]], number: int) -> None:
        with self._driver:
            stream = self._beside
            stream.wait(self._driver.callers_stream().record())
            pairs = self._copies.post(stream, np.array(copies, np.int32))
            stream.launch(self._mirror, MIRROR_PROGRAMS, 1, (pairs, len(copies), *self._layers[0]))
            stream.launch(self._post, 1, 1, (self._pool.counters.ctypes.data, number))
            self._mirrors.append((number, stream.record()))
            while self._mirrors and self._mirrors[0][0] <= self._pool.mirrored:
                self._mirrors.popleft()

    def follow(self, number: int) -> None:
        with self._driver:
            self._driver.callers_stream().wait(self._mirrors[number - self._mirrors[0][0]][1])

    def close(self) -> None:
        with self._driver:
            self._beside.synchronize()
            self._beside.close()

    def _programs(self, rows: int) -> int:
        return int(cdiv(rows * self._shape.row_bytes, BLOCK * gcd(self._shape.row_bytes, 16)))

    def _arguments_of(self, plan: int, missed: int, victims: int, counts: int) -> tuple[list[int], ...]:
        tables, layers = self._tables, self._shape.plans[plan]
        found, slots, lengths, pages, totals, tallies = (
            own.data_ptr()
            for own in (tables.found, tables.slots, tables.lengths, tables.pages, tables.totals, self._counts)
        )
        hints, tags, stamps, clocks = (
            own[plan].data_ptr() for own in (tables.hints, tables.tags, tables.stamps, tables.clocks)
        )
        return (
            [found, slots, lengths, pages, hints, tags, stamps, clocks, tallies, missed],
            [slots, hints, tags, stamps, clocks, tallies, missed, victims, counts, totals, len(layers)],
            [*self._layers[layers.start], len(layers), found, slots, lengths, hints, clocks, missed, victims, counts],
        )

    def _compile(self) -> None:
        shape = self._shape
        constants = {
            "LAYERS": shape.layers,
            "ROW": shape.row_bytes,
            "UNIT": gcd(shape.row_bytes, 16),
            "PAGE": shape.page_tokens,
            "MAX_PAGES": self._tables.max_pages,
            "HOT": shape.hot_rows,
            "FIRST_HOT": shape.resident_rows,
            "HOST_ROWS": shape.host_rows,
            "DEVICE_ROWS": shape.device_rows,
        }

        def kernel(source: Any, warps: int = 4, block: int = BLOCK) -> Kernel:
            known = {**constants, "BLOCK": block}
            return self._driver.kernel(source, warps, **{n: known[n] for n in source.arg_names if n in known})

        stamps = max(next_power_of_2(shape.hot_rows), 32)
        self._look_up = kernel(kernels.look_up, block=LOOK_UP_BLOCK)
        self._choose = kernel(kernels.choose, min(max(stamps // 256, 1), 32), stamps)
        self._mirror = kernel(kernels.mirror, 16, MIRROR_BLOCK)
        plain = kernels.fetch, kernels.append, kernels.gather, kernels.edit, kernels.post
        self._fetch, self._append, self._gather, self._edit, self._post = map(kernel, plain)
