"""The messages between a client and the store: length-prefixed msgpack on a Unix socket.

The store speaks first, with a `Welcome` that carries the arena's file descriptor. From then on it
answers requests in order. Those that don't name an answer get none.
"""

import struct
from typing import Annotated, Any

import msgspec

from kvlift.keys import KEY_BYTES

VERSION = 2
PAGE = 4096
MAX_RUNS = 4
MAX_KEYS = 1 << 18
MAX_FRAME = 32 << 20
MAX_CLIENTS = 256
MAX_LEASES = 4096

PLACE = struct.Struct(f"<{2 * MAX_RUNS}I")
Place = tuple[int, ...]
"""Where a chunk lies: (first page, pages) for each run, padded with zeros. Its bytes fill the runs in order."""
NOWHERE = bytes(PLACE.size)
LENGTH = struct.Struct("<I")

Key = Annotated[bytes, msgspec.Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Keys = Annotated[list[Key], msgspec.Meta(max_length=MAX_KEYS)]
"""Always in the order of the prefix, head first: eviction relies on it."""
Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]


class Welcome(msgspec.Struct):
    """A map, unlike the requests, so that a client of any version can read `version`."""

    version: int
    capacity: int = 0


class _Request(msgspec.Struct, array_like=True, tag=True):
    pass


class Probe(_Request):
    """Which of these keys are stored? Answered with a byte for each."""

    keys: Keys


class Promise(_Request):
    """Keep these chunks for a few seconds, as far as the budget for promises goes."""

    keys: Keys


class Touch(_Request):
    """These chunks were used just now."""

    keys: Keys


class Lease(_Request):
    """Hold those of these chunks that are stored, until the lease is released. Answered with `Leased`."""

    keys: Keys
    extends: int | None = None
    """A lease to add them to, as the continuation of its prefix."""


class Leased(msgspec.Struct, array_like=True):
    lease: int
    places: bytes


class Reserve(_Request):
    """Add room for new chunks to a lease. Answered with `Reserved`."""

    lease: int
    keys: Keys
    sizes: list[Size]
    kv_bytes: Size


class Reserved(msgspec.Struct, array_like=True):
    places: bytes
    """For as many of the leading chunks as found room."""
    busy: bool
    """Other leases hold memory, so asking again may find more."""


class Release(_Request):
    """End a lease, and give up its reservations."""

    lease: int


class Commit(_Request):
    """End a lease whose reserved chunks are written, which makes them visible."""

    lease: int


class Discard(_Request):
    """Forget a damaged chunk."""

    key: Key


class Expect(_Request):
    """A request will follow at once, for at least `room` bytes. Waking up and evicting can start now."""

    room: Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)] = 0


class Report(_Request):
    """Answered with a map of the store's gauges."""


class Changes(_Request):
    """Answered with `Changed`. With `evictions`, the store keeps a list of them for the next such request."""

    evictions: bool


class Changed(msgspec.Struct, array_like=True):
    gauges: dict[str, int]
    evicted: list[bytes] | None
    """Since the last request. None if there was none, or if they were too many."""


Request = Probe | Promise | Touch | Lease | Reserve | Release | Commit | Discard | Expect | Report | Changes


def frame(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def next_frame(inbox: bytearray) -> bytearray | None:
    """Take the first frame's body out of `inbox`, if all of it is there."""
    if len(inbox) < LENGTH.size:
        return None
    (length,) = LENGTH.unpack_from(inbox)
    if length > MAX_FRAME:
        raise ConnectionError("the frame is too large")
    if len(inbox) < (end := LENGTH.size + length):
        return None
    body = inbox[LENGTH.size : end]
    del inbox[:end]
    return body
