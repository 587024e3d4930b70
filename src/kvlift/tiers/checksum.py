"""What the store reads of a chunk: above all its checksum, which covers every other byte of it, the key too."""

import struct
from math import prod

from xxhash import xxh3_128

from kvlift.tiers.tier import ChunkDamaged, Views

# The fields of a chunk's header. A shape for each layer follows the key.
_NUM_LAYERS = slice(8, 12)
_SIZE = slice(12, 16)
_CHECKSUM = slice(16, 32)
KEY_FIELD = slice(32, 64)
_LAYER_SHAPE = struct.Struct("<4xIIIH22x")
_MAX_HEADER_BYTES = 1 << 16
MAX_KV_BYTES = (1 << 32) - 1
"""What a disk's record can hold, and four times the largest chunk."""


def seal(views: Views) -> None:
    """Zero the rest of a chunk's last page and write its checksum. Readers of the arena ignore both places."""
    # The last page's rest may hold some other chunk's old KV.
    padding = sum(map(len, views)) - chunk_size(views)
    if 0 < padding <= len(views[-1]):
        views[-1][-padding:] = bytes(padding)
    views[0][_CHECKSUM] = _checksum(views)


def verify(views: Views, key: bytes) -> None:
    if views[0][KEY_FIELD] != key or views[0][_CHECKSUM] != _checksum(views):
        raise ChunkDamaged


def rekey(views: Views, stored_key: bytes, key: bytes) -> None:
    """Check a chunk that was read under a former key, and make it a sealed chunk of `key`."""
    if stored_key != key:
        verify(views, stored_key)
        views[0][KEY_FIELD] = key
        views[0][_CHECKSUM] = _checksum(views)


def kv_bytes(views: Views) -> int:
    """The size on the device, or 0 if the header can't be right: a checksum is made for whatever a client wrote."""
    num_layers = int.from_bytes(views[0][_NUM_LAYERS], "little")
    header_end = KEY_FIELD.stop + _LAYER_SHAPE.size * num_layers
    if header_end > min(_MAX_HEADER_BYTES, sum(map(len, views))):
        return 0
    header = b"".join(view[:header_end] for view in views)
    shapes = _LAYER_SHAPE.iter_unpack(header[KEY_FIELD.stop : header_end])
    size: int = sum(map(prod, shapes))
    if size > MAX_KV_BYTES:
        return 0
    return size


def chunk_size(views: Views) -> int:
    """In bytes, as the chunk's header says."""
    return int.from_bytes(views[0][_SIZE], "little")


def _checksum(views: Views) -> bytes:
    hasher = xxh3_128(views[0][: _CHECKSUM.start])
    bytes_left = chunk_size(views) - _CHECKSUM.stop
    for view in (views[0][_CHECKSUM.stop :], *views[1:]):
        hasher.update(view[: max(0, bytes_left)])
        bytes_left -= len(view)
    return hasher.digest()
