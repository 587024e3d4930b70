"""The library API: a planner and a mover in one process, beside a store."""

from kvlift.cache.cache import Cache
from kvlift.cache.loading import Loaded, Loading
from kvlift.cache.saving import Saved

__all__ = ["Cache", "Loaded", "Loading", "Saved"]
