"""Reading from a worker's torch modules what decides their KV: tensors, scales, classes and hooks."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from hashlib import sha256
from operator import itemgetter
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.vllm.patches import wrap

# The forward pass writes to buffers with such names. One that is missing here costs misses after every reset.
_SCRATCH = re.compile(
    r"buffer|workspace|topk|count|hidden_states|mrope_positions|deepstack_input_embeds|per_layer_inputs"
    r"|draft_tokens|decode_requests|prefetched|message_queries|cu_seqlens"
)
_LIBRARIES = {*sys.stdlib_module_names, "timm", "torch", "transformers", "typing_extensions", "vllm"}
_PACKED_WEIGHT_DIGEST = "kvlift_packed_weight_digest"

Modules = Mapping[str, nn.Module]
"""All modules of the target model and the drafter, by their paths."""


def digest(modules: Modules) -> str:
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()
    structure = []
    for path, module in modules.items():
        # Such as the KV scales that kernels take by value.
        scalars = {name: value for name, value in vars(module).items() if type(value) is float}
        structure.append((path, type(module).__name__, scalars, getattr(module, _PACKED_WEIGHT_DIGEST, None)))
        for name, tensor in _own_tensors(module):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                tensors[f"{path}.{name}"] = tensor
    return sha256(ascii((structure, fingerprint(tensors))).encode()).hexdigest()


def has_hidden_weights(modules: Modules) -> bool:
    """Whether a layer has moved its weight to where `digest` can't read it, as some kernels do."""
    for module in modules.values():
        weight = module._parameters.get("weight")
        is_gone = weight is not None and (weight.is_meta or not weight.numel()) and not hasattr(weight, "partitions")
        if is_gone and not hasattr(module, _PACKED_WEIGHT_DIGEST):
            return True
    return False


def has_foreign_hooks(modules: Modules) -> bool:
    """Whether any forward hook, or any `forward` that is set on one module, is the user's code rather than vLLM's."""
    hooks = [*all_modules._global_forward_hooks.values(), *all_modules._global_forward_pre_hooks.values()]
    for module in modules.values():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        hooks += [vars(module)["forward"]] if "forward" in vars(module) else []
    return any(not is_remote_code(own) for hook in hooks for own in _foreign_parts(hook))


def foreign_code(modules: Modules) -> set[Any]:
    """The modules' classes that come from a plugin or from remote code, and the forward methods that others patched."""
    classes = {base for own in {type(module) for module in modules.values()} for base in own.__mro__}
    found = set()
    for own in classes:
        if issubclass(own, nn.Module):
            methods = [method for name, method in vars(own).items() if "forward" in name and inspect.isfunction(method)]
            found |= {part for code in (own, *methods) for part in _foreign_parts(code)}
    return found


def source_digests(code: set[Any]) -> dict[str, str]:
    """For each class or function, by its name, a digest of the file that defines it."""
    digests = {}
    for own in code:
        try:
            source = Path(inspect.getfile(own)).read_bytes()
        except (OSError, TypeError):
            # It can't be told from other code of its name, so it gets a digest that no other run has.
            source = uuid4().bytes
        digests[getattr(own, "__qualname__", type(own).__qualname__)] = sha256(source).hexdigest()
    return digests


def is_remote_code(code: Any) -> bool:
    """Whether a class or function came with the checkpoint."""
    return _package_of(code) == "transformers_modules"


@functools.cache
def hash_cpu_weights_before_packing() -> None:
    """On a CPU, vLLM hands each linear layer's weight to a kernel library, and keeps no tensor."""
    from vllm.model_executor.layers import utils

    def dispatch(original: Callable[..., None], layer: nn.Module, remove_weight: bool) -> None:
        weight: Any = layer.weight
        if remove_weight and weight.numel():
            setattr(layer, _PACKED_WEIGHT_DIGEST, fingerprint({"weight": weight}))
        original(layer, remove_weight)

    # Without it, such layers count as hidden weights.
    if hasattr(utils, "dispatch_cpu_unquantized_gemm"):
        wrap(utils, "dispatch_cpu_unquantized_gemm", dispatch)


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """By name, since reloading may change the order in which they are registered."""
    for name, tensor in sorted([*module._parameters.items(), *module._buffers.items()], key=itemgetter(0)):
        if tensor is None or (name in module._non_persistent_buffers_set and _SCRATCH.search(name)):
            continue
        # vLLM's SharedWeightParameter has no data of its own.
        for index, partition in getattr(tensor, "partitions", {"": tensor}).items():
            yield f"{name}{index}", partition


def _foreign_parts(code: Any) -> Iterator[Any]:
    """Of a class or callable, and of all that it decorates, those that are no library's."""
    while code is not None:
        if _package_of(code) not in _LIBRARIES:
            yield code
        code = code.func if isinstance(code, functools.partial) else getattr(code, "__wrapped__", None)


def _package_of(code: Any) -> str:
    # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
    defined_in = getattr(code, "__globals__", {}).get("__name__")
    module = defined_in or (code if isinstance(code, type) else type(code)).__module__
    return str(module).partition(".")[0]
