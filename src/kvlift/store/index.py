"""What the arena holds, and who is relying on it. A state machine: no I/O, and time is an argument.

Four things keep pages from reuse. A *promise* follows a lookup, and lapses. A *lease* lasts while a
client copies, and ends only when the client says so or closes its socket. A *reservation* is room in a lease
for a chunk that is being written; nobody else can see it before it is committed. A *pin*
lasts while a lower tier reads or writes the pages.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import filterfalse

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.places import NOWHERE, PAGE, PLACE
from kvlift.core.tenants import TENANT_BYTES
from kvlift.eviction import TierOrder
from kvlift.store.device_chunks import DeviceChunks, DroppedChunk
from kvlift.store.entries import (
    CHUNK_INFO,
    ChunkPin,
    IsErased,
    StoreLease,
    chunk_of,
    entry_of,
    pages_of,
    runs_of,
    split_runs,
)
from kvlift.store.evictor import Evictor
from kvlift.store.nodes import NumaAllocator
from kvlift.store.promises import PromiseTable
from kvlift.store.zeroer import PageZeroer
from kvlift.tiers.allocator import Run, RunAllocator
from kvlift.tiers.clock import clock as age_clock
from kvlift.tiers.tier import ChunkInfo, ClearScope, SpaceTally


class HostIndex:
    def __init__(
        self,
        capacity: int,
        clock: Callable[[], float],
        on_discard: Callable[[bytes], None] = lambda _: None,
        numa_allocator: NumaAllocator | None = None,
        zero_run: Callable[[Run], object] = lambda _: None,
    ) -> None:
        """`capacity` is in bytes. `on_discard` gets the key of each chunk that is evicted or erased."""
        self._allocator = numa_allocator or RunAllocator(capacity // PAGE)
        self._on_discard = on_discard
        self._clock = clock
        self.capacity_pages = self._allocator.capacity_pages
        self.zeroer = PageZeroer(self.capacity_pages, zero_run)
        self.zero_when_free: set[bytes] = set()
        """The entries of no stored chunk that were in use at the last `zero_free_pages`."""
        self.tally = SpaceTally()
        self.num_pins = 0
        self.must_wait_for: Callable[[bytes], bool] | None = None
        """Eviction stops at a chunk of which this is true, rather than take younger ones."""
        self._entries: dict[bytes, bytes] = {}
        self.order = TierOrder(self.capacity_pages, self._tenant_of)
        self.on_device = DeviceChunks(self.capacity_pages)
        self._kv_bytes = 0
        self._leases: set[StoreLease] = set()
        # By entry and not by key, because a discarded chunk's pages stay leased while its key is saved anew.
        self._ref_counts: Counter[bytes] = Counter()
        self._orphans: set[bytes] = set()
        """The entries of no stored chunk that are still leased or pinned. The last reference frees them."""
        self.promises = PromiseTable(self.capacity_pages // 2, clock, self._pages_of, self._tenant_of)
        self._evictor = Evictor(self, self._entries, self._ref_counts, numa_allocator)

    @property
    def keys(self) -> Collection[bytes]:
        return self._entries

    @property
    def free_pages(self) -> int:
        return self._allocator.free_pages

    @property
    def num_leases(self) -> int:
        return len(self._leases)

    def set_tenant_share(self, share: float) -> None:
        """Above this fraction of the arena, a tenant's own chunks are evicted first."""
        self.order.shares.set_share(share)
        if self.order.shares.are_enforced:
            self.promises.set_tenant_share(share * self.capacity_pages)

    def describe(self, key: bytes) -> ChunkInfo:
        return chunk_of(self._entries[key])

    def stored_or_dropped_entry(self, key: bytes) -> bytes:
        """For any key in the order of eviction."""
        return self._entries.get(key) or self.on_device.dropped[key].entry

    def saved_before(self, time: float) -> list[bytes]:
        return [key for key, entry in self._entries.items() if chunk_of(entry).saved_at < time]

    def keys_in(self, scope: ClearScope) -> list[bytes]:
        return [key for key, entry in self._entries.items() if scope.covers(key, entry[-TENANT_BYTES:])]

    def victims(self) -> Iterator[bytes]:
        """All keys, the next to be evicted first."""
        return filter(self._entries.__contains__, self.order.victims())

    def lookup(self, keys: Sequence[bytes]) -> bytes:
        """One byte for each key: 1 if its chunk is stored, else 0."""
        return bytes(map(self._entries.__contains__, keys))

    def touch(self, keys: Sequence[bytes]) -> None:
        dropped = self.on_device.dropped
        self.order.touch([key for key in keys if key in self._entries or key in dropped])

    def promise(self, keys: Sequence[bytes], is_renewal: bool = False) -> None:
        """Keep these chunks from eviction for a while, as far as half of the arena holds all promised ones."""
        stored_keys = [key for key in keys if key in self._entries]
        self.order.touch(stored_keys)
        self.promises.add(filterfalse(self.order.retained_keys.__contains__, stored_keys), is_renewal)

    def lease(self, lease: StoreLease, keys: Sequence[bytes]) -> bytes:
        """Add those of `keys` that are stored to `lease`, and return the place of each key."""
        found = [self._entries.get(key, NOWHERE) for key in keys]
        entries = [entry for entry in found if entry is not NOWHERE]
        self._ref_counts.update(entries)
        self._leases.add(lease)
        lease.keys += keys
        lease.entries += entries
        return b"".join([entry[: PLACE.size] for entry in found])

    def reserve(
        self,
        lease: StoreLease,
        keys: Sequence[bytes],
        sizes: Sequence[int],
        kv_bytes: int,
        contexts: Sequence[RequestContext] = (),
    ) -> bytes:
        """Add room for new chunks to `lease`. Return the places of as many leading chunks as room can be made for.

        Each chunk has the context of the request that computed it, or none has one.
        """
        self.promises.expire()
        page_counts = [(size + PAGE - 1) // PAGE for size in sizes]
        if not page_counts or max(page_counts) > self.capacity_pages:
            return b""
        contexts = contexts or [NO_REQUEST] * len(keys)
        # Evicting for all at once frees neighbours together, so the new chunks mostly become neighbours too.
        self._evictor.evict_for_batch(page_counts, contexts)
        places: list[bytes] = []
        now = age_clock.now()
        for key, num_pages, context in zip(keys, page_counts, contexts, strict=True):
            dropped = self.on_device.dropped.get(key)
            saved_at = chunk_of(dropped.entry).saved_at if dropped else now
            entry = self._allocate(ChunkInfo(num_pages, kv_bytes, saved_at, context.tenant))
            if not entry:
                break
            if context.is_second_save:
                lease.second_saves.add(key)
                if not dropped:
                    self.cancel_reservation(lease, entry)
            places.append(entry[: PLACE.size])
            lease.reserved.append((key, entry))
        lease.reserved_sizes += sizes[: len(places)]
        return b"".join(places)

    def cancel_reservation(self, lease: StoreLease, entry: bytes) -> None:
        """The chunk won't be stored, and whatever its client writes is zeroed when the lease ends."""
        lease.cancelled.add(entry)
        self.zero_when_free.add(entry)

    def cancel_reservations(self, is_erased: IsErased) -> None:
        for lease in self._leases:
            for key, entry in lease.reserved:
                if is_erased(key, chunk_of(entry).tenant):
                    self.cancel_reservation(lease, entry)

    def release(self, lease: StoreLease, commit: bool, goes_on: bool = False) -> None:
        """End a lease, or with `goes_on` a part that was taken from one. `commit` stores its reserved chunks."""
        named_keys = set(lease.keys)
        if lease.second_saves:
            named_keys -= lease.second_saves.difference(self.on_device.dropped)
            # A second save is no use of its chunks, in any tier.
            lease.keys = list(filterfalse(lease.second_saves.__contains__, lease.keys))
        for key, entry in lease.reserved:
            # Of two clients that wrote one chunk, the first to finish wins.
            if commit and key in named_keys and key not in self._entries and entry not in lease.cancelled:
                self._insert(key, entry)
                self.zero_when_free.discard(entry)
            else:
                self._free(entry)
        for entry in lease.entries:
            self._unref(entry)
        if not goes_on:
            self._leases.remove(lease)
        self.touch(lease.keys)
        # A save was made no promise.
        if not commit:
            self.promises.use(named_keys)

    def pin(self, key: bytes) -> ChunkPin:
        return self._pin(key, self._entries[key])

    def pin_new(self, key: bytes, chunk: ChunkInfo) -> ChunkPin | None:
        """Make room for a chunk from a lower tier. It is freed with the pin, unless the chunk has been admitted."""
        self.promises.expire()
        if chunk.num_pages > self.capacity_pages:
            return None
        entry = self._allocate(chunk)
        if not entry:
            return None
        self._orphans.add(entry)
        return self._pin(key, entry)

    def trim(self, pin: ChunkPin, chunk: ChunkInfo) -> None:
        """The room from `pin_new` has turned out to be for this chunk. Free the pages that it doesn't fill."""
        kept_runs, spare_runs = split_runs(pin.runs, chunk.num_pages)
        entry = entry_of(kept_runs, chunk)
        spare_entry = entry_of(spare_runs, chunk._replace(num_pages=pin.chunk.num_pages - chunk.num_pages))
        if pin.entry in self.zero_when_free:
            self.zero_when_free.remove(pin.entry)
            self.zero_when_free.update([entry, spare_entry] if spare_runs else [entry])
        if spare_runs:
            self._free(spare_entry)
        self._orphans.remove(pin.entry)
        self._orphans.add(entry)
        self._ref_counts[entry] = self._ref_counts.pop(pin.entry)
        pin.entry = entry
        pin.chunk = chunk
        pin.runs = kept_runs

    def admit(self, pin: ChunkPin, kv_bytes: int) -> bool:
        """Store the chunk that was read into the room from `pin_new`. False if it was saved anew meanwhile."""
        if pin.key in self._entries:
            return False
        self._orphans.remove(pin.entry)
        self.zero_when_free.discard(pin.entry)
        entry = pin.entry[: PLACE.size] + CHUNK_INFO.pack(*pin.chunk._replace(kv_bytes=kv_bytes))
        self._ref_counts[entry] = self._ref_counts.pop(pin.entry)
        pin.entry = entry
        self._insert(pin.key, entry)
        # It must stay until its load gets to it.
        self.promise([pin.key])
        return True

    def unpin(self, pin: ChunkPin) -> None:
        self.num_pins -= 1
        self._unref(pin.entry)

    def make_room(self, num_bytes: int) -> None:
        self.promises.expire()
        num_pages = num_bytes // PAGE - self._allocator.free_pages
        if num_pages <= 0:
            return
        # It isn't known yet whose chunks will come, and so whether they may take another tenant's room.
        self._evictor.evict(num_pages, self.order.surplus() if self.order.shares.are_enforced else None)

    def discard(self, key: bytes) -> None:
        if key in self._entries:
            self._remove(key)
        elif not self.on_device.dropped.pop(key, None):
            return
        self.order.forget(key)
        self._on_discard(key)

    def leave_to_device(self, key: bytes) -> None:
        """Free the pages of a chunk that an engine's own cache holds. It keeps its place in the order of eviction."""
        engine = self.on_device.duplicates[key]
        self.on_device.dropped[key] = DroppedChunk(engine, self._remove(key), self._clock())

    def forget_dropped(self, keys: Iterable[bytes]) -> None:
        """Those of these chunks that were left to an engine's own cache won't be taken back."""
        for key in filter(self.on_device.dropped.__contains__, keys):
            self.discard(key)

    def erase(self, keys: Sequence[bytes]) -> None:
        """Discard these chunks, and have their pages zeroed once no copy uses them."""
        # Any of those may be an earlier copy of such a chunk, or one that is being read.
        self.zero_when_free |= self._orphans
        self.forget_dropped(keys)
        for key in filter(self._entries.__contains__, keys):
            self.zero_when_free.add(self._entries[key])
            self.discard(key)

    def zero_free_pages(self) -> None:
        """Have all pages zeroed that hold no stored chunk: what is left of erased ones, and of evicted ones."""
        reserved_entries = {entry for lease in self._leases for _, entry in lease.reserved}
        self.zero_when_free = self._orphans | reserved_entries
        self.zeroer.start(self._allocator.holes())

    def gauges(self) -> dict[str, int]:
        self.promises.expire()
        return {
            "capacity_bytes": self.capacity_pages * PAGE,
            "chunks": len(self._entries),
            "kv_bytes": self._kv_bytes,
            "stored_bytes": (self.capacity_pages - self.free_pages) * PAGE,
            "promised_bytes": self.promises.num_pages * PAGE,
            "leases": self.num_leases,
        }

    def _allocate(self, chunk: ChunkInfo) -> bytes | None:
        """Return a new entry, for which others are evicted if need be."""
        self.order.shares.add(chunk.tenant, chunk.num_pages)
        runs = self._allocator.allocate(chunk.num_pages) or self._allocate_by_eviction(chunk)
        if not runs:
            self.order.shares.remove(chunk.tenant, chunk.num_pages)
            return None
        self.zeroer.before_use(runs)
        return entry_of(runs, chunk)

    def _allocate_by_eviction(self, chunk: ChunkInfo) -> list[Run] | None:
        pages_to_evict = max(1, chunk.num_pages - self.free_pages)
        runs = None
        while runs is None:
            if not self._evictor.evict(pages_to_evict, self.order.victims_for(chunk.tenant)):
                # If there is room enough but in too small holes, even retained chunks must not stop saves.
                is_fragmented = self.free_pages >= max(2 * chunk.num_pages, self.capacity_pages // 16)
                if not is_fragmented or not self._evictor.evict(chunk.num_pages, self.order.victims()):
                    return None
            # Each try walks past all that is held, so where the holes stay small the tries must be few.
            pages_to_evict = max(2 * pages_to_evict, chunk.num_pages // 8)
            runs = self._allocator.allocate(chunk.num_pages)
        return runs

    def _free(self, entry: bytes) -> None:
        runs = runs_of(entry)
        self.order.shares.remove(entry[-TENANT_BYTES:], pages_of(entry))
        self._allocator.free(runs)
        if entry in self.zero_when_free:
            self.zero_when_free.remove(entry)
            self.zeroer.add(runs)
        else:
            self.zeroer.note_freed(runs)

    def _insert(self, key: bytes, entry: bytes) -> None:
        self._entries[key] = entry
        self.on_device.dropped.pop(key, None)
        num_pages, kv_bytes, _, _ = CHUNK_INFO.unpack_from(entry, PLACE.size)
        self._kv_bytes += kv_bytes
        self.tally.add(key, num_pages)

    def _remove(self, key: bytes) -> bytes:
        """Take a chunk out of the arena, but not out of the order of eviction. Return its entry."""
        if key in self.promises.deadlines:
            self.promises.end(key)
        entry = self._entries.pop(key)
        self.on_device.duplicates.pop(key, None)
        num_pages, kv_bytes, _, _ = CHUNK_INFO.unpack_from(entry, PLACE.size)
        self._kv_bytes -= kv_bytes
        self.tally.remove(key, num_pages)
        if entry in self._ref_counts:
            self._orphans.add(entry)
        else:
            self._free(entry)
        return entry

    def _pin(self, key: bytes, entry: bytes) -> ChunkPin:
        self.num_pins += 1
        self._ref_counts[entry] += 1
        return ChunkPin(key, entry)

    def _unref(self, entry: bytes) -> None:
        self._ref_counts[entry] -= 1
        if not self._ref_counts[entry]:
            del self._ref_counts[entry]
            if entry in self._orphans:
                self._orphans.remove(entry)
                self._free(entry)

    def _pages_of(self, key: bytes) -> int:
        return pages_of(self._entries[key])

    def _tenant_of(self, key: bytes) -> bytes:
        return self.stored_or_dropped_entry(key)[-TENANT_BYTES:]
