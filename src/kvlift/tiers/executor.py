"""Running a tier's operations so that its faults stay its own: on threads, within bounds, to a deadline."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from kvlift.tiers.tier import Damaged, Full, Missing, Operation, SharedTier, Tier, Unfinished

DEADLINE_SECONDS = 10.0
# Syncing a slow disk's cache can take a while.
UPKEEP_DEADLINE_SECONDS = 60.0
# With the store's tick, still within the second after which an engine gives the store up.
LOOKUP_DEADLINE_SECONDS = 0.5
# A master may go on listing a chunk that can't be read, so a load asks once. This outlasts that read.
INQUIRY_SECONDS = 2 * DEADLINE_SECONDS
FAILURES_TO_OPEN = 3
OPEN_SECONDS = 5.0

log = logging.getLogger("kvlift")


class Cancelled(Exception):
    """The operation was given up before it began."""


@dataclass(eq=False)
class _Task:
    operation: Operation
    answer: Callable[[Exception | None], object] | None
    release: Callable[[], object]
    queued: float = field(default_factory=time.monotonic)
    started: float | None = None
    claim: threading.Lock = field(default_factory=threading.Lock)
    error: Exception | None = None


class OperationQueue:
    """One kind of operation, with a circuit breaker of its own: a full disk can still be read."""

    def __init__(self, title: str, threads: int, limit: int, deadline: float, wake: Callable[[], object]) -> None:
        self._title, self._limit, self._deadline, self._wake = title, limit, deadline, wake
        self._todo: SimpleQueue[_Task] = SimpleQueue()
        self._done: SimpleQueue[_Task] = SimpleQueue()
        self._tasks: set[_Task] = set()
        self._threads, self._last_error = threads, ""
        self._failures = self._abandoned = 0
        self._progressed = self._open_until = 0.0
        self.errors = 0
        for _ in range(threads):
            threading.Thread(target=self._work, name=f"kvlift {title}", daemon=True).start()

    @property
    def up(self) -> bool:
        return time.monotonic() >= self._open_until

    @property
    def has_room(self) -> bool:
        return len(self._tasks) < self._limit

    @property
    def stuck(self) -> bool:
        """Whether every thread is in an operation that has been given up."""
        return self._abandoned >= self._threads

    @property
    def problem(self) -> str | None:
        return f"{self._title} are paused: {self._last_error}" if self.stuck or not self.up else None

    def submit(
        self,
        operation: Operation,
        answer: Callable[[Exception | None], object],
        release: Callable[[], object] = lambda: None,
    ) -> None:
        """`answer` is called by the deadline. `release` follows once no thread can touch the operation's memory."""
        self._tasks.add(task := _Task(operation, answer, release))
        self._todo.put(task)

    def poll(self) -> None:
        if not self._tasks:
            return
        now = time.monotonic()
        while not self._done.empty():
            task, self._progressed = self._done.get(), now
            if task.answer:
                self._judge(task.error)
            else:
                self._abandoned -= 1
            self._end(task, task.error)
        for task in [task for task in self._tasks if task.answer]:
            if now > (task.started or max(task.queued, self._progressed)) + self._deadline:
                self._judge(late := TimeoutError(f"no answer in {self._deadline:g} seconds"))
                if not task.claim.acquire(blocking=False):
                    self._abandoned += 1
                    self._answer(task, late)
                else:
                    self._end(task, Cancelled())
        for task in [] if self.up else [*self._tasks]:
            if task.claim.acquire(blocking=False):
                self._end(task, Cancelled())

    def _judge(self, error: Exception | None) -> None:
        if error is None or isinstance(error, Damaged | Missing | Full | Unfinished):
            self.errors += isinstance(error, Full)
            self._failures = 0
            return
        self.errors, self._last_error = self.errors + 1, str(error)
        self._failures += FAILURES_TO_OPEN if isinstance(error, TimeoutError) else 1
        if self._failures >= FAILURES_TO_OPEN:
            # Once for each outage, however long it lasts.
            if not self._open_until or time.monotonic() > self._open_until + 60:
                log.warning("kvlift pauses its %s: %s", self._title, error)
            self._open_until = time.monotonic() + OPEN_SECONDS

    def _end(self, task: _Task, error: Exception | None) -> None:
        self._tasks.remove(task)
        task.operation.end(error is None)
        self._answer(task, error)
        task.release()

    def _answer(self, task: _Task, error: Exception | None) -> None:
        answer, task.answer = task.answer, None
        if answer:
            answer(error)

    def _work(self) -> None:
        while True:
            self._run(self._todo.get())

    def _run(self, task: _Task) -> None:
        if task.claim.acquire(blocking=False):
            task.started = time.monotonic()
            try:
                task.operation.run()
            except Exception as error:  # noqa: BLE001 - whatever a tier raises, the store must go on
                task.error = error.with_traceback(None)
            self._done.put(task)
            self._wake()


class TierExecutor:
    def __init__(self, tier: Tier, wake: Callable[[], object]) -> None:
        """`wake` is called from any thread when `poll` has something to do."""
        self.tier = tier
        self.reads = OperationQueue(f"{tier.name} reads", tier.threads, 256, DEADLINE_SECONDS, wake)
        self.writes = OperationQueue(f"{tier.name} writes", tier.threads, 4 * tier.threads, DEADLINE_SECONDS, wake)
        self._upkeep = OperationQueue(f"{tier.name} upkeep", 1, 1, UPKEEP_DEADLINE_SECONDS, wake)
        self._lanes = [self.reads, self.writes, self._upkeep]
        self._syncs: list[Callable[[bool], object]] = []

    @property
    def readable(self) -> bool:
        return bool(self.tier.pages) and self.reads.up and not self.reads.stuck

    @property
    def findable(self) -> bool:
        """Whether a lookup may count on it. Chunks that have been found need only `readable`."""
        return self.readable

    @property
    def writable(self) -> bool:
        return bool(self.tier.pages) and all(lane.up and not lane.stuck for lane in (self.writes, self._upkeep))

    @property
    def errors(self) -> int:
        return sum(lane.errors for lane in self._lanes)

    @property
    def pauses(self) -> list[str]:
        return [lane.problem for lane in self._lanes if lane.problem]

    def sync(self, then: Callable[[bool], object]) -> None:
        """Make all that has been written and erased durable. `then` is told whether that worked."""
        self._syncs.append(then)

    def poll(self) -> None:
        for lane in self._lanes:
            lane.poll()
        upkeep = self._upkeep
        if upkeep.up and not upkeep.has_room and not upkeep.stuck:
            return
        syncs, self._syncs = self._syncs, []
        usable = bool(self.tier.pages)

        def tell(error: Exception | None) -> None:
            if isinstance(error, Unfinished):
                self._syncs += syncs
                return
            for then in syncs:
                then(usable and error is None)

        if upkeep.up and upkeep.has_room and (operation := self.tier.upkeep(durable=bool(syncs))):
            upkeep.submit(operation, tell)
        else:
            tell(Cancelled())


class SharedTierExecutor(TierExecutor):
    tier: SharedTier

    def __init__(self, tier: SharedTier, wake: Callable[[], object]) -> None:
        super().__init__(tier, wake)
        self._lookups = OperationQueue(f"{tier.name} lookups", 4, 256, LOOKUP_DEADLINE_SECONDS, wake)
        self._lanes.append(self._lookups)
        self._inquired: OrderedDict[bytes, float] = OrderedDict()
        self._unanswered: set[bytes] = set()

    @property
    def findable(self) -> bool:
        return self.readable and not self._lookups.problem

    def find(self, keys: Sequence[bytes], then: Callable[[], object]) -> bool:
        """Ask about these, and call `then` by the deadline. False if there is nothing to wait for."""
        if operation := self.tier.find(keys) if self._may_ask else None:
            self._lookups.submit(operation, lambda _: then())
        return bool(operation)

    def inquire(self, keys: Sequence[bytes]) -> bool:
        """`find`, for a load that polls for the first of these. Returns whether the answer is still to come."""
        first, now = keys[0], time.monotonic()
        while self._inquired and next(iter(self._inquired.values())) < now - INQUIRY_SECONDS:
            self._inquired.popitem(last=False)
        if first in self._inquired:
            return first in self._unanswered
        if not self._may_ask:
            # A brief stall of the master pauses lookups. The load waits that out, within its own deadline.
            return self.readable
        if operation := self.tier.find(keys):
            self._lookups.submit(operation, partial(self._answered, first))
            self._inquired[first] = now
            self._unanswered.add(first)
        return bool(operation)

    @property
    def _may_ask(self) -> bool:
        return self.findable and self._lookups.has_room

    def _answered(self, first: bytes, error: Exception | None) -> None:
        self._unanswered.discard(first)
        if error:
            self._inquired.pop(first, None)
