"""What the arena holds, and who is relying on it. A state machine: no I/O, and time is an argument.

Four things keep pages from reuse. A *promise* follows a lookup, and lapses. A *lease* lasts while a
client copies, and ends only when the client says so or closes its socket. A *reservation* is room in a lease
for a chunk that is being written; nobody else can see it before it is committed. A *pin*
lasts while a lower tier reads or writes the pages.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence

from kvlift.core.places import NOWHERE, PAGE, PLACE
from kvlift.eviction import Order, Verdict
from kvlift.store.holds import RUN, TOTALS, Hold, Pin, chunk_of, pages_of, runs_of
from kvlift.store.nodes import SplitArena
from kvlift.store.sweeper import Sweeper
from kvlift.tiers.arena import Arena, Run
from kvlift.tiers.clock import clock as age_clock
from kvlift.tiers.tier import Chunk, Tally

PROMISE_SECONDS = 5.0


class Index:
    def __init__(
        self,
        capacity: int,
        clock: Callable[[], float],
        on_discard: Callable[[bytes], None] = lambda _: None,
        split: SplitArena | None = None,
        zero: Callable[[Run], object] = lambda _: None,
    ) -> None:
        self._arena, self._split = split or Arena(capacity // PAGE), split
        self._clock, self._on_discard = clock, on_discard
        self._order = Order[bytes]()
        self._entries: dict[bytes, bytes] = {}
        self.pages = self._arena.pages
        self.sweeper = Sweeper(self.pages, zero)
        self.unswept: set[bytes] = set()
        """Entries of no stored chunk that were in use at the last `sweep`. They are zeroed once they are free."""
        self.tally = Tally()
        self.pins = 0
        self.must_wait_for: Callable[[bytes], bool] | None = None
        """Eviction stops at a chunk of which this is true, rather than take younger ones."""
        self._kv_bytes = 0
        self._holds: set[Hold] = set()
        # By entry and not by key, because a discarded chunk's pages stay leased while its key is saved anew.
        self._readers: Counter[bytes] = Counter()
        self._orphans: set[bytes] = set()
        self._promises: OrderedDict[bytes, float] = OrderedDict()
        self._promised_to: Counter[bytes] = Counter()
        self._promised_pages = 0

    @property
    def keys(self) -> Collection[bytes]:
        return self._entries

    @property
    def free_pages(self) -> int:
        return self._arena.free

    def describe(self, key: bytes) -> Chunk:
        return chunk_of(self._entries[key])

    def older_than(self, time: float) -> list[bytes]:
        return [key for key, entry in self._entries.items() if chunk_of(entry).born < time]

    def victims(self) -> Iterator[bytes]:
        return self._order.victims()

    def probe(self, keys: Sequence[bytes]) -> bytes:
        return bytes(map(self._entries.__contains__, keys))

    def touch(self, keys: Sequence[bytes]) -> None:
        self._order.touch([key for key in keys if key in self._entries])

    def settle(self, prefix: Sequence[bytes], verdict: Verdict) -> None:
        self._order.settle(prefix, verdict)

    def promise(self, keys: Sequence[bytes]) -> None:
        self._expire_promises()
        stored = [key for key in keys if key in self._entries]
        self._order.touch(stored)
        deadline = self._clock() + PROMISE_SECONDS
        for key in stored:
            if key in self._promises:
                self._promises.move_to_end(key)
            elif self._promised_pages + (pages := pages_of(self._entries[key])) <= self._arena.pages // 2:
                self._promised_pages += pages
            else:
                break
            self._promises[key] = deadline
            self._promised_to[key] += 1

    def lease(self, hold: Hold, keys: Sequence[bytes]) -> bytes:
        """Add those of `keys` that are stored to `hold`, and return the place of each key."""
        found = [self._entries.get(key, NOWHERE) for key in keys]
        entries = [entry for entry in found if entry is not NOWHERE]
        self._readers.update(entries)
        self._holds.add(hold)
        hold.keys += keys
        hold.entries += entries
        return b"".join([entry[: PLACE.size] for entry in found])

    def reserve(self, hold: Hold, keys: Sequence[bytes], sizes: Sequence[int], kv_bytes: int) -> bytes:
        """The places of as many leading chunks as room can be made for."""
        self._expire_promises()
        arena = self._arena
        needs = [-(-size // PAGE) for size in sizes]
        if not needs or max(needs) > arena.pages:
            return b""
        # Evicting for all at once frees neighbours together, so the new chunks mostly become neighbours too.
        self._evict(sum(needs) - arena.free)
        places: list[bytes] = []
        born = age_clock.now()
        for key, pages in zip(keys, needs, strict=True):
            if not (entry := self._allocate(Chunk(pages, kv_bytes, born))):
                break
            places.append(entry[: PLACE.size])
            hold.reserved.append((key, entry))
        hold.sizes += sizes[: len(places)]
        return b"".join(places)

    def pin(self, key: bytes) -> Pin:
        return self._pin(key, self._entries[key])

    def make_way(self, key: bytes, chunk: Chunk) -> Pin | None:
        """Room for a chunk from below. It is freed with the pin, unless the chunk has been admitted."""
        self._expire_promises()
        if chunk.pages > self.pages or not (entry := self._allocate(chunk)):
            return None
        self._orphans.add(entry)
        return self._pin(key, entry)

    def admit(self, pin: Pin, kv_bytes: int) -> bool:
        """False if it was saved anew meanwhile. It is promised, so that it stays until its load gets to it."""
        if pin.key in self._entries:
            return False
        self._orphans.remove(pin.entry)
        self.unswept.discard(pin.entry)
        entry = pin.entry[: PLACE.size] + TOTALS.pack(*pin.chunk._replace(kv_bytes=kv_bytes))
        self._readers[entry], pin.entry = self._readers.pop(pin.entry), entry
        self._insert(pin.key, pin.entry)
        self.promise([pin.key])
        return True

    def unpin(self, pin: Pin) -> None:
        self.pins -= 1
        self._unread(pin.entry)

    def make_room(self, size: int) -> None:
        self._expire_promises()
        self._evict(size // PAGE - self._arena.free)

    def release(self, hold: Hold, commit: bool, goes_on: bool = False) -> None:
        named = set(hold.keys)
        for key, entry in hold.reserved:
            # Of two clients that wrote one chunk, the first to finish wins.
            if commit and key in named and key not in self._entries:
                self._insert(key, entry)
                self.unswept.discard(entry)
            else:
                self._free(entry)
        for entry in hold.entries:
            self._unread(entry)
        if not goes_on:
            self._holds.remove(hold)
        self.touch(hold.keys)
        # A load uses up one promise. Others may have been made the same, and a save was made none.
        for key in () if commit else named & self._promises.keys():
            self._promised_to[key] -= 1
            if not self._promised_to[key]:
                self._unpromise(key)

    def discard(self, key: bytes) -> None:
        if key not in self._entries:
            return
        if key in self._promises:
            self._unpromise(key)
        entry = self._entries.pop(key)
        self._order.forget(key)
        self._on_discard(key)
        self._kv_bytes -= chunk_of(entry).kv_bytes
        self.tally.add(key, -pages_of(entry))
        if entry in self._readers:
            self._orphans.add(entry)
        else:
            self._free(entry)

    def sweep(self) -> None:
        """Have all pages zeroed that hold no stored chunk: what is left of erased ones, and of evicted ones."""
        self.unswept = self._orphans | {entry for hold in self._holds for _, entry in hold.reserved}
        self.sweeper.start(self._arena.holes())

    @property
    def leases(self) -> int:
        return len(self._holds)

    def report(self) -> dict[str, int]:
        self._expire_promises()
        return {
            "capacity_bytes": self._arena.pages * PAGE,
            "chunks": len(self._entries),
            "kv_bytes": self._kv_bytes,
            "stored_bytes": (self._arena.pages - self._arena.free) * PAGE,
            "promised_bytes": self._promised_pages * PAGE,
            "leases": self.leases,
        }

    def _allocate(self, chunk: Chunk) -> bytes | None:
        more = max(1, chunk.pages - self._arena.free)
        while (runs := self._arena.take(chunk.pages)) is None:
            if not self._evict(more):
                return None
            # Each try walks past all that is held, so where the holes stay small the tries must be few.
            more = max(2 * more, chunk.pages // 8)
        self.sweeper.before_use(runs)
        return b"".join([RUN.pack(*run) for run in runs]).ljust(PLACE.size, b"\0") + TOTALS.pack(*chunk)

    def _free(self, entry: bytes) -> None:
        self._arena.give(runs := runs_of(entry))
        if entry in self.unswept:
            self.unswept.remove(entry)
            self.sweeper.add(runs)
        else:
            self.sweeper.note_freed(runs)

    def _insert(self, key: bytes, entry: bytes) -> None:
        self._entries[key] = entry
        pages, kv_bytes, _ = TOTALS.unpack_from(entry, PLACE.size)
        self._kv_bytes += kv_bytes
        self.tally.add(key, pages)

    def _pin(self, key: bytes, entry: bytes) -> Pin:
        self.pins += 1
        self._readers[entry] += 1
        return Pin(key, entry)

    def _unread(self, entry: bytes) -> None:
        self._readers[entry] -= 1
        if not self._readers[entry]:
            del self._readers[entry]
            if entry in self._orphans:
                self._orphans.remove(entry)
                self._free(entry)

    def _evict(self, pages: int) -> bool:
        """Free `pages` more pages, or as many as nobody relies on. False if nothing was evicted."""
        victims, order = [], self.victims()
        if self._split and pages > 0:
            order = self._split.nearest_first(
                order, len(self._entries), lambda key: RUN.unpack_from(self._entries[key])[0]
            )
        for key in order:
            if pages <= 0 or (self.must_wait_for and self.must_wait_for(key)):
                break
            entry = self._entries[key]
            if key not in self._promises and entry not in self._readers:
                victims.append(key)
                pages -= pages_of(entry)
        for key in victims:
            self.discard(key)
        return bool(victims)

    def _expire_promises(self) -> None:
        now = self._clock()
        while self._promises and self._promises[oldest := next(iter(self._promises))] <= now:
            self._unpromise(oldest)

    def _unpromise(self, key: bytes) -> None:
        del self._promises[key], self._promised_to[key]
        self._promised_pages -= pages_of(self._entries[key])
