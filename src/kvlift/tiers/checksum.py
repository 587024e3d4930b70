"""What the store reads of a chunk: above all its checksum, which covers every other byte of it, the key too."""

import struct
from math import prod

from xxhash import xxh3_128

from kvlift.tiers.tier import Damaged, Views

_LAYERS, _SIZE, _SUM, _KEY = slice(8, 12), slice(12, 16), slice(16, 32), slice(32, 64)
_SHAPE = struct.Struct("<4xIIIH22x")
_MAX_HEADER = 1 << 16
MAX_KV_BYTES = (1 << 32) - 1
"""What a disk's record can hold, and four times the largest chunk."""


def seal(views: Views) -> None:
    """Readers of the arena ignore both places that this writes to."""
    # The last page's rest may hold some other chunk's old KV.
    if 0 < (rest := sum(map(len, views)) - _size(views)) <= len(views[-1]):
        views[-1][-rest:] = bytes(rest)
    views[0][_SUM] = _digest(views)


def verify(views: Views, key: bytes) -> None:
    if views[0][_KEY] != key or views[0][_SUM] != _digest(views):
        raise Damaged


def rekey(views: Views, stored_key: bytes, key: bytes) -> None:
    """Check a chunk that was read under a former key, and make it a sealed chunk of `key`."""
    if stored_key != key:
        verify(views, stored_key)
        views[0][_KEY] = key
        views[0][_SUM] = _digest(views)


def kv_bytes(views: Views) -> int:
    """The size on the device, or 0 if the header can't be right: a checksum is made for whatever a client wrote."""
    end = _KEY.stop + _SHAPE.size * int.from_bytes(views[0][_LAYERS], "little")
    if end > min(_MAX_HEADER, sum(map(len, views))):
        return 0
    size: int = sum(map(prod, _SHAPE.iter_unpack(b"".join(view[:end] for view in views)[_KEY.stop : end])))
    return size if size <= MAX_KV_BYTES else 0


def _size(views: Views) -> int:
    return int.from_bytes(views[0][_SIZE], "little")


def _digest(views: Views) -> bytes:
    running, left = xxh3_128(views[0][: _SUM.start]), _size(views) - _SUM.stop
    for view in (views[0][_SUM.stop :], *views[1:]):
        running.update(view[: max(0, left)])
        left -= len(view)
    return running.digest()
