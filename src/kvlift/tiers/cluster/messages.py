"""What the store and its Mooncake children tell each other. Chunks are named by their place in the shared arena."""

from typing import Literal

import msgspec

Verb = Literal["join", "ping", "exist", "find", "get", "put", "size", "erase", "wipe", "claim"]
OUTCOMES = MEMORY, DISK, UNKNOWN, FAILED = "memory", "disk", "unknown", "failed"
UNSIZED = -1
"""From `find`: the pool has it, and `size` will tell how large it is."""
SIZED_AT_ONCE = 64
"""Learning a size takes twenty times as long as finding a chunk, so a long prefix's are learnt while it loads."""

# Mooncake's codes, and below them our own.
STAGING_FULL, NO_ROOM, BAD_ARGUMENT, UNFINISHED, MISSING, LEASE_EXPIRED = -10, -200, -600, -703, -704, -707
BAD_CHECKSUM, NO_CONNECTION, TIMED_OUT, CANT_OPEN, CANT_READ = -801, -900, -901, -1101, -1102
NO_REPLICA, OVER_QUOTA, UNKNOWN_TENANT = -702, -1700, -1701
WRONG_SIZE, TOO_LARGE, NOT_INSTALLED = 1, 2, 3

MEANINGS = {
    STAGING_FULL: "the owner's staging buffer stayed full",
    NO_ROOM: "the pool has no room",
    OVER_QUOTA: "the tenant's quota has no room",
    UNKNOWN_TENANT: "the master doesn't know the tenant: check cluster_tenant",
    NO_CONNECTION: "there is no connection",
    TIMED_OUT: "it doesn't answer",
}


class Call(msgspec.Struct, array_like=True):
    id: int
    verb: Verb
    names: list[str]
    """Objects: one for `get` and `put`. For `wipe`, patterns. For `claim`, one and then its value."""
    spans: list[tuple[int, int]]
    """The offsets and lengths of that one in the arena."""
    request: str

    @property
    def size(self) -> int:
        return sum(length for _, length in self.spans)


class Reply(msgspec.Struct, array_like=True):
    id: int
    error: int = 0
    numbers: list[int] = []
    text: str = ""
    """For a `get`, one of `OUTCOMES`. For a `claim`, the value that the pool has, if it could be read."""
