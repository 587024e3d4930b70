"""Which chunks one folder holds, and where. A state machine: it reads and yields records, but does no I/O.

A chunk's record is written after its bytes, and cleared some time after it is evicted. So a record may outlive
its bytes, which the chunk's checksum shows, but a chunk that was synced is never lost to a crash.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from itertools import filterfalse, islice

from kvlift.core.places import MAX_RUNS
from kvlift.eviction import Order
from kvlift.tiers.arena import Arena, Run
from kvlift.tiers.clock import clock
from kvlift.tiers.tier import Chunk, Tally

RECORD = struct.Struct(f"<32s{12 + 8 * MAX_RUNS}sII")
"""The key; the birth, the KV's bytes and the runs; a CRC of those; and the minute of the last use.

The CRC leaves the last out, so that a crash halfway through updating it spoils nothing.
"""
EMPTY = bytes(RECORD.size)
MAX_SKIPPED = 1024
"""How many overhanging chunks the search for a victim passes over, since the store waits for it."""

# An entry is plain bytes, which are small and which the garbage collector doesn't track: the slot of its
# record, the last use, then the record's middle without its unused runs.
_FRONT, _RUN = struct.Struct("<IIdI"), struct.Struct("<II")


class Catalog:
    def __init__(self, pages: int, records: bytes, written_pages: int) -> None:
        """Records that are damaged, overlap or lie beyond the `written_pages` are left out.

        Those that lie beyond `pages` *overhang*: they can be read, but their room is never used again.
        """
        self.tally = Tally()
        self.changes: dict[int, bytes] = {}
        """By slot, the records that differ from those on disk."""
        self.doomed: list[Run] = []
        """Erased pages, which must be destroyed before they are used again."""
        self._littered = True
        self.order = Order[bytes]()
        self._slots = len(records) // RECORD.size
        self._free_slots: list[int] = []
        self.max_slots: int | None = None
        """While the index can't grow."""
        self.entries = dict(self._parse(records))
        used = self._claim_runs(written_pages)
        self.arena = Arena(pages, _before(pages, used))
        if written_pages > pages:
            self.doomed += _beyond(pages, Arena(written_pages, used).holes())
        # Of those last used in one minute, the younger go first: they are a prefix's tail.
        fronts = {key: _FRONT.unpack_from(entry) for key, entry in self.entries.items()}
        self.order.touch(sorted(fronts, key=lambda key: (-fronts[key][1], fronts[key][2])))

    def describe(self, key: bytes) -> Chunk:
        _, _, born, kv_bytes = _FRONT.unpack_from(entry := self.entries[key])
        return Chunk(sum(pages for _, pages in _runs(entry)), kv_bytes, born)

    def born(self, key: bytes) -> float:
        return float(_FRONT.unpack_from(self.entries[key])[2])

    def born_outside(self, earliest: float, latest: float) -> list[bytes]:
        return [key for key, entry in self.entries.items() if not earliest <= _FRONT.unpack_from(entry)[2] <= latest]

    def overhangs(self, key: bytes) -> bool:
        return key in self.entries and max(map(sum, self.runs(key))) > self.arena.pages

    def runs(self, key: bytes) -> list[Run]:
        return _runs(self.entries[key])

    def touch(self, keys: Sequence[bytes]) -> None:
        entries, minute = self.entries, _minute().to_bytes(4, "little")
        self.order.touch(stored := [*filter(entries.__contains__, keys)])
        for key in stored:
            if not (entry := entries[key]).startswith(minute, 4):
                self._record(key, entry[:4] + minute + entry[8:])

    def take(self, pages: int, evict: bool = True, spare_overhanging: bool = False) -> list[Run] | None:
        """Room for a chunk, by eviction if need be.

        Evicting an overhanging chunk frees no room. That is right only if it has nowhere to move to, since
        otherwise it would push out a more recent one.
        """
        while (runs := self.arena.take(pages)) is None:
            if not evict or (oldest := self._next_victim(spare_overhanging)) is None or pages > self.arena.pages:
                return None
            # Smaller chunks have left only small holes, and going on by age could empty most of the file.
            shredded = self.arena.free >= max(2 * pages, self.arena.pages // 16)
            for victim in (shredded and self._beside_largest_hole(pages)) or [oldest]:
                self._evict(victim)
        return runs

    def give(self, runs: Sequence[Run]) -> None:
        self.arena.give(_before(self.arena.pages, runs))

    def add(self, key: bytes, chunk: Chunk, runs: list[Run]) -> None:
        """A chunk that is here already has moved, and keeps its place in the order."""
        if key in self.entries:
            slot, minute, _, _ = _FRONT.unpack_from(self.entries[key])
            self.tally.add(key, -self.describe(key).pages)
            self.doomed += self.runs(key)
        elif (slot := self._take_slot()) is not None:
            minute = _minute()
            self.order.touch([key])
        else:
            self.doomed += runs
            return
        front = _FRONT.pack(slot, minute, chunk.born, chunk.kv_bytes)
        self._record(key, front + b"".join(_RUN.pack(*run) for run in runs))
        self.tally.add(key, chunk.pages)

    def scrub(self) -> None:
        """Free pages may still hold chunks that were evicted, or whose records were lost."""
        if self._littered:
            self.doomed += self.arena.take_all()
            self._littered = False

    def erase(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if key in self.entries:
                self.doomed += self._remove(key)

    def drop_oldest(self, pages: int) -> int:
        """Erase chunks of so many pages, or all. Returns their number."""
        victims = []
        for key in self.order.victims():
            if pages <= 0:
                break
            victims.append(key)
            pages -= self.describe(key).pages
        self.erase(victims)
        return len(victims)

    def limit_slots(self, count: int) -> bool:
        """Keep all records in the first `count` slots, by eviction if need be. Returns whether any were beyond."""
        if self._slots <= count:
            return False
        while len(self.entries) > count:
            self._evict(next(self.order.victims()))
        self._slots, self._free_slots = count, [slot for slot in self._free_slots if slot < count]
        self.changes = {slot: record for slot, record in self.changes.items() if slot < count}
        for key in [key for key, entry in self.entries.items() if _FRONT.unpack_from(entry)[0] >= count]:
            self._record(key, self._free_slots.pop().to_bytes(4, "little") + self.entries[key][4:])
        return True

    def _next_victim(self, spare_overhanging: bool) -> bytes | None:
        candidates = islice(self.order.victims(), MAX_SKIPPED)
        return next(filterfalse(self.overhangs, candidates) if spare_overhanging else candidates, None)

    def _take_slot(self) -> int | None:
        if not self._free_slots and (self.max_slots is None or self._slots < self.max_slots):
            self._free_slots.append(self._slots)
            self._slots += 1
        if not self._free_slots and self.entries:
            self._evict(next(self.order.victims()))
        return self._free_slots.pop() if self._free_slots else None

    def _evict(self, key: bytes) -> None:
        runs = self._remove(key)
        self.give(runs)
        self.doomed += _beyond(self.arena.pages, runs)
        self._littered = True

    def _record(self, key: bytes, entry: bytes) -> None:
        self.entries[key] = entry
        slot, minute = _RUN.unpack_from(entry)
        crc = zlib.crc32(RECORD.pack(key, entry[8:], 0, 0)[:-8])
        self.changes[slot] = RECORD.pack(key, entry[8:], crc, minute)

    def _beside_largest_hole(self, pages: int) -> list[bytes]:
        # This reads every entry, so it makes room for several such chunks at once.
        size = max(pages, min(8 * pages, self.arena.pages // 32))
        first = min(self.arena.largest_hole[0], self.arena.pages - size)
        beside = [key for key in self.entries if any(first - n < at < first + size for at, n in self.runs(key))]
        return [*filterfalse(self.overhangs, beside)]

    def _remove(self, key: bytes) -> list[Run]:
        runs = _runs(entry := self.entries.pop(key))
        self.order.forget(key)
        self.tally.add(key, -sum(pages for _, pages in runs))
        self._clear(_FRONT.unpack_from(entry)[0])
        return runs

    def _clear(self, slot: int) -> None:
        self.changes[slot] = EMPTY
        self._free_slots.append(slot)

    def _parse(self, records: bytes) -> Iterator[tuple[bytes, bytes]]:
        view, seen = memoryview(records)[: self._slots * RECORD.size], set()
        for slot, (key, middle, crc, minute) in enumerate(RECORD.iter_unpack(view)):
            if crc == zlib.crc32(middle, zlib.crc32(key)) and key not in seen:
                seen.add(key)
                used = -(-len(middle[12:].rstrip(b"\0")) // _RUN.size)
                yield key, _RUN.pack(slot, minute) + middle[: 12 + _RUN.size * used]
            elif crc or any(key):
                self._clear(slot)
            else:
                self._free_slots.append(slot)

    def _claim_runs(self, written_pages: int) -> list[Run]:
        """The runs in use, in order."""
        runs = sorted((start, pages, key) for key, entry in self.entries.items() for start, pages in _runs(entry))
        bad, end = {key for key, entry in self.entries.items() if not _is_plausible(entry)}, 0
        for start, pages, key in runs:
            if start < end or not start < start + pages <= written_pages:
                bad.add(key)
            else:
                end = start + pages
        for key in bad:
            self._clear(_FRONT.unpack_from(self.entries.pop(key))[0])
        for key in self.entries:
            self.tally.add(key, self.describe(key).pages)
        return [(start, pages) for start, pages, key in runs if key not in bad]


def _is_plausible(entry: bytes) -> bool:
    """One without a time of birth would never expire."""
    return len(entry) > _FRONT.size and math.isfinite(_FRONT.unpack_from(entry)[2])


def _before(end: int, runs: Sequence[Run]) -> list[Run]:
    return [(start, min(pages, end - start)) for start, pages in runs if start < end]


def _beyond(end: int, runs: Sequence[Run]) -> list[Run]:
    return [(max(start, end), start + pages - max(start, end)) for start, pages in runs if start + pages > end]


def _minute() -> int:
    return int(clock.now() // 60)


def _runs(entry: bytes) -> list[Run]:
    return [*_RUN.iter_unpack(entry[_FRONT.size :])]
