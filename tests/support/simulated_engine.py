"""An engine, its ranks and a store in miniature, for driving the scheduler in any order.

A block holds a label for the prefix whose KV is in it. Copies happen as late as they can, when a rank reports,
so a block that was reused under one shows as a wrong label.
"""

from collections import Counter
from hashlib import sha256
from itertools import count

from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import NO_BLOCK, GroupShard, KVGroupSpec
from kvlift.scheduler.job_tracker import LONG_STEP_TOKENS
from kvlift.scheduler.request import StateBlock
from kvlift.scheduler.scheduler import OffloadScheduler

GARBAGE = "garbage"


def group_spec(chunk, block, reach=None, state=False):
    return KVGroupSpec(chunk, block, 1 if state else reach, state)


class Store:
    def __init__(self):
        self.chunks, self.is_up, self.slow, self.touched = {}, True, False, []
        self.lower_tiers = []

    def start_lookup(self, keys, context, lookback_chunks, probe_spaces=()):
        return bytes(key in self.chunks for key in keys) if self.is_up else b""

    def poll_lookup(self, question):
        return None if self.slow and question else question

    def promise(self, keys, context, is_renewal):
        pass

    def poll(self):
        pass

    def touch(self, keys, context, finished):
        self.touched = keys


class Request:
    context = NO_REQUEST

    def __init__(self, name, tokens, chunk, save_limit=1000):
        self.name, self.tokens, self.chunk = name, [*tokens], chunk
        self.num_prompt_tokens, self.may_load, self.max_save_tokens = len(tokens), True, save_limit
        self.phase, self.tables, self.computed, self.weights = "waiting", None, 0, None
        self.closings, self.stored = 0, []

    def digests(self, epoch):
        for end in count(self.chunk, self.chunk):
            assert end <= len(self.tokens)
            assert not self.closings
            yield sha256(repr((epoch, self.tokens[:end])).encode()).digest()[:16]

    def on_saved(self, group_id, chunks, digests):
        assert not self.closings
        assert (max(chunks) + 1) * self.chunk <= self.max_save_tokens
        self.stored += [(group_id, chunk) for chunk in chunks]

    def on_closed(self):
        assert self.phase == "finished"
        self.closings += 1


class Engine:
    def __init__(self, groups, ranks=1, role="both"):
        self.groups, self.ranks, self.chunk = groups, ranks, groups[0].chunk_tokens
        self.store, self.now, self.weights = Store(), 0.0, 0
        self.uses, self.holds, self.memory = Counter(), Counter(), {}
        self.requests, self.copies, self.failed = [], [], set()
        shards = [
            GroupShard(group_id=number, spec=spec, space=self.space(number, rank))
            for rank in range(ranks)
            for number, spec in enumerate(groups)
        ]
        self.scheduler = OffloadScheduler(groups, shards, ranks, self.store, self, role=role, clock=lambda: self.now)

    @staticmethod
    def space(group_id, rank):
        return bytes([group_id, rank] * 8)

    def hold(self, blocks):
        assert all(self.uses[block] for block in blocks)
        self.uses.update(blocks)
        self.holds.update(blocks)

    def release(self, blocks):
        self.holds -= Counter(blocks)
        self._unuse(blocks)

    def _unuse(self, blocks):
        assert all(self.uses[block] for block in blocks)
        self.uses -= Counter(blocks)

    def allocate(self):
        """The lowest free block, so that a freed one is overwritten as soon as can be."""
        block = next(block for block in count() if not self.uses[block])
        assert all(block not in group.block_ids for job, _ in self.copies for group in job.groups)
        self.uses[block] = 1
        self.memory |= {(rank, block): GARBAGE for rank in range(self.ranks)}
        return block

    def label(self, request, number, index, rank):
        return request.weights, rank, number, tuple(request.tokens[: (index + 1) * self.groups[number].block_size])

    def needs(self, number, tokens):
        """The blocks that attention reads of `tokens` tokens."""
        spec = self.groups[number]
        return range(max(0, tokens - (spec.lookback_tokens or tokens)) // spec.block_size, tokens // spec.block_size)

    def arrive(self, tokens, **options):
        request = Request(str(len(self.requests)), tokens, self.chunk, **options)
        self.requests.append(request)
        self.scheduler.add_request(request.name, request, len(tokens) - 1)
        return request

    def schedule(self, request, local=0):
        """Admit a waiting request, of which the engine has `local` tokens. Returns what it is to load."""
        if (hit := self.scheduler.lookup(request.name, local, len(request.tokens) - 1)) is None:
            return None
        assert 0 <= hit < len(request.tokens) - local
        request.computed, request.weights, request.tables = local + hit, self.weights, []
        for number, own in enumerate(self.groups):
            needed = self.needs(number, request.computed)
            request.tables.append([NO_BLOCK] * needed.start + [self.allocate() for _ in needed])
            for index in range(needed.start, local // own.block_size):
                self._write(request, number, index)
        request.phase = "loading" if hit else "running"
        if hit:
            self.scheduler.schedule_load(request.name, hit, request.tables)
        return hit

    def compute(self, request, tokens):
        start, states = request.computed, []
        end = request.computed = min(start + tokens, len(request.tokens))
        for number, (own, table) in enumerate(zip(self.groups, request.tables, strict=True)):
            for index in self.needs(number, start):
                for rank in range(self.ranks):
                    assert self.memory[rank, table[index]] == self.label(request, number, index, rank)
            behind = self.needs(number, start).start
            self._unuse([block for block in table[:behind] if block != NO_BLOCK])
            table[:behind] = [NO_BLOCK] * behind
            size = own.block_size
            table += [self.allocate() for _ in range(len(table), -(-end // size))]
            for index in range(start // size, end // size):
                self._write(request, number, index)
            if own.is_state and end % size == 0:
                states.append(StateBlock(number, table[-1], end))
        self.scheduler.on_step(request.name, start, end, lambda: request.tables, states)
        if end == len(request.tokens):
            request.tokens.append(sum(request.tokens) % 2)

    def step(self, idle=True, tokens=LONG_STEP_TOKENS):
        orders = self.scheduler.take_jobs(0 if idle else tokens)
        self.copies += [(job, rank) for job in (*orders.loads, orders.save) if job for rank in range(self.ranks)]
        return orders

    def end_copy(self, position=0, works=True):
        job, rank = self.copies.pop(position)
        name = getattr(job, "request_id", None)
        works = works and self.store.is_up and bool(job.groups)
        for number, digests, blocks, _ in job.groups:
            span = self.groups[number].stored_blocks_per_chunk
            for at, digest in enumerate(digests):
                key, own = self.space(number, rank) + digest, blocks[at * span : (at + 1) * span]
                if works and name is None:
                    self.store.chunks[key] = [self.memory[rank, block] for block in own]
                elif works := works and key in self.store.chunks:
                    self.memory |= {(rank, b): label for b, label in zip(own, self.store.chunks[key], strict=True)}
        self.scheduler.report_job(job.job_id, works)
        if name is not None:
            self.failed |= set() if works else {job.job_id}
            if all(other is not job for other, _ in self.copies):
                self._arrived(self.requests[int(name)], job.job_id not in self.failed)

    def preempt(self, request):
        self._free(request)
        request.phase = "waiting"

    def finish(self, request):
        loading, request.phase = request.phase == "loading", "finished"
        self.scheduler.finish_request(request.name, request.computed, lambda: request.tables)
        # As in vLLM, the blocks of a request that is aborted while it loads are freed when the load ends.
        if not loading:
            self._free(request)

    def reset(self):
        self.weights += 1
        self.scheduler.reset(str(self.weights))

    def drain(self):
        while self.scheduler.has_jobs:
            self.step()
            while self.copies:
                self.end_copy()

    def serve(self, tokens, step=1000, **options):
        """One request from start to end. Returns its hit."""
        request = self.arrive(tokens, **options)
        hit = self.schedule(request)
        self.drain()
        while request.computed < len(tokens):
            self.compute(request, step)
        self.finish(request)
        self.drain()
        return hit

    def _arrived(self, request, whole):
        if request.phase == "finished" or not whole:
            self._free(request)
        if request.phase == "loading":
            request.phase = "running" if whole else "waiting"

    def _write(self, request, number, index):
        for rank in range(self.ranks):
            self.memory[rank, request.tables[number][index]] = self.label(request, number, index, rank)

    def _free(self, request):
        self._unuse([block for table in request.tables or () for block in table if block != NO_BLOCK])
        request.tables, request.computed = None, 0
