"""The futures of loads and saves, and the threads that finish them."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from kvlift.errors import UsageError
from kvlift.worker.signals import deferred_signals

T = TypeVar("T")


class Job(Future[T]):
    """A future whose work is done by whoever comes first: a `JobThread`, or a caller of `result`.

    A caller who waits anyway thus spares the job two thread wake-ups, each as long as 20 MB take on the link.
    """

    def __init__(self, work: Callable[[bool], T], result_on_error: T) -> None:
        """`work` is told whether a caller is waiting for it, in which case it may busy-wait."""
        super().__init__()
        # A copy can't be called back, so neither can its future.
        self.set_running_or_notify_cancel()
        # A list, because `pop` is atomic: only one thread gets the work.
        self._unclaimed_work = [work]
        self._result_on_error = result_on_error
        self._pid = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        check_same_process(self._pid)
        if timeout is None:
            self._run(is_awaited=True)
        return super().result(timeout)

    def _run(self, is_awaited: bool) -> None:
        with deferred_signals:
            try:
                work = self._unclaimed_work.pop()
            except IndexError:
                return
            result = self._result_on_error
            try:
                result = work(is_awaited)
            finally:
                # The work holds the job's tensors, which the caller may expect to be freed on seeing the result.
                del work
                self.set_result(result)


class JobThread:
    """Runs, in order, the jobs that no caller is waiting for."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[Job[Any] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._run_jobs, name=name, daemon=True)
        self._thread.start()

    def add(self, job: Job[Any]) -> None:
        self._unfinished.add(job)
        job.add_done_callback(self._unfinished.remove)
        self._queue.put(job)

    def flush(self) -> None:
        """Wait for all jobs that have been added."""
        for job in self._unfinished.copy():
            job.result()

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run_jobs(self) -> None:
        for job in iter(self._queue.get, None):
            job._run(is_awaited=False)


def check_same_process(pid: int) -> None:
    if os.getpid() != pid:
        raise UsageError("a cache can't be used across a fork: make one in this process")
