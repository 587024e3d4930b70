"""The places for chunks below host memory, and the page allocator that the disk shares with host memory."""
