"""A cache's jobs: their futures, and the count that bounds them and lets `close` wait for them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from kvlift.cache.signals import guard
from kvlift.errors import UsageError

MAX_JOBS = 1024

T = TypeVar("T")
AnyJob = TypeVar("AnyJob", bound=Future[Any])


class Job(Future[T]):
    """A future whose work is done by whoever comes first: a worker thread, or a caller of `result`.

    A caller who waits anyway thus spares the job two thread wake-ups, each as long as 20 MB take on the link.
    """

    def __init__(self, work: Callable[[bool], T], failed: T) -> None:
        """`work` is told whether somebody is waiting. If it raises, the result is `failed`."""
        super().__init__()
        # A copy can't be called back, so neither can its future.
        self.set_running_or_notify_cancel()
        self._unclaimed, self._failed = [work], failed
        self._owner = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        _check_process(self._owner)
        if timeout is None:
            self._run(awaited=True)
        return super().result(timeout)

    def _run(self, awaited: bool) -> None:
        with guard:
            try:
                work = self._unclaimed.pop()
            except IndexError:
                return
            result = self._failed
            try:
                result = work(awaited)
            finally:
                # The work holds the job's tensors, which the caller may expect to be freed on seeing the result.
                del work
                self.set_result(result)


class Worker:
    """A thread that runs, in order, the jobs that nobody is waiting for."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def add(self, job: Job[Any]) -> None:
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.remove)
        self._queue.put(job)

    def flush(self) -> None:
        for job in self._unfinished.copy():
            job.result()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        for job in iter(self._queue.get, None):
            job._run(awaited=False)


class Jobs:
    """Entered, within `guard`, for the length of each call. A call beyond `MAX_JOBS` waits for a job to end."""

    def __init__(self) -> None:
        self.on_close: Callable[[], None] = lambda: None
        self._changed = threading.Condition()
        self._closing = threading.Lock()
        self._open = 0
        self._closed = False
        self._owner = os.getpid()

    def __enter__(self) -> None:
        _check_process(self._owner)
        with self._changed:
            while self._open >= MAX_JOBS and not self._closed:
                self._changed.wait()
            if self._closed:
                raise UsageError("the cache is closed")
            self._open += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._open -= 1
            self._changed.notify_all()

    def follow(self, job: AnyJob) -> AnyJob:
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
            if guard.depth:
                # From a job's callback, say: what we would wait for is further up this very stack.
                self.abandon()
                return
            self._changed.wait_for(lambda: not self._open)
        with self._closing:
            self.on_close()

    def abandon(self) -> None:
        """Close from a thread of its own, since the calling one may be among those that closing waits for."""
        threading.Thread(target=self.close, name="kvlift-close", daemon=True).start()


def _check_process(owner: int) -> None:
    if os.getpid() != owner:
        raise UsageError("a cache can't be used across a fork: make one in this process")
