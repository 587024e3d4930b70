"""`kvlift run -- vllm serve` as a user starts it, through the OpenAI API and /metrics."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvlift.metrics import METRICS
from tests.engines import free_port, stores
from tests.real_vllm.engine import C, eventually, tokens

pytestmark = pytest.mark.cpu
SMALL = (
    "--enforce-eager --max-model-len 1536 --block-size 64 --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 128M"
)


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
        self.http.post("/collective_rpc", json={"method": method}).raise_for_status()

    def metrics(self):
        found = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for name, labels, value, *_ in family.samples:
                if name.startswith("vllm:kvlift_") and not name.endswith("_created"):
                    own = "".join(f"[{labels[label]}]" for label in labels if label not in ("model_name", "engine"))
                    found[name.removeprefix("vllm:kvlift_") + own] += value
        return found


@contextmanager
def serving(tmp_path, model, *arguments):
    port = free_port()
    kvlift, vllm = (Path(sys.executable).with_name(name) for name in ("kvlift", "vllm"))
    command = [kvlift, "run", "--host-size", "256MB", "--", vllm, "serve", model, *SMALL.split(), *arguments]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-extension-cls", "tests.real_vllm.inside.Inside"]
    environment = os.environ | {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_LOG_STATS_INTERVAL": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]),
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


def test_smollm2(tmp_path):
    prompt = " ".join(f"The {n}th key opens the door number {7 * n % 31}." for n in range(30)) + " The 3th key opens"
    with serving(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32") as server:
        server.answer(prompt)
        reference = server.answer(prompt)
        hit = server.metrics()["engine_tokens_total"]
        assert hit >= 4 * C
        server.forget()
        assert server.answer(prompt) == reference

        metrics = server.metrics()
        assert metrics["loaded_tokens_total[host]"] == metrics["missed_tokens_total[absent]"] == hit
        assert metrics["moved_bytes_total[load]"] == hit * 30 * 3 * 128 * 4
        assert metrics["transfer_seconds_count[load]"] == 1
        assert metrics["capacity_bytes"] == 256 << 20
        listed = server.http.get("/metrics").text
        assert all(f"# HELP vllm:kvlift_{name}" in listed for name in METRICS)
        eventually(lambda: f"loaded_tokens[host]={hit:.0f}" in server.log.read_text())
        assert server.metrics() == metrics

        server.rpc("zero_store")
        server.forget()
        assert server.answer(prompt) != reference
        assert server.metrics()["loaded_tokens_total[host]"] == 2 * hit
    log = server.log.read_text()
    assert "kvlift: 256.00 MiB of host memory holds" in log
    assert 'kv_load_failure_policy": "recompute" to' not in log


def test_data_parallel_ranks_share_a_store_beside_the_users_own_connector(models, tmp_path):
    theirs = {"kv_connector": "Bystander", "kv_connector_module_path": "tests.real_vllm.inside", "kv_role": "kv_both"}
    arguments = ["--data-parallel-size", "2", "--api-server-count", "1", "--kv-transfer-config", json.dumps(theirs)]
    prompt, rank = tokens(4 * C + 1), "X-data-parallel-rank"
    with serving(tmp_path, models["llama"], "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct", *arguments) as server:
        assert len(stores()) == 1
        server.answer(prompt, **{rank: "0"})
        reference = server.answer(prompt, **{rank: "0"})
        assert server.answer(prompt, **{rank: "1"}) == reference
        assert server.metrics()["loaded_tokens_total[host]"] == 4 * C
        server.rpc("zero_store")
        server.forget()
        assert server.answer(prompt, **{rank: "1"}) != reference

        # They still share after a reset.
        server.http.post("/reset_prefix_cache?reset_external=true").raise_for_status()
        server.answer(prompt, **{rank: "0"})
        assert server.answer(prompt, **{rank: "1"}) == reference
        assert server.metrics()["loaded_tokens_total[host]"] == 3 * 4 * C
    assert "MultiConnector" in server.log.read_text()
