"""Finds the attributes of a model's modules that are not what its config would give them.

The user set those, or changed the config after the model was built. Numbers, parameters and buffers are always part
of a model's identity, so this is about the rest: text, lists, functions, loose tensors and the modules' own configs.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.transformers.peft_adapters import is_peft

Attributes = dict[str, object]
AttributesByModule = dict[tuple[str, type], Attributes]
"""By each module's name and class."""

_ConfigCache = dict[int, object]
"""The plain data of each config that has been seen, by its `id`. All layers share a few configs."""

# None of these shapes the KV of a call that is cached.
_IGNORED_ATTRIBUTES = {
    "all_tied_weights_keys",
    "generation_config",
    "loss_type",
    "name_or_path",
    "original_inv_freq",  # Only dynamic RoPE reads it, which is refused.
    "rope_deltas",  # Only images set it, which run uncached.
}


def default_attributes(model: PreTrainedModel) -> AttributesByModule:
    """Return the attributes of a model that is newly built from this one's config. That takes no memory for weights.

    The result is empty if the model's class can't be built from its config alone.
    """
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            fresh_model = type(model)(copy.deepcopy(model.config))
    except Exception:  # noqa: BLE001 - a constructor may raise anything, and then every attribute counts
        return {}
    config_cache: _ConfigCache = {}
    defaults: AttributesByModule = {}
    for name, module in fresh_model.named_modules():
        # This is how `members_in_use` names a module.
        dotted_name = f"{name}." if name else ""
        defaults[dotted_name, type(module)] = _read_attributes(module, config_cache)
    return defaults


def changed_attributes(modules: Mapping[str, nn.Module], defaults: AttributesByModule) -> list[tuple[str, str, object]]:
    """Return the module's name, the attribute's name and the value of each. Empty for a model that is as it was loaded.

    The result's `repr` is hashed into stored keys, so these must stay plain tuples.
    """
    changes = []
    config_cache: _ConfigCache = {}
    for module_name, module in modules.items():
        if is_peft(module):
            continue
        attributes = _read_attributes(module, config_cache)
        module_defaults = defaults.get((module_name, type(module)))
        if module_defaults is None:
            module_defaults = dict.fromkeys(attributes)
        # A module's code reads only what its constructor sets. Loaders hang other things on it.
        for name, default in module_defaults.items():
            value = attributes.get(name)
            if value != default:
                changes.append((module_name, name, value))
    return changes


def _read_attributes(module: nn.Module, config_cache: _ConfigCache) -> Attributes:
    return {
        name: _as_plain_data(value, config_cache)
        for name, value in vars(module).items()
        if name[0] != "_" and name not in _IGNORED_ATTRIBUTES and type(value) not in (bool, int, float)
    }


def _as_plain_data(value: Any, config_cache: _ConfigCache) -> object:
    """Describe a value by data that is equal in any process."""
    match value:
        case None | str() | int() | float() | torch.dtype():
            return value
        case Tensor():
            return fingerprint({"": value})
        case list() | tuple():
            return [_as_plain_data(item, config_cache) for item in value]
        case set() | frozenset():
            return sorted(repr(_as_plain_data(item, config_cache)) for item in value)
        case dict():
            return sorted((str(key), repr(_as_plain_data(item, config_cache))) for key, item in value.items())
        case PretrainedConfig():
            if id(value) not in config_cache:
                config_cache[id(value)] = (value.to_json_string(use_diff=False), value._attn_implementation)
            return config_cache[id(value)]
        case partial():
            return _as_plain_data([value.func, value.args, value.keywords], config_cache)
    return getattr(value, "__qualname__", type(value).__qualname__)
