"""Enqueuing loads and saves. A load is enqueued whole by its caller, and ordered by events alone."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kvlift.core.places import PLACE, Place
from kvlift.layout import Group
from kvlift.transfer.chunk import MAX_SEGMENT, ChunkFormat, StoredChunk
from kvlift.transfer.cuda import copying, packing
from kvlift.transfer.cuda.driver import Driver, Event
from kvlift.transfer.cuda.group_transfer import RECORD_BYTES, GroupTransfer, Way
from kvlift.transfer.cuda.pinning import PinnedArena
from kvlift.transfer.cuda.ring import TABLE_BYTES, Ring
from kvlift.transfer.cuda.tables import Part, build_parts
from kvlift.transfer.mover import ChunkBatch, ChunkRead, DeviceError, StagedSave
from kvlift.transfer.outline import Outline
from kvlift.units import KIB, MIB

# Beside a model that fills the GPU, one of our kernels gets in between two of its own. So that the link
# stays busy, a load's step has to take as long to arrive as a large matrix product does.
LOAD_SLOT = 64 * MIB + 128 * KIB
SAVE_SLOT = MAX_SEGMENT + 128 * KIB
# Between two DMAs the link idles for 2.3 microseconds. A copying kernel has no gaps, but is 6% slower.
LEAST_DMA = 1536 * KIB
BATCH_BYTES = 256 * MIB
BATCH_TILES = 1 << 16


class _Transfer:
    # The end, twice: how one waits for an event is fixed when it is made.
    end: Event
    end_sleeping: Event

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.arrivals: dict[int, Event] = {}

    def wait(self, spin: bool = False) -> None:
        (self.end if spin else self.end_sleeping).synchronize()

    def wait_layer(self, layer_id: int) -> None:
        with self.driver:
            self.driver.callers_stream().wait(self.arrivals.get(layer_id, self.end))


class _Scratch(NamedTuple):
    """Where a measuring pass leaves its predictors, and the end of the last pass that read them."""

    predictors: int
    free: Event


class CudaMover:
    def __init__(self, driver: Driver, pin: bool) -> None:
        self._driver, self._pin = driver, pin
        self._arena: PinnedArena | None = None
        self._parts: WeakKeyDictionary[Group, dict[bool, list[Part]]] = WeakKeyDictionary()
        self._load_lock = threading.Lock()
        with driver:
            self._loading, self._saving = self._way(False, LOAD_SLOT), self._way(True, SAVE_SLOT)
            self._loads, self._saves = Ring(driver, LOAD_SLOT), Ring(driver, SAVE_SLOT)
            self._measurer, self._measured = driver.stream(), driver.event()
            self._sizes = driver.pinned(4 * BATCH_TILES).view(np.int32)
            self._sizes_address = self._sizes.ctypes.data
            # A batch is measured while the one before it is packed, so there is room for two sets.
            self._predictors = driver.allocate(2 * BATCH_TILES * packing.PREDICTOR_BYTES.value).view(2, -1)
            self._scratch = cycle([_Scratch(half.data_ptr(), driver.event()) for half in self._predictors])

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        with self._driver:
            for packed in {False, format.tiles > 0}:
                self._parts_of(group, format, packed)

    def attach(self, arena: memoryview | None) -> None:
        old, self._arena = self._arena, None
        if old:
            old.close()
        if arena is not None:
            self._arena = PinnedArena(self._driver, arena, self._pin)

    def batch_limit(self, batch: ChunkBatch) -> int:
        format, by_tables = batch.format, TABLE_BYTES // 4 // _table_bytes(batch)
        return max(1, min(BATCH_BYTES // format.kv_bytes, BATCH_TILES // max(format.tiles, 2), by_tables))

    def fence(self) -> Event | None:
        with suppress(DeviceError), self._driver:
            return self._driver.callers_stream().record(self._driver.event(sleeping=True))
        return None

    def stage(
        self,
        batch: ChunkBatch,
        keys: Sequence[bytes],
        pack: bool,
        fence: object,
        meanwhile: Callable[[], object] | None = None,
    ) -> StagedSave:
        group, format, blocks = batch
        # Sizes are needed on the host in any case, so the saving thread itself waits, asleep, for the model.
        if not _event(fence).done():
            _event(fence).synchronize()
        if not (pack and 0 < format.tiles <= BATCH_TILES and self._driver.maps_host_memory):
            outline = Outline(format, keys)
            return StagedSave(outline, partial(self._write, batch, outline, None))
        scratch = next(self._scratch)
        with self._driver:
            self._measurer.wait(scratch.free)
            (table,) = self._saves.upload(self._measurer, [blocks.tobytes()])
            for part in self._parts_of(group, format, True):
                if part.kernels.measure:
                    count, tiles, columns = part.band(range(len(format.segments)))
                    results = format.tiles, scratch.predictors, self._sizes_address
                    self._measurer.launch(
                        part.kernels.measure, count, len(keys), [tiles, columns, table, blocks.shape[1], *results]
                    )
            self._measurer.record(self._measured)
        try:
            if meanwhile:
                meanwhile()
        finally:
            self._measured.synchronize()
        outline = Outline(format, keys, self._sizes[: len(keys) * format.tiles].reshape(len(keys), -1))
        return StagedSave(outline, partial(self._write, batch, outline, scratch))

    def _write(
        self, batch: ChunkBatch, outline: Outline, scratch: _Scratch | None, places: Sequence[Place]
    ) -> _Transfer:
        ring, (headers, starts) = self._saves, outline.details()
        with self._enqueuing(ring) as transfer:
            leg = self._leg(
                self._saving, batch, [*map(StoredChunk, places, outline.sizes, outline.packed)], None, headers
            )
            if scratch:
                leg.tables["starts"], leg.addresses["predictors"] = starts.tobytes(), scratch.predictors
            self._upload(ring, [leg])
            for step in leg.steps:
                ring.turn(step, leg.gather, leg.cross)
            if scratch:
                ring.filler.record(scratch.free)
        return transfer

    def load(self, reads: Sequence[ChunkRead], layers: range | None, fence: object) -> _Transfer:
        ring = self._loads
        # Almost every load is one wave. A huge one takes several, so that each one's tables fit.
        waves = sum(len(read.chunks) * _table_bytes(read.batch) for read in reads) // (TABLE_BYTES // 2) + 1
        with self._load_lock:
            for wave in range(waves):
                with self._enqueuing(ring) as transfer:
                    legs = [*self._legs(reads, layers, wave, waves)]
                    self._upload(ring, [leg for leg, _ in legs])
                    ring.drainer.wait(_event(fence))
                    steps = [
                        (ids[step.layers.start : step.layers.stop], step, leg)
                        for leg, ids in legs
                        for step in leg.steps
                    ]
                    for layer_ids, step, leg in sorted(steps, key=lambda item: item[0][0]):
                        ring.turn(step, leg.cross, leg.scatter)
                        if layers:
                            transfer.arrivals |= dict.fromkeys(layer_ids, ring.drainer.record())
        return transfer

    def close(self) -> None:
        # There is nothing to give back to a device that has failed.
        with suppress(DeviceError), self._driver:
            self._measurer.close()
            self._loads.close()
            self._saves.close()
            self._driver.unpin(self._sizes_address)
            self.attach(None)
        # Their memory goes back to torch now, however long the closed cache is kept.
        del self._loads, self._saves, self._predictors, self._parts

    def _way(self, save: bool, slot_bytes: int) -> Way:
        driver = self._driver
        least_dma = LEAST_DMA if driver.maps_host_memory else 0
        cross_link = driver.kernel(copying.cross_link, 16, SAVE=save, BYTES=32 * KIB)
        return Way(save, slot_bytes, least_dma, cross_link, driver.kernel(copying.place_headers, 1))

    @contextmanager
    def _enqueuing(self, ring: Ring) -> Iterator[_Transfer]:
        """A transfer that ends behind all that is enqueued within the context."""
        with self._driver:
            transfer = _Transfer(self._driver)
            try:
                yield transfer
                transfer.end = ring.drainer.record()
                transfer.end_sleeping = ring.drainer.record(self._driver.event(sleeping=True))
                ring.retire(transfer.end)
            except BaseException:
                # Our caller is about to give up its lease and its blocks, so what was enqueued must end first.
                with suppress(DeviceError):
                    ring.synchronize()
                raise

    def _parts_of(self, group: Group, format: ChunkFormat, packed: bool) -> list[Part]:
        known = self._parts.setdefault(group, {})
        if packed not in known:
            # Two threads may build at once. The tables that the first one launches with must be the ones kept.
            known.setdefault(packed, build_parts(self._driver, group._layers, format, packed))
        return known[packed]

    def _leg(
        self,
        way: Way,
        batch: ChunkBatch,
        chunks: Sequence[StoredChunk],
        layers: range | None,
        headers: Sequence[bytes] = (),
    ) -> GroupTransfer:
        assert self._arena
        parts = {packed: self._parts_of(batch.group, batch.format, packed) for packed in {c.packed for c in chunks}}
        return GroupTransfer(way, self._arena, batch, chunks, parts, layers, headers)

    def _legs(
        self, reads: Sequence[ChunkRead], layers: range | None, wave: int, waves: int
    ) -> Iterator[tuple[GroupTransfer, Sequence[int]]]:
        for (group, format, blocks), chunks, ids in reads:
            share = slice(len(chunks) * wave // waves, len(chunks) * (wave + 1) // waves)
            own = layers and range(bisect_left(ids, layers.start), bisect_left(ids, layers.stop))
            if chunks[share] and (own or not layers):
                yield self._leg(self._loading, ChunkBatch(group, format, blocks[share]), chunks[share], own), ids

    def _upload(self, ring: Ring, legs: list[GroupTransfer]) -> None:
        addresses = iter(ring.upload(ring.filler, [table for leg in legs for table in leg.tables.values()]))
        for leg in legs:
            leg.addresses |= {name: next(addresses) for name in leg.tables}


def _event(fence: object) -> Event:
    if not isinstance(fence, Event):
        raise DeviceError("the caller's stream has failed")
    return fence


def _table_bytes(batch: ChunkBatch) -> int:
    """The most that one chunk adds to a job's tables, its tiles aside."""
    return batch.blocks.itemsize * int(batch.blocks.shape[1]) + RECORD_BYTES + batch.format.header_bytes + PLACE.size
