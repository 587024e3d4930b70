"""A real SGLang server with kvlift attached, and the means to tell what served a request."""

import multiprocessing
import os
import random
import re
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

# Imported once, before the forks: it takes longer than starting a server.
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from kvlift.engines.sglang.launch import attach
from kvlift.engines.sglang.tenant import PREFIX, REPORT_SECONDS
from kvlift.store.client import Connection
from kvlift.store.launch import runtime_folder
from kvlift.store.protocol import PAGE, Report
from kvlift.transfer.chunk import ALIGN, ENTRY, FRONT, MAGIC, round_up
from tests.engines import free_port, stores
from tests.real_sglang import on_cpu
from tests.support import eventually

ON_CPU = shlex.split("""
    --device cpu --dtype float32 --attention-backend torch_native --grammar-backend none
    --max-total-tokens 2048 --context-length 1024 --max-running-requests 8 --skip-server-warmup --sleep-on-idle
    --host 127.0.0.1 --enable-metrics
""")
ADMIN_KEY = ["--admin-api-key", "test"]
ADMIN = {"Authorization": "Bearer test"}
HICACHE = ["--enable-hierarchical-cache", "--hicache-storage-prefetch-policy", "wait_complete"]


class Answer(NamedTuple):
    scored: list
    """The greedy tokens with their logprobs."""
    cached: int


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 1024), k=count)


def kill_store():
    (store,) = stores()
    store.kill()
    eventually(lambda: store not in stores())


def connect():
    (path,) = runtime_folder().glob("*.sock")
    return closing(Connection.to(path))


def report():
    with connect() as store:
        return store.ask(Report(), dict[str, int])


def stored_chunks():
    with connect() as store:
        arena = np.frombuffer(store.map(), np.uint8)
    starts = PAGE * np.flatnonzero(arena.view("S4")[:: PAGE // 4] == MAGIC)
    return [arena[at : at + FRONT.unpack_from(arena, at)[4]] for at in starts]


def zero_store():
    """Zero the KV of all chunks in host memory, and leave their headers good."""
    for chunk in stored_chunks():
        chunk[round_up(FRONT.size + ENTRY.size * FRONT.unpack_from(chunk)[3], ALIGN) :] = 0


def rendezvous():
    """SGLang's own would listen on all addresses."""
    return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tempfile.mkdtemp()}/ranks"}


def forked(function):
    """Start `function` in a process group of its own, where SGLang's processes are forked too."""

    def run():
        os.setsid()
        os.environ.update(rendezvous())
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
        function()

    get_hash_str([0])
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def end(group):
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    eventually(lambda: not stores())


class Client:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._seen = Counter()

    def wait_until_up(self, is_alive):
        def is_up():
            assert is_alive(), "the server has exited"
            with suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/model_info").ok

        eventually(is_up, 300)

    def post(self, path, **body):
        response = requests.post(f"{self.url}/{path}", json=body, headers=ADMIN)
        assert response.ok, response.text
        return response

    def answers(self, prompts, **options):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        outputs = self.post("generate", input_ids=prompts, sampling_params=sampling, return_logprob=True, **options)
        infos = [output["meta_info"] for output in outputs.json()]
        assert {info["finish_reason"]["type"] for info in infos} == {"length"}
        return [Answer([own[1::-1] for own in info["output_token_logprobs"]], info["cached_tokens"]) for info in infos]

    def answer(self, prompt, **options):
        return self.answers([prompt], **options)[0]

    def flush(self):
        eventually(lambda: requests.post(f"{self.url}/flush_cache", headers=ADMIN).ok)

    def metrics(self):
        time.sleep(2 * REPORT_SECONDS)
        found = Counter()
        for family in text_string_to_metric_families(requests.get(f"{self.url}/metrics").text):
            for name, labels, value, *_ in family.samples if family.name.startswith(PREFIX) else ():
                own = "".join(f"[{label}]" for key, label in labels.items() if key != "model_name")
                found[name.removeprefix(PREFIX).removesuffix("_total") + own] += value
        return found

    def expect(self, **loaded):
        """Wait until the metrics say that each tier has served so many tokens since the last call, and no more."""

        def served():
            now = {name[14:-1]: n for name, n in self.metrics().items() if name.startswith("loaded_tokens[")}
            return Counter(now) - self._seen

        deadline = time.monotonic() + 10
        while (found := served()) != Counter(loaded):
            assert time.monotonic() < deadline, f"the tiers served {found}, not {loaded}"
        self._seen += found

    def replay(self, prompt, tier, hit, **options):
        """The scored answer, after a flush and a hit of `hit` tokens from that tier."""
        self.flush()
        answer = self.answer(prompt, **options)
        assert answer.cached == hit
        self.expect(**{tier: hit})
        return answer.scored

    def miss(self, prompt, **options):
        return self.replay(prompt, "host", 0, **options)

    def reference(self, prompt, hit, **options):
        """The scored answer after a hit of `hit` tokens in SGLang's own cache, which rounds as ours does."""
        assert self.answer([*prompt[:hit], 1], **options).cached == 0
        answer = self.answer(prompt, **options)
        assert answer.cached == hit
        return answer.scored


class Server(Client):
    def __init__(self, model, *flags, inside=lambda: None, with_kvlift=True, **settings):
        """`inside` runs in the server's process, before it starts."""
        super().__init__(port := free_port())
        command = [
            "--model-path",
            str(model),
            "--port",
            str(port),
            *ON_CPU,
            "--admin-api-key",
            "test",
            *map(str, flags),
        ]
        arguments = attach(command, {"host_size": "128MB"} | settings) if with_kvlift else command
        self._log = Path(tempfile.mkdtemp(), "log")

        def serve():
            with self._log.open("w") as log:
                for stream in (1, 2):
                    os.dup2(log.fileno(), stream)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp()
            on_cpu.stand_in()
            _wipe_at_flush()
            inside()
            load_plugins()
            launch_server(prepare_server_args(arguments))

        self._process = forked(serve)

    @property
    def log(self):
        return self._log.read_text()

    def addresses(self):
        """Those that the server's processes, and the stores, listen on."""
        root = psutil.Process(self._process.pid)
        sockets = (own for each in (root, *root.children(recursive=True), *stores()) for own in each.net_connections())
        return {own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN}

    def refusal(self):
        """Wait for the server to fail at start. Returns kvlift's error."""
        self._process.join(120)
        has_exited = not self._process.is_alive()
        self.__exit__()
        assert has_exited
        return re.search(r"^kvlift.errors.\w+Error: (.*)", self.log, re.MULTILINE)[1]

    def __enter__(self):
        try:
            self.wait_until_up(self._process.is_alive)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        end(self._process.pid)
        self._process.join()
        print(self.log)


def _wipe_at_flush():
    """Or a load that wrote nothing might find the right KV still in its slots."""
    flush = Scheduler.flush_cache

    def flush_and_wipe(scheduler, *arguments, **keywords):
        if flushed := flush(scheduler, *arguments, **keywords):
            pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
            for own in (pool.full_kv_pool, pool.swa_kv_pool) if hasattr(pool, "swa_kv_pool") else (pool,):
                for buffer in getattr(own, "kv_buffer", None) or own.k_buffer + own.v_buffer:
                    buffer.zero_()
            if scheduler.enable_hierarchical_cache:
                scheduler.tree_cache.cache_controller.storage_host_pool.kv_buffer.zero_()
        return flushed

    Scheduler.flush_cache = flush_and_wipe
