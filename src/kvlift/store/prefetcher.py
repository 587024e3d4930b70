"""Reading chunks from lower tiers into host memory, a window ahead of whoever will load them.

No state is kept for a reader. Each of its requests says what comes next, so one that goes away leaves
only reads that end by themselves, and chunks that are evicted like any other.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.store.activity import ActivityCounters
from kvlift.store.entries import ChunkPin, IsErased
from kvlift.store.index import HostIndex
from kvlift.tiers import checksum
from kvlift.tiers.executor import TierExecutor
from kvlift.tiers.operation_queue import OperationCancelled
from kvlift.tiers.tier import ChunkDamaged, ChunkLarger, TierOperation, Views
from kvlift.units import MIB

MAX_WINDOW_BYTES = 512 * MIB


def window_bytes(arena_size: int) -> int:
    """How far ahead of a load its chunks are read."""
    return min(MAX_WINDOW_BYTES, arena_size // 4)


class Prefetcher:
    def __init__(
        self,
        executors: Sequence[TierExecutor],
        index: HostIndex,
        views_of: Callable[[ChunkPin], Views],
        activity: ActivityCounters,
    ) -> None:
        """`executors` are those of all lower tiers, the fastest first."""
        self.window_pages = window_bytes(PAGE * index.capacity_pages) // PAGE
        self.reading_pages = 0
        self.source_tiers: dict[bytes, str] = {}
        """For each chunk that was prefetched and has not been loaded since: the tier that it came from."""
        self.read_bytes: Counter[str] = Counter()
        self.damaged_chunks: Counter[str] = Counter()
        self.on_admit: Callable[[bytes], object] = lambda _: None
        """Gets the key of each chunk that has been read into host memory."""
        self._executors = executors
        self._index = index
        self._views_of = views_of
        self._activity = activity
        self._reading: dict[bytes, ChunkPin] = {}

    def is_coming(self, key: bytes, context: RequestContext) -> bool:
        """Whether the chunk is being read, or can be."""
        return key in self._reading or bool(self._executor_with(key, context))

    def prefetch(self, keys: Sequence[bytes], context: RequestContext, for_load: bool) -> bool:
        """Start to read the first window of these chunks, for a load that waits or else after a lookup.

        Return False if host memory has no room for the chunk that the load waits for.
        """
        # Lookups can fill only half of what may be read at once, so they never keep a load waiting.
        max_reading_pages = 2 * self.window_pages if for_load else self.window_pages
        pages_ahead = 0
        for key in keys:
            if key in self._index.keys:
                if key in self.source_tiers:
                    pages_ahead += self._index.describe(key).num_pages
                continue
            pin = self._reading.get(key)
            if not pin:
                executor = self._executor_with(key, context)
                if not executor:
                    break
                chunk = executor.tier.describe(key)
                if not chunk.num_pages or not executor.reads.has_room:
                    break
                if chunk.tenant == UNKNOWN_TENANT:
                    # Only a request with the chunk's salt can have its key.
                    chunk = chunk._replace(tenant=context.tenant)
                fits_window = pages_ahead + chunk.num_pages <= self.window_pages
                fits_reads = self.reading_pages + chunk.num_pages <= max_reading_pages
                is_waited_for = for_load and not pages_ahead
                if not is_waited_for and not (fits_window and fits_reads):
                    break
                pin = self._index.pin_new(key, chunk)
                if not pin:
                    return not is_waited_for
                self._start_read(executor, pin, context)
            pages_ahead += pin.chunk.num_pages
        return True

    def cancel(self, is_erased: IsErased) -> None:
        """Have the reads of erased chunks ignored when they end."""
        self._reading = {key: pin for key, pin in self._reading.items() if not is_erased(key, pin.chunk.tenant)}

    def _executor_with(self, key: bytes, context: RequestContext) -> TierExecutor | None:
        for executor in self._executors:
            if executor.can_read(key, context):
                return executor
        return None

    def _start_read(self, executor: TierExecutor, pin: ChunkPin, context: RequestContext) -> None:
        views = self._views_of(pin)
        read = executor.tier.read(pin.key, views, context)
        self._reading[pin.key] = pin
        self.reading_pages += pin.chunk.num_pages
        operation = TierOperation(partial(_read_and_verify, read.run, views, pin.key), read.end)
        operation = self._activity.timed(operation, f"{executor.tier.name}_read", PAGE * pin.chunk.num_pages)
        on_answer = partial(self._after_read, executor, pin)
        on_release = partial(self._index.unpin, pin)
        executor.reads.submit(operation, on_answer, on_release, context)

    def _after_read(self, executor: TierExecutor, pin: ChunkPin, error: Exception | None) -> None:
        tier = executor.tier
        self.reading_pages -= pin.chunk.num_pages
        if self._reading.get(pin.key) is not pin:
            return
        del self._reading[pin.key]
        if not error:
            chunk = executor.chunk_as_read(pin.key, pin.chunk)
            if not chunk:
                return
            if chunk != pin.chunk:
                self._index.trim(pin, chunk)
            self.read_bytes[tier.name] += PAGE * pin.chunk.num_pages
            kv_bytes = pin.chunk.kv_bytes or checksum.kv_bytes(self._views_of(pin))
            if self._index.admit(pin, kv_bytes):
                self.source_tiers[pin.key] = tier.name
                self.on_admit(pin.key)
        elif not isinstance(error, OperationCancelled | TimeoutError | ChunkLarger) and pin.key in tier.keys:
            if isinstance(error, ChunkDamaged):
                self.damaged_chunks[tier.name] += 1
            # A chunk gets one try. The next save of its prefix brings a new copy.
            tier.erase([pin.key], pin.chunk.tenant)


def _read_and_verify(read: Callable[[], object], views: Views, key: bytes) -> None:
    read()
    checksum.verify(views, key)
