"""What the store and its Mooncake processes tell each other. Chunks are named by their place in the shared arena."""

from typing import Literal

import msgspec

Verb = Literal["join", "ping", "exist", "find", "get", "put", "size", "erase", "wipe", "claim"]
Span = tuple[int, int]
"""An offset and a length in bytes: in the arena, or for an encrypted put in the buffer of ciphertext."""

# Where the pool read a chunk from.
MEMORY = "memory"
DISK = "disk"
UNKNOWN = "unknown"
FAILED = "failed"
OUTCOMES = (MEMORY, DISK, UNKNOWN, FAILED)

UNSIZED = -1
"""From `find`: the pool has the object, and `size` will tell how large it is."""
SIZED_AT_ONCE = 64
"""Learning a size takes twenty times as long as finding a chunk, so a long prefix's are learnt while it loads."""

# Mooncake's error codes.
STAGING_FULL = -10
NO_ROOM = -200
BAD_ARGUMENT = -600
NO_REPLICA = -702
UNFINISHED = -703
MISSING = -704
LEASE_EXPIRED = -707
BAD_CHECKSUM = -801
NO_CONNECTION = -900
TIMED_OUT = -901
CANT_OPEN = -1101
CANT_READ = -1102
OVER_QUOTA = -1700
UNKNOWN_TENANT = -1701
# Our own error codes.
WRONG_SIZE = 1
TOO_LARGE = 2
NOT_INSTALLED = 3

_MEANINGS = {
    STAGING_FULL: "the owner's staging buffer stayed full",
    NO_ROOM: "the pool has no room",
    OVER_QUOTA: "the tenant's quota has no room",
    UNKNOWN_TENANT: "the master doesn't know the tenant: check cluster_tenant",
    NO_CONNECTION: "there is no connection",
    TIMED_OUT: "it doesn't answer",
}


class PoolCall(msgspec.Struct, array_like=True):
    id: int
    verb: Verb
    names: list[str]
    """Objects: one for `get` and `put`. For `wipe`, patterns. For `claim`, one and then its value."""
    spans: list[Span]
    """For `get` and `put`: where the object lies."""
    request_id: str
    """For the log. It may be empty."""

    @property
    def size(self) -> int:
        return sum(length for _, length in self.spans)


class PoolReply(msgspec.Struct, array_like=True):
    id: int
    error: int = 0
    numbers: list[int] = []
    text: str = ""
    """For a `get`, one of `OUTCOMES`. For a `claim`, the value that the pool has, if it could be read."""


def explain_error(code: int) -> str | None:
    """None for 0, which is success."""
    if not code:
        return None
    return f"{_MEANINGS.get(code, 'it failed')} (Mooncake's error {code})"


def raise_on_error(reply: PoolReply) -> None:
    if reply.error == TIMED_OUT:
        raise TimeoutError(explain_error(reply.error))
    if reply.error:
        raise OSError(explain_error(reply.error))
