from kvlift.errors import KVLiftError


class PoolFull(KVLiftError):
    """There is no room for a new request now. The running ones are untouched, and closing one makes room."""
