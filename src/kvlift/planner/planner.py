"""The request lifecycle, as a state machine that an engine's scheduler drives.

    arrive ─▶ WAITING ── admit ─▶ LOADING ── advance ─▶ RUNNING ── finish ─▶ draining ─▶ closed
                 ▲ └───────────────── │ ───── advance ────▶ │       (from any phase)
                 └────── lookup ──────┴─────────────────────┘

An engine looks up only requests that have no KV. So a lookup of a loading request means that its load
failed, and one of a running request that it was preempted; the planner needs no other word of either.
"""

import time
from collections.abc import Callable, Sequence, Set
from typing import Literal

from kvlift.metrics import Recorder
from kvlift.planner.jobs import Orders, Stretch
from kvlift.planner.lanes import Lane
from kvlift.planner.ledger import Entry, Ledger
from kvlift.planner.lookups import Lookups
from kvlift.planner.outcomes import Outcomes
from kvlift.planner.ports import Directory, Pool, Prompt
from kvlift.planner.request import Phase, Request, State
from kvlift.store.protocol import MAX_KEYS

MAX_FAILURES = 2
"""After one failed load, a second takes what is left of the hit."""

Role = Literal["both", "producer", "consumer"]
"""A producer computes prompts, and a consumer on another host decodes them."""

Tables = Sequence[Sequence[int]]
"""For each lane, the request's blocks from its first token on."""


class Planner:
    def __init__(
        self,
        lanes: Sequence[Lane],
        spaces: Sequence[Sequence[bytes]],
        ranks: int,
        directory: Directory,
        pool: Pool,
        *,
        shares_blocks: bool = True,
        role: Role = "both",
        log_requests: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`spaces` has each lane's shards. An engine `shares_blocks` if one request's loaded KV can serve another."""
        self._lanes, self._directory, self._shares_blocks = lanes, directory, shares_blocks
        self._chunk = lanes[0].rule.chunk_tokens
        self._has_state = any(lane.state for lane in lanes)
        self.metrics = Recorder()
        self._outcomes = Outcomes(self.metrics, log_requests)
        self._lookups = Lookups(lanes, spaces, directory, self.metrics, clock, awaits=role == "consumer")
        self._produces = role == "producer"
        self._most_tokens = MAX_KEYS // sum(map(len, spaces)) * self._chunk
        self._ledger = Ledger(ranks, pool, clock)
        self._requests: dict[str, Request] = {}
        self._draining: set[Request] = set()
        self._epoch = ""

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, requests or none, so that jobs are sent and reported."""
        return self._ledger.busy

    @property
    def saving(self) -> Set[tuple[int, bytes]]:
        """The lane and digest of each chunk on its way to the store."""
        return self._ledger.saving

    def arrive(self, name: str, prompt: Prompt, limit: int) -> None:
        """`limit`, here and in `lookup`, is the most tokens that a hit may have."""
        request = self._requests[name] = Request(name, prompt)
        request.enter(self._epoch, len(self._lanes))
        if prompt.loads and limit >= self._chunk:
            self._lookups.start(request, min(limit, self._most_tokens) // self._chunk)

    def lookup(self, name: str, local: int, limit: int) -> int | None:
        """The tokens that can be loaded beyond the `local` ones that the engine has. None means ask again later."""
        request = self._requests[name]
        if request.phase is not Phase.WAITING:
            if request.phase is Phase.LOADING:
                request.failures += 1
                self.metrics.record("failed_loads", 1)
            request.phase, request.lookup, request.loaded, request.outdated = Phase.WAITING, None, {}, False
        request.local = local
        first, chunks = local // self._chunk, min(limit, self._most_tokens) // self._chunk
        if not request.prompt.loads or request.failures >= MAX_FAILURES or first >= chunks:
            request.why_missed = "load_failed" if request.failures else "skipped"
            return 0
        if (hit := self._lookups.hit(request, first, chunks)) is None or hit <= first:
            return hit and 0
        # The same chunk is on its way for another request, and will be the engine's own in a moment.
        if self._shares_blocks and self._ledger.is_loading(request.digests(hit)[first], first):
            return None
        return hit * self._chunk - local

    def is_loading(self, name: str) -> bool:
        """Whether the request was admitted, and has neither run nor been looked up since."""
        return self._requests[name].phase is Phase.LOADING

    def admit(self, name: str, tokens: int, tables: Tables) -> dict[str, int]:
        """The engine has blocks for `tokens` of what `lookup` offered, and waits for them. Returns them by tier."""
        request = self._requests[name]
        end, entries = request.local + tokens, []
        request.phase, request.loaded = Phase.LOADING, self._lookups.by_tier(request, end)
        plans = [lane.to_load(table, request.local, end) for lane, table in zip(self._lanes, tables, strict=True)]
        for lane, (chunks, blocks) in enumerate(filter(None, plans) if all(plans) else []):
            digests = request.digests(chunks.stop)[chunks.start : chunks.stop]
            entries.append(Entry(request, chunks, Stretch(lane, digests, blocks)))
        streamed = bool(entries) and any(tier != "host" for tier in request.loaded)
        self._ledger.load(request, tokens, entries, streamed, eager=len(self._requests) == 1 and not streamed)
        return request.loaded

    def advance(
        self, name: str, start: int, final: int, tables: Callable[[], Tables], states: Sequence[State] = ()
    ) -> int:
        """A step takes the request on from token `start`. Once it has run, the KV of `final` tokens is for good.

        Returns the `final` below which further calls can be spared, until there are states or another lookup.
        """
        request = self._requests[name]
        if request.phase is not Phase.RUNNING:
            self._count(request, start)
            request.phase, request.failures = Phase.RUNNING, 0
        ends = self._ends(request, final, states)
        if ends and (states or ends[-1] > request.offered) and not self._refusal():
            self._offer(request, ends, tables(), states)
            # A touch names the whole prefix, so one for each step of a long prompt would take quadratic time.
            if start < request.prompt.length and 16 * request.offered >= 17 * request.touched:
                request.touched = request.offered
                # Or a prompt that takes many steps would lose its head to make room for its tail.
                self._lookups.touch(request, request.offered, ends=False)
        return (request.offered + 1) * self._chunk

    def finish(self, name: str, final: int, tables: Callable[[], Tables], states: Sequence[State] = ()) -> None:
        """The engine is done with the request, and may free its blocks as soon as this returns."""
        request = self._requests.pop(name)
        ends = self._ends(request, final, states) if request.phase is Phase.RUNNING else ()
        if ends and (states or ends[-1] > request.offered or request.has_gaps):
            self._offer(request, ends, tables(), states, self._refusal())
        self._ledger.hurry |= self._produces
        self._draining.add(request)
        self._close_if_drained(request)

    def orders(self, idle: bool) -> Orders:
        """The jobs for a step. They run beside it, so take them before its calls of `advance`."""
        return self._ledger.orders(idle)

    def report(self, job: int, ok: bool) -> None:
        """One rank has ended its part of a job."""
        if not (ended := self._ledger.report(job, ok)):
            return
        for request, chunks, stretch in ended.entries if ended.saves else ():
            if ended.ok:
                request.prompt.saved(stretch.lane, chunks, stretch.digests)
            else:
                # They are offered again with the next chunk, from whatever blocks the request has by then.
                request.has_gaps = True
                for chunk in chunks:
                    request.sent[stretch.lane][chunk] = 0
        for entry in ended.entries:
            self._close_if_drained(entry.request)

    def hurry(self) -> bool:
        """The engine is short of blocks. Returns whether those that jobs hold will be back soon."""
        self._ledger.hurry = True
        return not self._ledger.late

    def reset(self, epoch: str) -> None:
        """Forget all that is stored, by changing every key. Copies under way keep their blocks until they end."""
        self._epoch = epoch
        self.metrics.record("dropped_chunks", self._ledger.reset(), "reset")
        for request in [*self._requests.values(), *self._draining]:
            request.outdated = request.phase is not Phase.WAITING
            request.enter(epoch, len(self._lanes))
            self._close_if_drained(request)

    def note_gauges(self) -> None:
        self.metrics.record("open_requests", len(self._requests) + len(self._draining))
        self.metrics.record("held_blocks", self._ledger.held_blocks)

    def _ends(self, request: Request, final: int, states: Sequence[State]) -> Sequence[int]:
        """The lengths, in chunks, at which a later hit on this request's KV could end."""
        most = 0 if request.outdated else min(final, request.prompt.save_limit, self._most_tokens) // self._chunk
        if not self._has_state:
            return range(1, most + 1)
        ends = {state.tokens // self._chunk for state in states if state.tokens % self._chunk == 0}
        return sorted(end for end in ends or [request.offered] if 0 < end <= most)

    def _refusal(self) -> str | None:
        return "store_down" if not self._directory.up else "busy" if self._ledger.late else None

    def _offer(
        self, request: Request, ends: Sequence[int], tables: Tables, states: Sequence[State], refusal: str | None = None
    ) -> None:
        self._lookups.collect(request)
        digests, request.offered = request.digests(ends[-1]), max(request.offered, ends[-1])
        for number, (lane, table, sent) in enumerate(zip(self._lanes, tables, request.sent, strict=True)):
            if lane.state:
                kept = {tokens: block for own, block, tokens in states if own == number}
                chunks = [end - 1 for end in ends if end * self._chunk in kept and not sent[end - 1]]
            else:
                chunks = lane.to_save(table, sent, ends)
            for chunk in chunks:
                sent[chunk] = 1
            chunks = [chunk for chunk in chunks if (number, digests[chunk]) not in self._ledger.saving]
            if refusal:
                self.metrics.record("dropped_chunks", len(chunks), refusal)
            elif chunks:
                blocks = [kept[(c + 1) * self._chunk] for c in chunks] if lane.state else lane.blocks(table, chunks)
                self._ledger.save(Entry(request, chunks, Stretch(number, [digests[c] for c in chunks], blocks)))

    def _count(self, request: Request, start: int) -> None:
        """Called as a request starts to compute, so that only loads that worked are counted."""
        for tier, tokens in request.loaded.items():
            self.metrics.record("resumed_tokens" if request.counted else "loaded_tokens", tokens, tier)
        if request.counted:
            return
        request.counted = True
        prompt = request.prompt.length
        reachable = (prompt - 1) // self._chunk * self._chunk
        self._outcomes.count(request.id, prompt, reachable, start, request.loaded, request.why_missed)

    def _close_if_drained(self, request: Request) -> None:
        if request in self._draining and not request.jobs:
            self._draining.remove(request)
            self._lookups.touch(request, request.offered, ends=True)
            request.prompt.closed()
