"""A chunk's record in a folder's index file, and the entry that stands for it in memory.

A record has room for four runs, or for two runs and a tenant. So format 1's records, which have no tenant, are valid
in format 2, and a folder is upgraded without being rewritten. A chunk of more than two runs keeps its tenant in a
second record, which has no runs. Its pages pay for that, since the quota sets aside a record for every page.

An entry is plain bytes, which are small and which the garbage collector doesn't track.
"""

import math
import struct
import zlib
from typing import NamedTuple

from kvlift.core.places import MAX_RUNS
from kvlift.core.tenants import TENANT_BYTES, UNKNOWN_TENANT
from kvlift.tiers.allocator import Run
from kvlift.tiers.tier import ChunkInfo

_RUN = struct.Struct("<II")
_SLOT_AND_MINUTE = struct.Struct("<II")
_RUNS_BESIDE_TENANT = 2
_RUN_BYTES_BESIDE_TENANT = _RUN.size * _RUNS_BESIDE_TENANT

RECORD = struct.Struct(f"<32s12s{_RUN.size * MAX_RUNS}sII")
"""The key, the time of the save with the KV's size, the runs, a CRC of all those, and the minute of the last use.

The CRC leaves the minute out, so that a crash halfway through updating it spoils nothing.
"""
EMPTY_RECORD = bytes(RECORD.size)
HAS_TENANT = 0xFFFFFFFF
"""The CRC is XORed with this if a tenant takes the place of the last two runs."""
_CRC_OFFSET = RECORD.size - 8

ENTRY_FRONT = struct.Struct("<IIdI")
"""An entry's slot, the minute of the last use, the time of the save and the KV's size. Its tenant and runs follow."""
MINUTE_OFFSET = 4
BODY_OFFSET = 8
ENTRY_TENANT = slice(ENTRY_FRONT.size, ENTRY_FRONT.size + TENANT_BYTES)


class ParsedIndex(NamedTuple):
    entries: dict[bytes, bytes]
    """By key."""
    tenant_slots: dict[bytes, int]
    """By key, the slots of the second records."""
    free_slots: list[int]
    """All that hold neither, in order."""
    damaged_slots: list[int]
    """Those of the free slots that aren't empty."""


def parse_records(records: bytes) -> ParsedIndex:
    """A record counts as damaged if its CRC is wrong, or if an earlier one of its kind has its key."""
    parsed = ParsedIndex({}, {}, [], [])
    entries = parsed.entries
    second_records = []
    whole_records = memoryview(records)[: len(records) - len(records) % RECORD.size]
    for slot, (key, time_and_size, runs, crc, minute) in enumerate(RECORD.iter_unpack(whole_records)):
        crc_difference = crc ^ zlib.crc32(key + time_and_size + runs)
        tenant = UNKNOWN_TENANT
        if crc_difference == HAS_TENANT:
            tenant = runs[_RUN_BYTES_BESIDE_TENANT:]
            runs = runs[:_RUN_BYTES_BESIDE_TENANT]
        num_runs = (len(runs.rstrip(b"\0")) + _RUN.size - 1) // _RUN.size
        if crc_difference == HAS_TENANT and not num_runs:
            second_records.append((slot, key, tenant))
        elif crc_difference in (0, HAS_TENANT) and key not in entries:
            entries[key] = _SLOT_AND_MINUTE.pack(slot, minute) + time_and_size + tenant + runs[: _RUN.size * num_runs]
        else:
            parsed.free_slots.append(slot)
            if crc or any(key):
                parsed.damaged_slots.append(slot)
    for slot, key, tenant in second_records:
        _apply_second_record(parsed, slot, key, tenant)
    parsed.free_slots.sort()
    return parsed


def needs_second_record(tenant: bytes, runs: list[Run]) -> bool:
    return tenant != UNKNOWN_TENANT and len(runs) > _RUNS_BESIDE_TENANT


def pack_entry(slot: int, minute: int, chunk: ChunkInfo, runs: list[Run]) -> bytes:
    front = ENTRY_FRONT.pack(slot, minute, chunk.saved_at, chunk.kv_bytes)
    return front + chunk.tenant + b"".join(_RUN.pack(*run) for run in runs)


def pack_record(key: bytes, entry: bytes) -> tuple[int, bytes]:
    """Return the entry's slot, and the record that belongs there."""
    slot, minute = _SLOT_AND_MINUTE.unpack_from(entry)
    time_and_size = entry[BODY_OFFSET : ENTRY_FRONT.size]
    runs = entry[ENTRY_TENANT.stop :]
    if len(runs) > _RUN_BYTES_BESIDE_TENANT:
        return slot, _pack(key, time_and_size, runs, 0, minute)
    runs_and_tenant = runs.ljust(_RUN_BYTES_BESIDE_TENANT, b"\0") + entry[ENTRY_TENANT]
    return slot, _pack(key, time_and_size, runs_and_tenant, HAS_TENANT, minute)


def pack_second_record(key: bytes, tenant: bytes) -> bytes:
    return _pack(key, b"", bytes(_RUN_BYTES_BESIDE_TENANT) + tenant, HAS_TENANT, 0)


def entry_runs(entry: bytes) -> list[Run]:
    return list(_RUN.iter_unpack(entry[ENTRY_TENANT.stop :]))


def entry_slot(entry: bytes) -> int:
    return int(ENTRY_FRONT.unpack_from(entry)[0])


def entry_saved_at(entry: bytes) -> float:
    return float(ENTRY_FRONT.unpack_from(entry)[2])


def is_plausible(entry: bytes) -> bool:
    """Whether the entry has runs, and a time without which it would never expire."""
    return len(entry) > ENTRY_TENANT.stop and math.isfinite(ENTRY_FRONT.unpack_from(entry)[2])


def _pack(key: bytes, time_and_size: bytes, runs: bytes, crc_mask: int, minute: int) -> bytes:
    crc = zlib.crc32(RECORD.pack(key, time_and_size, runs, 0, 0)[:_CRC_OFFSET])
    return RECORD.pack(key, time_and_size, runs, crc ^ crc_mask, minute)


def _apply_second_record(parsed: ParsedIndex, slot: int, key: bytes, tenant: bytes) -> None:
    """A key covers its salt, so even a record that is left from an earlier copy of the chunk has the right tenant."""
    entry = parsed.entries.get(key)
    if entry and key not in parsed.tenant_slots and needs_second_record(tenant, entry_runs(entry)):
        parsed.entries[key] = entry[: ENTRY_TENANT.start] + tenant + entry[ENTRY_TENANT.stop :]
        parsed.tenant_slots[key] = slot
    else:
        parsed.free_slots.append(slot)
        parsed.damaged_slots.append(slot)
