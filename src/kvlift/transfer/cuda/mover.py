"""Enqueuing loads and saves. A load is enqueued whole by its caller; nothing here waits for the GPU but `wait`."""

import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from weakref import WeakKeyDictionary

import numpy as np

from kvlift.layout import Group
from kvlift.store.protocol import MAX_RUNS
from kvlift.transfer.chunk import ChunkFormat, Extents
from kvlift.transfer.codec import Array
from kvlift.transfer.cuda import copying, packing
from kvlift.transfer.cuda.driver import Driver, Event, OwnStream
from kvlift.transfer.cuda.pinning import PIECE, PinnedArena
from kvlift.transfer.cuda.ring import TABLE_BYTES, Ring
from kvlift.transfer.cuda.route import KERNEL_PIECE, Route, Step
from kvlift.transfer.cuda.tables import Part, build_parts
from kvlift.transfer.mover import Batch, DeviceError, Read
from kvlift.transfer.places import Places
from kvlift.units import MIB

# Loads run ahead by a few steps, since their kernels may have to wait for one of the model's to end.
LOAD_SLOTS, SAVE_SLOTS = 4, 2
BATCH_BYTES = 256 * MIB
BATCH_TILES = 1 << 16
COPY_PROGRAMS = 8


@dataclass
class _Transfer:
    end: Event | None = None
    arrivals: dict[int, Event] = field(default_factory=dict)
    driver: Driver | None = None

    def wait(self) -> None:
        if self.end:
            self.end.synchronize()

    def wait_layer(self, layer_id: int) -> None:
        if self.driver and (event := self.arrivals.get(layer_id, self.end)):
            with self.driver.current():
                self.driver.callers_stream().wait(event)


@dataclass(frozen=True)
class _Measured:
    """Where a measuring pass leaves its results: predictors on the GPU, tile sizes on the host."""

    predictors: int
    sizes: Array


class _Leg:
    """Chunks of one group that are all packed or all raw, on their way in one direction."""

    def __init__(self, batch: Batch, chunks: Array, parts: list[Part], route: Route, layer_ids: Sequence[int]) -> None:
        self.format, self.parts, self.route, self.layer_ids = batch.format, parts, route, layer_ids
        self.pages = batch.blocks.shape[1]
        self.tables = {"blocks": batch.blocks[chunks].astype(np.int32), "segments": route.segments}
        self.at: dict[str, int] = {}
        self.predictors = 0
        self.pinned = True

    def launch(self, stream: OwnStream, save: bool, step: Step, slot: int) -> None:
        """Gather or scatter one step."""
        first, layers = step.chunks.start, len(self.format.segments)
        blocks, segments = self.at["blocks"] + 4 * self.pages * first, self.at["segments"] + 8 * layers * first
        for part in self.parts:
            count, tiles, columns = part.band(step.layers)
            arguments = [tiles, columns, blocks, self.pages, slot, segments, layers]
            if save and part.kernels.measure:
                arguments += [self.format.tiles, self.predictors, self.at["starts"], self.at["measured"] + 4 * first]
            if count:
                stream.launch(part.kernels.save if save else part.kernels.load, count, len(step.chunks), arguments)


class CudaMover:
    def __init__(self, driver: Driver, pin: bool) -> None:
        self._driver, self._pin = driver, pin
        self._arena: PinnedArena | None = None
        self._parts: WeakKeyDictionary[Group, dict[bool, list[Part]]] = WeakKeyDictionary()
        self._load_lock = threading.Lock()
        with driver.current():
            self._loads, self._saves = Ring(driver, LOAD_SLOTS), Ring(driver, SAVE_SLOTS)
            self._predictors = driver.allocate(2 * BATCH_TILES * packing.PREDICTOR_BYTES.value).view(2, -1)
            self._sizes = driver.pinned(2 * BATCH_TILES * 4).view(np.int32).reshape(2, -1)
            self._copy_pieces = {
                save: driver.kernel(copying.copy_pieces, 32, SAVE=save, WORDS=KERNEL_PIECE // 8)
                for save in (False, True)
            }
        self._measured = cycle([_Measured(self._predictors[n].data_ptr(), self._sizes[n]) for n in range(2)])

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        with self._driver.current():
            for packed in (False, True):
                self._parts_of(group, format, packed)

    def attach(self, arena: Array | None) -> None:
        old, self._arena = self._arena, None
        if old:
            old.close()
        if arena is not None:
            self._arena = PinnedArena(self._driver, arena, self._pin)

    def batch_limit(self, format: ChunkFormat) -> int:
        by_tables = TABLE_BYTES // 4 // _table_bytes(format)
        return max(1, min(BATCH_BYTES // format.kv_bytes, BATCH_TILES // max(format.tiles, 2), by_tables))

    def fence(self) -> Event:
        with self._driver.current():
            return self._driver.callers_stream().record()

    def stage(self, batch: Batch, pack: bool, fence: object) -> "_Staged":
        assert isinstance(fence, Event)
        ring, format = self._saves, batch.format
        with self._enqueuing(ring):
            ring.filler.wait(fence)
            if not (pack and 0 < format.tiles <= BATCH_TILES and self._driver.maps_host_memory):
                return _Staged(self, batch)
            measured = next(self._measured)
            (blocks,) = ring.upload([batch.blocks.astype(np.int32)])
            results = format.tiles, measured.predictors, measured.sizes.ctypes.data
            chunks, pages = batch.blocks.shape
            for part in self._parts_of(batch.group, format, True):
                if part.kernels.measure:
                    count, tiles, columns = part.band(range(len(format.segments)))
                    ring.filler.launch(part.kernels.measure, count, chunks, [tiles, columns, blocks, pages, *results])
            ring.retire(done := ring.filler.record(sleeping=True))
            return _Staged(self, batch, measured, done)

    def load(self, reads: Sequence[Read], layers: range | None) -> _Transfer:
        transfer = _Transfer(driver=self._driver)
        # Almost every load is one wave. A huge one takes several, so that each one's tables fit.
        waves = sum(len(read.places) * _table_bytes(read.batch.format) for read in reads) // (TABLE_BYTES // 2) + 1
        with self._load_lock, self._enqueuing(self._loads):
            self._loads.drainer.wait(self._driver.callers_stream().record())
            for wave in range(waves):
                legs: list[_Leg] = []
                for read in reads:
                    ids, count = read.layer_ids, len(read.places)
                    own = (
                        None if layers is None else range(bisect_left(ids, layers.start), bisect_left(ids, layers.stop))
                    )
                    if own is None or own:
                        chunks = np.arange(count * wave // waves, count * (wave + 1) // waves)
                        legs += self._legs(read.batch, chunks, read.places, read.extents, own, ids).values()
                self._run(self._loads, legs, transfer)
        return transfer

    def write(self, staged: "_Staged", places: Places) -> _Transfer:
        transfer = _Transfer()
        layer_ids = range(len(staged.batch.format.segments))
        extents, chunks = staged.extents(), np.arange(len(places))
        with self._enqueuing(self._saves):
            legs = self._legs(staged.batch, chunks, places, extents, None, layer_ids)
            if staged.measured and (leg := legs.get(True)):
                leg.predictors = staged.measured.predictors
                leg.tables |= {"starts": staged.starts, "measured": np.flatnonzero(extents.packed).astype(np.int32)}
            self._run(self._saves, list(legs.values()), transfer)
        return transfer

    def close(self) -> None:
        with self._driver.current():
            self._loads.close()
            self._saves.close()
            self._driver.unpin(self._sizes.ctypes.data)
        self.attach(None)
        # Their memory goes back to torch now, however long the closed cache is kept.
        del self._loads, self._saves, self._predictors, self._parts

    @contextmanager
    def _enqueuing(self, ring: Ring) -> Iterator[None]:
        with self._driver.current():
            try:
                yield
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

    def _legs(
        self, batch: Batch, chunks: Array, places: Places, extents: Extents, layers: range | None, ids: Sequence[int]
    ) -> dict[bool, _Leg]:
        assert self._arena
        legs = {}
        is_packed = extents.packed[chunks]
        for packed, own in ((True, chunks[is_packed]), (False, chunks[~is_packed])):
            if len(own):
                route = Route(places[own], extents.offsets[own], layers)
                leg = legs[packed] = _Leg(batch, own, self._parts_of(batch.group, batch.format, packed), route, ids)
                leg.pinned = self._arena.ensure(route.pieces[:, 0], route.pieces[:, 2])
                if leg.pinned and self._driver.maps_host_memory and route.is_scattered:
                    route.split_for_kernel()
                    leg.tables["pieces"] = route.pieces
        return legs

    def _run(self, ring: Ring, legs: list[_Leg], transfer: _Transfer) -> None:
        if not legs:
            return
        addresses = iter(ring.upload([table for leg in legs for table in leg.tables.values()]))
        for leg in legs:
            leg.at = {name: next(addresses) for name in leg.tables}
        steps = [(leg, step) for leg in legs for step in leg.route.steps()]
        steps.sort(key=lambda both: both[0].layer_ids[both[1].layers.start])
        for number, (leg, step) in enumerate(steps, 1):
            if ring is self._saves:
                fill, drain = partial(self._gather, leg, step), partial(self._cross, ring.drainer, True, leg, step)
            else:
                fill, drain = (
                    partial(self._cross, ring.filler, False, leg, step),
                    partial(leg.launch, ring.drainer, False, step),
                )
            transfer.end = ring.turn(fill, drain, last=number == len(steps))
            transfer.arrivals.update(dict.fromkeys(leg.layer_ids[step.layers.start : step.layers.stop], transfer.end))
        assert transfer.end
        ring.retire(transfer.end)

    def _gather(self, leg: _Leg, step: Step, slot: int) -> None:
        # Packing ORs its streams together, and padding must not carry an earlier save's KV into the store.
        _, offset, length = leg.route.pieces[step.pieces[-1]].tolist()
        self._saves.filler.zero(slot, offset + length)
        leg.launch(self._saves.filler, True, step, slot)

    def _cross(self, stream: OwnStream, save: bool, leg: _Leg, step: Step, slot: int) -> None:
        """Take one step over the link."""
        assert self._arena
        arena = self._arena.address
        if "pieces" in leg.at:
            pieces = leg.at["pieces"] + 24 * step.pieces.start
            stream.launch(self._copy_pieces[save], COPY_PROGRAMS, 1, [pieces, len(step.pieces), arena, slot])
            return
        for start, offset, length in leg.route.pieces[step.pieces.start : step.pieces.stop].tolist():
            while length:
                size = min(length, PIECE - start % PIECE)
                host, ring = arena + start, slot + offset
                stream.copy(host if save else ring, ring if save else host, size, leg.pinned)
                start, offset, length = start + size, offset + size, length - size


class _Staged:
    def __init__(
        self, mover: CudaMover, batch: Batch, measured: _Measured | None = None, done: Event | None = None
    ) -> None:
        self._mover, self.batch, self.measured, self._done = mover, batch, measured, done
        self._extents: Extents | None = None
        self.starts: Array

    def extents(self) -> Extents:
        if self._extents is None:
            format, count = self.batch.format, len(self.batch.blocks)
            if self.measured and self._done:
                self._done.synchronize()
                self._extents, self.starts = format.arrange(
                    self.measured.sizes[: count * format.tiles].reshape(count, -1)
                )
            else:
                self._extents = format.raw(count)
        return self._extents

    def write(self, places: Places) -> _Transfer:
        return self._mover.write(self, places)


def _table_bytes(format: ChunkFormat) -> int:
    """The most that one chunk adds to a job's tables."""
    layers = len(format.segments)
    pieces = layers + MAX_RUNS + format.raw_size // KERNEL_PIECE
    return 4 * format.pages + 8 * layers + 24 * pieces
