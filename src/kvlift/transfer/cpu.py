"""The mover for KV in host memory, and the reference that the GPU's kernels are held to."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from kvlift.core.places import Place
from kvlift.layout import Group, LayerLayout
from kvlift.transfer.chunk import ChunkFormat, Packing, Segment, StoredChunk
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import ChunkBatch, ChunkRead, StagedSave
from kvlift.transfer.places import byte_ranges
from kvlift.transfer.save_layout import SaveLayout
from kvlift.units import MIB

BATCH_BYTES = 16 * MIB
"""Large enough to spread the cost of a numpy call, small enough for one layer of it to stay in the CPU's cache."""
IN_PLACE_BYTES = 4 * MIB
"""Raw chunks this large are worth calls of their own, straight between their pages and the arena."""


class CpuTransfer:
    """Copies when it is first waited for, so it needs no thread, and can't go on behind anyone's back."""

    def __init__(self, copy: Callable[[], None] | None = None) -> None:
        """Without `copy`, the transfer has already ended."""
        self._copy = copy
        self._lock = threading.Lock()

    def wait(self, spin: bool = False) -> None:
        with self._lock:
            if self._copy:
                self._copy()
                self._copy = None

    def wait_layer(self, layer_id: int) -> None:
        self.wait()

    def fraction_done(self) -> float:
        return float(self._copy is None)


class CpuMover:
    """A `Mover` that copies with numpy, on the thread that writes a save or waits for a load."""

    loads_beside_model = False
    enqueues_layers_in_background = False

    def __init__(self) -> None:
        self._arena: Array | None = None
        # This is kept between loads: faulting in fresh memory would take longer than the copy.
        self._read_buffer = np.empty(0, np.uint8)
        self._read_buffer_lock = threading.Lock()

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        """There is nothing to compile for the CPU."""

    def attach(self, arena: memoryview | None) -> None:
        self._arena = None if arena is None else np.frombuffer(arena, np.uint8)

    def batch_limit(self, batch: ChunkBatch) -> int:
        return max(1, BATCH_BYTES // batch.format.kv_bytes)

    def fence(self) -> None:
        """A thread's work on the CPU is done by the time it calls this."""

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
            layout = SaveLayout(batch.format, keys)
            return StagedSave(layout, partial(_write_in_place, self._arena, batch, layout))
        layout, stored = _encode(batch, keys, pack)
        return StagedSave(layout, partial(_write, self._arena, layout.sizes, stored))

    def load(self, reads: Sequence[ChunkRead], layers: range | None, fence: object) -> CpuTransfer:
        return CpuTransfer(partial(self._load, reads, layers))

    def close(self) -> None:
        self._arena = None

    def _load(self, reads: Sequence[ChunkRead], layers: range | None) -> None:
        for read in reads:
            layer_indices = [
                index for index, layer_id in enumerate(read.layer_ids) if layers is None or layer_id in layers
            ]
            for packing in read.batch.format.packings:
                chunk_indices = [index for index, chunk in enumerate(read.chunks) if chunk.packing == packing]
                batch_size = self.batch_limit(read.batch)
                if packing == Packing.RAW and read.batch.format.kv_bytes >= IN_PLACE_BYTES:
                    batch_size = 1
                for start in range(0, len(chunk_indices), batch_size):
                    self._load_chunks(read, chunk_indices[start : start + batch_size], layer_indices, packing)

    def _load_chunks(self, read: ChunkRead, chunk_indices: list[int], layer_indices: list[int], packing: int) -> None:
        """Load some of a read's chunks, which all have this `Packing`."""
        group, format, blocks = read.batch
        with self._read_buffer_lock:
            stored = self._read_chunks([read.chunks[index] for index in chunk_indices])
            offsets = np.array([format.offsets(chunk[: format.header_bytes].data) for chunk in stored])
            for layer in layer_indices:
                values = _decode(format.segments[layer], stored, offsets[:, layer], packing)
                _scatter(group._layers[layer], blocks[chunk_indices], values)

    def _read_chunks(self, chunks: Sequence[StoredChunk]) -> Array:
        """Return `stored[chunk, byte]`: a view of the arena if it can be one, and else of the read buffer."""
        assert self._arena is not None
        max_size = max(chunk.size for chunk in chunks)
        if len(chunks) == 1:
            start, length = byte_ranges(chunks[0].place, 0, max_size)[0]
            if length == max_size:
                return self._arena[None, start : start + length]
        num_bytes = len(chunks) * max_size
        if len(self._read_buffer) < num_bytes:
            self._read_buffer = np.empty(num_bytes, np.uint8)
        stored = self._read_buffer[:num_bytes].reshape(-1, max_size)
        for row, chunk in zip(stored, chunks, strict=True):
            runs = [self._arena[start : start + length] for start, length in byte_ranges(chunk.place, 0, chunk.size)]
            np.concatenate(runs, out=row[: chunk.size])
        return stored


def _write(arena: Array, sizes: list[int], stored: Array, places: Sequence[Place]) -> CpuTransfer:
    """Copy `stored[chunk, byte]` to the arena, for as many chunks as there are places."""
    for place, size, unwritten in zip(places, sizes, stored, strict=False):
        for start, length in byte_ranges(place, 0, size):
            arena[start : start + length] = unwritten[:length]
            unwritten = unwritten[length:]
    return CpuTransfer()


def _write_in_place(arena: Array, batch: ChunkBatch, layout: SaveLayout, places: Sequence[Place]) -> CpuTransfer:
    """Gather raw chunks straight into the arena. Only one whose place is several runs goes through a buffer."""
    format = batch.format
    size = format.raw_size
    headers, _ = layout.headers_and_offsets()
    for place, header, blocks in zip(places, headers, batch.blocks, strict=False):
        start, length = byte_ranges(place, 0, size)[0]
        is_one_run = length == size
        stored = arena[start : start + size] if is_one_run else np.empty(size, np.uint8)
        stored[: len(header)] = np.frombuffer(header, np.uint8)
        bounds = pairwise([*format.offsets(header), size])
        for layer, segment, (begin, end) in zip(batch.group._layers, format.segments, bounds, strict=True):
            padding_begin = begin + segment.raw_bytes
            _gather(layer, blocks[None], into=stored[begin:padding_begin])
            stored[padding_begin:end] = 0
        if not is_one_run:
            _write(arena, [size], stored[None], [place])
    return CpuTransfer()


def _encode(batch: ChunkBatch, keys: Sequence[bytes], pack: bool) -> tuple[SaveLayout, Array]:
    """Return a batch's layout, and its bytes as `stored[chunk, byte]`."""
    format = batch.format
    num_chunks = len(keys)
    values = [_gather(layer, batch.blocks) for layer in batch.group._layers]
    tiles: dict[int, Array] = {}
    tile_sizes: dict[int, Array] = {}
    for layer, segment in enumerate(format.segments):
        if pack and segment.codec:
            matrices = values[layer].swapaxes(1, 2).reshape(num_chunks, segment.rows, segment.channels)
            tiles[layer], tile_sizes[layer] = segment.codec.encode(matrices)
    all_tile_sizes = np.hstack([*tile_sizes.values()]) if tile_sizes else None
    layout = SaveLayout(format, keys, all_tile_sizes)

    headers, tile_offsets = layout.headers_and_offsets()
    stored = np.zeros((num_chunks, max(layout.sizes)), np.uint8)
    stored[:, : format.header_bytes] = np.frombuffer(b"".join(headers), np.uint8).reshape(num_chunks, -1)
    segment_offsets = [*map(format.offsets, headers)]
    for layer, segment in enumerate(format.segments):
        # Each chunk's segment is raw, unless the chunk turns out to be packed.
        contents = list(values[layer].reshape(num_chunks, -1).view(np.uint8))
        if layer in tiles:
            layer_tiles = slice(format.first_tile[layer], format.first_tile[layer + 1])
            directories = np.zeros((num_chunks, segment.directory_bytes // 4), "<u4")
            directories[:, : segment.num_tiles] = tile_offsets[:, layer_tiles]
            chunk_ends = tile_sizes[layer].sum(1).cumsum()
            for chunk, chunk_tiles in enumerate(np.split(tiles[layer], chunk_ends[:-1])):
                if layout.packed[chunk]:
                    contents[chunk] = np.concatenate([directories[chunk].view(np.uint8), chunk_tiles])
        for row, offsets, content in zip(stored, segment_offsets, contents, strict=True):
            row[offsets[layer] : offsets[layer] + len(content)] = content
    return layout, stored


def _decode(segment: Segment, stored: Array, offsets: Array, packing: int) -> Array:
    """Return one layer's `values[chunk, head, row, column]`. No offset in a damaged chunk leads outside `stored`."""
    num_chunks, max_size = stored.shape
    codec = segment.codec_in(packing)
    if codec is None:
        offsets = np.minimum(offsets, max_size - segment.raw_bytes)
        values = _slice_rows(stored, offsets, segment.raw_bytes).view(f"u{segment.itemsize}")
        return values.reshape(num_chunks, segment.heads, segment.rows, segment.width)
    directory_bytes = 4 * codec.count_tiles(segment.rows, segment.channels)
    offsets = np.minimum(offsets, max_size - directory_bytes)
    directories = _slice_rows(stored, offsets, directory_bytes).view("<u4")
    starts_in_chunk = np.minimum(directories + offsets[:, None], max_size - codec.min_tile_bytes)
    tile_starts = starts_in_chunk + max_size * np.arange(num_chunks)[:, None]
    values = codec.decode(stored.reshape(-1), tile_starts, segment.rows, segment.channels)
    return values.reshape(num_chunks, segment.rows, segment.heads, segment.width).swapaxes(1, 2)


def _slice_rows(stored: Array, offsets: Array, length: int) -> Array:
    """Return `length` bytes of each row, from that row's offset. Where the offsets agree, nothing is copied."""
    if (offsets == offsets[0]).all():
        return stored[:, offsets[0] : offsets[0] + length]
    return np.stack([row[offset : offset + length] for row, offset in zip(stored, offsets.tolist(), strict=True)])


def _gather(layer: LayerLayout, blocks: Array, into: Array | None = None) -> Array:
    """Copy the pages `blocks[chunk, page]` out of the engine's memory, as `values[chunk, head, row, column]`."""
    num_chunks, num_pages = blocks.shape
    shape = (num_chunks, layer.num_heads, num_pages, layer.page_rows, layer.width)
    dtype = f"u{layer.itemsize}"
    values = np.empty(shape, dtype) if into is None else into.view(dtype).reshape(shape)
    for columns, plane in _plane_views(layer):
        values[..., columns].view(plane.dtype)[...] = plane[blocks].swapaxes(1, 2)
    return values.reshape(num_chunks, layer.num_heads, num_pages * layer.page_rows, layer.width)


def _scatter(layer: LayerLayout, blocks: Array, values: Array) -> None:
    """The inverse of `_gather`. It skips the pages whose block id is negative."""
    num_chunks, num_pages = blocks.shape
    pages = values.reshape(num_chunks, layer.num_heads, num_pages, layer.page_rows, layer.width).swapaxes(1, 2)
    pages = pages[:, :, layer.held_heads.start : layer.held_heads.stop]
    if blocks.min() < 0:
        is_held = blocks >= 0
        pages = pages[is_held]
        blocks = blocks[is_held]
    if pages.strides[-1] != layer.itemsize:
        pages = np.ascontiguousarray(pages)
    for columns, plane in _plane_views(layer):
        plane[blocks] = pages[..., columns].view(plane.dtype)


@lru_cache(maxsize=4096)
def _plane_views(layer: LayerLayout) -> list[tuple[slice, Array]]:
    """For each plane, return its columns of a row, and the engine's memory as `[block, head, row, column]`."""
    views = []
    first_column = 0
    for plane in layer.planes:
        if plane.column_stride == layer.itemsize:
            # A row without gaps becomes one item, since numpy copies a wide item faster than many narrow ones.
            num_items = 1
            item_type = f"|V{plane.width * layer.itemsize}"
        else:
            num_items = plane.width
            item_type = f"<u{layer.itemsize}"
        interface = {
            "version": 3,
            "data": (plane.address, False),
            "shape": (layer.num_blocks, len(layer.held_heads), layer.page_rows, num_items),
            "strides": (plane.block_stride, plane.head_stride, plane.row_stride, plane.column_stride),
            "typestr": item_type,
        }
        memory = np.asarray(SimpleNamespace(__array_interface__=interface))
        views.append((slice(first_column, first_column + plane.width), memory))
        first_column += plane.width
    return views
