"""Loads and saves between a device and the store. `Cache` and every engine's adapter go through `OffloadWorker`."""

from kvlift.worker.worker import OffloadWorker

__all__ = ["OffloadWorker"]
