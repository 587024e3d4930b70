"""`kvlift run -- vllm serve` as a user starts it, through the OpenAI API and /metrics."""

import json

import pytest

from kvlift.metrics import METRICS
from tests.real_vllm.engine import C
from tests.real_vllm.server import serving
from tests.support.engines import stores
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.cpu
SMALL = (
    "--enforce-eager --max-model-len 1536 --block-size 64 --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 128M"
)


def serving_small(tmp_path, model, *arguments):
    return serving(
        tmp_path, ["kvlift", "run", "--host-size", "256MB", "--", "vllm", "serve", model, *SMALL.split(), *arguments]
    )


def test_smollm2(tmp_path):
    prompt = " ".join(f"The {n}th key opens the door number {7 * n % 31}." for n in range(30)) + " The 3th key opens"
    with serving_small(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32") as server:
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
    arguments += ["--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    with serving_small(tmp_path, models["llama"], *arguments) as server:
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
