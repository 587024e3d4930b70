"""A real SGLang server on the CPU, with kvlift attached."""

import multiprocessing
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

import psutil

# Imported once, before the forks: it takes longer than starting a server.
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from kvlift.engines.sglang.launch import attach
from tests.real_sglang import on_cpu
from tests.real_sglang.client import Client, end, rendezvous
from tests.support.engines import free_port, stores

ON_CPU = shlex.split("""
    --device cpu --dtype float32 --attention-backend torch_native --grammar-backend none
    --max-total-tokens 2048 --context-length 1024 --max-running-requests 8 --skip-server-warmup --sleep-on-idle
    --host 127.0.0.1 --enable-metrics
""")
HICACHE = ["--enable-hierarchical-cache", "--hicache-storage-prefetch-policy", "wait_complete"]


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

    def is_alive(self):
        return self._process.is_alive()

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
