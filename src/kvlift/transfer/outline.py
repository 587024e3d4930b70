"""Laying out chunks that are about to be written, from the sizes of their tiles."""

from collections.abc import Sequence

import numpy as np

from kvlift.transfer.chunk import ALIGN, ENTRY, FRONT, MAGIC, VERSION, ChunkFormat
from kvlift.transfer.codec import Array


class Outline:
    """For chunks whose tiles code to `tile_sizes[chunk, tile]`. Without those, or without a gain, they are raw.

    `sizes` and `packed` are there at once. The rest is left for the time that the store takes to find room.
    """

    def __init__(self, format: ChunkFormat, keys: Sequence[bytes], tile_sizes: Array | None = None) -> None:
        self._format, self._keys, self._tile_sizes = format, keys, tile_sizes
        self._details: tuple[list[bytes], Array] | None = None
        sizes = [format.raw_size] * len(keys)
        if tile_sizes is not None:
            self._tile_bytes = np.zeros((len(keys), len(format.segments)), np.int32)
            self._tile_bytes[:, format.coded] = np.add.reduceat(tile_sizes, format.first_coded_tiles, 1, np.int32)
            self._lengths = self._tile_bytes + format.overheads + (ALIGN - 1) & -ALIGN
            self._ends = self._lengths.cumsum(1)
            sizes = [format.header_bytes + size for size in self._ends[:, -1].tolist()]
        self.packed = [size < format.raw_size for size in sizes]
        self.sizes = [min(size, format.raw_size) for size in sizes]

    def details(self) -> tuple[list[bytes], Array]:
        """The headers, and `starts[chunk, tile]`: each tile's offset within its segment."""
        if self._details is None:
            self._details = self._work_out()
        return self._details

    def _work_out(self) -> tuple[list[bytes], Array]:
        format, layers = self._format, len(self._format.segments)
        entries, starts = [format.raw_entries] * len(self._keys), np.zeros(0, np.int32)
        if self._tile_sizes is not None:
            earlier_layers = self._tile_bytes.cumsum(1, np.int32) - self._tile_bytes
            starts = self._tile_sizes.cumsum(1, np.int32) - self._tile_sizes
            starts += (format.directories - earlier_layers).repeat(format.tile_counts, 1)
            table = format.packed_entries[None].repeat(len(self._keys), 0)
            table[:, : layers * ENTRY.size // 4 : ENTRY.size // 4] = self._ends - self._lengths + format.header_bytes
            entries = [
                row.tobytes() if packed else format.raw_entries for row, packed in zip(table, self.packed, strict=True)
            ]
        chunks = zip(self.packed, self.sizes, self._keys, entries, strict=True)
        return [
            FRONT.pack(MAGIC, VERSION, packed, layers, size, key) + own for packed, size, key, own in chunks
        ], starts
