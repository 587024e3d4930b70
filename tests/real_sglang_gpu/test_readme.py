"""The README's SGLang command as a real server on a GPU, with Llama-3-8B's shape and random weights."""

import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.engine_vllm import LLAMA_8B
from benchmarks.sglang_server import KVLIFT, declare_entry_point
from kvlift.units import MIB
from tests.real_sglang.client import ADMIN_KEY, Client, end, rendezvous, zero_store
from tests.support import ROOT
from tests.support.engines import apart, free_port
from tests.support.real_engines import LOCAL_ONLY, tokens

pytestmark = pytest.mark.timeout(900)

DEVICE, HIT = "cuda", 8192
CONFIG = LLAMA_8B | {"max_position_embeddings": 16384}
FLAGS = shlex.split("""
    --skip-tokenizer-init --grammar-backend none --host 127.0.0.1 --enable-metrics --max-running-requests 32
""")


def write_checkpoint(folder):
    """One file a layer. The weights keep activations near 1, so that attention depends on the keys."""
    hidden, wide, vocabulary = CONFIG["hidden_size"], CONFIG["intermediate_size"], CONFIG["vocab_size"]
    narrow = hidden * CONFIG["num_key_value_heads"] // CONFIG["num_attention_heads"]
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (narrow, hidden),
        "self_attn.v_proj": (narrow, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    files = {"ends": {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden)}}
    files["ends"]["model.norm"] = (hidden,)
    for number in range(CONFIG["num_hidden_layers"]):
        files[f"layer{number}"] = {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}

    def draw(shape):
        weight = torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
        return (weight.normal_(std=shape[1] ** -0.5) if len(shape) > 1 else weight).cpu()

    torch.manual_seed(0)
    for file, shapes in files.items():
        save_file({f"{name}.weight": draw(shape) for name, shape in shapes.items()}, folder / f"{file}.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    torch.cuda.empty_cache()


def with_one_row_edited(model, folder):
    folder.mkdir()
    for file in model.iterdir():
        (folder / file.name).symlink_to(file)
    weights = load_file(edited := folder / "layer0.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["model.layers.0.self_attn.v_proj.weight"][7].neg_()
    edited.unlink()
    save_file(weights, edited)
    return folder


@contextmanager
def serving(model, folder, with_kvlift=True):
    """Yields a client, which has SGLang's log as `log`."""
    line = re.search(r"^kvlift (run .* --) python (-m sglang.*--model-path) ", (ROOT / "README.md").read_text(), re.M)
    kvlift = [*KVLIFT, *shlex.split(line[1])]
    client = Client(port := free_port())
    sglang = [sys.executable, *shlex.split(line[2]), str(model), "--port", str(port), *FLAGS, *ADMIN_KEY]
    declare_entry_point(folder)
    client.log, started = folder / "log", time.monotonic()
    with apart(), client.log.open("w") as log:
        variables = os.environ | LOCAL_ONLY | rendezvous() | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{folder}"}
        command = [*kvlift, *sglang] if with_kvlift else sglang
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            while "ready to roll" not in client.log.read_text(errors="replace"):
                assert process.poll() is None, "the server has exited"
                time.sleep(0.2)
            print(f"\nup in {time.monotonic() - started:.0f} s")
            yield client
        except BaseException:
            print(client.log.read_text(errors="replace")[-6000:])
            raise
        finally:
            end(process.pid)
            process.wait()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("llama"))
    return folder


def milliseconds(call, *arguments, **keywords):
    started = time.perf_counter()
    call(*arguments, **keywords)
    return 1000 * (time.perf_counter() - started)


def print_timings(server):
    first_token = {"sampling_params": {"temperature": 0, "max_new_tokens": 1}}
    times = {"cold": [], "GPU hit": [], "flush": [], "host hit": []}
    for seed in range(10, 14):
        prompt = tokens(HIT + 1, seed)
        for case, own in times.items():
            time.sleep(0.3)
            if case == "flush":
                own.append(milliseconds(server.flush))
            else:
                own.append(milliseconds(server.post, "generate", input_ids=prompt, **first_token))
    server.expect(host=4 * HIT)
    print({case: f"{statistics.median(own[1:]):.1f} ms" for case, own in times.items()})


def test_host_hits_equal_gpu_hits_and_follow_the_weights(model, tmp_path):
    prompt, other = tokens(HIT + 1), tokens(HIT + 1, seed=1)
    with serving(model, tmp_path) as server:
        on_gpu = server.reference(prompt, HIT)
        # A flush leaves the KV in its slots, so another prompt overwrites them.
        server.miss(other)
        assert server.replay(prompt, "host", HIT) == on_gpu
        print_timings(server)

        server.flush()
        server.post("update_weights_from_disk", model_path=str(with_one_row_edited(model, tmp_path / "edited")))
        edited = server.reference(prompt, HIT)
        server.miss(other)
        assert server.replay(prompt, "host", HIT) == edited != on_gpu
        server.post("update_weights_from_disk", model_path=str(model))
        assert server.replay(prompt, "host", HIT) == on_gpu

        zero_store()
        assert server.replay(prompt, "host", HIT) != on_gpu
        assert server.metrics()["errors"] == 0
        assert "cuda graph: True" in server.log.read_text(errors="replace") or DEVICE != "cuda"


def test_as_much_gpu_memory_stays_free_as_without_kvlift(model, tmp_path_factory):
    free = {}
    # This process's own CUDA context must be there before either server sizes its pool.
    torch.cuda.mem_get_info()
    for with_kvlift in (True, False):
        with serving(model, tmp_path_factory.mktemp("server"), with_kvlift) as server:
            server.reference(prompt := tokens(HIT + 1), HIT)
            server.flush()
            assert server.answer(prompt).cached == HIT * with_kvlift
            server.flush()
            free[with_kvlift] = torch.cuda.mem_get_info()[0] // MIB
    print(f"MiB free with kvlift: {free[True]}, and without: {free[False]}")
    assert free[True] >= free[False] - 64
