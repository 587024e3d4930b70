"""Dynamo's real indexer, fed by real engines: what it says of a prompt must be what kvlift then restores.

An answer of the indexer is three counts of leading tokens: on the GPU, on it or in RAM, and in any tier.
The engine cores run in processes of their own, as under `vllm serve`, and get no request unless a test says so.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count

import pytest
import vllm

from kvlift.client import BlockingClient
from kvlift.engines.vllm import transfer_config
from kvlift.scheduler.store_watcher import POLL_SECONDS
from tests.real_vllm.engine import C, Engine, in_child, sampling, scored
from tests.support.commands import kvlift
from tests.support.dynamo import indexing
from tests.support.engines import free_port
from tests.support.real_engines import tokens
from tests.support.waiting import eventually, until_store_answers

pytestmark = [pytest.mark.fleet, pytest.mark.cpu]
BLOCK = 32
HIT = 4 * C
PROMPT = tokens(HIT + 1)


class Worker:
    metrics = Engine.metrics
    counted = Engine.counted

    def __init__(self, model, indexer, worker_id, port, **settings):
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
        self.indexer = indexer
        self.worker_id = worker_id
        self._seen = Counter()
        self.llm = vllm.LLM(
            model,
            kv_transfer_config=transfer_config(**settings),
            kv_events_config={"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{port}"},
            worker_extension_cls="tests.real_vllm.inside.Inside",
            skip_tokenizer_init=True,
            enforce_eager=True,
            disable_log_stats=False,
            block_size=BLOCK,
            max_model_len=1536,
            max_num_seqs=8,
            kv_cache_memory_bytes=32 << 20,
            gpu_memory_utilization=0.02,
        )
        # ZMQ drops what is published before the indexer has connected. These prompts are shorter than a chunk.
        probes = (tokens(BLOCK + 1, seed) for seed in count(1000))
        eventually(lambda: self._is_heard(next(probes)))

    def _is_heard(self, probe):
        self.answer(probe)
        time.sleep(0.1)
        return any(self.match(probe))

    def answer(self, prompt):
        (output,) = self.llm.generate({"prompt_token_ids": prompt}, sampling(), use_tqdm=False)
        return scored(output)

    def match(self, prompt):
        return self.indexer.match(prompt, self.worker_id)

    def await_match(self, prompt, *expected):
        self.indexer.await_match(prompt, expected, self.worker_id)

    def reset_gpu(self):
        assert self.llm.reset_prefix_cache()
        self.llm.collective_rpc("wipe_device")

    def assert_restores(self, prompt, reference=None, **tokens_by_tier):
        self.counted()
        answer = self.answer(prompt)
        counted = self.counted()
        assert +Counter({tier: counted[f"loaded_tokens[{tier}]"] for tier in ("host", "disk")}) == tokens_by_tier
        assert not counted["engine_tokens"]
        if reference:
            assert answer == reference


@contextmanager
def serving_store(path, folder):
    """Its RAM holds 15 chunks."""
    command = [sys.executable, "-m", "kvlift.cli", "serve", "--store", path, "--host-size", "1MB"]
    command += ["--disk-path", folder, "--disk-size", "64MB", "--eviction", "lru"]
    with subprocess.Popen(command) as store:
        try:
            until_store_answers(path)
            yield
        finally:
            store.terminate()


def flush(path):
    with closing(BlockingClient.connect(path)) as store:
        assert store.flush()


def has_rank(path):
    with closing(BlockingClient.connect(path)) as store:
        return any(client.role == "cpu" for client in store.activity().clients)


def test_the_indexer_knows_what_each_tier_restores(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    path, ports, model = folder / "s", [free_port(), free_port()], models["llama"]

    @in_child
    def run(indexer):
        with serving_store(path, folder / "disk"):
            first = Worker(model, indexer, 1, ports[0], store=path)
            first.answer(PROMPT)
            reference = first.answer(PROMPT)
            first.await_match(PROMPT, HIT, HIT, HIT)

            first.reset_gpu()
            first.await_match(PROMPT, 0, HIT, HIT)
            first.assert_restores(PROMPT, reference, host=HIT)

            others = [tokens(HIT + 1, seed) for seed in range(1, 5)]
            for other in others:
                first.answer(other)
                first.reset_gpu()
                first.await_match(other, 0, HIT, HIT)
                flush(path)
            first.await_match(PROMPT, 0, 0, HIT)
            first.await_match(others[0], 0, 3 * C, HIT)
            first.assert_restores(others[0], host=3 * C, disk=C)
            first.assert_restores(PROMPT, reference, disk=HIT)
            first.reset_gpu()
            first.await_match(PROMPT, 0, HIT, HIT)
        first.await_match(PROMPT, 0, 0, 0)

        with serving_store(path, folder / "disk"):
            eventually(lambda: has_rank(path))
            # A scheduler finds out with its next lookup that its store has been replaced.
            first.answer(tokens(C + 1, seed=5))
            assert first.match(PROMPT) == (0, 0, 0)
            first.assert_restores(PROMPT, reference, disk=HIT)
            first.reset_gpu()
            first.await_match(PROMPT, 0, HIT, HIT)

            # From here on, vLLM keeps the metrics of this engine alone.
            second = Worker(model, indexer, 2, ports[1], store=path)
            assert second.match(PROMPT) == (0, 0, 0)
            second.assert_restores(PROMPT, reference, host=HIT)
            second.reset_gpu()
            second.await_match(PROMPT, 0, HIT, HIT)

            kvlift("clear", "--store", path)
            for worker in (first, second):
                worker.await_match(PROMPT, 0, 0, 0)
            second.assert_restores(PROMPT)

            second.reset_gpu()
            second.await_match(PROMPT, 0, HIT, HIT)
            assert second.llm.reset_prefix_cache(reset_connector=True)
            second.await_match(PROMPT, 0, 0, 0)
            time.sleep(2 * POLL_SECONDS)
            assert second.match(PROMPT) == (0, 0, 0)
            second.assert_restores(PROMPT)

    with indexing(BLOCK, *ports) as indexer:
        run(indexer)


def test_the_indexer_finds_full_attention_among_the_groups(models):
    port, model = free_port(), models["window"]

    @in_child
    def run(indexer):
        worker = Worker(model, indexer, 1, port, host_size="16MB")
        worker.answer(PROMPT)
        reference = worker.answer(PROMPT)
        worker.reset_gpu()
        worker.await_match(PROMPT, 0, HIT, HIT)
        worker.assert_restores(PROMPT, reference, host=HIT)

    with indexing(BLOCK, port) as indexer:
        run(indexer)
