"""The tiers of a store, and the one-byte flags that stand for them in a lookup's answer."""

from typing import Literal

ABSENT = 0
"""The flag of a chunk that no tier has."""
TIER_FLAGS = {"host": 1, "disk": 2, "cluster": 3, "object": 4}
"""By name, the fastest tier first. A chunk has the flag of the fastest tier that holds it.

A chunk that was prefetched into host memory keeps the flag of the tier that it came from, until it has been loaded.
"""
IN_HOST = TIER_FLAGS["host"]
ON_DEVICE = 255
"""No tier has the chunk, because the store has left it to the KV cache of the engine that asks."""
SAVE_AGAIN = 128
"""A bit in a lower tier's flag. That tier has the chunk, but the engine should save it, since another may lack it."""

DeviceState = Literal["held", "leaving", "gone"]
"""What has become of a chunk in an engine's own KV cache."""


def slower_tier(flag: int, other_flag: int) -> int:
    """The flag of a chunk that needs both of two parts."""
    if ABSENT in (flag, other_flag):
        return ABSENT
    return max(flag, other_flag)
