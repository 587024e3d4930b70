"""The tiers of a store, and the one-byte flags that stand for them in a lookup's answer."""

ABSENT = 0
"""The flag of a chunk that no tier has."""
TIER_FLAGS = {"host": 1, "disk": 2, "cluster": 3, "object": 4}
"""By name, the fastest tier first. A chunk has the flag of the fastest tier that holds it.

A chunk that was prefetched into host memory keeps the flag of the tier that it came from, until it has been loaded.
"""
IN_HOST = TIER_FLAGS["host"]
