"""A trained model through the linker and through the storage backend."""

import os
import re
import shlex
import shutil
import subprocess
from functools import partialmethod

import pytest
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from kvlift.engines.sglang.linker import KVLiftLinker
from kvlift.engines.sglang.storage import KVLiftStorage
from tests.real_sglang.client import Client, end, kill_store, rendezvous, report, zero_store
from tests.real_sglang.server import HICACHE, ON_CPU, Server
from tests.support import ROOT
from tests.support.engines import free_port, stores
from tests.support.waiting import eventually

HIT = 320
BACKEND_FLAGS = {"linker": [], "storage": HICACHE}


@pytest.fixture
def prompt(smollm2):
    text = (ROOT / "LICENSE").read_text()
    return Tokenizer.from_file(f"{smollm2}/tokenizer.json").encode(" ".join(text.split())).ids[: HIT + 9]


def kill_store_before_loads(trigger):
    """While `trigger` exists, the store dies after a lookup has found its hit, and before the load."""

    def killing(instance, load, *arguments):
        if trigger.exists():
            trigger.unlink()
            kill_store()
        return load(instance, *arguments)

    KVLiftLinker.load = partialmethod(killing, KVLiftLinker.load)
    KVLiftStorage.batch_get_v1 = partialmethod(killing, KVLiftStorage.batch_get_v1)


def text(scored):
    return [token for token, _ in scored]


@pytest.mark.parametrize("backend", BACKEND_FLAGS)
def test_hits_from_memory_and_after_a_restart_from_disk(smollm2, prompt, tmp_path, backend):
    trigger = tmp_path / "kill"

    def server(model):
        flags = ["--page-size", 16, *BACKEND_FLAGS[backend]]
        return Server(model, *flags, disk_path=tmp_path / "disk", inside=lambda: kill_store_before_loads(trigger))

    with server(smollm2) as first:
        reference = first.reference(prompt, HIT)
        assert first.replay(prompt, "host", HIT) == reference
        cold = first.miss(prompt, cache_salt="another tenant's")
        assert text(cold) == text(reference)
        assert text(first.replay(prompt, "host", HIT, cache_salt="another tenant's")) == text(reference)
        chunks = 2 * HIT // (64 if backend == "linker" else 16)
        metrics = first.metrics()
        assert (metrics["saved_chunks[raw]"], metrics["chunks"], metrics["errors"]) == (chunks, chunks, 0)
        assert "of host memory holds" in first.log
        eventually(lambda: report()["disk_chunks"] == chunks and not report()["leases"])

    with server(smollm2) as second:
        assert report()["disk_chunks"] == chunks
        assert second.replay(prompt, "disk", HIT) == reference
        zero_store()
        assert text(second.replay(prompt, "host", HIT)) != text(reference)

        kill_store()
        eventually(lambda: second.metrics()["reconnects"] == 1)
        assert second.replay(prompt, "disk", HIT) == reference
        trigger.touch()
        # The linker has leased and mapped its hit. With the storage backend, SGLang can recompute.
        if backend == "linker":
            assert second.replay(prompt, "host", HIT) == reference
        else:
            second.flush()
            assert text(second.answer(prompt).scored) == text(reference)
        assert not trigger.exists()
        eventually(lambda: second.metrics()["reconnects"] == 2 and stores())

    shutil.copytree(smollm2, other := tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["model.layers.7.self_attn.k_proj.weight"] *= 1.01
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    with server(other) as third:
        assert report()["disk_chunks"] == chunks
        third.miss(prompt)


def test_the_manuals_example(smollm2):
    """As a user starts it, so with SGLang's own spawned processes and with none of `on_cpu`."""
    page, port = (ROOT / "docs/sglang.md").read_text(), free_port()
    start, use = re.findall(r"```sh\n(.*?)```", page.replace("30000", str(port)), re.DOTALL)[:2]
    command = [*shlex.split(start.replace("\\\n", "")), *ON_CPU, "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | rendezvous(), start_new_session=True) as process:
        try:
            (client := Client(port)).wait_until_up(lambda: process.poll() is None)
            printed = subprocess.run(["bash", "-ec", use], capture_output=True, text=True, check=True).stdout
            cold, restored = re.findall(r'"text":"(.*?)","output_ids".*?"cached_tokens":(\d+)', printed)
            assert (cold[1], restored) == ("0", (cold[0], "320"))
            client.expect(host=320)
            assert re.search(r'sglang:kvlift_loaded_tokens_total\{.*tier="host"\} 320', printed)
        finally:
            end(process.pid)
