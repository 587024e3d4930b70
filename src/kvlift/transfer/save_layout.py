"""Laying out chunks that are about to be written, from the sizes of their tiles."""

from collections.abc import Sequence

import numpy as np

from kvlift.transfer.chunk import ALIGN, ENTRY, FRONT, MAGIC, VERSION, ChunkFormat
from kvlift.transfer.codec import Array

_WORDS_PER_ENTRY = ENTRY.size // 4


class SaveLayout:
    """The sizes, headers and tile offsets of a batch of chunks that is about to be saved.

    `sizes` and `packed` are there at once, since the store needs them to find room. `headers_and_offsets` works out
    the rest, which the caller can do while it waits for the store.
    """

    def __init__(self, format: ChunkFormat, keys: Sequence[bytes], tile_sizes: Array | None = None) -> None:
        """`tile_sizes[chunk, tile]` are the packed sizes. Without them, or where they gain nothing, a chunk is raw."""
        self._format = format
        self._keys = keys
        self._tile_sizes = tile_sizes
        self._details: tuple[list[bytes], Array] | None = None
        sizes = [format.raw_size] * len(keys)
        if tile_sizes is not None:
            # These three arrays are indexed by chunk and layer.
            self._tile_bytes = np.zeros((len(keys), len(format.segments)), np.int32)
            sums_by_layer = np.add.reduceat(tile_sizes, format.first_tile_of_tiled_layers, axis=1, dtype=np.int32)
            self._tile_bytes[:, format.tiled_layers] = sums_by_layer
            self._segment_bytes = (self._tile_bytes + format.bytes_besides_tiles + (ALIGN - 1)) & -ALIGN
            self._segment_ends = self._segment_bytes.cumsum(1)
            sizes = [format.header_bytes + size for size in self._segment_ends[:, -1].tolist()]
        self.packed = [size < format.raw_size for size in sizes]
        self.sizes = [min(size, format.raw_size) for size in sizes]

    def headers_and_offsets(self) -> tuple[list[bytes], Array]:
        """Return each chunk's header, and `tile_offsets[chunk, tile]`: each tile's offset within its segment."""
        if self._details is None:
            self._details = (self._headers(), self._tile_offsets())
        return self._details

    def _headers(self) -> list[bytes]:
        format = self._format
        num_layers = len(format.segments)
        entries = [format.raw_entries] * len(self._keys)
        if self._tile_sizes is not None:
            words = format.packed_entries[None].repeat(len(self._keys), 0)
            segment_offsets = self._segment_ends - self._segment_bytes + format.header_bytes
            # The offset is the first word of each layer's entry.
            words[:, : num_layers * _WORDS_PER_ENTRY : _WORDS_PER_ENTRY] = segment_offsets
            for index, packed in enumerate(self.packed):
                if packed:
                    entries[index] = words[index].tobytes()
        codec_ids = map(format.packings.index, self.packed)
        return [
            FRONT.pack(MAGIC, VERSION, codec_id, num_layers, size, key) + chunk_entries
            for codec_id, size, key, chunk_entries in zip(codec_ids, self.sizes, self._keys, entries, strict=True)
        ]

    def _tile_offsets(self) -> Array:
        if self._tile_sizes is None:
            return np.zeros(0, np.int32)
        # Count from the chunk's first tile, and then rebase each layer's tiles to the end of its directory.
        offsets: Array = self._tile_sizes.cumsum(1, np.int32) - self._tile_sizes
        bytes_of_earlier_layers = self._tile_bytes.cumsum(1, np.int32) - self._tile_bytes
        offsets += (self._format.directory_bytes - bytes_of_earlier_layers).repeat(self._format.tile_counts, 1)
        return offsets
