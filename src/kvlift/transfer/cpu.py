"""The mover for KV in host memory, and the reference that the GPU's kernels are held to."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from kvlift.core.places import Place
from kvlift.layout import Group, Layer
from kvlift.transfer.chunk import ChunkFormat, Segment, StoredChunk
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import ChunkBatch, ChunkRead, StagedSave
from kvlift.transfer.outline import Outline
from kvlift.transfer.places import stretches
from kvlift.units import MIB

# Large enough to spread the cost of a numpy call, small enough for one layer of it to stay in the CPU's cache.
BATCH_BYTES = 16 * MIB
IN_PLACE_BYTES = 4 * MIB
"""Raw chunks this large are worth calls of their own, straight between their pages and the arena."""


class CpuMover:
    def __init__(self) -> None:
        self._arena: Array | None = None
        # Kept between loads: faulting in fresh memory would take longer than the copy.
        self._fetched = np.empty(0, np.uint8)
        self._fetching = threading.Lock()

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        """Nothing to compile here."""

    def attach(self, arena: memoryview | None) -> None:
        self._arena = None if arena is None else np.frombuffer(arena, np.uint8)

    def batch_limit(self, batch: ChunkBatch) -> int:
        return max(1, BATCH_BYTES // batch.format.kv_bytes)

    def fence(self) -> None:
        """A thread's work on the CPU is done by the time it calls us."""

    def stage(
        self,
        batch: ChunkBatch,
        keys: Sequence[bytes],
        pack: bool,
        fence: object,
        meanwhile: Callable[[], object] | None = None,
    ) -> StagedSave:
        assert self._arena is not None
        if not pack and batch.format.kv_bytes >= IN_PLACE_BYTES:
            outline = Outline(batch.format, keys)
            return StagedSave(outline, partial(_write_in_place, self._arena, batch, outline))
        outline, stored = _encode(batch, keys, pack)
        return StagedSave(outline, partial(_write, self._arena, outline.sizes, stored))

    def load(self, reads: Sequence[ChunkRead], layers: range | None, fence: object) -> "_Transfer":
        return _Transfer(partial(self._load, reads, layers))

    def close(self) -> None:
        self._arena = None

    def _load(self, reads: Sequence[ChunkRead], layers: range | None) -> None:
        for batch, chunks, layer_ids in reads:
            group, format, blocks = batch
            wanted = [n for n, layer_id in enumerate(layer_ids) if layers is None or layer_id in layers]
            for packed in (False, True):
                step = 1 if not packed and format.kv_bytes >= IN_PLACE_BYTES else self.batch_limit(batch)
                alike = [n for n, chunk in enumerate(chunks) if chunk.packed == packed]
                for some in (alike[at : at + step] for at in range(0, len(alike), step)):
                    with self._fetching:
                        stored = self._fetch([chunks[n] for n in some])
                        offsets = np.array([format.offsets(row[: format.header_bytes].data) for row in stored])
                        for n in wanted:
                            values = _decode(format.segments[n], stored, offsets[:, n], packed)
                            _scatter(group._layers[n], blocks[some], values)

    def _fetch(self, chunks: Sequence[StoredChunk]) -> Array:
        assert self._arena is not None
        size = max(chunk.size for chunk in chunks)
        if len(chunks) == 1 and len(found := stretches(chunks[0].place, 0, size)) == 1:
            return self._arena[None, found[0][0] : found[0][0] + size]
        if len(self._fetched) < len(chunks) * size:
            self._fetched = np.empty(len(chunks) * size, np.uint8)
        stored = self._fetched[: len(chunks) * size].reshape(-1, size)
        for row, (place, size, _) in zip(stored, chunks, strict=True):
            np.concatenate([self._arena[at : at + length] for at, length in stretches(place, 0, size)], out=row[:size])
        return stored


class _Transfer:
    """Copies when it is first waited for, so it needs no thread, and can't go on behind anyone's back."""

    def __init__(self, copy: Callable[[], None] | None = None) -> None:
        self._copy = copy
        self._lock = threading.Lock()

    def wait(self, spin: bool = False) -> None:
        with self._lock:
            if self._copy:
                self._copy()
                self._copy = None

    def wait_layer(self, layer_id: int) -> None:
        self.wait()


def _write(arena: Array, sizes: list[int], stored: Array, places: Sequence[Place]) -> _Transfer:
    for place, size, rest in zip(places, sizes, stored, strict=False):
        for start, length in stretches(place, 0, size):
            arena[start : start + length], rest = rest[:length], rest[length:]
    return _Transfer()


def _write_in_place(arena: Array, batch: ChunkBatch, outline: Outline, places: Sequence[Place]) -> _Transfer:
    size = batch.format.raw_size
    for place, header, blocks in zip(places, outline.details()[0], batch.blocks, strict=False):
        (start, length), *_ = stretches(place, 0, size)
        stored = arena[start : start + size] if length == size else np.empty(size, np.uint8)
        stored[: len(header)] = np.frombuffer(header, np.uint8)
        edges = pairwise([*batch.format.offsets(header), size])
        for layer, segment, (at, end) in zip(batch.group._layers, batch.format.segments, edges, strict=True):
            _gather(layer, blocks[None], stored[at : at + segment.raw_bytes])
            stored[at + segment.raw_bytes : end] = 0
        if length < size:
            _write(arena, [size], stored[None], [place])
    return _Transfer()


def _encode(batch: ChunkBatch, keys: Sequence[bytes], pack: bool) -> tuple[Outline, Array]:
    """A batch's outline, and its `stored[chunk, byte]`."""
    format, count = batch.format, len(keys)
    values = [_gather(layer, batch.blocks) for layer in batch.group._layers]
    coded = {
        n: segment.code.encode(values[n].swapaxes(1, 2).reshape(count, segment.rows, segment.channels))
        for n, segment in enumerate(format.segments)
        if pack and segment.code
    }
    outline = Outline(format, keys, np.hstack([sizes for _, sizes in coded.values()]) if coded else None)
    headers, starts = outline.details()
    stored = np.zeros((count, max(outline.sizes)), np.uint8)
    stored[:, : format.header_bytes] = np.frombuffer(b"".join(headers), np.uint8).reshape(count, -1)
    offsets = [*map(format.offsets, headers)]
    for n, segment in enumerate(format.segments):
        parts = list(values[n].reshape(count, -1).view(np.uint8))
        if n in coded:
            tiles, sizes = coded[n]
            directories = np.zeros((count, segment.directory_bytes // 4), "<u4")
            directories[:, : segment.tiles] = starts[:, format.first_tile[n] : format.first_tile[n + 1]]
            for chunk, own in enumerate(np.split(tiles, sizes.sum(1).cumsum()[:-1])):
                if outline.packed[chunk]:
                    parts[chunk] = np.concatenate([directories[chunk].view(np.uint8), own])
        for row, at, part in zip(stored, offsets, parts, strict=True):
            row[at[n] : at[n] + len(part)] = part
    return outline, stored


def _decode(segment: Segment, stored: Array, offsets: Array, packed: bool) -> Array:
    """One layer's `values[chunk, head, row, column]`."""
    count, size = stored.shape
    code = segment.code if packed else None
    length = 4 * segment.tiles if code else segment.raw_bytes
    offsets = np.minimum(offsets, size - length)
    if (offsets == offsets[0]).all():
        fronts = stored[:, offsets[0] : offsets[0] + length]
    else:
        fronts = np.stack([row[at : at + length] for row, at in zip(stored, offsets.tolist(), strict=True)])
    if not code:
        return fronts.view(f"u{segment.itemsize}").reshape(count, segment.heads, segment.rows, segment.width)
    starts = (
        np.minimum(fronts.view("<u4") + offsets[:, None], size - code.fixed_bytes) + size * np.arange(count)[:, None]
    )
    values = code.decode(stored.reshape(-1), starts, segment.rows, segment.channels)
    return values.reshape(count, segment.rows, segment.heads, segment.width).swapaxes(1, 2)


def _gather(layer: Layer, blocks: Array, into: Array | None = None) -> Array:
    chunks, pages = blocks.shape
    shape, kind = (chunks, layer.heads, pages, layer.rows, layer.width), f"u{layer.itemsize}"
    values = np.empty(shape, kind) if into is None else into.view(kind).reshape(shape)
    for columns, plane in _planes(layer):
        values[..., columns].view(plane.dtype)[...] = plane[blocks].swapaxes(1, 2)
    return values.reshape(chunks, layer.heads, pages * layer.rows, layer.width)


def _scatter(layer: Layer, blocks: Array, values: Array) -> None:
    chunks, pages = blocks.shape
    paged = values.reshape(chunks, layer.heads, pages, layer.rows, layer.width).swapaxes(1, 2)
    if blocks.min() < 0:
        paged, blocks = paged[blocks >= 0], blocks[blocks >= 0]
    if paged.strides[-1] != layer.itemsize:
        paged = np.ascontiguousarray(paged)
    for columns, plane in _planes(layer):
        plane[blocks] = paged[..., columns].view(plane.dtype)


@lru_cache(maxsize=4096)
def _planes(layer: Layer) -> list[tuple[slice, Array]]:
    """Each plane's columns of a row, and its memory as `[block, head, row, column]`.

    Where a row has no gaps it is one column, since numpy copies a wide item faster than many narrow ones.
    """
    planes, first = [], 0
    for address, width, *strides in layer.planes:
        joined = strides[-1] == layer.itemsize
        interface = {
            "version": 3,
            "data": (address, False),
            "shape": (layer.blocks, layer.heads, layer.rows, 1 if joined else width),
            "strides": tuple(strides),
            "typestr": f"|V{width * layer.itemsize}" if joined else f"<u{layer.itemsize}",
        }
        planes.append((slice(first, first + width), np.asarray(SimpleNamespace(__array_interface__=interface))))
        first += width
    return planes
