"""A tier whose faults a test chooses, in a store that runs on a thread of the test's own process."""

import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from kvlift.store.config import StoreConfig
from kvlift.store.listener import StoreListener, listen
from kvlift.store.server import StoreServer
from kvlift.tiers.disk import DiskTier
from kvlift.units import MIB


class FaultyTier(DiskTier):
    """A real disk. Each of `faults` is called before an operation of its kind, and may raise or wait."""

    def __init__(self, folder, quota=64 * MIB):
        self.faults, self.unfinished = {}, 0
        super().__init__(folder, quota)

    def read(self, key, into, context):
        return self._after_fault("read", super().read(key, into, context))

    def write(self, key, chunk, views):
        return self._after_fault("write", super().write(key, chunk, views))

    def _after_fault(self, kind, operation):
        if not operation:
            return None
        fault = self.faults.get(kind, lambda: None)
        self.unfinished += 1

        def end(ok):
            self.unfinished -= 1
            operation.end(ok)

        return operation._replace(run=lambda: (fault(), operation.run()), end=end)


def failing():
    raise OSError("an injected fault")


def slow(seconds):
    return lambda: time.sleep(seconds)


@contextmanager
def serving(tier, capacity, **config):
    with tempfile.TemporaryDirectory() as folder:
        listener = StoreListener(listen(path := Path(folder, "s")))
        server = StoreServer(StoreConfig(capacity, **config), tier if isinstance(tier, list) else [tier] * bool(tier))
        thread = threading.Thread(target=server.serve, args=(listener,), daemon=True)
        thread.start()
        try:
            yield path
        finally:
            server.stop()
            thread.join()
