"""Where a store holds a chunk, as far as a router needs to know.

A chunk's *residency* is a set of the bits below. It covers all shards of the chunk's group, and the key of the
group's first shard stands for them all.
"""

import msgspec

RESTORABLE = 1
"""Each shard is in some tier. Without this bit there is no other."""
IN_RAM = 2
"""All shards are in host memory."""
BELOW_RAM = 4
"""Each shard is in a lower tier."""

MAX_REPORTED = 2048
"""The most chunks that one request may ask about, and the most changed ones that its reply adds."""


class ResidencyReport(msgspec.Struct, array_like=True):
    """It gives the chunks' present state, so a chunk that has changed many times is in it once."""

    keys: list[bytes]
    residencies: bytes
    """One for each key."""
    has_more: bool = False
    """Further changes wait for the next request."""
    missed_changes: bool = False
    """The store can't tell all that has changed, so the client must ask again about every chunk that it follows."""
