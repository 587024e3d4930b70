"""Reading chunks from lower tiers into host memory, a window ahead of whoever will load them.

No state is kept for a reader. Each of its requests says what comes next, so one that goes away leaves
only reads that end by themselves, and chunks that are evicted like any other.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.store.activity import Activity
from kvlift.store.holds import Pin
from kvlift.store.index import Index
from kvlift.tiers import checksum
from kvlift.tiers.executor import Cancelled, TierExecutor
from kvlift.tiers.tier import Damaged, Operation, Views
from kvlift.units import MIB

MAX_WINDOW = 512 * MIB


class Prefetcher:
    def __init__(
        self, guards: Sequence[TierExecutor], index: Index, views: Callable[[Pin], Views], activity: Activity
    ) -> None:
        self._guards, self._index, self._views, self._activity = guards, index, views, activity
        self.window = min(MAX_WINDOW // PAGE, index.pages // 4)
        self._reading: dict[bytes, Pin] = {}
        self.reading_pages = 0
        self.fresh: dict[bytes, str] = {}
        """The tier of each chunk that was promoted and has not been loaded since."""
        self.read_bytes: Counter[str] = Counter()
        self.damaged_chunks: Counter[str] = Counter()

    def is_coming(self, key: bytes) -> bool:
        """Whether it is being read, or can be."""
        return key in self._reading or bool(self._source(key))

    def prefetch(self, keys: Iterable[bytes], awaited: bool, context: RequestContext) -> None:
        """Start to read the first window of these. A load that is `awaited` isn't kept waiting by lookups."""
        ahead, most = 0, self.window * (2 if awaited else 1)
        for key in keys:
            if key in self._index.keys:
                ahead += self._index.describe(key).pages if key in self.fresh else 0
                continue
            if not (pin := self._reading.get(key)):
                if not (guard := self._source(key)) or not (chunk := guard.tier.describe(key)).pages:
                    return
                fits = ahead + chunk.pages <= self.window and self.reading_pages + chunk.pages <= most
                if not (fits or (awaited and not ahead)) or not guard.reads.has_room:
                    return
                if not (pin := self._index.make_way(key, chunk)):
                    return
                self._read(guard, pin, context)
            ahead += pin.chunk.pages

    def cancel(self, doomed: Callable[[bytes], bool]) -> None:
        self._reading = {key: pin for key, pin in self._reading.items() if not doomed(key)}

    def _source(self, key: bytes) -> TierExecutor | None:
        return next((guard for guard in self._guards if key in guard.tier.keys and guard.readable), None)

    def _read(self, guard: TierExecutor, pin: Pin, context: RequestContext) -> None:
        views = self._views(pin)
        operation = guard.tier.read(pin.key, views, context)
        self._reading[pin.key] = pin
        self.reading_pages += pin.chunk.pages
        checked = Operation(partial(_then_verify, operation.run, views, pin.key), operation.end)
        timed = self._activity.timed(checked, f"{guard.tier.name}_read", PAGE * pin.chunk.pages)
        guard.reads.submit(timed, partial(self._answer, guard, pin), partial(self._index.unpin, pin))

    def _answer(self, guard: TierExecutor, pin: Pin, error: Exception | None) -> None:
        self.reading_pages -= pin.chunk.pages
        if self._reading.get(pin.key) is not pin:
            return
        del self._reading[pin.key]
        if not error:
            self.read_bytes[guard.tier.name] += PAGE * pin.chunk.pages
            if self._index.admit(pin, pin.chunk.kv_bytes or checksum.kv_bytes(self._views(pin))):
                self.fresh[pin.key] = guard.tier.name
        elif not isinstance(error, Cancelled | TimeoutError) and pin.key in guard.tier.keys:
            # One try is all it gets. The next save of its prefix brings a new copy.
            self.damaged_chunks[guard.tier.name] += isinstance(error, Damaged)
            guard.tier.erase([pin.key])


def _then_verify(run: Callable[[], object], views: Views, key: bytes) -> None:
    run()
    checksum.verify(views, key)
