"""The checksum in a chunk's header, which covers every other byte of it, the key too."""

from xxhash import xxh3_128

from kvlift.tiers.tier import Damaged, Views

_SIZE, _SUM, _KEY = slice(12, 16), slice(16, 32), slice(32, 64)


def seal(views: Views) -> None:
    """Readers of the arena ignore both places that this writes to."""
    # The last page's rest may hold some other chunk's old KV.
    if 0 < (rest := sum(map(len, views)) - _size(views)) <= len(views[-1]):
        views[-1][-rest:] = bytes(rest)
    views[0][_SUM] = _digest(views)


def verify(views: Views, key: bytes) -> None:
    if views[0][_KEY] != key or views[0][_SUM] != _digest(views):
        raise Damaged


def _size(views: Views) -> int:
    return int.from_bytes(views[0][_SIZE], "little")


def _digest(views: Views) -> bytes:
    running, left = xxh3_128(views[0][: _SUM.start]), _size(views) - _SUM.stop
    for view in (views[0][_SUM.stop :], *views[1:]):
        running.update(view[: max(0, left)])
        left -= len(view)
    return running.digest()
