"""What the tests of the disk tier through a `Cache` share."""

from pathlib import Path

from kvlift.units import KIB

TOKENS, BLOCKS = range(384), range(24)
CHUNK = 68 * KIB
"""What one chunk of a `Pool` takes on disk."""


def bytes_used(folder):
    return sum(max(file.st_size, 512 * file.st_blocks) for file in map(Path.stat, folder.iterdir()))


def stored_before(pool, folder, **settings):
    """Save a prefix to this folder. Return a function that starts a new cache on it."""
    with pool.cache(disk_path=folder, **settings) as cache:
        cache.save(TOKENS, BLOCKS)
    return lambda: pool.cache(disk_path=folder, **settings)
