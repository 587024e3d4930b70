"""A chunk's record in a folder's index file, and the entry that stands for it in memory.

Both have the same *body*: when the chunk was saved, the size of its KV, and its runs. An entry is plain bytes, which
are small and which the garbage collector doesn't track: the slot of its record, the minute of the last use, and then
the body without its unused runs.
"""

import math
import struct
import zlib
from typing import NamedTuple

from kvlift.core.places import MAX_RUNS
from kvlift.tiers.allocator import Run
from kvlift.tiers.tier import ChunkInfo

_RUN = struct.Struct("<II")
_SLOT_AND_MINUTE = struct.Struct("<II")
_BODY_BEFORE_RUNS = struct.calcsize("<dI")

RECORD = struct.Struct(f"<32s{_BODY_BEFORE_RUNS + _RUN.size * MAX_RUNS}sII")
"""The key, the body, a CRC of those two, and the minute of the last use.

The CRC leaves the minute out, so that a crash halfway through updating it spoils nothing.
"""
EMPTY_RECORD = bytes(RECORD.size)
_CRC_OFFSET = RECORD.size - 8

ENTRY_FRONT = struct.Struct("<IIdI")
"""An entry's fields before its runs: the slot, the minute of the last use, the time of the save and the KV's size."""
MINUTE_OFFSET = 4
BODY_OFFSET = 8


class ParsedIndex(NamedTuple):
    entries: dict[bytes, bytes]
    """By key."""
    free_slots: list[int]
    """All that hold no entry, in order."""
    damaged_slots: list[int]
    """Those of the free slots that aren't empty."""


def parse_records(records: bytes) -> ParsedIndex:
    """A record counts as damaged if its CRC is wrong, or if an earlier one has its key."""
    entries: dict[bytes, bytes] = {}
    free_slots = []
    damaged_slots = []
    whole_records = memoryview(records)[: len(records) - len(records) % RECORD.size]
    for slot, (key, body, crc, minute) in enumerate(RECORD.iter_unpack(whole_records)):
        if crc == zlib.crc32(body, zlib.crc32(key)) and key not in entries:
            run_bytes = len(body[_BODY_BEFORE_RUNS:].rstrip(b"\0"))
            num_runs = (run_bytes + _RUN.size - 1) // _RUN.size
            entries[key] = _SLOT_AND_MINUTE.pack(slot, minute) + body[: _BODY_BEFORE_RUNS + _RUN.size * num_runs]
            continue
        free_slots.append(slot)
        if crc or any(key):
            damaged_slots.append(slot)
    return ParsedIndex(entries, free_slots, damaged_slots)


def pack_entry(slot: int, minute: int, chunk: ChunkInfo, runs: list[Run]) -> bytes:
    front = ENTRY_FRONT.pack(slot, minute, chunk.saved_at, chunk.kv_bytes)
    return front + b"".join(_RUN.pack(*run) for run in runs)


def pack_record(key: bytes, entry: bytes) -> tuple[int, bytes]:
    """Return the entry's slot, and the record that belongs there."""
    slot, minute = _SLOT_AND_MINUTE.unpack_from(entry)
    body = entry[BODY_OFFSET:]
    crc = zlib.crc32(RECORD.pack(key, body, 0, 0)[:_CRC_OFFSET])
    return slot, RECORD.pack(key, body, crc, minute)


def entry_runs(entry: bytes) -> list[Run]:
    return list(_RUN.iter_unpack(entry[ENTRY_FRONT.size :]))


def entry_slot(entry: bytes) -> int:
    return int(ENTRY_FRONT.unpack_from(entry)[0])


def entry_saved_at(entry: bytes) -> float:
    return float(ENTRY_FRONT.unpack_from(entry)[2])


def is_plausible(entry: bytes) -> bool:
    """Whether the entry has runs, and a time without which it would never expire."""
    return len(entry) > ENTRY_FRONT.size and math.isfinite(ENTRY_FRONT.unpack_from(entry)[2])
