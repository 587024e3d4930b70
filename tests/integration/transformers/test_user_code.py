"""A model that was changed after loading gets no KV of the unchanged one, and gives it none."""

import copy
import functools
import sys
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.llama import modeling_llama as llama

from kvlift import LayoutError, UsageError
from kvlift.engines.transformers.attributes import changed_attributes, default_attributes
from kvlift.engines.transformers.identity import _modules_and_tensors
from tests.integration.transformers import test_families as families
from tests.integration.transformers.test_families import assert_as_cold
from tests.integration.transformers.test_keys import PROMPT, assert_misses_then_hits, assert_uncached
from tests.integration.transformers.test_prefix_cache import C, ids, restores, tiny
from tests.support.commands import reading
from tests.support.waiting import eventually

attach = families.attach


def doubled(function):
    @functools.wraps(function)
    def wrapper(*inputs, **arguments):
        output = function(*inputs, **arguments)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    return wrapper


@contextmanager
def doubling(owner, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, doubled(getattr(owner, name)))
        yield


@contextmanager
def own_attention(_):
    with pytest.MonkeyPatch.context() as patch:
        registry = AttentionInterface._global_mapping
        patch.setitem(registry, "sdpa", doubled(registry["sdpa"]))
        yield


@contextmanager
def own_module(mlp):
    class SiLUActivation(nn.Module):
        def forward(self, hidden):
            return hidden.tanh()

    usual, mlp.act_fn = mlp.act_fn, SiLUActivation().eval()
    yield
    mlp.act_fn = usual


PATCHES = {
    "hook": lambda mlp: mlp.register_forward_hook(lambda _module, _inputs, output: output + 1),
    "pre-hook": lambda mlp: mlp.register_forward_pre_hook(lambda _module, inputs: (inputs[0] + 1,)),
    "global hook": lambda mlp: nn.modules.module.register_module_forward_hook(
        lambda module, _inputs, output: output + 1 if module is mlp else None
    ),
    "forward": lambda mlp: doubling(mlp, "forward"),
    "class": lambda mlp: doubling(type(mlp), "forward"),
    "file": lambda _: doubling(llama, "apply_rotary_pos_emb"),
    "torch": lambda _: doubling(nn.functional, "scaled_dot_product_attention"),
    "attention": own_attention,
    "module": own_module,
}


@pytest.fixture(scope="module")
def served(attach):
    model = tiny(seed=20)
    with attach(model) as cache:
        yield model, cache


@pytest.mark.parametrize("kind", PATCHES)
def test_code_of_the_users_own_runs_uncached_until_it_is_gone(served, kind):
    model, cache = served
    assert_misses_then_hits(model, cache, salt=kind)
    with PATCHES[kind](model.model.layers[0].mlp):
        assert_uncached(model, cache, input_ids=PROMPT)
    assert_as_cold(model, cache, 2 * C, PROMPT, salt=kind)


def test_a_variant_has_kv_of_its_own_and_the_warning_says_so_once(attach, caplog):
    model = tiny(seed=21)
    with attach(model) as cache:
        with PATCHES["hook"](model.model.layers[0].mlp):
            assert [restores(cache, PROMPT) for _ in range(2)] == [{}, {}]
            assert [restores(cache, PROMPT, variant=name) for name in "aab"] == [{}, {"host": 2 * C}, {}]
        assert_misses_then_hits(model, cache)
    (warning,) = [message for message in caplog.messages if "uncached" in message]
    assert "a forward hook on 'model.layers.0.mlp'" in warning
    assert "variant=" in warning


def test_transformers_own_hooks_change_nothing(attach):
    model = tiny(seed=22)
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        model(PROMPT, output_hidden_states=True)
        model.enable_input_require_grads()
        assert_as_cold(model, cache, 2 * C, PROMPT)


@pytest.mark.parametrize("model_type", families.MAIN)
def test_a_model_as_loaded_adds_nothing_to_the_name_that_it_was_released_with(tmp_path, model_type):
    families.build(model_type).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert changed_attributes(_modules_and_tensors(model)[0], default_attributes(model)) == []


def test_edits_that_keep_the_sum_of_the_weights_miss_and_say_so(attach, caplog):
    model = tiny(seed=23)
    weights = model.model.layers[0].mlp.up_proj.weight.data
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        weights[[0, 1]] = weights[[1, 0]]
        assert_misses_then_hits(model, cache)
        weights[2:4, 1] *= -1  # Each flips the top bit of a word.
        assert_misses_then_hits(model, cache)
        eventually(lambda: "has changed its weights" in str(reading("--store", cache._cache.store)["miss_causes"]))
    assert sum("weights or adapters have changed" in message for message in caplog.messages) == 1


def test_attributes_that_are_no_numbers_count(attach):
    model = tiny(seed=24)
    mlp = model.model.layers[0].mlp
    with attach(model) as cache:
        for approximate in ("none", "tanh"):
            mlp.act_fn = nn.GELU(approximate).eval()
            assert_misses_then_hits(model, cache)


def test_a_config_that_the_layers_do_not_share_counts(attach):
    model = tiny("mistral", seed=25, sliding_window=4 * C)
    model.config = copy.deepcopy(model.config)
    with attach(model) as cache:
        assert_misses_then_hits(model, cache)
        model.model.config.sliding_window = 3
        assert restores(cache, PROMPT) == {}


def test_a_config_that_changes_the_windows_asks_for_a_new_cache(attach):
    model = tiny("mistral", seed=26, sliding_window=C)
    with attach(model) as cache:
        model.config.sliding_window = 2 * C
        with pytest.raises(UsageError, match="make a new PrefixCache"):
            restores(cache, PROMPT)


def test_a_call_during_which_the_weights_change_saves_nothing(attach):
    model, prompt = tiny(seed=27), ids(C - 2)
    weights = model.model.layers[0].mlp.up_proj.weight.data
    with attach(model) as cache:
        cache.generate(prompt, max_new_tokens=4, logits_processor=[lambda _, scores: (weights.mul_(2), scores)[1]])
        assert cache.stats().saved_chunks == 0


def test_attention_that_was_opened_both_ways_is_refused(attach, monkeypatch):
    model = tiny(seed=28)
    with attach(model) as cache:
        model.model.layers[1].self_attn.is_causal = False
        with pytest.raises(LayoutError, match="bidirectional"):
            restores(cache, PROMPT)
    monkeypatch.setattr(llama, "create_causal_mask", lambda **_: torch.zeros(1, 1, 1, 1))
    with pytest.raises(LayoutError, match="changes with the tokens after it"):
        attach(tiny())


CHECKPOINT_CODE = """
from transformers import LlamaForCausalLM

class Scaled(LlamaForCausalLM):
    def forward(self, input_ids=None, inputs_embeds=None, **arguments):
        return super().forward(inputs_embeds={scale} * self.model.embed_tokens(input_ids), **arguments)
"""


def test_a_checkpoints_own_code_counts(attach, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    model, folder = tiny(seed=29), tmp_path / "checkpoint"
    model.config.auto_map = {"AutoModelForCausalLM": "scaled.Scaled"}
    model.save_pretrained(folder)
    for scale in (1, 20):
        (folder / "scaled.py").write_text(CHECKPOINT_CODE.format(scale=scale))
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        with attach(model) as cache:
            assert_misses_then_hits(model, cache)
