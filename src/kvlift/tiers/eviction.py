"""Which chunk goes next."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence


class LRU:
    """Least recently used, and within one use the tail first: a chunk is worthless without those before it."""

    def __init__(self) -> None:
        self._order: OrderedDict[bytes, None] = OrderedDict()

    def touch(self, prefix: Sequence[bytes]) -> None:
        """Note one use of stored chunks, given head first. New ones are admitted."""
        order = self._order
        for key in reversed(prefix):
            order[key] = None
            order.move_to_end(key)

    def forget(self, key: bytes) -> None:
        del self._order[key]

    def victims(self) -> Iterator[bytes]:
        """All chunks, the least valuable first. Invalid after the next `touch` or `forget`."""
        return iter(self._order)
