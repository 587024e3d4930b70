"""Cutting a transfer into steps that each fill one slot of the ring. Arithmetic only; nothing is enqueued."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvlift.store.protocol import PAGE
from kvlift.transfer.chunk import MAX_SEGMENT, round_up
from kvlift.transfer.codec import Array
from kvlift.transfer.places import Places
from kvlift.units import KIB, MIB

SLOT = MAX_SEGMENT + 128 * KIB
"""Holds the largest segment along with a header and the padding of the last page."""
LEAST_BAND = 8 * MIB
"""Going layer by layer, layers are joined until a step is worth its launches."""
LEAST_DMA = MIB
"""Where pieces average less, the gaps between DMAs cost more than a copying kernel does."""
KERNEL_PIECE = 64 * KIB


class Step(NamedTuple):
    layers: range
    chunks: range
    pieces: range


class Route:
    """For chunks with these segment `offsets`: all of each, or with `layers` those layers of all, in order.

    Attributes:
        segments: `[chunk, layer]` = (offset in its step's slot, length).
        pieces: rows of (arena offset, slot offset, length). A step's pieces fill its slot without gaps.
    """

    def __init__(self, places: Places, offsets: Array, layers: range | None) -> None:
        count = len(offsets)
        lengths = offsets[:, 1:] - offsets[:, :-1]
        cuts = _bands(offsets, layers)
        edges = offsets.T[cuts]
        if layers is None:
            # With their headers and padding, chunks that are neighbours in the arena make one piece.
            edges[0], edges[-1] = 0, round_up(edges[-1], PAGE)
        begin, end = edges[:-1], edges[1:]

        # An item is one band of one chunk. Each step takes the next few items of a band.
        sizes = end - begin
        per_step = SLOT // sizes.max(1)
        opens = np.flatnonzero(np.arange(count) % per_step[:, None] == 0)
        before = sizes.cumsum() - sizes.reshape(-1)
        step_before = before[opens][opens.searchsorted(np.arange(sizes.size), "right") - 1]
        shift = (before - step_before).reshape(sizes.shape) - begin
        self.segments = np.zeros((*lengths.shape, 2), np.int32)
        self.segments[..., 1] = lengths
        widths = [stop - start for start, stop in pairwise(cuts)]
        self.segments[:, cuts[0] : cuts[-1], 0] = offsets[:, cuts[0] : cuts[-1]] + shift.repeat(widths, 0).T

        item, source, length = places.pieces(begin, end)
        target = length.cumsum() - length - step_before[item]
        apart = target == 0
        apart[1:] |= source[1:] != (source + length)[:-1]
        kept = np.flatnonzero(apart)
        self.pieces = np.column_stack([source[kept], target[kept], np.add.reduceat(length, kept)])
        self._bands = [range(start, stop) for start, stop in pairwise(cuts)]
        self._opens, self._count = [*opens.tolist(), sizes.size], count

    @property
    def is_scattered(self) -> bool:
        return bool(self.pieces[:, 2].sum() < LEAST_DMA * (len(self.pieces) - len(self._opens)))

    def split_for_kernel(self) -> None:
        """Cut the pieces to what one program copies at once."""
        parts = -(-self.pieces[:, 2] // KERNEL_PIECE)
        skip = (np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)) * KERNEL_PIECE
        source, target, length = (column.repeat(parts) for column in self.pieces.T)
        self.pieces = np.column_stack([source + skip, target + skip, np.minimum(length - skip, KERNEL_PIECE)])

    def steps(self) -> list[Step]:
        firsts = [*np.flatnonzero(self.pieces[:, 1] == 0).tolist(), len(self.pieces)]
        steps = []
        for (item, end), pieces in zip(pairwise(self._opens), pairwise(firsts), strict=True):
            band, chunk = divmod(item, self._count)
            steps.append(Step(self._bands[band], range(chunk, chunk + end - item), range(*pieces)))
        return steps


def _bands(offsets: Array, layers: range | None) -> list[int]:
    """The layer numbers at which chunks are cut, from the first layer to one past the last."""
    count = offsets.shape[1] - 1
    if layers is None and offsets[:, -1].max() <= SLOT:
        return [0, count]
    lengths = np.diff(offsets)
    largest, total = lengths.max(0).tolist(), lengths.sum(0).tolist()
    wanted = range(count) if layers is None else layers
    cuts, in_chunk, in_all = [wanted.start], 0, 0
    for layer in wanted:
        if in_chunk + largest[layer] > MAX_SEGMENT or (layers is not None and in_all >= LEAST_BAND):
            cuts.append(layer)
            in_chunk = in_all = 0
        in_chunk += largest[layer]
        in_all += total[layer]
    return [*cuts, wanted.stop]
