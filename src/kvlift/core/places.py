"""Where a chunk lies in the arena, which is the store's shared memory."""

import struct

PAGE = 4096
"""The arena and the disk's file are allocated in pages of this many bytes."""
MAX_RUNS = 4
"""A chunk is split over at most this many runs of consecutive pages."""

Place = tuple[int, ...]
"""(first page, number of pages) for each run, padded with zeros. The chunk's bytes fill the runs in order."""
PLACE = struct.Struct(f"<{2 * MAX_RUNS}I")
NOWHERE = bytes(PLACE.size)
"""The packed place of a chunk that is not in the arena."""
