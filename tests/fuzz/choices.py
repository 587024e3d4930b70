"""A fuzzer's bytes as a series of choices. Unlike atheris's own provider, it also works in the ordinary tests."""

from io import BytesIO

EDGES = [(1 << bits) + offset for bits in (7, 12, 16, 20, 31, 32, 40, 63) for offset in (-1, 0, 1)]


class Choices:
    def __init__(self, data):
        self._stream, self._size = BytesIO(data), len(data)

    def __bool__(self):
        return self._stream.tell() < self._size

    def bytes(self, count):
        return self._stream.read(count).ljust(count, b"\0")

    def blob(self):
        return self._stream.read(self.below(64))

    def below(self, limit):
        return int.from_bytes(self.bytes(1 if limit <= 256 else 4), "little") % limit

    def one_of(self, options):
        return options[self.below(len(options))]

    def number(self):
        """Mostly small, or else next to a power of two."""
        return self.one_of(EDGES) if (small := self.below(64)) > 48 else small
