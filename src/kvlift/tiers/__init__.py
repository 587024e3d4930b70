"""The places for chunks below host memory, and the allocator and eviction policies that all tiers share."""
