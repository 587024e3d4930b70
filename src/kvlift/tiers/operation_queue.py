"""Running one kind of a tier's operations: on threads, within bounds, to a deadline, behind a circuit breaker."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.host.heap import trim_heap_if_due
from kvlift.tiers.tier import ChunkDamaged, ChunkMissing, TierFull, TierOperation, UpkeepUnfinished

FAILURES_TO_OPEN = 3
"""So many failures in a row, or one timeout, open the circuit breaker."""
OPEN_SECONDS = 5.0
"""An open circuit breaker pauses the queue for this long."""
DEADLINE_CHECK_SECONDS = 0.02
"""A check looks at every operation, and a busy queue is polled thousands of times a second."""
OUTAGE_GAP_SECONDS = 60.0
"""Pauses that are closer than this are one outage, which is logged once however long it lasts."""
THREAD_SECONDS = 20.0
"""So long after its first operation, a thread is replaced as soon as its queue is idle.

Until it ends, malloc keeps up to 240 KiB of freed blocks for it alone, and a store may have hundreds of threads.
"""
IDLE_CHECK_SECONDS = 0.5

log = logging.getLogger("kvlift")


class OperationCancelled(Exception):
    """The operation was given up before it began."""


@dataclass(eq=False)
class _QueuedOperation:
    operation: TierOperation
    on_answer: Callable[[Exception | None], object] | None
    """None once it has been called."""
    on_release: Callable[[], object]
    context: RequestContext
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    start_lock: threading.Lock = field(default_factory=threading.Lock)
    """Whoever takes it first decides: a thread runs the operation, or `poll` cancels it."""
    error: Exception | None = None


class OperationQueue:
    """Each kind of operation has a circuit breaker of its own, since a full disk can still be read."""

    def __init__(
        self, title: str, num_threads: int, max_tasks: int, deadline_seconds: float, wake: Callable[[], object]
    ) -> None:
        """`wake` is called from any thread when `poll` has something to do."""
        self.num_errors = 0
        self._title = title
        self._num_threads = num_threads
        self._max_tasks = max_tasks
        self._deadline_seconds = deadline_seconds
        self._wake = wake
        self._todo: SimpleQueue[_QueuedOperation] = SimpleQueue()
        self._done: SimpleQueue[_QueuedOperation] = SimpleQueue()
        self._tasks: set[_QueuedOperation] = set()
        self._num_abandoned = 0
        """The operations that are still running after their deadline."""
        self._last_done_at = 0.0
        self._next_deadline_check = 0.0
        self._failures_in_a_row = 0
        self._last_error = ""
        self._paused_until = 0.0
        for _ in range(num_threads):
            self._start_thread()

    @property
    def is_paused(self) -> bool:
        """Whether the circuit breaker is open."""
        return time.monotonic() < self._paused_until

    @property
    def is_stuck(self) -> bool:
        """Whether every thread is in an operation that has been given up."""
        return self._num_abandoned >= self._num_threads

    @property
    def is_working(self) -> bool:
        return time.monotonic() >= self._paused_until and self._num_abandoned < self._num_threads

    @property
    def has_room(self) -> bool:
        return len(self._tasks) < self._max_tasks

    @property
    def problem(self) -> str | None:
        if self.is_working:
            return None
        return f"{self._title} are paused: {self._last_error}"

    def submit(
        self,
        operation: TierOperation,
        on_answer: Callable[[Exception | None], object],
        on_release: Callable[[], object] = lambda: None,
        context: RequestContext = NO_REQUEST,
    ) -> None:
        """`on_answer` is called by the deadline. `on_release` follows once no thread can touch the chunk's memory.

        If the operation's failure pauses the queue, the log names the request of `context`.
        """
        task = _QueuedOperation(operation, on_answer, on_release, context)
        self._tasks.add(task)
        self._todo.put(task)

    def poll(self) -> None:
        """Call back for the operations that have ended, are overdue or can't start. For the store's thread."""
        if not self._tasks:
            return
        now = time.monotonic()
        self._end_finished(now)
        if now >= self._next_deadline_check:
            self._next_deadline_check = now + min(DEADLINE_CHECK_SECONDS, self._deadline_seconds / 10)
            self._give_up_overdue(now)
        if self.is_paused:
            self._cancel_queued()

    def _end_finished(self, now: float) -> None:
        while not self._done.empty():
            task = self._done.get()
            self._last_done_at = now
            if task.on_answer:
                self._update_breaker(task.error, task.context)
            else:
                self._num_abandoned -= 1
            self._end(task, task.error)

    def _give_up_overdue(self, now: float) -> None:
        unanswered = [task for task in self._tasks if task.on_answer]
        for task in unanswered:
            # One that has not started isn't late while those before it keep ending.
            waiting_since = task.started_at or max(task.queued_at, self._last_done_at)
            if now <= waiting_since + self._deadline_seconds:
                continue
            timeout = TimeoutError(f"no answer in {self._deadline_seconds:g} seconds")
            self._update_breaker(timeout, task.context)
            if task.start_lock.acquire(blocking=False):
                self._end(task, OperationCancelled())
            else:
                self._num_abandoned += 1
                self._answer(task, timeout)

    def _cancel_queued(self) -> None:
        for task in list(self._tasks):
            if task.start_lock.acquire(blocking=False):
                self._end(task, OperationCancelled())

    def _update_breaker(self, error: Exception | None, context: RequestContext) -> None:
        if error is None or isinstance(error, ChunkDamaged | ChunkMissing | TierFull | UpkeepUnfinished):
            if isinstance(error, TierFull):
                self.num_errors += 1
            self._failures_in_a_row = 0
            return
        self.num_errors += 1
        self._last_error = str(error)
        self._failures_in_a_row += FAILURES_TO_OPEN if isinstance(error, TimeoutError) else 1
        if self._failures_in_a_row < FAILURES_TO_OPEN:
            return
        if not self._paused_until or time.monotonic() > self._paused_until + OUTAGE_GAP_SECONDS:
            request = f" (for request {context.request_id!r})" if context.request_id else ""
            log.warning("kvlift pauses its %s: %s%s", self._title, error, request)
        self._paused_until = time.monotonic() + OPEN_SECONDS

    def _end(self, task: _QueuedOperation, error: Exception | None) -> None:
        self._tasks.remove(task)
        task.operation.end(error is None)
        self._answer(task, error)
        task.on_release()

    def _answer(self, task: _QueuedOperation, error: Exception | None) -> None:
        on_answer = task.on_answer
        task.on_answer = None
        if on_answer:
            on_answer(error)

    def _start_thread(self) -> None:
        threading.Thread(target=self._work, name=f"kvlift {self._title}", daemon=True).start()

    def _work(self) -> None:
        self._run(self._todo.get())
        replace_at = time.monotonic() + THREAD_SECONDS
        while True:
            seconds_left = replace_at - time.monotonic()
            if seconds_left <= 0 and not self._tasks:
                # If the process can have no more threads, this one goes on.
                with suppress(RuntimeError):
                    self._start_thread()
                    break
            with suppress(Empty):
                self._run(self._todo.get(timeout=max(seconds_left, IDLE_CHECK_SECONDS)))
        trim_heap_if_due()

    def _run(self, task: _QueuedOperation) -> None:
        if not task.start_lock.acquire(blocking=False):
            return
        task.started_at = time.monotonic()
        try:
            task.operation.run()
        except Exception as error:  # noqa: BLE001 - whatever a tier raises, the store must go on
            task.error = error.with_traceback(None)
        self._done.put(task)
        self._wake()
