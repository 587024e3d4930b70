"""Engines with an EAGLE or MTP drafter, and their tiny checkpoints.

A random drafter would never be right. So the target has one layer, whose output is mostly its attention's, and each
drafter is a copy of that layer. Its drafts are then accepted as long as its own KV is good.

Import this only in the engine's process: on a GPU, vLLM's model classes may start CUDA.
"""

import json
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from vllm import ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.mimo import MiMoForCausalLM
from vllm.model_executor.models.mimo_mtp import MiMoMTP

from kvlift.engines.vllm.groups import layer_specs_of
from tests.real_vllm.engine import VOCABULARY, Engine, sampling
from tests.real_vllm.inside import Inside, connector_worker, stored_chunks
from tests.support.engines import SIZES

NUM_DRAFTS = 2
WIDTH = SIZES["hidden_size"]
KV_WIDTH = WIDTH * SIZES["num_key_value_heads"] // SIZES["num_attention_heads"]
EMBEDDING_SCALE = 0.015
CONFIG = SIZES | {"num_hidden_layers": 1, "tie_word_embeddings": False, "dtype": "bfloat16"}
LLAMA = CONFIG | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
MIMO = CONFIG | {"model_type": "qwen2", "architectures": ["MiMoForCausalLM"]}


def token_ids(answer):
    return [token for token, _ in answer]


class Drafted(NamedTuple):
    """What an engine made of one prompt."""

    answer: list[tuple[int, float]]
    drafts: list[list[int]]
    """Those proposed after each step."""
    num_accepted: int


class DraftingEngine(Engine):
    def __init__(self, folder, **options):
        """`folder` is from `write_checkpoints`."""
        speculative = json.loads((folder / "speculative.json").read_text())
        # vLLM would start another Python to inspect each class that it knows only by name.
        for model_class in (LlamaForCausalLM, EagleLlamaForCausalLM, Eagle3LlamaForCausalLM, MiMoForCausalLM):
            ModelRegistry.register_model(model_class.__name__, model_class)
        ModelRegistry.register_model("MiMoMTPModel", MiMoWithModules)
        options |= {"speculative_config": speculative, "worker_extension_cls": f"{__name__}.InsideDrafting"}
        # Only a raw chunk can be zeroed layer by layer.
        super().__init__(str(folder / "target"), {"packing": "off"}, **options)
        self.workers("record_drafts")

    def draft(self, prompt, max_tokens):
        """Returns a `Drafted`, and the counters that the request moved. It saves nothing."""
        self.counted()
        self.workers("take_drafts")
        params = sampling(max_tokens, extra_args={"kv_transfer_params": {"max_offload_tokens": 0}})
        answer = self.answer(prompt, params)
        counted = self.counted()
        (drafts,) = self.workers("take_drafts")
        return Drafted(answer, drafts, counted["spec_decode_num_accepted_tokens"]), counted


class InsideDrafting(Inside):
    def record_drafts(self):
        speculator = self.model_runner.speculator
        propose = speculator.propose
        self._drafts = []

        def propose_and_record(*args, **kwargs):
            drafts = propose(*args, **kwargs)
            self._drafts.append(drafts.clone())
            return drafts

        speculator.propose = propose_and_record

    def take_drafts(self):
        drafts = [step.flatten().tolist() for step in self._drafts]
        self._drafts = []
        return drafts

    def zero_stored_drafter(self):
        """Zero the drafter's layers in every stored chunk."""
        drafter_layers = self.model_runner.speculator.draft_attn_layer_names
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        shards = {shard.space: shard for shard in connector_worker().runner.worker.shards}
        for key, chunk in stored_chunks().items():
            shard = shards[key[:16]]
            bounds = pairwise([*shard.format.offsets(chunk), len(chunk)])
            for name, (start, end) in zip(layer_specs_of(groups[shard.group_id]), bounds, strict=True):
                if name in drafter_layers:
                    chunk[start:end] = 0


class MiMoWithModules(MiMoMTP):
    """vLLM's class builds several modules, but runs only the first. This one runs them all."""

    def load_weights(self, weights):
        # The checkpoint's module 0 becomes layer 1. Renamed in this order, it is not then taken for module 1.
        renamed = self.hf_to_vllm_mapper.orig_to_new_prefix
        self.hf_to_vllm_mapper = replace(self.hf_to_vllm_mapper, orig_to_new_prefix=dict(reversed(renamed.items())))
        return super().load_weights(weights)

    def forward(self, input_ids, positions, hidden_states, inputs_embeds=None, spec_step_idx=0):
        return self.model(input_ids, positions, hidden_states, inputs_embeds, spec_step_idx)


def write_checkpoints(folder, method, num_layers=1, window=None):
    """Write a target and its drafter. MTP may have several layers, and EAGLE's target a sliding window."""
    torch.manual_seed(0)
    speculative = {"method": method, "num_speculative_tokens": NUM_DRAFTS}
    if method == "mtp":
        _write_mimo(folder / "target", num_layers)
    else:
        speculative["model"] = str(folder / "drafter")
        _write_llama_and_eagle(folder / "target", folder / "drafter", method, window)
    (folder / "speculative.json").write_text(json.dumps(speculative))


def _write_llama_and_eagle(target, drafter, method, window):
    layer = _random_layer()
    weights = _target_weights(layer)
    config = LLAMA
    if window:
        # A second layer, which adds nothing, makes the model a hybrid.
        weights |= _prefixed("model.layers.1.", {name: torch.zeros_like(weight) for name, weight in layer.items()})
        layer_types = ["sliding_attention", "full_attention"]
        config = LLAMA | {"num_hidden_layers": 2, "layer_types": layer_types, "sliding_window": window}
    _save(target, config, weights)
    projections = [name for name in layer if name.startswith(("self_attn.q", "self_attn.k", "self_attn.v"))]
    if method == "eagle":
        # This one has no norm before its attention.
        copy = layer | {name: layer[name] / EMBEDDING_SCALE for name in projections}
        del copy["input_layernorm.weight"]
        own = {"fc.weight": torch.cat([torch.eye(WIDTH), _random(WIDTH, WIDTH, 1e-4)], 1)}
        _save(drafter, LLAMA, own | _prefixed("layers.0.", copy))
        return
    # This one's attention reads the next token's embedding and the target's hidden states, side by side.
    copy = layer | {name: torch.cat([layer[name], _random(len(layer[name]), WIDTH, 0.005)], 1) for name in projections}
    copy["hidden_norm.weight"] = torch.ones(WIDTH)
    own = {
        "fc.weight": _random(WIDTH, 2 * WIDTH, 1e-3),
        "norm.weight": torch.ones(WIDTH),
        "lm_head.weight": weights["lm_head.weight"],
    }
    inputs = {"eagle_aux_hidden_state_layer_ids": [0, 1], "num_aux_hidden_states": 2}
    _save(drafter, LLAMA | inputs, own | _prefixed("layers.0.", copy))


def _write_mimo(target, num_modules):
    layer = _random_layer()
    for name, width in (("q", WIDTH), ("k", KV_WIDTH), ("v", KV_WIDTH)):
        layer[f"self_attn.{name}_proj.bias"] = torch.zeros(width)
    weights = _target_weights(layer)
    for index in range(num_modules):
        own = {f"{name}_layernorm.weight": torch.ones(WIDTH) for name in ("token", "hidden", "final")}
        own["input_proj.weight"] = EMBEDDING_SCALE * torch.cat([_random(WIDTH, WIDTH, 0.005), torch.eye(WIDTH)], 1)
        weights |= _prefixed(f"model.mtp_layers.{index}.", layer | own)
    _save(target, MIMO | {"num_nextn_predict_layers": num_modules}, weights)


def _random_layer():
    inner_width = SIZES["intermediate_size"]
    return {
        "input_layernorm.weight": torch.ones(WIDTH),
        "self_attn.q_proj.weight": _random(WIDTH, WIDTH, 0.12),
        "self_attn.k_proj.weight": _random(KV_WIDTH, WIDTH),
        "self_attn.v_proj.weight": _random(KV_WIDTH, WIDTH),
        "self_attn.o_proj.weight": _random(WIDTH, WIDTH),
        "post_attention_layernorm.weight": torch.ones(WIDTH),
        "mlp.gate_proj.weight": _random(inner_width, WIDTH),
        "mlp.up_proj.weight": _random(inner_width, WIDTH),
        "mlp.down_proj.weight": _random(WIDTH, inner_width, 0.005),
    }


def _target_weights(layer):
    return _prefixed("model.layers.0.", layer) | {
        "model.embed_tokens.weight": _random(VOCABULARY, WIDTH, EMBEDDING_SCALE),
        "model.norm.weight": torch.ones(WIDTH),
        "lm_head.weight": _random(VOCABULARY, WIDTH),
    }


def _random(rows, columns, scale=SIZES["initializer_range"]):
    return scale * torch.randn(rows, columns)


def _prefixed(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def _save(path, config, weights):
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(config))
    save_file({name: weight.bfloat16() for name, weight in weights.items()}, path / "model.safetensors")
