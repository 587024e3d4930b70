"""A rank that is its own scheduler, in an engine that needs each answer at once and can't recompute a failed load."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from kvlift.cache.claims import Claim
from kvlift.cache.crew import Crew
from kvlift.cache.jobs import Job, Worker
from kvlift.cache.runs import Run
from kvlift.cache.shares import Share
from kvlift.planner import Rule
from kvlift.store.client import StoreDown
from kvlift.store.protocol import MAX_KEYS, Touch
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import DeviceError, Read, Transfer

WAIT_SECONDS = 1.0
"""How long one step of the engine may wait for lower tiers, over all of its lookups."""
MAX_WAITERS = MAX_SAVES = 1024

log = logging.getLogger("kvlift")

Ready = Callable[[], Mapping[int, tuple[Sequence[bytes], Array]] | None]
"""Waits, on another thread, until a save's KV is written. Returns its digests and blocks, by lane.

None drops the save: the weights have changed.
"""


class Hit(NamedTuple):
    claim: Claim
    """Its holder's to load, or to close."""
    chunks: int
    tokens: Mapping[str, int]


@dataclass
class _Waiter:
    """What a request's first lookup learnt of the lower tiers."""

    tiers: dict[bytes, str] = field(default_factory=dict)
    offered: int = 0


class Restoring:
    """Hits on their way to the device, layer by layer."""

    def __init__(self, crew: Crew, claims: Iterable[Claim], reads: Sequence[Read], fence: object) -> None:
        self._metrics, self._claims, self._started = crew.metrics, [*claims], time.monotonic()
        self._size = sum(len(read.chunks) * read.batch.format.kv_bytes for read in reads)
        self._transfer: Transfer | None = None
        try:
            self._transfer = crew.mover.load(reads, range(max(read.layer_ids[-1] for read in reads) + 1), fence)
        except Exception as error:  # noqa: BLE001 - whatever failed, it must cost these requests and not the engine
            self._fail(error)

    def wait_layer(self, layer: int) -> None:
        # A failure is for `finish` to report.
        if self._transfer:
            with suppress(DeviceError):
                self._transfer.wait_layer(layer)

    def finish(self) -> bool:
        """Wait until the device is written no more. Only a failing device makes this false."""
        try:
            if self._transfer:
                self._transfer.wait(spin=True)
                self._metrics.record("transfer_seconds", time.monotonic() - self._started, "load")
                self._metrics.record("moved_bytes", self._size, "load")
        except Exception as error:  # noqa: BLE001 - likewise
            self._fail(error)
        for claim in self._claims:
            claim.close()
        return self._transfer is not None

    def _fail(self, error: Exception) -> None:
        self._transfer = None
        self._metrics.record("errors", 1)
        self._metrics.record("failed_loads", len(self._claims))
        log.warning("kvlift could not load a prefix: %s", error)


class Solo:
    """For the engine's own thread.

    A lookup's promise stands until the next lookup or step. Those come in the same order on all ranks, as no
    clock would, so the ranks agree on whether it can still be accepted.
    """

    def __init__(self, crew: Crew, shares: Sequence[Share], rules: Sequence[Rule], ranks: int) -> None:
        """`rules` are those of the `shares`. This many `ranks` hold different parts of each request."""
        self._crew, self._shares, self._rules, self._ranks = crew, shares, rules, ranks
        self._promise: tuple[tuple[str, bytes], Claim] | None = None
        self._patience = WAIT_SECONDS
        self._waiters: OrderedDict[tuple[str, bytes], _Waiter] = OrderedDict()
        self._saves: deque[Job[bool]] = deque()
        self._worker = Worker("kvlift-offload")

    def step(self) -> None:
        self._withdraw()
        self._patience = WAIT_SECONDS

    def lookup(self, request: str, digests: Sequence[bytes]) -> tuple[list[int], str]:
        """Promise each length of hit, in chunks, that this rank can restore. Also says why there is no longer one."""
        self._withdraw()
        if not digests:
            return [], "tail"
        # A request that stays in the queue is looked up at every step, but waits only once.
        waiter, started, until = (request, digests[-1]), time.monotonic(), None
        # Even to ask what the lower tiers have may take a cluster's time.
        if waiter not in self._waiters and self._patience > 0:
            self._waiters[waiter], until = _Waiter(), started + self._patience
        claim = Claim(self._crew, self._shares, self._rules, digests, request)
        known = self._waiters.get(waiter) or _Waiter()
        lengths = claim.take(known.tiers, until, self._ranks)
        known.offered = max(known.offered, claim.offered)
        self._patience -= time.monotonic() - started
        self._promise = waiter, claim
        if len(self._waiters) > MAX_WAITERS:
            self._waiters.popitem(last=False)
        self._crew.metrics.record("lookups", 1)
        return lengths, claim.why_no_more(known.offered)

    def accept(self, last: bytes, tokens: int) -> Hit | None:
        """Turn the promise into a hit that ends with the chunk `last`, of which the device lacks so many `tokens`."""
        if not self._promise or not (chunks := self._promise[1].ending_at(last)):
            return None
        (waiter, claim), self._promise = self._promise, None
        skipped = chunks * self._rules[0].chunk_tokens - tokens
        return Hit(claim, chunks, claim.tokens(chunks, self._waiters.pop(waiter, _Waiter()).tiers, skipped))

    def load(self, hits: Sequence[Hit], blocks: Sequence[Mapping[int, Array]], fence: object) -> Restoring:
        """Start to load each hit into its blocks, which are by lane. It writes only after `fence`."""
        reads = []
        for number, share in enumerate(self._shares):
            chunks = [chunk for hit in hits for chunk in hit.claim.chunks(number, hit.chunks)]
            batch = share.batch(np.concatenate([own[share.lane] for own in blocks]), len(chunks))
            reads.append(Read(batch, chunks, share.group._layer_ids or range(len(share.format.segments))))
        return Restoring(self._crew, (hit.claim for hit in hits), reads, fence)

    def save(self, ready: Ready, chunks: int) -> None:
        """Queue a save of so many `chunks`."""
        if len(self._saves) < MAX_SAVES:
            job = Job(partial(self._save, ready, chunks, self._crew.mover.fence()), False)
        else:
            self._crew.metrics.record("dropped_chunks", chunks, "busy")
            job = Job(lambda _: False, False)
        self._saves.append(job)
        self._worker.add(job)

    def ended_saves(self) -> int:
        return next((number for number, job in enumerate(self._saves) if not job.done()), len(self._saves))

    def pop_save(self) -> bool:
        """Whether all of the oldest save is stored."""
        return self._saves.popleft().result()

    def reset(self) -> None:
        """Let the saves end, and forget all requests."""
        self.step()
        self._waiters.clear()
        while self._saves:
            self.pop_save()

    def close(self) -> None:
        self.reset()
        self._worker.close()

    def _withdraw(self) -> None:
        if self._promise:
            self._promise[1].close()
            self._promise = None

    def _save(self, ready: Ready, chunks: int, fence: object, _: bool) -> bool:
        try:
            if (lanes := ready()) is None:
                self._crew.metrics.record("dropped_chunks", chunks, "reset")
                return False
            runs = [own.run_at(*lanes[own.lane]) for own in self._shares if own.saves and own.lane in lanes]
        except Exception as error:  # noqa: BLE001 - whatever failed, the engine must get its blocks back
            self._crew.metrics.record("errors", 1)
            self._crew.metrics.record("dropped_chunks", chunks, "error")
            log.warning("kvlift dropped a save: %s", error)
            return False
        saved = save_now(self._crew, runs, fence)
        # The store can't tell a save that starts at the root from any other, and learns only from those.
        with suppress(StoreDown), self._crew.link.use() as attached:
            attached.store.tell(Touch([key for run in runs for key in run.keys][:MAX_KEYS]))
        return saved


def save_now(crew: Crew, runs: Sequence[Run], fence: object) -> bool:
    """Whether all of these are stored."""
    runs, started = [run for run in runs if run.keys], time.monotonic()
    if not runs:
        return True
    if saved := crew.saver.save_runs(runs, fence):
        crew.metrics.record("transfer_seconds", time.monotonic() - started, "save")
    return saved
