"""The three ways in which a process uses a store: as a `Cache`, as vLLM does, and as SGLang does."""

import ctypes
import logging
import os
import random
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial

import numpy as np

import kvlift
from kvlift.client import StoreDown
from kvlift.client.launch import NamedStore
from kvlift.client.nonblocking import NonBlockingClient
from kvlift.config import Settings
from kvlift.core import keys
from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.groups import KVGroupSpec
from kvlift.core.hints import PROTOCOL_VERSION, parse_hints
from kvlift.core.tenants import session_of, tenant_of
from kvlift.engines.sglang.linker_scheduler import ChunksToSave, LinkerScheduler
from kvlift.engines.vllm.job_runner import JobRunner
from kvlift.scheduler.job_tracker import LONG_STEP_TOKENS
from kvlift.scheduler.scheduler import OffloadScheduler
from kvlift.scheduler.store_watcher import StoreWatcher
from kvlift.units import KIB
from kvlift.worker import OffloadWorker
from kvlift.worker.shards import engine_shard
from tests.soak.router import Router, describer
from tests.soak.slate import CALLS
from tests.soak.truth import BLOCK, CHUNK, LONGEST, Pages, next_turn
from tests.support.kv import AXES

M_MMAP_THRESHOLD = -3
EACH, BLOCKS, WINDOW = CHUNK // BLOCK, LONGEST // BLOCK, 128
LONGEST_RETAIN_SECONDS = 4
SPEC = KVGroupSpec(CHUNK, BLOCK, None)
GROUPS = {
    "full": partial(kvlift.Group, axes=AXES),
    "window": partial(kvlift.Group, axes=AXES, window=WINDOW),
    "state": partial(kvlift.Group, axes="kv block opaque:state", state=True, block_size=BLOCK),
}


def run(kind, options, store, slate, log):
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    # Otherwise malloc keeps a long prompt's arrays for a while, which is more than the growth that is looked for.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 256 * KIB)
    sys.stdout.reconfigure(line_buffering=True)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with closing(kind(store, slate, random.Random(), **options)) as client:
        while not slate.stopped:
            slate.idle = client.step(busy=not slate.paused)
            time.sleep(client.rng.expovariate(client.STEPS_A_SECOND))


class Library:
    STEPS_A_SECOND = 6

    def __init__(self, store, slate, rng, model, packing):
        self.store, self.slate, self.rng, self.model, self.packing = store, slate, rng, model, packing
        names = [*GROUPS] if model == "hybrid" else ["full"]
        self.pages = {name: Pages(f"{model} {name}", 2 * BLOCKS, 2, slate) for name in names}
        self.kv = kvlift.PagedKV({name: GROUPS[name](pages.tensor) for name, pages in self.pages.items()})
        self.cache = None

    def step(self, busy):
        if not self.cache:
            with suppress(kvlift.ConfigError), self.slate.timing("open"):
                self.cache = kvlift.Cache(self.kv, self.model, store=self.store, packing=self.packing)
        elif busy and (luck := self.rng.random()) < 0.005:
            self.close()
            self.slate.resets += 1
        elif busy and luck < 0.01:
            with self.slate.timing("flush"):
                self.cache.flush()
        elif busy:
            turn = next_turn(self.rng)
            self._serve(turn.tokens, turn.salt, abort=luck > 0.85)
            self._hint(turn)
        return bool(self.cache) and not busy

    def close(self):
        if self.cache:
            with self.slate.timing("flush"):
                self.cache.close()
        self.cache = None

    def _hint(self, turn):
        retain = partial(self.cache.retain, seconds=self.rng.uniform(0.1, LONGEST_RETAIN_SECONDS))
        hints = [None, retain, self.cache.release, self.cache.prefetch, self.cache.invalidate]
        (hint,) = self.rng.choices(hints, weights=[84, 5, 5, 5, 1])
        if hint == self.cache.prefetch:
            turn = next_turn(self.rng)
        if hint:
            with self.slate.timing("hint"):
                hint(turn.tokens, salt=turn.salt)
            self.slate.hints += 1

    def _serve(self, tokens, salt, abort):
        tokens = tokens[: len(tokens) // BLOCK * BLOCK]
        table = self.rng.sample(range(2 * BLOCKS), len(tokens) // BLOCK)
        tables = dict.fromkeys(self.pages, table)
        if abort or self.rng.random() < 0.5:
            with self.slate.timing("lookup"):
                self.cache.lookup(tokens, salt)
        if abort:
            self.slate.aborts += 1
            return
        for pages in self.pages.values():
            pages.spoil(table)
        with self.slate.timing("load"):
            loaded = self.cache.load(tokens, tables, salt).result()
        self.slate.count(loaded.by_tier)
        for name, pages in self.pages.items():
            reach = {"full": loaded.tokens, "window": WINDOW, "state": BLOCK}[name]
            pages.check(salt, tokens, table, range(max(0, loaded.tokens - reach) // BLOCK, loaded.tokens // BLOCK))
            pages.compute(salt, tokens, table, range(len(table)))
        with self.slate.timing("save"):
            self.cache.save(tokens, tables, salt).result()


class Request:
    may_load = True

    def __init__(self, name, turn, chunk_seconds, announcer):
        self.name = name
        self.tokens = turn.tokens
        self.salt = turn.salt
        self.num_prompt_tokens = self.max_save_tokens = len(turn.tokens)
        tenant = tenant_of(turn.salt)
        self.context = RequestContext.for_request(name, tenant, session_of(tenant, turn.session_id), chunk_seconds)
        self.phase, self.table, self.computed, self.weights, self.tiers = "waiting", [], 0, "", {}
        self._announcer = announcer
        self._digests = []

    def digests(self, epoch):
        self._digests = [*keys.token_digests(self.tokens.tobytes(), CHUNK, f"{epoch} {self.salt}")]
        return iter(self._digests)

    def on_saved(self, group_id, chunks, _):
        self._announcer.track(group_id, chunks, self._digests, describer(self._digests, self.context.tenant))

    def on_closed(self):
        self._announcer.track_prefix(self._digests, describer(self._digests, self.context.tenant))


def hint_envelope(rng, session_id):
    """What a client of vLLM's HTTP API sends as `kv_hints`."""
    actions = []
    for action, share in {"retain": 0.15, "release": 0.08, "prefetch": 0.1, "invalidate": 0.03}.items():
        if rng.random() < share:
            payload = {"lease_id": rng.choice([session_id, "tool"]), "ttl_s": rng.uniform(0.1, LONGEST_RETAIN_SECONDS)}
            actions.append(
                {"action_id": action, "action_type": f"cpu.{action}", "action_version": "1", "payload": payload}
            )
    return {"protocol_version": PROTOCOL_VERSION, "actions": actions}


class Scheduler:
    """A scheduler and two ranks. Freed blocks are spoilt, so a copy that outlives its hold saves rubbish."""

    STEPS_A_SECOND = 25

    def __init__(self, store, slate, rng):
        self.slate, self.rng, self.weights = slate, rng, ""
        self.pages = [Pages(f"engine {rank}", 4 * BLOCKS, 1, slate) for rank in range(2)]
        shards = [
            engine_shard(0, SPEC, kvlift.Group(own.tensor, AXES), "engine", n, True) for n, own in enumerate(self.pages)
        ]
        self.ranks = [
            JobRunner(OffloadWorker.for_rank([shard], Settings(store=store), "", "engine")) for shard in shards
        ]
        self.client = NonBlockingClient(store)
        self.scheduler = OffloadScheduler([SPEC], shards, 2, self.client, self)
        self.store = store
        spaces = [shard.space for shard in shards]
        self.watcher = StoreWatcher(NonBlockingClient(store), [SPEC], [spaces])
        self.router = Router(spaces)
        self.free, self.uses = [*range(4 * BLOCKS)], Counter()
        self.requests, self.jobs, self.arrived, self.failed = {}, {}, Counter(), set()

    def hold(self, blocks):
        self.uses.update(blocks)

    def release(self, blocks):
        self.uses -= Counter(blocks)
        self.free += (freed := [block for block in {*blocks} if block not in self.uses])
        for pages in self.pages:
            pages.spoil(freed)

    def step(self, busy):
        with self.slate.timing("engine step"):
            self.client.poll()
            if busy and len(self.requests) < 4 and self.rng.random() < 0.3:
                self._add_request()
            if busy and self.rng.random() < 0.003:
                self.weights = os.urandom(8).hex()
                self.scheduler.reset(self.weights)
                self.watcher.announcer.forget_all()
                self.slate.resets += 1
            for request in [*self.requests.values()]:
                self._schedule(request)
            self._publish_events()
        orders = self.scheduler.take_jobs(step_tokens=LONG_STEP_TOKENS * len(self.requests))
        self.jobs |= {job.job_id: [time.monotonic(), len(self.ranks)] for job in (*orders.loads, orders.save) if job}
        self.slate.began[CALLS.index("engine job")] = min((began for began, _ in self.jobs.values()), default=0)
        for rank in self.ranks:
            with self.slate.timing("engine step"):
                for load in orders.loads:
                    rank.start_load(load, rank.worker.fence())
                if orders.save:
                    rank.start_save(orders.save, rank.worker.fence())
                self._collect(rank)
        self.scheduler.metrics.take()
        self.slate.held = len(self.uses)
        if self.slate.must_compare and not self.watcher.is_busy:
            self._compare_router()
        return not (busy or self.requests or self.scheduler.has_jobs)

    def close(self):
        self.client.close()
        self.watcher.close()
        for rank in self.ranks:
            rank.close()

    def _add_request(self):
        turn = next_turn(self.rng)
        # An engine that computes fast has the store pass over a slow bucket.
        chunk_seconds = self.rng.choice([0.0, 0.002, 0.1])
        request = Request(os.urandom(8).hex(), turn, chunk_seconds, self.watcher.announcer)
        hints = parse_hints(hint_envelope(self.rng, turn.session_id), request.context)
        self.slate.hints += len(hints.on_arrival) + len(hints.retain_seconds)
        self.requests[request.name] = request
        self.scheduler.add_request(request.name, request, request.num_prompt_tokens - 1, hints)

    def _publish_events(self):
        for announcement in self.watcher.take_announcements():
            self.slate.events += 1
            for broken_rule in self.router.apply(announcement):
                self.slate.wrong_events += 1
                print(f"a chunk was {broken_rule}")

    def _compare_router(self):
        with suppress(StoreDown):
            self.slate.outdated_chunks = self.router.count_outdated(self.store)
            self.slate.must_compare = bool(self.slate.outdated_chunks)

    def _schedule(self, request):
        luck = self.rng.random()
        if request.phase == "aborted":
            return
        if luck < 0.03:
            self.slate.aborts += 1
            self._finish(request)
        elif request.phase == "waiting":
            self._admit(request)
        elif request.phase == "running" and luck < 0.06:
            self._preempt(request)
        elif request.phase == "running" and request.computed < request.num_prompt_tokens:
            start, request.computed = request.computed, min(request.num_prompt_tokens, request.computed + 8 * CHUNK)
            request.weights = request.weights if start else self.weights
            for pages in self.pages:
                which = range(start // BLOCK, request.computed // BLOCK)
                pages.compute((request.weights, request.salt), request.tokens, request.table, which)
            self.scheduler.on_step(request.name, start, request.computed, lambda: [request.table])
        elif request.phase == "running":
            self._finish(request)

    def _admit(self, request):
        blocks = -(-request.num_prompt_tokens // BLOCK)
        if (
            len(self.free) < blocks
            or (hit := self.scheduler.lookup(request.name, 0, request.num_prompt_tokens - 1)) is None
        ):
            return
        request.table, self.free[-blocks:] = self.free[-blocks:], []
        self.hold(request.table)
        request.phase, request.computed, request.weights = "loading" if hit else "running", hit, self.weights
        if hit:
            request.tiers = self.scheduler.schedule_load(request.name, hit, [request.table])

    def _collect(self, rank):
        arrived, failed = rank.take_finished_loads()
        self.arrived.update(arrived)
        self.failed |= failed
        for request in [self.requests[name] for name in arrived if self.arrived[name] == len(self.ranks)]:
            self._end_load(request)
        for job, ok in rank.take_ended_jobs().items():
            self.scheduler.report_job(job, ok)
            self.jobs[job][1] -= 1
            if not self.jobs[job][1]:
                self.slate.ended("engine job", self.jobs.pop(job)[0])
        rank.worker.metrics.take()

    def _end_load(self, request):
        del self.arrived[request.name]
        if whole := request.name not in self.failed:
            self.slate.count(request.tiers)
            which = range(request.computed // BLOCK)
            for pages in self.pages:
                pages.check((request.weights, request.salt), request.tokens, request.table, which)
        self.failed.discard(request.name)
        if request.phase == "aborted":
            self.release(self.requests.pop(request.name).table)
        elif whole:
            request.phase = "running"
        else:
            self._preempt(request)

    def _preempt(self, request):
        self.release(request.table)
        request.phase, request.table, request.computed = "waiting", [], 0

    def _finish(self, request):
        self.scheduler.finish_request(request.name, request.computed, lambda: [request.table])
        # As in vLLM, the blocks of a request that is aborted while it loads are freed when the load ends.
        if request.phase == "loading":
            request.phase = "aborted"
        else:
            self.release(self.requests.pop(request.name).table)


class Claimant:
    """A rank whose lookups lease what they find, and whose loads must not fail."""

    STEPS_A_SECOND = 6

    def __init__(self, store, slate, rng):
        self.slate, self.rng, self.pages = slate, rng, Pages("linker", BLOCKS, 2, slate)
        shard = engine_shard(0, SPEC, kvlift.Group(self.pages.tensor, AXES), "linker", 0, True)
        self.worker = OffloadWorker([shard], Settings(), NamedStore(store), "linker", for_engine=True)
        self.linker, self.hit = LinkerScheduler(self.worker, 1), None

    def step(self, busy):
        self.linker.begin_step()
        self.worker.metrics.take()
        # A step after its lookup, so that the store has had time to die.
        if self.hit is not None:
            self._serve(*self.hit)
            self.hit = None
        if busy:
            tokens, salt, _ = next_turn(self.rng)
            digests = [*keys.token_digests(tokens.tobytes(), CHUNK, salt)]
            # The tenant of some chunks isn't known, as of those that an earlier release has stored.
            context = RequestContext.for_request("", tenant_of(salt)) if salt else NO_REQUEST
            with self.slate.timing("claim"):
                lengths, _ = self.linker.lookup(os.urandom(8).hex(), digests, context)
            if self.rng.random() < 0.15:
                self.slate.aborts += 1
            else:
                self.hit = (
                    tokens,
                    salt,
                    context,
                    digests,
                    lengths and self.linker.accept(digests[lengths[-1] - 1], lengths[-1] * CHUNK),
                )
        return not busy

    def close(self):
        self.step(busy=False)
        self.linker.close()
        self.worker.close()

    def _serve(self, tokens, salt, context, digests, hit):
        table = np.array(self.rng.sample(range(BLOCKS), len(digests) * EACH))
        self.pages.spoil(table)
        if hit:
            with self.slate.timing("claim"):
                assert self.linker.load([hit], [{0: table}], None).result().tokens
            self.slate.count(hit.tokens_by_tier)
            self.pages.check(salt, tokens, table, range(hit.num_chunks * EACH))
        self.pages.compute(salt, tokens, table, range(len(table)))
        with self.slate.timing("engine job"):
            self.linker.save(lambda: {0: ChunksToSave(digests, table)}, len(digests), context)
            self.linker.pop_save()
