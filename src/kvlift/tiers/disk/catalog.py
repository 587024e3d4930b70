"""Which chunks one folder holds, and where. A state machine: it reads and yields records, but does no I/O.

A chunk's record is written after its bytes, and cleared before they are overwritten. So a crash never loses a chunk
that was synced, and never leaves a record over another chunk's bytes.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import islice

from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.eviction import TierOrder
from kvlift.tiers.allocator import Run, RunAllocator
from kvlift.tiers.clock import clock
from kvlift.tiers.disk.records import (
    BODY_OFFSET,
    EMPTY_RECORD,
    ENTRY_FRONT,
    ENTRY_TENANT,
    MINUTE_OFFSET,
    RECORD,
    entry_runs,
    entry_saved_at,
    entry_slot,
    is_plausible,
    needs_second_record,
    pack_entry,
    pack_record,
    pack_second_record,
    parse_records,
)
from kvlift.tiers.disk.stale_records import StaleRecords
from kvlift.tiers.tier import ChunkInfo, SpaceTally

MAX_SKIPPED = 1024
"""How many chunks beyond the quota the search for a victim passes over, since the store waits for it."""


class DiskCatalog:
    def __init__(self, capacity_pages: int, records: bytes, written_pages: int) -> None:
        """Records that are damaged, overlap or lie beyond the file's `written_pages` are left out.

        Chunks past `capacity_pages` are *beyond the quota*: they can be read, but their room is never used again.
        """
        parsed = parse_records(records)
        self.entries = parsed.entries
        self.on_change: Callable[[bytes], object] = lambda _: None
        """It gets the key of each chunk that has been added or removed."""
        self.tally = SpaceTally()
        self.order = TierOrder(capacity_pages, lambda key: parsed.entries[key][ENTRY_TENANT])
        self.unsaved_records = dict.fromkeys(parsed.damaged_slots, EMPTY_RECORD)
        """By slot, the records that differ from those on disk."""
        self.stale_records = StaleRecords()
        self.runs_to_destroy: list[Run] = []
        """Erased pages, which must be destroyed before they are used again."""
        self.max_slots: int | None = None
        """It is set while the index file can't grow."""
        self._num_slots = len(records) // RECORD.size
        self._free_slots = parsed.free_slots
        self._tenant_slots = parsed.tenant_slots
        """By key, the slots of the second records, which hold only a tenant."""
        self._free_pages_may_hold_kv = True
        used_runs = self._drop_bad_entries(written_pages)
        self.allocator = RunAllocator(capacity_pages, _parts_before(capacity_pages, used_runs))
        if written_pages > capacity_pages:
            holes = RunAllocator(written_pages, used_runs).holes()
            self.runs_to_destroy += _parts_beyond(capacity_pages, holes)
        for key in self.entries:
            self._count(key, self.describe(key))
        self.order.touch(sorted(self.entries, key=self._recency_rank))

    def describe(self, key: bytes) -> ChunkInfo:
        entry = self.entries[key]
        _, _, saved_at, kv_bytes = ENTRY_FRONT.unpack_from(entry)
        num_pages = sum(run_pages for _, run_pages in entry_runs(entry))
        return ChunkInfo(num_pages, kv_bytes, saved_at, entry[ENTRY_TENANT])

    def keys_of(self, tenants: Collection[bytes]) -> list[bytes]:
        return [key for key, entry in self.entries.items() if entry[ENTRY_TENANT] in tenants]

    def runs(self, key: bytes) -> list[Run]:
        return entry_runs(self.entries[key])

    def saved_at(self, key: bytes) -> float:
        return entry_saved_at(self.entries[key])

    def saved_outside(self, earliest: float, latest: float) -> list[bytes]:
        keys = []
        for key, entry in self.entries.items():
            _, _, saved_at, _ = ENTRY_FRONT.unpack_from(entry)
            if not earliest <= saved_at <= latest:
                keys.append(key)
        return keys

    def is_beyond_quota(self, key: bytes) -> bool:
        if key not in self.entries:
            return False
        end = max(start + num_pages for start, num_pages in self.runs(key))
        return end > self.allocator.capacity_pages

    def touch(self, keys: Sequence[bytes]) -> None:
        entries = self.entries
        stored_keys = list(filter(entries.__contains__, keys))
        self.order.touch(stored_keys)
        minute = _current_minute().to_bytes(4, "little")
        for key in stored_keys:
            entry = entries[key]
            if not entry.startswith(minute, MINUTE_OFFSET):
                self._set_entry(key, entry[:MINUTE_OFFSET] + minute + entry[BODY_OFFSET:])

    def allocate(
        self, num_pages: int, evict: bool = True, spare_beyond_quota: bool = False, tenant: bytes = UNKNOWN_TENANT
    ) -> list[Run] | None:
        """Room for a chunk of this tenant's, by eviction if need be.

        Evicting a chunk beyond the quota frees no room. That is right only if it has nowhere to move to, since
        otherwise it would push out a more recent one.
        """
        allocator = self.allocator
        while (runs := allocator.allocate(num_pages)) is None:
            if not evict:
                return None
            oldest_key = self._next_victim(spare_beyond_quota, tenant)
            if oldest_key is None or num_pages > allocator.capacity_pages:
                return None
            victims = []
            if allocator.free_pages >= max(2 * num_pages, allocator.capacity_pages // 16):
                # Smaller chunks have left only small holes, and going on by age could empty most of the file.
                victims = self._beside_largest_hole(num_pages)
            for key in victims or [oldest_key]:
                self._evict(key)
        return runs

    def free(self, runs: Sequence[Run]) -> None:
        self.allocator.free(_parts_before(self.allocator.capacity_pages, runs))

    def add(self, key: bytes, chunk: ChunkInfo, runs: list[Run]) -> None:
        """Record a chunk that has been written. One that is here already has moved, and keeps its turn for eviction."""
        has_second_record = needs_second_record(chunk.tenant, runs)
        if not self._make_room_for_records(key, 2 if has_second_record else 1):
            self.runs_to_destroy += runs
            return
        if key in self.entries:
            slot, minute, _, _ = ENTRY_FRONT.unpack_from(self.entries[key])
            self._uncount(key)
            self.runs_to_destroy += self.runs(key)
            self._clear_second_record(key)
        else:
            slot = self._allocate_slot()
            minute = _current_minute()
            self.order.touch([key])
        self._set_entry(key, pack_entry(slot, minute, chunk, runs))
        if has_second_record:
            self._add_second_record(key)
        self._count(key, chunk)
        self.on_change(key)

    def scrub(self) -> None:
        """Have all free pages destroyed. They may still hold chunks that were evicted, or whose records were lost."""
        if self._free_pages_may_hold_kv:
            self.runs_to_destroy += self.allocator.allocate_all()
            self._free_pages_may_hold_kv = False

    def erase(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if key in self.entries:
                self.runs_to_destroy += self._remove(key)

    def erase_oldest(self, num_pages: int) -> int:
        """Erase chunks of so many pages, or all. Return their number."""
        victims = []
        for key in self.order.victims():
            if num_pages <= 0:
                break
            victims.append(key)
            num_pages -= self.describe(key).num_pages
        self.erase(victims)
        return len(victims)

    def limit_slots(self, num_slots: int) -> bool:
        """Keep all records in the first `num_slots`, by eviction if need be. Return whether there were more slots."""
        if self._num_slots <= num_slots:
            return False
        while self._num_records > num_slots:
            self._evict(next(self.order.victims()))
        self._num_slots = num_slots
        self._free_slots = [slot for slot in self._free_slots if slot < num_slots]
        self.unsaved_records = {slot: record for slot, record in self.unsaved_records.items() if slot < num_slots}
        keys_to_move = [key for key, entry in self.entries.items() if entry_slot(entry) >= num_slots]
        for key in keys_to_move:
            new_slot = self._free_slots.pop().to_bytes(4, "little")
            self._set_entry(key, new_slot + self.entries[key][MINUTE_OFFSET:])
        for key in [key for key, slot in self._tenant_slots.items() if slot >= num_slots]:
            self._add_second_record(key)
        return True

    @property
    def _num_records(self) -> int:
        return len(self.entries) + len(self._tenant_slots)

    def _recency_rank(self, key: bytes) -> tuple[int, float]:
        """The last used sort first. Within one minute, the younger are evicted first: they are a prefix's tail."""
        _, minute, saved_at, _ = ENTRY_FRONT.unpack_from(self.entries[key])
        return -minute, saved_at

    def _next_victim(self, spare_beyond_quota: bool, tenant: bytes) -> bytes | None:
        for key in islice(self.order.victims_for(tenant), MAX_SKIPPED):
            if not spare_beyond_quota or not self.is_beyond_quota(key):
                return key
        return None

    def _beside_largest_hole(self, num_pages: int) -> list[bytes]:
        """The chunks whose eviction widens the largest hole enough for a chunk of `num_pages`."""
        capacity_pages = self.allocator.capacity_pages
        # This reads every entry, so it makes room for several such chunks at once.
        wanted_pages = max(num_pages, min(8 * num_pages, capacity_pages // 32))
        hole_start, _ = self.allocator.largest_hole
        wanted_start = min(hole_start, capacity_pages - wanted_pages)
        wanted_end = wanted_start + wanted_pages
        keys = []
        for key, entry in self.entries.items():
            overlaps = any(start < wanted_end and wanted_start < start + size for start, size in entry_runs(entry))
            if overlaps and not self.is_beyond_quota(key):
                keys.append(key)
        return keys

    def _make_room_for_records(self, key: bytes, num_records: int) -> bool:
        """Evict until this chunk can have so many records, if the index can't grow. Return whether it can."""
        if self.max_slots is None:
            return True
        while True:
            num_own_records = (key in self.entries) + (key in self._tenant_slots)
            if self._num_records - num_own_records + num_records <= max(self.max_slots, self._num_slots):
                return True
            if not self.entries:
                return False
            self._evict(next(self.order.victims()))

    def _allocate_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._num_slots += 1
        return self._num_slots - 1

    def _add_second_record(self, key: bytes) -> None:
        slot = self._allocate_slot()
        self._tenant_slots[key] = slot
        self.unsaved_records[slot] = pack_second_record(key, self.entries[key][ENTRY_TENANT])

    def _clear_second_record(self, key: bytes) -> None:
        if key in self._tenant_slots:
            self._clear_slot(self._tenant_slots.pop(key))

    def _count(self, key: bytes, chunk: ChunkInfo) -> None:
        self.tally.add(key, chunk.num_pages)
        self.order.shares.add(chunk.tenant, chunk.num_pages)

    def _uncount(self, key: bytes) -> None:
        chunk = self.describe(key)
        self.tally.remove(key, chunk.num_pages)
        self.order.shares.remove(chunk.tenant, chunk.num_pages)

    def _set_entry(self, key: bytes, entry: bytes) -> None:
        self.entries[key] = entry
        slot, record = pack_record(key, entry)
        self.unsaved_records[slot] = record

    def _evict(self, key: bytes) -> None:
        runs = self._remove(key)
        self.free(runs)
        self.runs_to_destroy += _parts_beyond(self.allocator.capacity_pages, runs)
        self._free_pages_may_hold_kv = True

    def _remove(self, key: bytes) -> list[Run]:
        self._uncount(key)
        entry = self.entries.pop(key)
        runs = entry_runs(entry)
        self.order.forget(key)
        self._clear_slot(entry_slot(entry))
        self.stale_records.add(entry_slot(entry))
        self._clear_second_record(key)
        self.on_change(key)
        return runs

    def _clear_slot(self, slot: int) -> None:
        self.unsaved_records[slot] = EMPTY_RECORD
        self._free_slots.append(slot)

    def _drop_bad_entries(self, written_pages: int) -> list[Run]:
        """Drop the entries that can't be right, and return the runs of all others, in order."""
        bad_keys = {key for key, entry in self.entries.items() if not is_plausible(entry)}
        runs = sorted((start, size, key) for key, entry in self.entries.items() for start, size in entry_runs(entry))
        previous_end = 0
        for start, size, key in runs:
            if size and start >= previous_end and start + size <= written_pages:
                previous_end = start + size
            else:
                bad_keys.add(key)
        for key in bad_keys:
            self._clear_slot(entry_slot(self.entries.pop(key)))
            self._clear_second_record(key)
        return [(start, size) for start, size, key in runs if key not in bad_keys]


def _parts_before(limit: int, runs: Sequence[Run]) -> list[Run]:
    return [(start, min(size, limit - start)) for start, size in runs if start < limit]


def _parts_beyond(limit: int, runs: Sequence[Run]) -> list[Run]:
    parts = []
    for start, size in runs:
        end = start + size
        if end > limit:
            part_start = max(start, limit)
            parts.append((part_start, end - part_start))
    return parts


def _current_minute() -> int:
    return int(clock.now() // 60)
