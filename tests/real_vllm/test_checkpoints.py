"""Checkpoints and settings at an engine's start, and the folders that the released kvlift wrote for them."""

import functools
import os
import shutil
import sys
import time
from dataclasses import fields

import pytest
import vllm.config
from safetensors.torch import load_file, save_file
from vllm import envs
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from kvlift.engines.naming.checkpoint import SMALL_BYTES
from kvlift.engines.vllm.config_fields import HARMLESS
from kvlift.engines.vllm.variables import changed_variables, is_harmless
from tests.real_vllm.engine import C, Engine, in_child
from tests.support.commands import namespaces
from tests.support.engines import stores
from tests.support.real_engines import tokens
from tests.support.released import unpack_release
from tests.support.waiting import eventually

PROMPT = tokens(4 * C + 1)

# Judged to change the KV. They need no list in the source, since what is not harmless counts.
FIELDS_THAT_COUNT = {
    "VllmConfig": "additional_config",
    "ModelConfig": "model_class_overrides",
    "CacheConfig": "replayssm_buffer_len sliding_window_cache_dtype swa_bounded_replay use_kda_recoverssm "
    "use_replayssm",
    "LoadConfig": "ignore_patterns",
    "LoRAConfig": "enable_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras "
    "enable_tower_connector_lora lora_dtype target_modules",
    "MultiModalConfig": "mm_encoder_fp8_scale_path",
    "AttentionConfig": "indexer_kv_dtype use_non_causal",
    "SpeculativeConfig": "kv_cache_dtype speculator_options use_heterogeneous_vocab",
    "ParallelConfig": "worker_cls",
}
VARIABLES_THAT_COUNT = """
    B12X_MOE_FP4_FORCE_A16 BATCH_INVARIANT CPU_INT4_W4A8 DEEPEPLL_NVFP4_DISPATCH FP8_MOE_REQUANT FP8_MOE_REQUANT_ACT
    FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE HUMMING_INPUT_QUANT_CONFIG HUMMING_ONLINE_QUANT_CONFIG
    KIMI_K3_AUX_ATTN_RES_STREAM MARLIN_INPUT_DTYPE MLA_DISABLE MOE_ROUTING_SIMULATION_STRATEGY SSM_CONV_STATE_LAYOUT
    USE_DEEP_GEMM_E8M0 USE_MODELSCOPE VIDEO_LOADER_BACKEND
"""


@pytest.mark.each_release
def test_every_field_and_variable_of_this_release_has_been_judged():
    for section, harmless in HARMLESS.items():
        declared = {field.name for field in fields(getattr(vllm.config, section))}
        assert declared - harmless <= {*FIELDS_THAT_COUNT[section].split()}, section
        assert harmless.isdisjoint(FIELDS_THAT_COUNT[section].split())
    counted = {f"VLLM_{name}" for name in VARIABLES_THAT_COUNT.split()}
    assert {name for name in envs.environment_variables if not is_harmless(name)} <= counted
    assert not any(map(is_harmless, counted))


@pytest.mark.each_release
@pytest.mark.parametrize(
    ("layout", "changed"), [(None, {}), ("SD", {}), ("DS", {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"})], ids=str
)
def test_the_default_conv_state_layout_does_not_count_although_vllm_sets_it_on_some_cpus(monkeypatch, layout, changed):
    monkeypatch.delenv("VLLM_SSM_CONV_STATE_LAYOUT", raising=False)
    if layout:
        monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", layout)
    assert changed_variables() == changed


@in_child
def visit(model, settings, prepare=lambda: None, **options):
    """A new engine's hit on the prompt by tier, and its answer. It has no means of updating its weights."""
    prepare()
    engine = Engine(str(model), settings, worker_extension_cls="", **options)
    answer, counted = engine.answer(PROMPT), engine.counted()
    hit = {tier: tokens for tier in ("host", "disk") if (tokens := counted[f"loaded_tokens[{tier}]"])}
    on_the_device = engine.answer(PROMPT)
    assert not hit or answer == on_the_device
    engine.frontend.engine_core.shutdown()
    return hit, on_the_device


@pytest.mark.cpu
def test_settings_and_code_that_change_the_kv_join_the_name(models, shared):
    model = models["llama"]
    _, reference = visit(model, shared)
    defaults = {"VLLM_BATCH_INVARIANT": "0", "VLLM_LOGGING_PREFIX": "harmless"}
    harmless = {"load_format": "safetensors", "max_num_seqs": 2}
    assert visit(model, shared, lambda: os.environ.update(defaults), **harmless) == ({"host": 4 * C}, reference)

    def register_another_class():
        from tests.real_vllm.inside import ScaledLlama

        vllm.ModelRegistry.register_model("LlamaForCausalLM", ScaledLlama)

    hit, answer = visit(model, shared, register_another_class)
    assert (hit, answer == reference) == ({}, False)

    def patch_a_class():
        forward = RMSNorm.forward
        RMSNorm.forward = functools.wraps(forward)(lambda norm, hidden, *rest: forward(norm, hidden + 1, *rest))

    hit, answer = visit(model, shared, patch_a_class)
    assert (hit, answer == reference) == ({}, False)
    layout = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    assert visit(model, shared, lambda: os.environ.update(layout), additional_config={"steer": 1})[0] == {}
    first, *others = namespaces()
    assert [sorted(first["differs"][other["id"]]) for other in others] == [
        ["code.ScaledLlama", "code.ScaledLlama.forward"],
        ["code.CustomOp.forward"],
        ["VLLM_SSM_CONV_STATE_LAYOUT", "additional_config.steer"],
    ]


@pytest.mark.cpu
def test_weights_that_no_files_name_share_by_their_fingerprint(models, shared, tmp_path):
    link = tmp_path / "current"
    second = shutil.copytree(models["llama"], tmp_path / "second")
    shutil.copy(f"{models['retrained']}/model.safetensors", second)

    def switch_after_loading():
        link.unlink(missing_ok=True)
        link.symlink_to(models["llama"])
        load = DefaultModelLoader.load_weights
        DefaultModelLoader.load_weights = lambda *args: (load(*args), link.unlink(), link.symlink_to(second))[0]

    _, first_answer = visit(link, shared, switch_after_loading)
    hit, second_answer = visit(link, shared)
    assert (hit, second_answer == first_answer) == ({}, False)
    assert visit(link, shared, switch_after_loading) == ({"host": 4 * C}, first_answer)


def fine_tune(model, path, factor, mtime=None):
    """A checkpoint over 256 MiB, in which one embedding differs. Most of it is a hole that vLLM skips."""
    shutil.copytree(model, path)
    tensors = load_file(path / "model.safetensors")
    tensors["model.embed_tokens.weight"][PROMPT[0], :4] *= factor
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    header = b'{"model.rotary_emb.inv_freq":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % ((SMALL_BYTES,) * 2)
    (padding := path / "padding.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(padding, 8 + len(header) + SMALL_BYTES)
    for file in path.iterdir() if mtime is not None else ():
        os.utime(file, (mtime, mtime))
    return path


@pytest.mark.cpu
def test_what_the_release_stored_hits_unless_its_name_was_unsafe(models, tmp_path):
    release = unpack_release(tmp_path / "release")
    settings = {"disk_path": tmp_path / "kv", "disk_size": "64MB"}

    def use_the_release():
        for name in [name for name in sys.modules if name.partition(".")[0] == "kvlift"]:
            del sys.modules[name]
        # Twice, since the release moves the first entry to the end of its store's path.
        sys.path[:0] = [str(release)] * 2
        os.environ["VLLM_PLUGINS"] = ""

    def alone(*arguments, **options):
        eventually(lambda: not stores())
        return visit(*arguments, **options)

    small = models["llama"]
    large, updated = (fine_tune(small, tmp_path / f"large{factor}", factor) for factor in (2, 4))
    # The release's samples miss the difference, so only the time tells these two apart.
    os.utime(updated / "model.safetensors", (time.time() - 60,) * 2)
    one, other = (fine_tune(small, tmp_path / f"tuned{factor}", factor, mtime=0) for factor in (-8, 16))
    answers = {model: alone(model, settings, use_the_release)[1] for model in (small, large, updated, one)}

    assert alone(small, settings) == ({"disk": 4 * C}, answers[small])
    assert alone(updated, settings, lambda: os.environ.update(VLLM_SERVER_DEV_MODE="1"))[0] == {}
    assert alone(large, settings) == ({"disk": 4 * C}, answers[large])
    hit, answer = alone(other, settings)
    assert (hit, answer == answers[one]) == ({}, False)

    # A plain copy has other times.
    copy = shutil.copytree(large, tmp_path / "copy", copy_function=shutil.copyfile)
    assert alone(copy, settings) == ({"disk": 4 * C}, answers[large])
    assert alone(one, settings)[0] == {}
