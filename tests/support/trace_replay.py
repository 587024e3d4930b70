"""A trace through a real store, as each kind of client would send it. A block is one chunk.

Each block's KV spells its id, and every load is checked. The replays return the blocks that hit, by tier.
"""

from collections import Counter, deque
from contextlib import ExitStack, closing
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import torch

import kvlift
from kvlift.client.nonblocking import NonBlockingClient
from kvlift.config import Settings
from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import KVGroupSpec
from kvlift.core.places import PAGE
from kvlift.engines.sglang.linker_scheduler import ChunksToSave, LinkerScheduler
from kvlift.engines.vllm.job_runner import JobRunner
from kvlift.scheduler.scheduler import OffloadScheduler
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import RECORD
from kvlift.tools.plan.gpu_pool import NO_GPU
from kvlift.tools.plan.replay import replay
from kvlift.worker import OffloadWorker
from kvlift.worker.shards import engine_shard

TOKENS, AXES = 16, "block token dim"
SPEC = KVGroupSpec(TOKENS, TOKENS, None)
PREFILL_BLOCKS = 8


def keyed(prompts):
    return [[block.to_bytes(32) for block in prompt] for prompt in prompts]


def planned(prompts, capacity, eviction="learned", gpu=NO_GPU):
    return sum(replay(keyed(prompts), capacity, eviction, gpu)) / sum(map(len, prompts))


class Device:
    """The KV of several groups or ranks."""

    def __init__(self, parts, blocks, pages=1):
        self._tensor = torch.zeros(parts, 1, blocks, TOKENS, 64 * (pages - 1) + 2)
        self._values = self._tensor.numpy()
        self.groups = [kvlift.Group(own, AXES) for own in self._tensor]
        self.shards = [
            engine_shard(0, SPEC, group, "model", rank, saves=True) for rank, group in enumerate(self.groups)
        ]

    def compute(self, prompt, first=0):
        self._values[:, :, first : first + len(prompt)] = self._spell(prompt)

    def wipe(self, prompt, first=0):
        self._values[:, :, first : first + len(prompt)] = 0

    def check(self, prompt, first=0):
        assert (self._values[:, :, first : first + len(prompt)] == self._spell(prompt)).all()

    def _spell(self, prompt):
        return np.array(prompt, np.float32)[:, None, None] + 1


def by_cache(prompts, capacity, groups=1, pages=1, disk=None, **settings):
    """With a `disk` folder, that has the `capacity`, and RAM a quarter of it."""
    device, hits = Device(groups, max(map(len, prompts)), pages), Counter()
    kv = kvlift.PagedKV({str(number): group for number, group in enumerate(device.groups)})
    settings["host_size"] = groups * capacity * pages * PAGE // (4 if disk else 1)
    if disk:
        settings |= {"disk_path": disk, "disk_size": groups * capacity * pages * (PAGE + RECORD.size) + OTHER_FILES}
    with kvlift.Cache(kv, "model", chunk_tokens=TOKENS, **settings) as cache:
        for prompt in prompts:
            tokens, blocks = np.repeat(prompt, TOKENS), dict.fromkeys(kv.groups, range(len(prompt)))
            device.wipe(prompt)
            if cache.lookup(tokens):
                loaded = cache.load(tokens, blocks).result()
                device.check(prompt[: loaded.tokens // TOKENS])
                hits.update({tier: own // TOKENS for tier, own in loaded.by_tier.items()})
            device.compute(prompt)
            cache.save(tokens, blocks).result()
            if disk:
                cache.flush()
    return hits


def by_scheduler(prompts, capacity, ranks=2, batch=3, **settings):
    """As vLLM: requests overlap and share saves, prefill takes steps, and the last block is decoded.

    For every other request, the engine's own cache has half of what the store has.
    """
    longest, hits = max(map(len, prompts)), Counter()
    device, settings = Device(ranks, batch * longest), Settings(host_size=ranks * capacity * PAGE, **settings)

    def serve(number, prompt, first):
        name, table, end = str(number), [[*range(first, first + len(prompt))]], TOKENS * len(prompt)
        digests, closed = _digests(prompt), []
        request = SimpleNamespace(
            num_prompt_tokens=end - TOKENS, may_load=True, max_save_tokens=end, digests=lambda _: iter(digests)
        )
        request.context = NO_REQUEST
        request.on_saved, request.on_closed = lambda *_: None, lambda: closed.append(True)
        question = client.start_lookup([device.shards[0].space + digest for digest in digests], NO_REQUEST)
        while (flags := client.poll_lookup(question)) is None:
            pass
        local = number % 2 * (flags + b"\0").find(0) // 2
        device.wipe(prompt, first)
        device.compute(prompt[:local], first)
        scheduler.add_request(name, request, end)
        while (tokens := scheduler.lookup(name, TOKENS * local, end)) is None:
            step()
        if tokens:
            scheduler.schedule_load(name, tokens, table)
            step()
        device.check(prompt[: (done := local + tokens // TOKENS)], first)
        hits["host"] += done
        device.compute(prompt, first)
        for stop in [*range(done + PREFILL_BLOCKS, len(prompt) - 1, PREFILL_BLOCKS), len(prompt) - 1, len(prompt)]:
            scheduler.on_step(name, TOKENS * min(done, stop), TOKENS * stop, lambda: table)
            done = stop
            yield True
        scheduler.finish_request(name, end, lambda: table)
        while not closed:
            yield True

    def step():
        orders = scheduler.take_jobs(step_tokens=0)
        client.poll()
        for runner in runners:
            for load in orders.loads:
                runner.start_load(load, None)
            if orders.save:
                runner.start_save(orders.save, None)
            runner.drain()
            runner.take_finished_loads()
            for job, ok in runner.take_ended_jobs().items():
                scheduler.report_job(job, ok)

    with ExitStack() as stack:
        runners = [
            stack.enter_context(closing(JobRunner(OffloadWorker.for_rank([own], settings, "replay", "model"))))
            for own in device.shards
        ]
        client = stack.enter_context(closing(NonBlockingClient(runners[0].rank_info().store_path)))
        pool = SimpleNamespace(hold=lambda _: None, release=lambda _: None)
        scheduler = OffloadScheduler([SPEC], device.shards, ranks, client, pool)
        waiting, running = deque(enumerate(prompts)), [iter(())] * batch
        while [slot for slot, own in enumerate(running) if next(own, False) or waiting]:
            step()
            for slot, own in enumerate(running):
                if waiting and not getattr(own, "gi_frame", None):
                    running[slot] = serve(*waiting.popleft(), slot * longest)
        step()
    return hits


def by_linker(prompts, capacity, ranks=2, **settings):
    """As SGLang: each rank looks up for itself, and saves from the root after each step of prefill and at the end.

    The last block is decoded.
    """
    device, hits = Device(ranks, max(map(len, prompts))), Counter()
    settings = Settings(host_size=ranks * capacity * PAGE, **settings)
    with ExitStack() as stack:
        linkers = []
        for shard in device.shards:
            worker = OffloadWorker.for_rank([shard], settings, "replay", "model")
            stack.callback(worker.close)
            linkers.append(stack.enter_context(closing(LinkerScheduler(worker, ranks))))
        for number, prompt in enumerate(prompts):
            digests, blocks = _digests(prompt), np.arange(len(prompt))
            device.wipe(prompt)
            hit = min(len(linker.lookup(str(number), digests[:-1])[0]) for linker in linkers)
            for linker in linkers:
                if hit:
                    assert (
                        linker.load([linker.accept(digests[hit - 1], TOKENS * hit)], [{0: blocks}], None)
                        .result()
                        .tokens
                    )
                linker.begin_step()
            device.check(prompt[:hit])
            hits["host"] += hit
            device.compute(prompt)
            for stop in [*range(hit + 4 * PREFILL_BLOCKS, len(prompt) - 1, 4 * PREFILL_BLOCKS), -1, None]:
                for linker in linkers:
                    linker.save(lambda own=digests[:stop], blocks=blocks: {0: ChunksToSave(own, blocks)}, 0)
                    linker.pop_save()
    return hits


def _digests(prompt):
    return [sha256(b"%d" % block).digest()[:16] for block in prompt]
