"""Weights that change while the engine runs. KV is keyed by the weights that computed it."""

import random
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers import utils as layer_utils

from kvlift.engines.vllm.loaded_model import RankFingerprint
from kvlift.engines.vllm.weight_updates import WeightTracker
from tests.real_vllm.engine import C, Engine, elsewhere, in_child
from tests.support.real_engines import tokens

PROMPT = tokens(4 * C + 1)


def edited(model, path, tensor):
    """A copy of a checkpoint in which one row of one tensor differs."""
    shutil.copytree(model, path)
    tensors = load_file(path / "model.safetensors")
    tensors[tensor][3] += 1
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def scale_embeddings(engine, by):
    def scale(model):
        model.model.embed_tokens.weight.data[PROMPT[:3]] *= by

    engine.llm.apply_model(scale)


def keep_linear_weights(monkeypatch):
    """On CPUs with bf16 kernels, vLLM drops each weight that it has packed. Its direct reload then fails."""
    dispatch = layer_utils.dispatch_cpu_unquantized_gemm

    def dispatch_and_keep_weight(layer, remove_weight):
        dispatch(layer, remove_weight=False)

    monkeypatch.setattr(layer_utils, "dispatch_cpu_unquantized_gemm", dispatch_and_keep_weight)


@pytest.mark.parametrize("reload_mode", [pytest.param("layerwise", marks=pytest.mark.each_release), "direct"])
def test_two_replicas_through_an_update_and_back(models, shared, tmp_path, monkeypatch, reload_mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", reload_mode)
    if reload_mode == "direct":
        keep_linear_weights(monkeypatch)
    old = models["llama"]
    new = edited(old, tmp_path / "new", "model.layers.0.self_attn.v_proj.weight")

    @in_child
    def without_kvlift():
        """For each set of weights, the answer when all is computed, and after a hit on the device."""
        engine = Engine(old, kv_transfer_config=None)
        before = engine.answer(PROMPT), engine.answer(PROMPT)
        engine.reload_weights(new)
        return before, (engine.answer(PROMPT), engine.answer(PROMPT))

    def call(engine, *method_and_arguments):
        engine.send(method_and_arguments)
        return engine.recv()

    def replay(engine):
        answer, counted = call(engine, "replay", PROMPT)
        return counted["loaded_tokens[host]"], answer

    with elsewhere(Engine, old, shared) as one, elsewhere(Engine, old, shared) as other:
        (old_computed, old_hit), (new_computed, new_hit) = without_kvlift()
        assert old_hit != new_hit
        assert one.recv() == other.recv() == "ready"
        assert replay(one) == (0, old_computed)
        assert replay(other) == (4 * C, old_hit)

        call(one, "reload_weights", new)
        assert replay(one) == (0, new_computed)
        assert replay(other) == (4 * C, old_hit)

        call(other, "reload_weights", new)
        assert replay(other) == (4 * C, new_hit)

        call(one, "reload_weights", old)
        assert replay(one) == (4 * C, old_hit)
        call(one, "assert_zeros_show", PROMPT, old_hit)


@in_child
def test_edits_hooks_and_updates_with_no_reset(models):
    engine, longer = Engine(models["llama"]), PROMPT + tokens(2 * C, seed=1)
    reference = engine.assert_exact_hit(PROMPT, 4 * C)
    engine.llm.apply_model(lambda model: None)
    assert engine.hit(PROMPT) == 4 * C

    # vLLM computes the longer prompt on top of the old weights' KV, which it still has.
    scale_embeddings(engine, 2)
    engine.answer(longer)
    assert "the weights have changed" in engine.log
    assert "saves nothing until reset_prefix_cache()" in engine.log
    assert len(engine.workers("stored_keys")[0]) == 4
    assert engine.hit(longer) == 0
    assert engine.assert_exact_hit(PROMPT, 4 * C) != reference
    scale_embeddings(engine, 0.5)
    answer, counted = engine.replay(PROMPT)
    assert (answer, counted["loaded_tokens[host]"]) == (reference, 4 * C)

    # A trainer in the same process writes the weights itself, and only resets.
    model = engine.frontend.model_executor.driver_worker.get_model()
    attention = model.model.layers[0].self_attn.attn
    for tensor in (model.model.layers[0].input_layernorm.weight.data, attention._k_scale):
        tensor.mul_(2)
        assert engine.llm.reset_prefix_cache()
        engine.counted()
        engine.answer(PROMPT)
        assert engine.counted()["missed_tokens[absent]"] == 4 * C
        tensor.div_(2)

    # What a hook does can't be named, and may change with no call at all.
    @torch.no_grad()
    def steer(module, inputs, output):
        return output + 1

    hook = model.model.embed_tokens.register_forward_hook(steer)
    stored = engine.workers("stored_keys")
    assert [engine.hit(PROMPT), engine.hit(longer)] == [0, 0]
    assert engine.workers("stored_keys") == stored
    hook.remove()
    assert engine.hit(PROMPT) == 4 * C
    engine.assert_zeros_show(PROMPT, reference)


@pytest.mark.cpu
@in_child
def test_an_update_of_one_rank_changes_the_keys_of_all(models):
    engine = Engine(models["llama"], tensor_parallel_size=2)
    reference = engine.assert_exact_hit(PROMPT, 4 * C)
    engine.workers("scale_first_norm", 2, 1)
    assert engine.hit(PROMPT) == 0
    engine.workers("scale_first_norm", 0.5, 1)
    assert engine.hit(PROMPT) == 4 * C
    engine.assert_zeros_show(PROMPT, reference)


@pytest.mark.parametrize("covers_all_weights", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_order_of_calls_an_epoch_holds_one_models_kv(seed, covers_all_weights):
    """The weights are a number. A fingerprint that doesn't cover all of them sees only whether it is odd."""
    rng, weights, cached_kv, cached_images, saved = random.Random(seed), 0, set(), set(), {}

    def fingerprints(*_):
        return [RankFingerprint(str(weights if covers_all_weights else weights % 2), covers_all_weights, False, {})]

    executor = SimpleNamespace(is_sleeping=False, collective_rpc=fingerprints)
    tracker = WeightTracker("run", fingerprints(), named_by_files=True, has_prefix_cache=True)
    for action in rng.choices(["update", "reset", "reset encoder", "text", "image"], k=300):
        if action == "update":
            tracker.note_possible_update(executor)
            weights = rng.randrange(3)
        elif action == "reset":
            tracker.note_possible_update(executor)
            tracker.note_prefix_cache_reset()
            cached_kv.clear()
        elif action == "reset encoder":
            tracker.note_encoder_cache_reset()
            cached_images.clear()
        else:
            has_media = action == "image"
            tracker.refresh()
            tracker.note_kv(has_media)
            # A prompt builds on cached text. One with an image also builds on cached images, and on their KV.
            sources = {weights} | {source for source, of_image in cached_kv if has_media or not of_image}
            if has_media:
                cached_images.add(weights)
                sources |= cached_images
            cached_kv |= {(source, has_media) for source in sources}
            if tracker.may_save(has_media):
                assert sources == {saved.setdefault(tracker.epoch, weights)}
    assert {*saved.values()} == {0, 1, 2}


@pytest.mark.parametrize("resets_connector", [False, True])
def test_beside_another_offloader_saves_resume_with_the_reset_that_follows_an_update(resets_connector):
    executor = Mock(is_sleeping=False)
    executor.collective_rpc.return_value = [RankFingerprint("new", True, False, {})]
    weights = WeightTracker("run", [RankFingerprint("old", True, False, {})], True, True, ["OffloadingConnector"])
    weights.note_kv(has_media=False)
    weights.note_possible_update(executor)
    weights.note_prefix_cache_reset()
    if resets_connector:
        weights.note_connector_reset()
    assert weights.refresh()
    assert weights.may_save(has_media=False) == resets_connector
