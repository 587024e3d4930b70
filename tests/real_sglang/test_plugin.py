"""What the plug-in refuses at start, and that each of SGLang's settings is classified as harmless or not."""

import inspect
import os
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.managers.scheduler_components.flush_wrapper import SchedulerFlushWrapper
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.models import llama
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs
from transformers import LlamaConfig

from kvlift.engines.sglang import options, patches
from kvlift.engines.sglang.identity import ModelFiles
from tests.real_sglang.client import report
from tests.real_sglang.server import HICACHE, Server
from tests.real_sglang.test_engines import TINY, write_model
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

COUNTED = options.read_names(Path(__file__).with_name("counted.txt"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.mark.each_release
def test_every_argument_and_variable_is_classified():
    """Add a new one to harmless.txt if it changes at most the rounding of KV, and otherwise to counted.txt."""
    arguments = {field.name for field in msgspec.structs.fields(ServerArgs)}
    assert arguments - options.HARMLESS - COUNTED - set(options.ALWAYS_NAMED) == set()
    assert arguments & options.HARMLESS & COUNTED == set()
    variables = options.declared_variables()
    assert len(variables) > 700
    assert [name for name in variables if not options.is_listed(name, options.HARMLESS | COUNTED)] == []


@pytest.mark.each_release
def test_every_method_of_the_weight_updater_is_classified():
    methods = {name for name, _ in inspect.getmembers(SchedulerWeightUpdaterManager, inspect.isfunction)}
    writers = {name for name in methods if name[0] != "_"} - {*patches.READS_WEIGHTS, *patches.MAY_WRITE_WEIGHTS}
    assert "update_weights_from_tensor" in writers
    assert [name for name in writers if "update_weights_from_" not in name and "_weight_update" not in name] == []


def test_a_setting_counts_unless_it_is_harmless(model, tmp_path):
    prompt = tokens(200)

    def server(*flags, **variables):
        return Server(model, *TINY, *flags, inside=lambda: os.environ.update(variables), disk_path=tmp_path)

    with server() as first:
        reference = first.reference(prompt, 192)
        eventually(lambda: report()["disk_chunks"] == 3)
    loader = "--model-loader-extra-config", '{"num_threads": 2}'
    with server("--schedule-policy", "lpm", *loader, SGLANG_LOG_GC="1", SGLANG_USE_HND_KVCACHE="false") as alike:
        assert alike.replay(prompt, "disk", 192) == reference
    with server("--enable-precise-embedding-interpolation") as other_argument:
        other_argument.miss(prompt)
    with server(SGLANG_SKIP_SOFTMAX_PREFILL_THRESHOLD_SCALE_FACTOR="100") as other_variable:
        other_variable.miss(prompt)


@pytest.mark.parametrize("hicache_flags", [[], HICACHE], ids=["linker", "storage"])
def test_kvlift_does_not_start_without_its_plugin(model, hicache_flags):
    server = Server(model, *TINY, *hicache_flags, inside=lambda: os.environ.update(SGLANG_PLUGINS="another"))
    assert "add kvlift to SGLANG_PLUGINS" in server.refusal()


def test_a_missing_hook_is_named_and_troubles_only_an_engine_with_kvlift(model):
    def rename():
        SchedulerFlushWrapper.renamed = SchedulerFlushWrapper.handle
        del SchedulerFlushWrapper.handle

    refusal = Server(model, *TINY, inside=rename).refusal()
    assert "(it has no SchedulerFlushWrapper.handle): install SGLang 0.5.23 to" in refusal

    def fail_if_patched():
        assert patches._patch_scheduler
        patches._patch_scheduler = None

    with Server(model, *TINY, inside=fail_if_patched, with_kvlift=False) as server:
        assert server.answer(tokens(20)).cached == 0


def test_a_model_that_attends_both_ways_is_refused(model):
    def attend_both_ways():
        make = llama.RadixAttention
        llama.RadixAttention = lambda *given, **named: make(*given, **named, attn_type=AttentionType.ENCODER_ONLY)

    assert "attend to later ones" in Server(model, *TINY, inside=attend_both_ways).refusal()


def name_of(monkeypatch, can_fingerprint=True, config=None, module=None, **arguments):
    """The name that a scheduler with these arguments would give a model."""
    monkeypatch.setenv("SGLANG_RUN_ID", "sglang-run-9999999999-1")
    module = module or llama.LlamaForCausalLM.__new__(llama.LlamaForCausalLM)
    torch.nn.Module.__init__(module)
    runner = SimpleNamespace(model=module, model_config=SimpleNamespace(hf_config=config or LlamaConfig()))
    with get_context().override_server_args(**arguments):
        return ModelFiles().name([runner], can_fingerprint)


@pytest.mark.parametrize(
    "given",
    [{"load_format": "dummy"}, {"weight_cache_mode": "client"}, {"modelopt_checkpoint_restore_path": "quantised.pt"}],
)
def test_weights_that_the_files_dont_name_are_left_to_the_fingerprint(model, monkeypatch, given):
    assert not name_of(monkeypatch, model_path=str(model)).leaves_weights_to_epoch
    name = name_of(monkeypatch, model_path=str(model), **given)
    assert (name.leaves_weights_to_epoch, name.former) == (True, None)
    assert name_of(monkeypatch, config=LlamaConfig(rms_norm_eps=0.1), model_path=str(model), **given) != name
    assert options.this_run() not in name.current
    assert options.this_run() in name_of(monkeypatch, False, model_path=str(model), **given).current


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_tensor_parallel_size_is_in_the_name_only_in_deterministic_mode(model, monkeypatch, is_deterministic):
    arguments = {"model_path": str(model), "enable_deterministic_inference": is_deterministic}
    names = {name_of(monkeypatch, tp_size=tp_size, **arguments).current for tp_size in (1, 2)}
    assert len(names) == 1 + is_deterministic


def test_a_model_class_that_is_not_sglangs_is_in_the_name(model, monkeypatch):
    class Ours(torch.nn.Module):
        pass

    name = name_of(monkeypatch, module=Ours(), model_path=str(model))
    assert name.current != name_of(monkeypatch, model_path=str(model)).current
    assert name.former is None


def test_weights_in_a_download_folder_are_named_by_their_own_commit(smollm2, monkeypatch, tmp_path):
    arguments = {"model_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "download_dir": str(tmp_path)}
    (ref := tmp_path / "models--HuggingFaceTB--SmolLM2-135M-Instruct/refs/main").parent.mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        ref.write_text(commit)
        assert f"@{Path(smollm2).name} {commit}" in name_of(monkeypatch, **arguments).current
