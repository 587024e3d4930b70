"""`vllm serve` as a user starts it, and a client of its OpenAI API and /metrics."""

import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support import ROOT
from tests.support.engines import free_port
from tests.support.real_engines import kvlift_metrics
from tests.support.waiting import eventually


class Server:
    def __init__(self, port):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def answer(self, prompt, **headers):
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        (choice,) = self.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()["choices"]
        eventually(lambda: not self.metrics()["open_requests"])
        return choice["text"], choice["logprobs"]["token_logprobs"]

    def forget(self):
        self.http.post("/reset_prefix_cache").raise_for_status()
        self.rpc("wipe_device")

    def rpc(self, method):
        response = self.http.post("/collective_rpc", json={"method": method}).raise_for_status()
        return response.json()["results"][0]

    def metrics(self):
        return kvlift_metrics(self.http.get("/metrics").text, "vllm:kvlift_")


@contextmanager
def serving(tmp_path, command):
    port, extension = free_port(), "tests.real_vllm.inside.Inside"
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--worker-extension-cls", extension]
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_LOG_STATS_INTERVAL": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    server = Server(port)
    server.log = tmp_path / "log"
    with server.log.open("w") as log, psutil.Popen(command, env=environment, stdout=log, stderr=log) as process:
        try:
            eventually(lambda: process.poll() is not None or server.is_up(), 600)
            assert process.poll() is None
            yield server
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 0
        finally:
            print(server.log.read_text())
            with suppress(psutil.NoSuchProcess):
                for own in [*process.children(recursive=True), process]:
                    own.kill()
