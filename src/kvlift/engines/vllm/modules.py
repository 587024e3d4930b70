"""Reading from a worker's torch modules what decides their KV: tensors, scales, classes and hooks.

Code is called foreign here if it is not part of vLLM or of a library that vLLM builds its models from.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from hashlib import sha256
from operator import itemgetter
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from kvlift.engines.naming.fingerprint import fingerprint

# The forward pass writes to buffers with such names. One that is missing here costs misses after every reset.
_SCRATCH_BUFFER = re.compile(
    r"buffer|workspace|topk|count|hidden_states|mrope_positions|deepstack_input_embeds|per_layer_inputs"
    r"|draft_tokens|decode_requests|prefetched|message_queries|cu_seqlens"
)
_LIBRARIES = {*sys.stdlib_module_names, "timm", "torch", "transformers", "typing_extensions", "vllm"}
_PACKED_WEIGHT_DIGEST = "kvlift_packed_weight_digest"

Modules = Mapping[str, nn.Module]
"""All modules of the target model and the drafter, by their paths."""


def weights_digest(modules: Modules) -> str:
    """A digest of the modules' tensors and scalars. It seeds stored chunks' keys, so its recipe may not change."""
    tensors: dict[str, Tensor] = {}
    seen_ids: set[int] = set()
    structure = []
    for path, module in modules.items():
        # Among these are the KV scales that kernels take by value.
        scalars = {name: value for name, value in vars(module).items() if type(value) is float}
        packed_weight_digest = getattr(module, _PACKED_WEIGHT_DIGEST, None)
        structure.append((path, type(module).__name__, scalars, packed_weight_digest))
        for name, tensor in _direct_tensors(module):
            if id(tensor) not in seen_ids:
                seen_ids.add(id(tensor))
                tensors[f"{path}.{name}"] = tensor
    return sha256(ascii((structure, fingerprint(tensors))).encode()).hexdigest()


def remember_weight_digest(layer: nn.Module) -> None:
    """Call this before a layer gives up its weight, so that `weights_digest` still covers it."""
    weight: Any = layer.weight
    if weight.numel():
        setattr(layer, _PACKED_WEIGHT_DIGEST, fingerprint({"weight": weight}))


def has_hidden_weights(modules: Modules) -> bool:
    """Whether a layer has moved its weight to where `weights_digest` can't read it, as some kernels do."""
    for module in modules.values():
        weight = module._parameters.get("weight")
        if weight is None or hasattr(weight, "partitions"):
            continue
        has_no_data = weight.is_meta or not weight.numel()
        if has_no_data and not hasattr(module, _PACKED_WEIGHT_DIGEST):
            return True
    return False


def has_foreign_hooks(modules: Modules) -> bool:
    """Whether any forward hook, or any `forward` that is set on one module, is the user's code rather than vLLM's."""
    hooks = [*torch_module._global_forward_hooks.values(), *torch_module._global_forward_pre_hooks.values()]
    for module in modules.values():
        hooks += module._forward_hooks.values()
        hooks += module._forward_pre_hooks.values()
        if "forward" in vars(module):
            hooks.append(vars(module)["forward"])
    foreign_hooks: list[Any] = []
    for hook in hooks:
        foreign_hooks += _foreign_parts(hook)
    return not all(is_remote_code(code) for code in foreign_hooks)


def foreign_code(modules: Modules) -> set[Any]:
    """The modules' classes that come from a plugin or from remote code, and the forward methods that others patched."""
    classes: set[type] = set()
    for module_class in {type(module) for module in modules.values()}:
        classes.update(base for base in module_class.__mro__ if issubclass(base, nn.Module))
    found: set[Any] = set()
    for module_class in classes:
        found.update(_foreign_parts(module_class))
        for name, method in vars(module_class).items():
            if "forward" in name and inspect.isfunction(method):
                found.update(_foreign_parts(method))
    return found


def source_digests(definitions: set[Any]) -> dict[str, str]:
    """For each class or function, by its name, a digest of the file that defines it."""
    digests = {}
    for definition in definitions:
        try:
            source = Path(inspect.getfile(definition)).read_bytes()
        except (OSError, TypeError):
            # It can't be told from other code of its name, so it gets a digest that no other run has.
            source = uuid4().bytes
        name = getattr(definition, "__qualname__", type(definition).__qualname__)
        digests[name] = sha256(source).hexdigest()
    return digests


def is_remote_code(code: Any) -> bool:
    """Whether a class or function came with the checkpoint."""
    return _package_of(code) == "transformers_modules"


def _direct_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A module's parameters and buffers, without those of its children."""
    named_tensors = [*module._parameters.items(), *module._buffers.items()]
    # They are sorted by name, since reloading may change the order in which they are registered.
    for name, tensor in sorted(named_tensors, key=itemgetter(0)):
        is_scratch = name in module._non_persistent_buffers_set and _SCRATCH_BUFFER.search(name)
        if tensor is None or is_scratch:
            continue
        if hasattr(tensor, "partitions"):
            # vLLM's SharedWeightParameter has no data of its own.
            for index, partition in tensor.partitions.items():
                yield f"{name}{index}", partition
        else:
            yield name, tensor


def _foreign_parts(code: Any) -> Iterator[Any]:
    """A class or callable and all that it decorates, as far as they are foreign."""
    while code is not None:
        if _package_of(code) not in _LIBRARIES:
            yield code
        code = _wrapped_by(code)


def _wrapped_by(code: Any) -> Any:
    if isinstance(code, functools.partial):
        return code.func
    return getattr(code, "__wrapped__", None)


def _package_of(code: Any) -> str:
    # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
    module_name = getattr(code, "__globals__", {}).get("__name__")
    if not module_name:
        code_class = code if isinstance(code, type) else type(code)
        module_name = code_class.__module__
    return str(module_name).partition(".")[0]
