"""Reading from a worker's torch modules what decides their KV: tensors, scales, classes and hooks."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from hashlib import sha256
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.vllm.patches import wrap

# The forward pass writes to buffers with such names. One that is missing here costs misses after every reset.
_SCRATCH = re.compile(
    r"buffer|workspace|topk|count|hidden_states|mrope_positions|deepstack_input_embeds|per_layer_inputs"
    r"|draft_tokens|decode_requests|prefetched|message_queries|cu_seqlens"
)
_LIBRARIES = ("builtins", "timm", "torch", "transformers", "vllm")
_REMOTE_CODE = "transformers_modules"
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
    """Whether any forward hook, or any replaced `forward`, is the user's code rather than vLLM's."""
    hooks = [*all_modules._global_forward_hooks.values(), *all_modules._global_forward_pre_hooks.values()]
    for module in modules.values():
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        hooks += [vars(module)["forward"]] if "forward" in vars(module) else []
    return any(_package_of(hook) not in (*_LIBRARIES, _REMOTE_CODE) for hook in hooks)


def foreign_forwards(modules: Modules) -> set[object]:
    """The `forward` methods of the modules' classes that are not vLLM's own."""
    classes = {type(module) for module in modules.values()}
    forwards = {own.forward for own in classes}
    return {forward for forward in forwards if _package_of(forward) not in _LIBRARIES}


def foreign_code(modules: Modules) -> dict[str, str]:
    """For each module class that comes from a plugin or from remote code, a digest of its source file."""
    classes = {base for module in modules.values() for base in type(module).__mro__}
    sources = {}
    for own in classes:
        if issubclass(own, nn.Module) and own.__module__.partition(".")[0] not in _LIBRARIES:
            try:
                source = inspect.getsource(inspect.getmodule(own) or own)
            except (OSError, TypeError):
                # It can't be told from another class of its name, so it gets a name that no other run has.
                source = str(id(own))
            sources[own.__qualname__] = sha256(source.encode()).hexdigest()
    return sources


def has_only_remote_code(modules: Modules) -> bool:
    """Whether all `foreign_code` came with the checkpoint."""
    packages = {type(module).__module__.partition(".")[0] for module in modules.values()}
    return packages <= {*_LIBRARIES, _REMOTE_CODE}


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


def _package_of(hook: Any) -> str:
    while isinstance(hook, functools.partial):
        hook = hook.func
    # `functools.wraps` copies `__module__` from the wrapped function, but not the globals.
    module = getattr(hook, "__globals__", {}).get("__name__") or type(hook).__module__
    return str(module).partition(".")[0]
