"""Finds the attributes of a model's modules that are not what its config would give them.

They were set by hand, or the config was changed after the model was built. Numbers, parameters and buffers are always
in a model's name, so this is about the rest: text, lists, functions, loose tensors and the modules' own configs.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.transformers.adapters import is_peft

Attributes = dict[str, object]
Blueprint = dict[tuple[str, type], Attributes]
"""The attributes of each module, by its name and class, in a model that is newly built from a config."""

# None of these shapes the KV of a call that is cached. The second line's are for dynamic RoPE and for images.
_UNUSED = {"all_tied_weights_keys", "generation_config", "loss_type", "name_or_path"}
_UNUSED |= {"original_inv_freq", "rope_deltas"}


def build_blueprint(model: PreTrainedModel) -> Blueprint:
    """Takes no memory for weights. Empty if the model's class can't be built from its config alone."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            fresh = type(model)(copy.deepcopy(model.config))
    except Exception:  # noqa: BLE001 - a constructor may raise anything, and then every attribute counts
        return {}
    configs: dict[int, object] = {}
    return {
        (f"{name}." if name else "", type(module)): _attributes(module, configs)
        for name, module in fresh.named_modules()
    }


def departures(modules: Mapping[str, nn.Module], blueprint: Blueprint) -> list[tuple[str, str, object]]:
    """The module's name, the attribute's and its value. Empty for a model that is as it was loaded."""
    found = []
    configs: dict[int, object] = {}
    for name, module in modules.items():
        if is_peft(module):
            continue
        own = _attributes(module, configs)
        if (expected := blueprint.get((name, type(module)))) is None:
            expected = dict.fromkeys(own)
        # A module's code reads only what its constructor sets. Loaders hang other things on it.
        found += [(name, key, own.get(key)) for key, value in expected.items() if own.get(key) != value]
    return found


def _attributes(module: nn.Module, configs: dict[int, object]) -> Attributes:
    return {
        name: _described(value, configs)
        for name, value in vars(module).items()
        if name[0] != "_" and name not in _UNUSED and type(value) not in (bool, int, float)
    }


def _described(value: Any, configs: dict[int, object]) -> object:
    """Plain data that is equal in any process. `configs` remembers each config, as all layers share a few."""
    match value:
        case None | str() | int() | float() | torch.dtype():
            return value
        case Tensor():
            return fingerprint({"": value})
        case list() | tuple():
            return [_described(item, configs) for item in value]
        case set() | frozenset():
            return sorted(repr(_described(item, configs)) for item in value)
        case dict():
            return sorted((str(key), repr(_described(item, configs))) for key, item in value.items())
        case PretrainedConfig():
            if id(value) not in configs:
                configs[id(value)] = value.to_json_string(use_diff=False), value._attn_implementation
            return configs[id(value)]
        case partial():
            return _described([value.func, value.args, value.keywords], configs)
    return getattr(value, "__qualname__", type(value).__qualname__)
