"""Counting a `Cache`'s calls and jobs, to bound them and to let `close` wait for them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvlift.errors import UsageError
from kvlift.worker.jobs import check_same_process
from kvlift.worker.signals import deferred_signals

MAX_JOBS = 1024


class OpenJobs:
    """Enter it, within `deferred_signals`, for the length of each call. Beyond `MAX_JOBS`, that waits for a job."""

    def __init__(self, on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._count = 0
        self._is_closed = False
        self._pid = os.getpid()

    def __enter__(self) -> None:
        check_same_process(self._pid)
        with self._changed:
            while self._count >= MAX_JOBS and not self._is_closed:
                self._changed.wait()
            if self._is_closed:
                raise UsageError("the cache is closed")
            self._count += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._count -= 1
            self._changed.notify_all()

    def add(self, job: Future[Any]) -> None:
        """Count a job until it is done."""
        with self._changed:
            self._count += 1
        job.add_done_callback(self.__exit__)

    def close(self) -> None:
        """Refuse new calls, wait for those that are open, and then call `on_close`."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            if deferred_signals.depth:
                # This is a job's callback, say, so what we would wait for is further up this very stack.
                self.close_in_background()
                return
            self._changed.wait_for(lambda: not self._count)
        with self._closing:
            self._on_close()

    def close_in_background(self) -> None:
        """For a thread that may be among those that closing waits for."""
        threading.Thread(target=self.close, name="kvlift-close", daemon=True).start()
