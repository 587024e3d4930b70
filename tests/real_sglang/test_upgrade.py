"""Folders that the released kvlift really wrote, which it can do only on the oldest SGLang."""

import os
import shutil
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvlift.engines.naming.checkpoint import SMALL_BYTES
from kvlift.engines.releases import SGLANG
from tests.real_sglang.client import report, zero_store
from tests.real_sglang.on_cpu import replicate_heads
from tests.real_sglang.server import HICACHE, Server
from tests.real_sglang.test_engines import TINY, write_model
from tests.support.engines import stores
from tests.support.real_engines import tokens
from tests.support.released import unpack_release
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.each_release,
    pytest.mark.skipif(SGLANG.installed() != SGLANG.oldest, reason="the released kvlift doesn't start on this SGLang"),
]

PROMPT, HIT = tokens(330), 320


def use_release(source):
    """In a server's process, and in the store that it starts."""
    # Twice, since kvlift takes the first entry for a script's folder, and puts it last on its store's path.
    sys.path[:0] = [str(source)] * 2
    os.environ["SGLANG_PLUGINS"] = "none"
    for name in [name for name in sys.modules if name.partition(".")[0] == "kvlift"]:
        del sys.modules[name]


def write_with_release(model, folder, *flags):
    """Returns the answer after a hit."""
    inside = partial(use_release, unpack_release(folder / "release"))
    with Server(model, *TINY, *flags, inside=inside, disk_path=folder / "disk") as server:
        reference = server.reference(PROMPT, HIT)
        eventually(lambda: server.metrics()["disk_chunks"] == (20 if flags else 5))
        (store,) = stores()
        assert store.environ()["PYTHONPATH"].startswith(str(folder / "release"))
    return reference


def write_large_model(path):
    write_model(path, vocab_size=SMALL_BYTES // 2048 + 64)
    assert (path / "model.safetensors").stat().st_size > SMALL_BYTES
    return path


@pytest.mark.parametrize(
    ("write", "hicache_flags"),
    [(write_model, []), (write_large_model, []), (write_large_model, HICACHE)],
    ids=["small", "large", "large, storage"],
)
def test_what_the_release_stored_still_hits(tmp_path, write, hicache_flags):
    model = write(tmp_path / "model")
    reference = write_with_release(model, tmp_path, *hicache_flags)
    with Server(model, *TINY, *hicache_flags, disk_path=tmp_path / "disk") as server:
        assert server.replay(PROMPT, "disk", HIT) == reference
        zero_store()
        assert server.replay(PROMPT, "host", HIT) != reference


def test_a_kv_head_that_the_release_stored_for_each_rank_still_hits_and_is_read_once(tmp_path):
    model = write_model(tmp_path / "model", num_key_value_heads=1)
    source = unpack_release(tmp_path / "release")

    def as_release():
        replicate_heads()
        use_release(source)

    with Server(model, *TINY, "--tp", 2, inside=as_release, disk_path=tmp_path / "disk") as released:
        reference = released.reference(PROMPT, HIT)
        eventually(lambda: released.metrics()["disk_chunks"] == 10)
    with Server(model, *TINY, "--tp", 2, inside=replicate_heads, disk_path=tmp_path / "disk") as server:
        # The other rank may be first to read them, so the tokens are not always counted as the disk's.
        assert server.answer(PROMPT) == (reference, HIT)
        assert report()["disk_read_bytes"]
        assert report()["chunks"] == 5
        zero_store()
        server.flush()
        assert server.answer(PROMPT).scored != reference


def test_a_fine_tune_that_the_release_took_for_another_misses(tmp_path):
    first = write_large_model(tmp_path / "first")
    shutil.copytree(first, second := tmp_path / "second")
    weights = load_file(first / "model.safetensors")
    save_file(weights, first / "model.safetensors.new", {"format": "pt"})
    os.replace(first / "model.safetensors.new", first / "model.safetensors")
    # No sample of the release's covers the rows of the prompt's tokens.
    torch.neg_(weights["model.embed_tokens.weight"][3:500])
    save_file(weights, second / "model.safetensors", {"format": "pt"})
    for file in (*first.iterdir(), *second.iterdir()):
        os.utime(file, (0, 0))

    write_with_release(first, tmp_path)
    # The release refuses a folder that has moved on to format 2, so it gets a copy.
    eventually(lambda: not stores())
    shutil.copytree(tmp_path / "disk", tmp_path / "format 1")
    with Server(second, *TINY, disk_path=tmp_path / "disk") as server:
        server.miss(PROMPT)
    inside = partial(use_release, tmp_path / "release/src")
    with Server(second, *TINY, inside=inside, disk_path=tmp_path / "format 1") as released:
        released.replay(PROMPT, "disk", HIT)
