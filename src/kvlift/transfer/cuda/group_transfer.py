"""One group's part of a transfer: cut into steps that each fill a slot of the ring, and enqueued step by step.

A step holds one *band* of layers from some consecutive chunks. Normally the band is the whole chunk.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from kvlift.core.places import PAGE, PLACE
from kvlift.transfer import places
from kvlift.transfer.chunk import ALIGN, ChunkFormat, StoredChunk, round_up
from kvlift.transfer.cuda.copying import RECORD_FIELDS
from kvlift.transfer.cuda.driver import Kernel, OwnStream
from kvlift.transfer.cuda.packing import PREDICTOR_BYTES
from kvlift.transfer.cuda.pinning import PIECE, PinnedArena
from kvlift.transfer.cuda.tables import Part
from kvlift.transfer.mover import ChunkBatch
from kvlift.units import MIB

LEAST_BAND = 16 * MIB
"""Going layer by layer, layers are joined until a step is worth its launches."""
CROSSING_PROGRAMS = 8
RECORD_BYTES: int = 4 * RECORD_FIELDS.value


class Step(NamedTuple):
    layers: range
    chunks: range


class Way(NamedTuple):
    """What all legs in one direction share."""

    save: bool
    slot_bytes: int
    least_dma: int
    """Pieces smaller than this cross the link by kernel, since the gaps between DMAs would cost more."""
    cross_link: Kernel
    place_headers: Kernel


class GroupTransfer:
    def __init__(
        self,
        way: Way,
        arena: PinnedArena,
        batch: ChunkBatch,
        chunks: Sequence[StoredChunk],
        parts: Mapping[bool, list[Part]],
        layers: range | None = None,
        headers: Sequence[bytes | memoryview] = (),
    ) -> None:
        """`parts` serve the raw chunks and the packed ones. A save brings `headers`; a load may name `layers`."""
        self._way, self._arena, self._chunks, self._parts = way, arena, chunks, parts
        self._format = format = batch.format
        self._pages: int = batch.blocks.shape[1]
        spans = [round_up(chunk.size, PAGE) for chunk in chunks]
        self._whole = layers is None and max(spans) <= way.slot_bytes
        if self._whole:
            bands = [range(len(format.segments))]
        else:
            bands = _bands(format, len(chunks), layers, way.slot_bytes)
            spans = [max(_most(format, band) for band in bands)] * len(chunks)
            headers = headers or [places.read(arena.memory, chunk.place, format.header_bytes) for chunk in chunks]
        self._headers, self._spans = headers, spans

        self._positions: list[int] = []
        firsts, filled = [0], 0
        for number, span in enumerate(spans):
            if filled + span > way.slot_bytes:
                firsts.append(number)
                filled = 0
            self._positions.append(filled)
            filled += span
        self.steps = [Step(band, range(*ends)) for band in bands for ends in pairwise([*firsts, len(chunks)])]

        runs, sizes, packed = zip(*chunks, strict=True)
        self._pinned = arena.ensure(chunks)
        piece = sum(sizes) / len(chunks) * len(bands[0]) / len(format.segments)
        self._by_kernel = self._pinned and piece < way.least_dma
        records = array("i", chain.from_iterable(zip(self._positions, spans, sizes, packed, strict=True)))
        self.tables = {"blocks": batch.blocks.tobytes(), "records": records.tobytes()}
        if headers:
            self.tables["headers"] = b"".join(headers)
        if self._by_kernel:
            self.tables["places"] = array("I", chain.from_iterable(runs)).tobytes()
        self.addresses: dict[str, int] = {}
        """Of the tables, once the ring has uploaded them. A packing save adds its "predictors"."""

    def gather(self, stream: OwnStream, step: Step, slot: int) -> None:
        # Packing ORs its streams together, and padding must not carry an earlier save's KV into the store.
        stream.zero(slot, self._positions[step.chunks[-1]] + self._spans[step.chunks[-1]])
        if step.layers.start == 0:
            programs = self._format.header_bytes // ALIGN, len(step.chunks)
            stream.launch(self._way.place_headers, *programs, [slot, *self._chunk_tables(step)])
        self._launch_tiles(stream, step, slot)

    def scatter(self, stream: OwnStream, step: Step, slot: int) -> None:
        self._launch_tiles(stream, step, slot)

    def cross(self, stream: OwnStream, step: Step, slot: int) -> None:
        """Take a step over the link."""
        if self._by_kernel:
            count = len(step.chunks)
            band = step.layers.start, step.layers.stop % len(self._format.segments)
            arguments = [self._arena.address, self.addresses["places"] + PLACE.size * step.chunks.start, count, slot]
            down = min(count, CROSSING_PROGRAMS)
            programs = CROSSING_PROGRAMS // down, down
            stream.launch(self._way.cross_link, *programs, [*arguments, *self._chunk_tables(step), *band])
        else:
            for host, ring, size in self._copies(step, slot):
                stream.copy(*((host, ring) if self._way.save else (ring, host)), size, self._pinned)

    def _chunk_tables(self, step: Step) -> tuple[int, int, int]:
        first, size = step.chunks.start, self._format.header_bytes
        headers = self.addresses["headers"] + size * first if self._headers else 0
        return self.addresses["records"] + RECORD_BYTES * first, headers, size

    def _launch_tiles(self, stream: OwnStream, step: Step, slot: int) -> None:
        format, first = self._format, step.chunks.start
        blocks = self.addresses["blocks"] + 4 * self._pages * first
        records, *headers = self._chunk_tables(step)
        for packed, parts in self._parts.items():
            for part in parts:
                count, tiles, columns = part.band(step.layers)
                arguments = [tiles, columns, blocks, self._pages, slot, records, packed, *headers, step.layers.start]
                if self._way.save and part.kernels.measure:
                    predictors = self.addresses["predictors"] + PREDICTOR_BYTES.value * format.tiles * first
                    arguments += [format.tiles, predictors, self.addresses["starts"] + 4 * format.tiles * first]
                if count:
                    kernel = part.kernels.save if self._way.save else part.kernels.load
                    stream.launch(kernel, count, len(step.chunks), arguments)

    def _copies(self, step: Step, slot: int) -> Iterator[tuple[int, int, int]]:
        """(host address, ring address, size). Neighbours are joined, and cut where pinned pieces meet."""
        host = ring = size = 0
        for number in step.chunks:
            at = slot + self._positions[number]
            extent = (0, self._spans[number]) if self._whole else self._extent(number, step.layers)
            for start, length in places.stretches(self._chunks[number].place, *extent):
                while length:
                    if (start, at) != (host + size, ring + size) or start % PIECE == 0:
                        if size:
                            yield self._arena.address + host, ring, size
                        host, ring, size = start, at, 0
                    taken = min(length, PIECE - start % PIECE)
                    start, at, length, size = start + taken, at + taken, length - taken, size + taken
        if size:
            yield self._arena.address + host, ring, size

    def _extent(self, number: int, layers: range) -> tuple[int, int]:
        """The bytes of a chunk that a band takes, kept within the chunk and its part of the slot."""
        size = self._chunks[number].size
        edges = 0, *self._format.offsets(self._headers[number])[1:], size
        begin = min(edges[layers.start], size)
        return begin, min(edges[layers.stop], size, begin + self._spans[number])


def _bands(format: ChunkFormat, chunks: int, layers: range | None, slot_bytes: int) -> list[range]:
    wanted = layers or range(len(format.segments))
    bands, start, most, raw = [], wanted.start, format.header_bytes, 0
    for layer in wanted:
        if most + format.longest[layer] > slot_bytes or (layers and chunks * raw >= LEAST_BAND):
            bands.append(range(start, layer))
            start, most, raw = layer, format.header_bytes, 0
        most += format.longest[layer]
        raw += format.segments[layer].raw_bytes
    return [*bands, range(start, wanted.stop)]


def _most(format: ChunkFormat, band: range) -> int:
    return format.header_bytes + sum(format.longest[band.start : band.stop])
