"""The README's command with vLLM's default memory settings. It needs the whole GPU, and 110 GB of RAM."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from benchmarks.engine_vllm import LLAMA_8B
from tests.real_vllm.engine import C
from tests.real_vllm.server import serving
from tests.support.real_engines import tokens

pytestmark = pytest.mark.gpu
PROMPT = tokens(128 * C + 1)
FREE_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]


def write_llama_8b(folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(LLAMA_8B["vocab_size"])}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def least_free_mib_under_load(server):
    """The requests need more KV than an H200 holds, so vLLM's cache fills."""

    def complete(seed):
        body = {"prompt": tokens(10_000, seed), "max_tokens": 400, "temperature": 0, "ignore_eos": True}
        server.http.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(96) as clients:
        requests = [clients.submit(complete, seed) for seed in range(1, 97)]
        free = []
        while wait(requests, timeout=1).not_done:
            free.append(int(subprocess.check_output(FREE_MIB)))
    for request in requests:
        request.result()
    return min(free)


def test_a_96_gib_arena_leaves_as_much_gpu_memory_free_and_hits_exactly(tmp_path):
    vllm = ["vllm", "serve", write_llama_8b(tmp_path / "model"), "--load-format", "dummy"]
    kvlift = ["kvlift", "run", "--host-size", "96GiB", "--disk-path", str(tmp_path / "kv"), "--disk-size", "4GB", "--"]
    with serving(tmp_path, kvlift + vllm) as server:
        server.rpc("randomise")
        server.rpc("wait_until_pinned")
        server.answer(PROMPT)
        gpu_hit = server.answer(PROMPT)
        assert server.metrics()["engine_tokens_total"] == 128 * C
        server.forget()
        assert server.answer(PROMPT) == gpu_hit
        assert server.metrics()["loaded_tokens_total[host]"] == 128 * C
        server.rpc("zero_store")
        server.forget()
        assert server.answer(PROMPT) != gpu_hit
        assert server.metrics()["loaded_tokens_total[host]"] == 2 * 128 * C

        with_kvlift = least_free_mib_under_load(server)
        metrics = server.metrics()
        assert metrics["chunks"] > 96 * 80
        assert not metrics["errors_total"]
        print(f"RESULT with kvlift: {with_kvlift} MiB free; a fingerprint takes {server.rpc('fingerprint_ms')} ms")
    with serving(tmp_path, vllm) as server:
        server.rpc("randomise")
        alone = least_free_mib_under_load(server)
        print(f"RESULT without kvlift: {alone} MiB free")
    assert with_kvlift >= alone - 32
