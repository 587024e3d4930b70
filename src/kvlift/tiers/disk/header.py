"""The first page of an index file: the format's version, the clock's lead, the key's id, and who holds the folder."""

import struct
import zlib

from kvlift.core.places import PAGE
from kvlift.tiers.encryption import KEY_ID_BYTES, NO_KEY_ID

MAGIC = b"KVLIFTIX"
VERSION = 2
HEADER = struct.Struct("<8sI")
"""The magic and the version. A CRC of both follows."""
CLOCK_LEAD_OFFSET = 16
_CLOCK_LEAD = struct.Struct("<d")
"""`AgeClock.lead`. A CRC of it follows."""
KEY_ID_OFFSET = 28
"""Of the id of the key that the folder's chunks are encrypted with. A CRC of it follows."""
_HOLDER = slice(64, 320)


def pack_header(clock_lead: float, key_id: bytes | None, holder: str) -> bytes:
    front = _pack_version(VERSION) + pack_clock_lead(clock_lead)
    if key_id is not None:
        front += pack_key_id(key_id)
    page = front.ljust(_HOLDER.start, b"\0") + holder.encode()
    return page.ljust(PAGE, b"\0")


def pack_clock_lead(lead: float) -> bytes:
    return _with_crc(_CLOCK_LEAD.pack(lead))


def pack_key_id(key_id: bytes) -> bytes:
    return _with_crc(key_id)


def read_version(page: bytes) -> int | None:
    """None if the header is missing or damaged."""
    _, version = HEADER.unpack_from(page)
    if not page.startswith(_pack_version(version)):
        return None
    return int(version)


def read_clock_lead(page: bytes) -> float:
    """0 if the field is missing or damaged."""
    (lead,) = _CLOCK_LEAD.unpack_from(page, CLOCK_LEAD_OFFSET)
    if not page.startswith(pack_clock_lead(lead), CLOCK_LEAD_OFFSET):
        return 0.0
    return float(lead)


def read_key_id(page: bytes) -> bytes | None:
    """None if the field is missing or damaged. Format 1 has no encryption."""
    if read_version(page) == 1:
        return NO_KEY_ID
    key_id = page[KEY_ID_OFFSET : KEY_ID_OFFSET + KEY_ID_BYTES]
    if not page.startswith(pack_key_id(key_id), KEY_ID_OFFSET):
        return None
    return key_id


def read_holder(page: bytes) -> str:
    return page[_HOLDER].rstrip(b"\0").decode(errors="replace")


def _pack_version(version: int) -> bytes:
    return _with_crc(HEADER.pack(MAGIC, version))


def _with_crc(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")
