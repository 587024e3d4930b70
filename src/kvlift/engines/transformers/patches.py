"""Finds code in a model that its name can't cover: hooks, replaced methods and functions, and users' own modules.

Such code may read any state, as a steering hook reads its vector, so not even its source would name its KV.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PretrainedConfig, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# `transformers_modules` holds a checkpoint's own code, which `checkpoint_code` names.
_CHECKPOINT_CODE = "transformers_modules"
_KERNELS = ("causal_conv1d", "einops", "fla", "flash_attn", "kernels", "mamba_ssm")
_LIBRARIES = ("accelerate", "huggingface_hub", "numpy", "peft", "scipy", "torch", "transformers", "typing_extensions")
_STOCK_PACKAGES = {_CHECKPOINT_CODE, *_KERNELS, *_LIBRARIES, *sys.stdlib_module_names} - {"__main__", "unittest"}
# Transformers leaves these on a model once it was asked for hidden states or for gradients. They change no value.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


def find_patch(modules: Mapping[str, nn.Module]) -> str | None:
    """Words for the first piece of such code in these modules, given by name. None if there is none."""
    return next(_patches(modules), None)


def checkpoint_code(modules: Iterable[nn.Module]) -> list[str]:
    """Digests of the code that was loaded with `trust_remote_code`. Transformers takes them as it imports the files."""
    files = {owner.__module__ for owner in _classes(modules)}
    digests = {getattr(sys.modules.get(name), "__transformers_module_hash__", None) for name in files}
    return sorted(filter(None, digests))


def _patches(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        yield "a global forward hook"
    for name, module in modules.items():
        yield from (f"{patch} on {name.removesuffix('.') or 'the model'!r}" for patch in _own_patches(module))

    classes = _classes(modules.values())
    for owner in (*classes, DynamicCache):
        yield from _foreign_functions(owner.__name__, vars(owner))
    for file in (*_model_files(classes), torch.nn.functional, masking_utils):
        yield from _foreign_functions(file.__name__, vars(file))
    for owner in classes:
        if _is_stale(owner):
            yield f"the class {owner.__name__}, whose file has been loaded again"

    configs = (vars(module).get("config") for module in modules.values())
    for name in {config._attn_implementation for config in configs if isinstance(config, PretrainedConfig)}:
        for registry in (ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS):
            if name in registry and not _is_stock(registry[name]):
                yield f"a function of your own for {name!r} attention"


def _own_patches(module: nn.Module) -> Iterator[str]:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if getattr(hook, "__name__", None) not in _HARMLESS_HOOKS or not _is_stock(hook):
            yield "a forward hook"
    for name, value in vars(module).items():
        if not callable(value):
            continue
        # `torch.compile` keeps a function's meaning.
        value = getattr(value, "_torchdynamo_orig_callable", value)
        if isinstance(method := getattr(type(module), name, None), FunctionType):
            if value != MethodType(method, module):
                yield f"a replaced {name}"
        elif not _is_stock(value):
            yield f"a replaced {name}"


def _classes(modules: Iterable[nn.Module]) -> list[type]:
    kinds = dict.fromkeys(map(type, modules))
    return [*dict.fromkeys(owner for kind in kinds for owner in kind.__mro__)]


def _model_files(classes: Iterable[type]) -> list[Any]:
    """The Python modules that define architectures. Their global functions are what libraries of kernels replace."""
    names = dict.fromkeys(owner.__module__ for owner in classes)
    return [sys.modules[name] for name in names if name.startswith(("transformers.models.", f"{_CHECKPOINT_CODE}."))]


def _foreign_functions(owner: str, members: Mapping[str, object]) -> Iterator[str]:
    for name, member in [*members.items()]:
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        # What a constructor did shows in the module's attributes.
        if name != "__init__" and callable(function) and not isinstance(function, type) and not _is_stock(function):
            yield f"a function of your own as {owner}.{name}"


def _is_stale(owner: type) -> bool:
    """Transformers runs a changed file again in the same Python module, under the models that already use it."""
    is_checkpoints = owner.__module__.startswith(f"{_CHECKPOINT_CODE}.")
    return is_checkpoints and getattr(sys.modules[owner.__module__], owner.__name__, owner) is not owner


def _is_stock(function: Any) -> bool:
    """By where it and all that it wraps were defined. `functools.wraps` copies `__module__`, but not the globals."""
    if isinstance(function, MethodType):
        return _is_stock(function.__func__)
    if isinstance(function, partial):
        return _is_stock(function.func)
    if not isinstance(function, FunctionType):
        return type(function).__module__.partition(".")[0] in _STOCK_PACKAGES
    package = function.__globals__.get("__name__", "").partition(".")[0]
    wrapped = vars(function).get("__wrapped__")
    return package in _STOCK_PACKAGES and (wrapped is None or _is_stock(wrapped))
