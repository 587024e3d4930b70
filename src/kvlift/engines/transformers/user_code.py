"""Finds code of the user's in a model: hooks, replaced methods and functions, and modules of their own.

A model's identity can't cover such code. It may read any state, as a steering hook reads its vector, so not even its
source would name its KV. Code that comes from a known library is called stock here.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PretrainedConfig, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# This holds a checkpoint's own code. It counts as stock, since `remote_code_digests` puts it into the identity.
_REMOTE_CODE_PACKAGE = "transformers_modules"
_KERNELS = ("causal_conv1d", "einops", "fla", "flash_attn", "kernels", "mamba_ssm")
_LIBRARIES = ("accelerate", "huggingface_hub", "numpy", "peft", "scipy", "torch", "transformers", "typing_extensions")
_STANDARD_LIBRARY = sys.stdlib_module_names - {"__main__", "unittest"}
_STOCK_PACKAGES = {_REMOTE_CODE_PACKAGE, *_KERNELS, *_LIBRARIES, *_STANDARD_LIBRARY}
# Transformers leaves these on a model once it was asked for hidden states or for gradients. They change no value.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


def find_user_code(modules: Mapping[str, nn.Module]) -> str | None:
    """Describe the first piece of the user's code in these modules, which are given by name. None if there is none."""
    return next(_user_code_in_model(modules), None)


def remote_code_digests(modules: Iterable[nn.Module]) -> list[str]:
    """Return digests of the code that was loaded with `trust_remote_code`. Transformers takes them as it imports it."""
    digests = set()
    for module_class in _classes_and_bases(modules):
        python_module = sys.modules.get(module_class.__module__)
        digest = getattr(python_module, "__transformers_module_hash__", None)
        if digest:
            digests.add(digest)
    return sorted(digests)


def _user_code_in_model(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        yield "a global forward hook"
    for name, module in modules.items():
        for description in _user_code_on_instance(module):
            shown_name = name.removesuffix(".") or "the model"
            yield f"{description} on {shown_name!r}"

    classes = _classes_and_bases(modules.values())
    for owner in (*classes, DynamicCache):
        yield from _user_functions_in(owner)
    for python_module in (*_architecture_files(classes), torch.nn.functional, masking_utils):
        yield from _user_functions_in(python_module)
    for module_class in classes:
        if _was_reloaded(module_class):
            yield f"the class {module_class.__name__}, whose file has been loaded again"
    yield from _user_attention_functions(modules.values())


def _user_code_on_instance(module: nn.Module) -> Iterator[str]:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        is_harmless = getattr(hook, "__name__", None) in _HARMLESS_HOOKS and _is_stock(hook)
        if not is_harmless:
            yield "a forward hook"
    for name, value in vars(module).items():
        if not callable(value):
            continue
        # `torch.compile` keeps a function's meaning.
        function = getattr(value, "_torchdynamo_orig_callable", value)
        class_function = getattr(type(module), name, None)
        if isinstance(class_function, FunctionType):
            is_replaced = function != MethodType(class_function, module)
        else:
            is_replaced = not _is_stock(function)
        if is_replaced:
            yield f"a replaced {name}"


def _user_functions_in(owner: type | ModuleType) -> Iterator[str]:
    for name, member in list(vars(owner).items()):
        # What a constructor did shows in the module's attributes.
        if name == "__init__":
            continue
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if callable(function) and not isinstance(function, type) and not _is_stock(function):
            yield f"a function of your own as {owner.__name__}.{name}"


def _user_attention_functions(modules: Iterable[nn.Module]) -> Iterator[str]:
    implementations = set()
    for module in modules:
        config = vars(module).get("config")
        if isinstance(config, PretrainedConfig):
            implementations.add(config._attn_implementation)
    for name in implementations:
        for registry in (ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS):
            if name in registry and not _is_stock(registry[name]):
                yield f"a function of your own for {name!r} attention"


def _classes_and_bases(modules: Iterable[nn.Module]) -> list[type]:
    """Return each class once, in the order of first appearance."""
    classes: dict[type, None] = {}
    for module_class in dict.fromkeys(map(type, modules)):
        classes.update(dict.fromkeys(module_class.__mro__))
    return list(classes)


def _architecture_files(classes: Iterable[type]) -> list[ModuleType]:
    """Return the Python modules that define architectures. Libraries of kernels replace their global functions."""
    names = dict.fromkeys(module_class.__module__ for module_class in classes)
    packages = ("transformers.models.", f"{_REMOTE_CODE_PACKAGE}.")
    return [sys.modules[name] for name in names if name.startswith(packages)]


def _was_reloaded(module_class: type) -> bool:
    """Transformers runs a checkpoint's changed file again in the same Python module, under the models that use it."""
    if not module_class.__module__.startswith(f"{_REMOTE_CODE_PACKAGE}."):
        return False
    latest_class = getattr(sys.modules[module_class.__module__], module_class.__name__, module_class)
    return latest_class is not module_class


def _is_stock(function: Any) -> bool:
    """Whether this, and all that it wraps, was defined in a known library."""
    if isinstance(function, MethodType):
        return _is_stock(function.__func__)
    if isinstance(function, partial):
        return _is_stock(function.func)
    if not isinstance(function, FunctionType):
        package = type(function).__module__.partition(".")[0]
        return package in _STOCK_PACKAGES
    # `functools.wraps` copies `__module__`, but not the globals.
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in _STOCK_PACKAGES:
        return False
    wrapped = vars(function).get("__wrapped__")
    return wrapped is None or _is_stock(wrapped)
