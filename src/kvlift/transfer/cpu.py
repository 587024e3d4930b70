"""The mover for KV in host memory, and the reference that the GPU's kernels are held to."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from kvlift.layout import Group, Layer
from kvlift.transfer.chunk import ChunkFormat, Extents, Segment
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import Batch, Read
from kvlift.transfer.places import Places
from kvlift.units import MIB

# Large enough to spread the cost of a numpy call, small enough for one layer of it to stay in the CPU's cache.
BATCH_BYTES = 16 * MIB


class CpuMover:
    def __init__(self) -> None:
        self._arena: Array | None = None
        self._loader = ThreadPoolExecutor(1, "kvlift-cpu")

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        """Nothing to compile here."""

    def attach(self, arena: Array | None) -> None:
        self._arena = arena

    def batch_limit(self, format: ChunkFormat) -> int:
        return max(1, BATCH_BYTES // format.kv_bytes)

    def fence(self) -> None:
        """A thread's work on the CPU is done by the time it calls us."""

    def stage(self, batch: Batch, pack: bool, fence: object) -> "_Staged":
        assert self._arena is not None
        return _Staged(self._arena, *_encode(batch, pack))

    def load(self, reads: Sequence[Read], layers: range | None) -> "_Transfer":
        return _Transfer(self._loader.submit(self._load, reads, layers))

    def close(self) -> None:
        self._loader.shutdown()
        self._arena = None

    def _load(self, reads: Sequence[Read], layers: range | None) -> None:
        assert self._arena is not None
        for read in reads:
            wanted = [n for n, layer_id in enumerate(read.layer_ids) if layers is None or layer_id in layers]
            step = self.batch_limit(read.batch.format)
            for packed in (False, True):
                chunks = np.flatnonzero(read.extents.packed == packed)
                for some in (chunks[at : at + step] for at in range(0, len(chunks), step)):
                    extents = read.extents[some]
                    stored = np.empty((len(some), extents.sizes.max()), np.uint8)
                    for mine, theirs in _stretches(self._arena, read.places[some], stored, extents.sizes):
                        mine[:] = theirs
                    for n in wanted:
                        values = _decode(read.batch.format.segments[n], stored, extents.offsets[:, n], packed)
                        _scatter(read.batch.group._layers[n], read.batch.blocks[some], values)


@dataclass(frozen=True)
class _Transfer:
    running: Future[None] | None = None

    def wait(self) -> None:
        if self.running:
            self.running.result()

    def wait_layer(self, layer_id: int) -> None:
        self.wait()


@dataclass(frozen=True)
class _Staged:
    arena: Array
    laid_out: Extents
    stored: Array

    def extents(self) -> Extents:
        return self.laid_out

    def write(self, places: Places) -> _Transfer:
        for mine, theirs in _stretches(self.arena, places, self.stored, self.laid_out.sizes[: len(places)]):
            theirs[:] = mine
        return _Transfer()


def _encode(batch: Batch, pack: bool) -> tuple[Extents, Array]:
    """The extents and `stored[chunk, byte]` of a batch, headers left blank."""
    format, count = batch.format, len(batch.blocks)
    values = [_gather(layer, batch.blocks) for layer in batch.group._layers]
    coded = {
        n: segment.code.encode(values[n].swapaxes(1, 2).reshape(count, segment.rows, segment.channels))
        for n, segment in enumerate(format.segments)
        if pack and segment.code
    }
    if coded:
        extents, starts = format.arrange(np.hstack([sizes for _, sizes in coded.values()]))
    else:
        extents = format.raw(count)
    stored = np.zeros((count, extents.sizes.max()), np.uint8)
    for n, segment in enumerate(format.segments):
        parts = list(values[n].reshape(count, -1).view(np.uint8))
        if n in coded:
            tiles, sizes = coded[n]
            directories = np.zeros((count, segment.directory_bytes // 4), "<u4")
            directories[:, : segment.tiles] = starts[:, format.first_tile[n] : format.first_tile[n + 1]]
            for chunk, own in enumerate(np.split(tiles, sizes.sum(1).cumsum()[:-1])):
                if extents.packed[chunk]:
                    parts[chunk] = np.concatenate([directories[chunk].view(np.uint8), own])
        for row, offset, part in zip(stored, extents.offsets[:, n].tolist(), parts, strict=True):
            row[offset : offset + len(part)] = part
    return extents, stored


def _decode(segment: Segment, stored: Array, offsets: Array, packed: bool) -> Array:
    """One layer's `values[chunk, head, row, column]`."""
    count = len(stored)
    code = segment.code if packed else None
    length = 4 * segment.tiles if code else segment.raw_bytes
    fronts = np.stack([row[offset : offset + length] for row, offset in zip(stored, offsets.tolist(), strict=True)])
    if not code:
        return fronts.view(f"u{segment.itemsize}").reshape(count, segment.heads, segment.rows, segment.width)
    starts = fronts.view("<u4") + (offsets + np.arange(count) * stored.shape[1])[:, None]
    values = code.decode(stored.reshape(-1), starts, segment.rows, segment.channels)
    return values.reshape(count, segment.rows, segment.heads, segment.width).swapaxes(1, 2)


def _gather(layer: Layer, blocks: Array) -> Array:
    chunks, pages = blocks.shape
    values = np.empty((chunks, layer.heads, pages, layer.rows, layer.width), f"u{layer.itemsize}")
    for columns, plane in _planes(layer):
        values[..., columns] = plane[blocks].swapaxes(1, 2)
    return values.reshape(chunks, layer.heads, pages * layer.rows, layer.width)


def _scatter(layer: Layer, blocks: Array, values: Array) -> None:
    chunks, pages = blocks.shape
    paged = values.reshape(chunks, layer.heads, pages, layer.rows, layer.width).swapaxes(1, 2)
    if blocks.min() < 0:
        paged, blocks = paged[blocks >= 0], blocks[blocks >= 0]
    for columns, plane in _planes(layer):
        plane[blocks] = paged[..., columns]


def _planes(layer: Layer) -> Iterator[tuple[slice, Array]]:
    """Each plane's columns of a row, and its memory as `[block, head, row, column]`."""
    first = 0
    for address, width, *strides in layer.planes:
        interface = {
            "version": 3,
            "data": (address, False),
            "shape": (layer.blocks, layer.heads, layer.rows, width),
            "strides": tuple(strides),
            "typestr": f"<u{layer.itemsize}",
        }
        yield slice(first, first + width), np.asarray(SimpleNamespace(__array_interface__=interface))
        first += width


def _stretches(arena: Array, places: Places, stored: Array, sizes: Array) -> Iterator[tuple[Array, Array]]:
    """Matching slices of `stored[chunk]` and the arena, for the first `sizes[chunk]` bytes of each chunk."""
    done = [0] * len(places)
    pieces = places.pieces(np.zeros_like(sizes)[None], sizes[None])
    for chunk, start, length in zip(*(column.tolist() for column in pieces), strict=True):
        yield stored[chunk, done[chunk] : done[chunk] + length], arena[start : start + length]
        done[chunk] += length
