"""Counting a cache's calls and jobs, so that their number is bounded and `close` can wait for them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvlift.errors import UsageError

MAX_JOBS = 1024

Job = TypeVar("Job", bound=Future[Any])


class Jobs:
    """Entered for the length of each call. A call beyond `MAX_JOBS` waits for an earlier job to end."""

    def __init__(self) -> None:
        self.on_close: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._open = 0
        self._closed = False
        self._owner = os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._owner:
            raise UsageError("a cache can't be used across a fork: make one in this process")
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._open < MAX_JOBS)
            if self._closed:
                raise UsageError("the cache is closed")
            self._open += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._open -= 1
            self._changed.notify_all()

    def follow(self, job: Job) -> Job:
        with self._changed:
            self._open += 1
        job.add_done_callback(self.__exit__)
        return job

    def close(self) -> None:
        if os.getpid() != self._owner:
            return
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._open)
        with self._closing:
            self.on_close()

    def abandon(self) -> None:
        # The garbage collector may call this on one of the very threads that closing joins.
        threading.Thread(target=self.close, name="kvlift-close", daemon=True).start()
