"""The name that release 07e2d2f gave a checkpoint over 256 MiB, so that the store can adopt the KV kept under it.

That name covers each file's name, size and mtime, and 256 bytes of each tensor. Nothing is stored under it any more.
"""

import json
import os
from collections.abc import Sequence
from hashlib import sha256
from typing import BinaryIO

from kvlift.engines.naming.listing import FileListing, ListedFile
from kvlift.units import MIB

SAMPLE_BYTES = 256
NUM_EVEN_SAMPLES = 256
"""Besides one from each tensor, so many samples are spread evenly over a file."""
MAX_HEADER_BYTES = 100 * MIB
EARLIEST_REAL_MTIME_NS = 1_514_764_800 * 10**9
"""The start of 2018, before any checkpoint that an engine serves."""
_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header."""


def sampled_name(files: Sequence[ListedFile]) -> str:
    total = sha256()
    for file in files:
        with file.path.open("rb", buffering=0) as opened:
            samples = _read_samples(opened, file.size)
        mtime_seconds = file.mtime_ns // 10**9
        content_digest = sha256(b"%d %b" % (mtime_seconds, samples)).digest()
        total.update(b"%a %d %b" % (file.name, file.size, content_digest))
    return total.hexdigest()


def has_placeholder_mtimes(listing: FileListing) -> bool:
    """Whether the files' times are made up. Image builders and the Nix store give them all 0, or a commit's time.

    The sampled name is then unsafe, since the samples alone don't tell fine-tunes of one model apart.
    """
    mtimes = [file.mtime_ns for file in (*listing.weights, *listing.configs)]
    are_all_equal = len(mtimes) > 1 and len(set(mtimes)) == 1
    return are_all_equal or min(mtimes) < EARLIEST_REAL_MTIME_NS


def _read_samples(file: BinaryIO, size: int) -> bytes:
    even_offsets = [size * index // NUM_EVEN_SAMPLES for index in range(NUM_EVEN_SAMPLES)]
    offsets = sorted(even_offsets + _tensor_sample_offsets(file))
    return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in offsets if 0 <= offset < size)


def _tensor_sample_offsets(file: BinaryIO) -> list[int]:
    """The offset of a sample in the middle of each tensor. There are none unless it is a safetensors file."""
    header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if header_bytes > MAX_HEADER_BYTES:
        return []
    data_start = _LENGTH_BYTES + header_bytes
    offsets = []
    try:
        header = json.loads(file.read(header_bytes))
        for name, entry in header.items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                middle = max(start, (start + end - SAMPLE_BYTES) // 2)
                offsets.append(data_start + int(middle))
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
    return offsets
