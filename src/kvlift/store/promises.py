"""The chunks that lookups have found, and that stay in host memory for a few seconds so that their loads do too."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

PROMISE_SECONDS = 5.0


class PromiseTable:
    def __init__(self, max_pages: int, clock: Callable[[], float], pages_of_key: Callable[[bytes], int]) -> None:
        self.deadlines: OrderedDict[bytes, float] = OrderedDict()
        """By key, the earliest first."""
        self.num_pages = 0
        self.max_pages = max_pages
        self._clock = clock
        self._pages_of_key = pages_of_key
        self._counts: Counter[bytes] = Counter()

    def add(self, stored_keys: Iterable[bytes]) -> None:
        """Promise as many of the leading chunks as fit."""
        self.expire()
        deadline = self._clock() + PROMISE_SECONDS
        for key in stored_keys:
            if key in self.deadlines:
                self.deadlines.move_to_end(key)
            else:
                num_pages = self._pages_of_key(key)
                if self.num_pages + num_pages > self.max_pages:
                    break
                self.num_pages += num_pages
            self.deadlines[key] = deadline
            self._counts[key] += 1

    def use(self, keys: Iterable[bytes]) -> None:
        """A load uses up one promise of each chunk. Others may have been made the same."""
        for key in filter(self.deadlines.__contains__, keys):
            self._counts[key] -= 1
            if not self._counts[key]:
                self.end(key)

    def expire(self) -> None:
        now = self._clock()
        while self.deadlines:
            oldest_key = next(iter(self.deadlines))
            if self.deadlines[oldest_key] > now:
                break
            self.end(oldest_key)

    def end(self, key: bytes) -> None:
        """Call it while the chunk is still stored."""
        del self.deadlines[key]
        del self._counts[key]
        self.num_pages -= self._pages_of_key(key)
