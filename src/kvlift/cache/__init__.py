"""The library's API: a thin layer of argument checks over an `OffloadWorker`."""

from kvlift.cache.cache import Cache
from kvlift.worker.loading import Loaded, Loading
from kvlift.worker.saver import Saved

__all__ = ["Cache", "Loaded", "Loading", "Saved"]
