"""kvlift's side of a vLLM engine at some tensor-parallel size, with real stores and without vLLM."""

from contextlib import closing
from hashlib import sha256
from itertools import count, islice
from types import SimpleNamespace

import torch

from kvlift.client import BlockingClient
from kvlift.config import Settings
from kvlift.core.context import NO_REQUEST
from kvlift.engines.vllm.job_runner import JobRunner
from kvlift.engines.vllm.other_sizes import LayerHeads, shards_of_other_sizes
from kvlift.engines.vllm.shards import TensorParallelRanks, shards_of
from kvlift.scheduler import OffloadScheduler
from kvlift.scheduler.hosts import EngineHosts, HostInfo, HostRelay
from kvlift.scheduler.other_sizes import join_ranks
from kvlift.worker import OffloadWorker
from tests.support.kv import bits, gaussian
from tests.support.simulated_engine import group_spec
from tests.support.waiting import eventually

MODEL = SimpleNamespace(current="model", former=None)
CHUNK = 32
BLOCK = 16
FULL = group_spec(CHUNK, BLOCK)


def heads_of(tensor, rank, tp_size):
    """A rank's part of a whole model's `[block, head, token, content]`, as vLLM's projection splits it."""
    num_heads = tensor.shape[1]
    if tp_size >= num_heads:
        return tensor[:, [rank // (tp_size // num_heads)]]
    return tensor.chunk(tp_size, dim=1)[rank]


class Rank:
    """`layers` are the whole model's KV, as a list of tensors for each group. The rank has a copy of its heads."""

    def __init__(self, layers, specs, rank, tp_size, num_query_heads, device="cpu", backend="FLASH_ATTN"):
        names = [[f"{group}.{index}" for index in range(len(tensors))] for group, tensors in enumerate(layers)]
        whole = {name: tensor for pair in zip(names, layers, strict=True) for name, tensor in zip(*pair, strict=True)}
        self.expected = {name: heads_of(bits(tensor), rank, tp_size) for name, tensor in whole.items()}
        self.caches = {}
        for name, values in self.expected.items():
            # Token by token in memory, so that no head's page is contiguous.
            memory = values.transpose(1, 2).clone(memory_format=torch.contiguous_format).to(device)
            self.caches[name] = memory.transpose(1, 2).view(whole[name].dtype)
        layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(tensor_parallel_size=tp_size, decode_context_parallel_size=1),
            compilation_config=SimpleNamespace(static_forward_context=dict.fromkeys(whole, layer)),
            cache_config=SimpleNamespace(cache_dtype="auto"),
        )
        groups = [SimpleNamespace(kv_cache_specs=dict.fromkeys(group_names)) for group_names in names]
        kv_cache_config = SimpleNamespace(kv_cache_groups=groups, num_blocks=len(layers[0][0]))
        replicas = {name: max(1, tp_size // tensor.shape[1]) for name, tensor in whole.items()}
        ranks = TensorParallelRanks(rank, first_on_host=0)
        self.shards = shards_of(config, kv_cache_config, dict(enumerate(specs)), self.caches, MODEL, ranks, replicas)
        self.heads = {name: LayerHeads(num_query_heads, tensor.shape[1]) for name, tensor in whole.items()}
        self._place = (rank, tp_size)

    def other_sizes(self):
        return shards_of_other_sizes(self.shards, self.heads, MODEL.current, *self._place)

    def wipe(self):
        for cache in self.caches.values():
            bits(cache).zero_()

    def has(self, blocks, group=0):
        """Whether exactly these blocks of the group hold the model's KV, and the others nothing."""
        for name, cache in self.caches.items():
            expected = torch.zeros_like(self.expected[name])
            expected[blocks] = self.expected[name][blocks]
            if name.startswith(f"{group}.") and not torch.equal(bits(cache).cpu(), expected):
                return False
        return True


class _Prompt:
    may_load = True
    context = NO_REQUEST

    def __init__(self, num_chunks, seed):
        self.max_save_tokens = num_chunks * CHUNK
        self.num_prompt_tokens = self.max_save_tokens + 1
        self.digests = lambda epoch: (sha256(b"%d %d" % (seed, chunk)).digest()[:16] for chunk in count())
        self.on_saved = self.on_closed = self.hold = self.release = lambda *_: None


class Engine:
    """Its ranks are spread over `stores`, which stand for hosts. Every prompt has the same KV, in blocks 0 and on."""

    def __init__(self, stack, tp_size, stores, specs=(FULL,), device="cpu", role="both", **options):
        layers = [
            [gaussian((16, 4, BLOCK, 64), seed=2 * group + layer) for layer in range(2)] for group in range(len(specs))
        ]
        self.ranks = [Rank(layers, specs, rank, tp_size, 8, device) for rank in range(tp_size)]
        self._stores = stores
        self._specs = specs
        self._runners = []
        self.has_async_scheduling = False
        self._late_replies = []
        self.steps_waited = []
        """For each hit or miss that the scheduler has offered in the latest request."""
        hosts = [HostInfo(store, set(), 0) for store in stores]
        for index, rank in enumerate(self.ranks):
            host = hosts[index * len(hosts) // tp_size]
            other_sizes = rank.other_sizes()
            host.spaces.update(shard.space for shards in [rank.shards, *other_sizes.values()] for shard in shards)
            settings = Settings(store=host.store_path)
            worker = OffloadWorker.for_rank(rank.shards, settings, "engine", "model", other_sizes=other_sizes)
            self._runners.append(stack.enter_context(closing(JobRunner(worker))))
        self._hosts = EngineHosts(hosts)
        self._relays = {
            host: stack.enter_context(closing(HostRelay(host, stores[host], "run"))) for host in range(1, len(stores))
        }
        self.client = stack.enter_context(closing(self._hosts.connect()))
        infos = [runner.rank_info() for runner in self._runners]
        shards = [*{shard.space: shard for info in infos for shard in info.shards}.values()]
        other_sizes = join_ranks([info.other_sizes for info in infos])
        self.scheduler = OffloadScheduler(
            specs, shards, tp_size, self.client, _Prompt(0, 0), role=role, other_sizes=other_sizes, **options
        )

    def serve(self, num_chunks, seed=0, local_tokens=0, before_load=lambda: None, num_tries=1):
        """Load the hit and check it, then compute and save the rest. Return its chunks by tier, or None if it fails."""
        prompt = _Prompt(num_chunks, seed)
        num_tokens = prompt.max_save_tokens
        self.scheduler.add_request("request", prompt, num_tokens)
        self.steps_waited = []
        for _ in range(num_tries):
            tables = [[*range(num_tokens // BLOCK)] for _ in self._specs]
            end_token = local_tokens + self._look_up(local_tokens, num_tokens)
            by_tier = {}
            if end_token > local_tokens:
                before_load()
                by_tier = self._load(local_tokens, end_token, tables)
            if by_tier is not None:
                break
        if by_tier is not None:
            for rank in self.ranks:
                for name, cache in rank.caches.items():
                    bits(cache).copy_(rank.expected[name])
            self.scheduler.on_step("request", end_token, num_tokens, lambda: tables)
            self._step()
            self._step()
        self.scheduler.finish_request("request", num_tokens, lambda: tables)
        eventually(lambda: self._step() or not (self.scheduler.has_jobs or self._hosts.needs_steps))
        for store in self._stores:
            with closing(BlockingClient.connect(store)) as client:
                client.flush()
        return by_tier and {tier: tokens / CHUNK for tier, tokens in by_tier.items()}

    def key_of(self, rank, chunk, seed=0):
        (digest,) = islice(_Prompt(0, seed).digests(""), chunk, chunk + 1)
        return self.ranks[rank].shards[0].space + digest

    def _look_up(self, local_tokens, num_tokens):
        hits = []

        def is_answered():
            hits.append(self.scheduler.lookup("request", local_tokens, num_tokens))
            if hits[-1] is None:
                self._step()
            return hits[-1] is not None

        eventually(is_answered)
        self.steps_waited.append(len(hits) - 1)
        return hits[-1]

    def _load(self, start_token, end_token, tables):
        for spec, table in zip(self._specs, tables, strict=True):
            first_block = spec.first_needed_token(end_token // CHUNK) // BLOCK
            table[:first_block] = [-1] * first_block
        for rank in self.ranks:
            rank.wipe()
        by_tier = self.scheduler.schedule_load("request", end_token - start_token, tables)
        self._step()
        if self.has_async_scheduling:
            self._step()
        finished = [runner.take_finished_loads() for runner in self._runners]
        assert all(loads.finished == {"request"} for loads in finished)
        if any(loads.failed for loads in finished):
            return None
        for group, table in enumerate(tables):
            blocks = [block for block in table[start_token // BLOCK : end_token // BLOCK] if block >= 0]
            assert all(rank.has(blocks, group) for rank in self.ranks)
        return by_tier

    def _step(self):
        jobs = self.scheduler.take_jobs(step_tokens=0)
        self.client.poll()
        for host, message in self._hosts.take_messages(None).items():
            self._relays[host].forward(message)
        for runner in self._runners:
            for load in jobs.loads:
                runner.start_load(load, runner.worker.fence())
            if jobs.save:
                runner.start_save(jobs.save, runner.worker.fence())
            runner.drain()
            for job_id, succeeded in runner.take_ended_jobs().items():
                self.scheduler.report_job(job_id, succeeded)
        replies = [reply for relay in self._relays.values() for reply in relay.take_replies()]
        if self.has_async_scheduling:
            # The next step is scheduled before this one's output is read.
            self._hosts.accept(self._late_replies)
            self._late_replies = replies
        else:
            self._hosts.accept(replies)
        self.client.poll()
