"""The DMAs of a load by layer: one for each chunk's part of a layer, and so thousands. numpy works them out.

It does so for all layers at once. Most of its calls let go of the GIL, and each handover costs the engine's thread.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from kvlift.core.places import MAX_RUNS, PAGE, Place
from kvlift.transfer.chunk import ALIGN, ENTRY, FRONT, ChunkFormat, StoredChunk
from kvlift.transfer.codec import Array
from kvlift.transfer.cuda.pinning import PIECE_BYTES


class DmaBatch(NamedTuple):
    """Each field is an int64 array, with an entry for each DMA."""

    arena_offsets: Array
    slot_offsets: Array
    sizes: Array


class _Extents(NamedTuple):
    """The stretches of some chunks that one DMA can cover, in the chunks' order. Each field is an array."""

    chunk: Array
    begin: Array
    end: Array
    """Like `begin`, this counts from the start of the chunk."""
    chunk_arena_offset: Array
    """Where the chunk would start in the arena, if it were all in line with this stretch."""


class LayerDmas:
    """Where each range of layers is in each chunk. Whatever a header says, no DMA leaves its chunk or its slot."""

    def __init__(
        self, format: ChunkFormat, chunks: Sequence[StoredChunk], headers: bytes, layer_ranges: Sequence[range]
    ) -> None:
        """`headers` are the chunks', end to end. `layer_ranges` follow one another."""
        places, sizes, packings = zip(*chunks, strict=True)
        self._extents = _find_extents(places)
        self._layer_ranges = layer_ranges
        edges = [layer_ranges[0].start, *(layers.stop for layers in layer_ranges)]
        self._bounds = _find_layer_bounds(format, np.array(sizes), headers)[edges]
        """As `[range, chunk]`: where each range of layers begins in each chunk, and then where the last one ends."""

        longest_ranges = np.diff(self._bounds, axis=0).max(axis=0)
        least = np.take(format.min_room_by_packing, packings)
        most = max(max_range_bytes(format, layers) for layers in layer_ranges)
        self.slot_lengths: Array = (np.clip(longest_ranges, least, most) + ALIGN - 1) & -ALIGN
        """For each chunk, the length of its part of a slot."""
        self._batches: dict[range, dict[range, DmaBatch]] = {}
        """By chunks, and then by layers."""

    def batch(self, chunks: range, layers: range) -> DmaBatch:
        """Return the DMAs that put these layers of these chunks into a slot, where their parts lie end to end."""
        if chunks not in self._batches:
            self._batches[chunks] = self._plan_batches(chunks)
        return self._batches[chunks][layers]

    def _plan_batches(self, chunks: range) -> dict[range, DmaBatch]:
        """Return these chunks' batch for each range of layers."""
        first, stop = self._extents.chunk.searchsorted([chunks.start, chunks.stop])
        extents = _Extents(*(field[first:stop] for field in self._extents))
        slot_lengths = self.slot_lengths[chunks.start : chunks.stop]
        part_offsets = (slot_lengths.cumsum() - slot_lengths)[extents.chunk - chunks.start]
        part_lengths = self.slot_lengths[extents.chunk]

        # These arrays are indexed by range of layers and by extent.
        bounds = self._bounds.take(extents.chunk, axis=1)
        layers_begin = bounds[:-1]
        layers_end = np.minimum(bounds[1:], layers_begin + part_lengths)
        begin = np.maximum(extents.begin, layers_begin)
        sizes = np.minimum(extents.end, layers_end) - begin
        arena_offsets = extents.chunk_arena_offset + begin
        slot_offsets = part_offsets + (begin - layers_begin)
        has_bytes = sizes > 0

        all_dmas = DmaBatch(arena_offsets[has_bytes], slot_offsets[has_bytes], sizes[has_bytes])
        batch_bounds = pairwise([0, *has_bytes.sum(axis=1).cumsum().tolist()])
        return {
            layers: DmaBatch(*(field[start:end] for field in all_dmas))
            for layers, (start, end) in zip(self._layer_ranges, batch_bounds, strict=True)
        }


def max_range_bytes(format: ChunkFormat, layers: range) -> int:
    """Return the most that these layers of one chunk can take, with the header."""
    return format.header_bytes + sum(format.max_segment_bytes[layers.start : layers.stop])


def _find_layer_bounds(format: ChunkFormat, sizes: Array, headers: bytes) -> Array:
    """Return `bounds[layer, chunk]`: where each layer begins, and then the chunk's end. Layer 0 has the header too."""
    num_layers = len(format.segments)
    strides = (ENTRY.size, format.header_bytes)
    offsets: Array = np.ndarray((num_layers, len(sizes)), "<u4", headers, FRONT.size, strides)
    bounds = np.empty((num_layers + 1, len(sizes)), np.int64)
    bounds[:-1] = np.minimum(offsets, sizes)
    bounds[0] = 0
    bounds[-1] = sizes
    return bounds


def _find_extents(places: Sequence[Place]) -> _Extents:
    """Cut the chunks wherever a run of pages ends, and wherever one of the arena's pinned pieces does."""
    runs = PAGE * np.fromiter(chain.from_iterable(places), np.int64).reshape(len(places), MAX_RUNS, 2)
    offsets_in_chunk = runs[..., 1].cumsum(axis=1) - runs[..., 1]
    is_used = runs[..., 1] > 0
    run_chunk, _ = is_used.nonzero()
    run_start, run_bytes = runs[is_used].T
    run_end = run_start + run_bytes

    first_piece = run_start // PIECE_BYTES
    num_pieces = (run_end - 1) // PIECE_BYTES - first_piece + 1
    first_extent = num_pieces.cumsum() - num_pieces
    # From here on there is an entry for each extent.
    run = np.repeat(np.arange(len(run_start)), num_pieces)
    piece = first_piece[run] + np.arange(len(run)) - first_extent[run]
    arena_start = np.maximum(run_start[run], piece * PIECE_BYTES)
    arena_end = np.minimum(run_end[run], (piece + 1) * PIECE_BYTES)
    begin = offsets_in_chunk[is_used][run] + (arena_start - run_start[run])
    return _Extents(run_chunk[run], begin, begin + (arena_end - arena_start), arena_start - begin)
