"""Sees through PEFT to what a forward pass uses. PEFT is no dependency, so its classes are known by name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

# The classes in these Python modules act on each token alone, and keep all of an adapter in the layers, by its name.
_SUPPORTED_PEFT_MODULES = frozenset(
    {
        "peft.peft_model",
        "peft.tuners.ia3.layer",
        "peft.tuners.ia3.model",
        "peft.tuners.lora.dora",
        "peft.tuners.lora.layer",
        "peft.tuners.lora.model",
        "peft.utils.other",
    }
)


def is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def unwrap(model: Any) -> Any:
    """Return the Transformers model in a PeftModel, with the adapters still inside it. Return any other model as is."""
    if not is_peft(model):
        return model
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def why_unsupported(module: nn.Module) -> str | None:
    """Return None unless this module belongs to a kind of adapter that can't be cached."""
    if not is_peft(module):
        return None
    variants = vars(module).get("lora_variant", {}).values()
    variant_names = [type(variant).__name__ for variant in variants]
    unknown_classes = [name for name in variant_names if not name.startswith("Dora")]
    if type(module).__module__ not in _SUPPORTED_PEFT_MODULES:
        unknown_classes.append(f"{type(module).__module__}.{type(module).__name__}")
    if unknown_classes:
        return f"its PEFT adapter uses {unknown_classes[0]}; use LoRA, DoRA or IA3, or merge it into the weights first"
    return None


def members_in_use(
    module: nn.Module, prefix: str = "", only_names: list[str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield every module and tensor with its name, in torch's order, as if idle adapters had never been loaded.

    A module's name ends in a dot, except for the root's, which is empty.
    """
    acting_adapters = _acting_adapters(module)
    if acting_adapters == []:
        wrapped_layer = module._modules.get("base_layer") or module.get_submodule("original_module")
        yield from members_in_use(wrapped_layer, prefix)
        return
    yield prefix, module
    members = module._parameters | module._buffers | module._modules
    if only_names is None:
        only_names = list(members)
    for name in only_names:
        member = members.get(name)
        if member is None:
            continue
        if isinstance(member, Tensor):
            yield prefix + name, member
        elif _is_keyed_by_adapter(member):
            yield from members_in_use(member, f"{prefix}{name}.", only_names=acting_adapters)
        else:
            yield from members_in_use(member, f"{prefix}{name}.")


def adapter_settings(module: nn.Module) -> list[object]:
    """Return what decides an adapter layer's output besides its tensors, such as a scale. Empty for other modules.

    The result's `repr` is hashed into stored keys.
    """
    acting_adapters = _acting_adapters(module)
    if not acting_adapters:
        return []
    numbers: list[tuple[str, str, object]] = []
    for name, values_by_adapter in vars(module).items():
        if not isinstance(values_by_adapter, dict) or name.startswith("_"):
            continue
        for adapter in acting_adapters:
            value = values_by_adapter.get(adapter)
            if isinstance(value, Tensor):
                numbers.append((name, adapter, value.tolist()))
            elif isinstance(value, int | float):
                numbers.append((name, adapter, value))
    return [module.active_adapters, module.disable_adapters, vars(module).get("merged_adapters"), numbers]


def _acting_adapters(module: Any) -> list[str] | None:
    """Return the adapters that act in this layer, merged or active. Return None if it is no adapter layer."""
    if not is_peft(module) or not hasattr(module, "disable_adapters"):
        return None
    adapters = list(vars(module).get("merged_adapters", ()))
    if not module.disable_adapters:
        adapters.extend(module.active_adapters)
    containers = [child for child in module.children() if _is_keyed_by_adapter(child)]
    return [adapter for adapter in adapters if any(adapter in container for container in containers)]


def _is_keyed_by_adapter(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleDict | nn.ParameterDict)
