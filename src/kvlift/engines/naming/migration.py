"""The name that release 07e2d2f gave a checkpoint over 256 MiB, so that the store can adopt the KV kept under it.

That name covers each file's name, size and mtime, and 256 bytes of each tensor. Nothing is stored under it any more.
"""

import json
import os
from collections.abc import Sequence
from hashlib import sha256
from typing import BinaryIO

from kvlift.engines.naming.listing import File, Listing
from kvlift.units import MIB

SAMPLE_BYTES, EVEN_SAMPLES = 256, 256
MAX_HEADER_BYTES = 100 * MIB
EARLIEST_REAL_MTIME_NS = 1_514_764_800 * 10**9
"""The start of 2018, before any checkpoint that an engine serves."""


def sampled_name(files: Sequence[File]) -> str:
    total = sha256()
    for file in files:
        with file.path.open("rb", buffering=0) as opened:
            content = b"%d %b" % (file.mtime_ns // 10**9, _samples(opened, file.size))
        total.update(b"%a %d %b" % (file.name, file.size, sha256(content).digest()))
    return total.hexdigest()


def has_placeholder_mtimes(listing: Listing) -> bool:
    """Image builders and the Nix store give every file one time: 0, or that of a commit.

    The name is then unsafe, since the samples alone don't tell fine-tunes of one model apart.
    """
    mtimes = [file.mtime_ns for file in (*listing.weights, *listing.configs)]
    all_alike = len(mtimes) > 1 and len(set(mtimes)) == 1
    return all_alike or min(mtimes) < EARLIEST_REAL_MTIME_NS


def _samples(file: BinaryIO, size: int) -> bytes:
    offsets = [size * n // EVEN_SAMPLES for n in range(EVEN_SAMPLES)]
    length = int.from_bytes(file.read(8), "little")
    try:
        tensors = json.loads(file.read(length) if length <= MAX_HEADER_BYTES else "")
        spans = [entry["data_offsets"] for name, entry in tensors.items() if name != "__metadata__"]
        offsets += [8 + length + int(max(start, (start + end - SAMPLE_BYTES) // 2)) for start, end in spans]
    except (ValueError, LookupError, TypeError, AttributeError):
        pass  # It is not a safetensors file.
    return b"".join(os.pread(file.fileno(), SAMPLE_BYTES, offset) for offset in sorted(offsets) if 0 <= offset < size)
