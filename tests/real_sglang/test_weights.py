"""KV is named by the weights that are really loaded, however they got there."""

import os
from functools import cache, partial, partialmethod

import pytest
import requests
import torch
from safetensors.torch import load_file
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_parallel
from sglang.srt.utils import MultiprocessingSerializer

from tests.real_sglang import on_cpu
from tests.real_sglang.client import ADMIN, report, zero_store
from tests.real_sglang.server import HICACHE, Server, forked
from tests.real_sglang.test_engines import TINY, write_adapter, write_model
from tests.support.commands import namespaces, reading
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

PROMPT, HIT = tokens(330), 320
CHANGED = "kvlift: the weights have changed"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two checkpoints of one shape."""
    return tuple(write_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1))


@cache
def without_kvlift(models):
    """Each model's answer after a hit in SGLang's own cache."""
    with Server(models[0], *TINY, with_kvlift=False) as server:
        first = server.reference(PROMPT, HIT)
        server.post("update_weights_from_disk", model_path=str(models[1]))
        second = server.reference(PROMPT, HIT)
    assert first != second
    assert "kvlift:" not in server.log
    return first, second


@pytest.mark.each_release
@pytest.mark.parametrize("hicache_flags", [[], HICACHE], ids=["linker", "storage"])
def test_new_weights_miss_restored_ones_hit_and_the_same_update_shares(models, tmp_path, hicache_flags):
    (old, new), (of_old, of_new) = models, without_kvlift(models)
    with Server(old, *TINY, *hicache_flags, disk_path=tmp_path) as server:
        assert server.reference(PROMPT, HIT) == of_old
        assert server.replay(PROMPT, "host", HIT) == of_old
        server.flush()
        server.post("update_weights_from_disk", model_path=str(new))
        assert server.reference(PROMPT, HIT) == of_new
        assert server.replay(PROMPT, "host", HIT) == of_new
        server.flush()
        server.post("update_weights_from_disk", model_path=str(old))
        assert server.replay(PROMPT, "host", HIT) == of_old
        assert server.log.count(CHANGED) == 2
        eventually(lambda: report()["disk_chunks"] == report()["chunks"])

    with Server(old, *TINY, *hicache_flags, disk_path=tmp_path, log_requests=True) as replica:
        replica.post("update_weights_from_disk", model_path=str(new))
        assert replica.replay(PROMPT, "disk", HIT) == of_new
        assert f"tokens={320 if hicache_flags else 330} engine=0 matched=320 disk=320 ended=tail" in replica.log
        assert reading()["total"]["tiers"]["disk"]["loaded_tokens"] == HIT
        assert namespaces()[-1]["fields"]["epoch"][0].startswith("weights #")
        zero_store()
        assert replica.replay(PROMPT, "host", HIT) != of_new
        if hicache_flags:
            replica.post("hicache/storage-backend/clear")
            replica.miss(PROMPT)
            assert namespaces()[-1]["fields"]["epoch"][0].startswith("private to one run")


@pytest.mark.parametrize("hicache_flags", [[], HICACHE], ids=["linker", "storage"])
def test_after_an_update_with_no_flush_nothing_is_saved_until_one(models, hicache_flags):
    (old, new), (_, of_new) = models, without_kvlift(models)
    with Server(old, *TINY, *hicache_flags) as server:
        server.answer(PROMPT[:170])
        eventually(lambda: report()["chunks"] == (10 if hicache_flags else 2))
        server.post("update_weights_from_disk", model_path=str(new), flush_cache=False)
        assert "saves nothing until /flush_cache succeeds" in server.log
        # The old weights' KV, with the new ones' on top.
        assert server.answer(PROMPT).cached == 160
        eventually(lambda: server.metrics()["dropped_chunks[reset]"])
        assert report()["chunks"] == (10 if hicache_flags else 2)
        server.flush()
        assert server.reference(PROMPT, HIT) == of_new
        assert server.replay(PROMPT, "host", HIT) == of_new


def edit_the_last_ranks_weights_when_read():
    """As a trainer that shares their memory: /get_weights_by_name negates a row, and no update is called."""

    def edit(updater, read, request):
        if get_parallel().tp_rank == get_parallel().tp_size - 1:
            updater.tp_worker.model_runner.model.model.layers[0].self_attn.o_proj.weight.data[5].neg_()
        return read(updater, request)

    manager = SchedulerWeightUpdaterManager
    manager.get_weights_by_name = partialmethod(edit, manager.get_weights_by_name)


def test_a_row_that_is_written_in_place_on_one_rank_changes_all_ranks_keys(models):
    with Server(models[0], *TINY, "--tp", 2, inside=edit_the_last_ranks_weights_when_read) as server:

        def edit():
            server.post("get_weights_by_name", name="model.norm.weight")

        original = server.reference(PROMPT, HIT)
        eventually(lambda: report()["chunks"] == 10)
        edit()
        server.flush()
        edited = server.reference(PROMPT, HIT)
        eventually(lambda: report()["chunks"] == 20)
        assert server.replay(PROMPT, "host", HIT) == edited != original

        # Between these two calls a trainer may write by RDMA, so nothing is loaded or saved.
        server.post("begin_weight_update")
        edit()
        server.miss(PROMPT)
        server.post("end_weight_update")
        assert server.replay(PROMPT, "host", HIT) == original
        assert report()["chunks"] == 20


def test_an_update_of_one_tensor_misses_and_one_that_changes_nothing_hits(models):
    name = "model.layers.0.self_attn.o_proj.weight"
    weight = load_file(models[0] / "model.safetensors")[name]
    with Server(models[0], *TINY) as server:

        def send(tensor):
            serialized = MultiprocessingSerializer.serialize([(name, tensor)], output_str=True)
            server.post("update_weights_from_tensor", serialized_named_tensors=[serialized])

        def update(tensor):
            server.flush()
            server.post("begin_weight_update")
            (trainer := forked(partial(send, tensor))).join()
            assert trainer.exitcode == 0
            server.post("end_weight_update")

        original = server.reference(PROMPT, HIT)
        update(weight.clone())
        assert server.replay(PROMPT, "host", HIT) == original
        assert CHANGED not in server.log
        update(torch.cat([-weight[:1], weight[1:]]))
        edited = server.reference(PROMPT, HIT)
        assert server.replay(PROMPT, "host", HIT) == edited != original


def test_where_ranks_take_updates_in_different_steps_a_flush_makes_the_keys_private(models):
    """A trainer may have written another rank's weights through shared memory."""
    flags = ["--tp", 2, "--attn-dp-size", 2, "--enable-dp-attention-local-control-broadcast"]
    model = write_model(models[0].parent / "mla", "deepseek_v2")
    with Server(model, *TINY, *flags) as server:
        reference = server.reference(PROMPT, HIT, routed_dp_rank=0)
        eventually(lambda: report()["chunks"] >= HIT // 64)
        assert server.answer(PROMPT, routed_dp_rank=1).scored == reference
        server.expect(host=HIT)
        server.miss(PROMPT, routed_dp_rank=1)
        assert "keys are now private to one run" in server.log


@pytest.mark.parametrize("switched", ["model", "adapter"])
def test_a_path_that_is_switched_during_loading_is_named_by_what_was_loaded(models, tmp_path, switched):
    for seed in (0, 1):
        write_adapter(tmp_path / f"adapter{seed}", seed)
    targets = {"model": models, "adapter": (tmp_path / "adapter0", tmp_path / "adapter1")}

    def point(link, number):
        (tmp_path / "new").symlink_to(targets[link][number])
        os.replace(tmp_path / "new", tmp_path / link)

    def switch(scheduler, init_memory_pools):
        point(switched, 1)
        init_memory_pools(scheduler)

    def server(switches):
        def inside():
            on_cpu.unpin()
            if switches:
                Scheduler.init_memory_pools = partialmethod(switch, Scheduler.init_memory_pools)

        flags = ["--lora-paths", f"x={tmp_path / 'adapter'}", "--lora-backend", "torch_native"]
        return Server(tmp_path / "model", *TINY, *flags, inside=inside, disk_path=tmp_path / "disk")

    for link in targets:
        point(link, 0)
    with server(switches=True) as first:
        reference = first.reference(PROMPT, HIT, lora_path="x")
        eventually(lambda: report()["disk_chunks"] == 5)
    with server(switches=False) as of_the_other_files:
        of_the_other_files.miss(PROMPT, lora_path="x")
    point(switched, 0)
    with server(switches=True) as same:
        assert same.replay(PROMPT, "disk", HIT, lora_path="x") == reference


def test_a_linker_that_is_attached_again_keeps_to_the_new_weights(models, tmp_path):
    (old, new), (_, of_new) = models, without_kvlift(models)
    with Server(old, *TINY, disk_path=tmp_path) as server:
        url = f"{server.url}/unified-cache/external-linker"
        server.reference(PROMPT, HIT)
        eventually(lambda: report()["disk_chunks"] == 5)
        server.flush()
        assert requests.delete(url, headers=ADMIN).ok
        server.post("update_weights_from_disk", model_path=str(new))
        assert requests.put(url, headers=ADMIN).ok
        assert server.reference(PROMPT, HIT) == of_new
        assert server.replay(PROMPT, "host", HIT) == of_new
        server.flush()
        server.post("update_weights_from_disk", model_path=str(old))
        assert server.replay(PROMPT, "disk", HIT) == without_kvlift(models)[0]
