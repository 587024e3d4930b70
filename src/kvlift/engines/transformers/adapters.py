"""Sees through PEFT to what a forward pass uses. PEFT is no dependency, so its classes are known by name."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

# These act on each token alone, and keep all of an adapter in the layers, under its name.
_SERVED = frozenset(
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


def unwrapped(model: Any) -> Any:
    """The Transformers model in a PeftModel. The adapters are inside it."""
    if not is_peft(model):
        return model
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    if "generation_config" in vars(model):  # As PeftModel.generate does.
        inner.generation_config = model.generation_config
    return inner


def obstacle(module: nn.Module) -> str | None:
    if not is_peft(module):
        return None
    variants = [type(variant).__name__ for variant in vars(module).get("lora_variant", {}).values()]
    unknown = [name for name in variants if not name.startswith("Dora")]
    if type(module).__module__ not in _SERVED:
        unknown.append(f"{type(module).__module__}.{type(module).__name__}")
    if unknown:
        return f"its PEFT adapter uses {unknown[0]}; use LoRA, DoRA or IA3, or merge it into the weights first"
    return None


def in_use(module: nn.Module, prefix: str = "", only: list[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Every module and tensor by name, in torch's order, as if idle adapters had never been loaded."""
    live = _live(module)
    if live == []:
        yield from in_use(module._modules.get("base_layer") or module.get_submodule("original_module"), prefix)
        return
    yield prefix, module
    members = module._parameters | module._buffers | module._modules
    for name in members if only is None else only:
        if isinstance(member := members.get(name), Tensor):
            yield prefix + name, member
        elif member is not None:
            yield from in_use(member, f"{prefix}{name}.", live if _by_adapter(member) else None)


def switches(module: nn.Module) -> list[object]:
    """What decides an adapter layer's output besides its tensors, such as a scale. Empty for other modules."""
    if not (live := _live(module)):
        return []
    tables = {name: table for name, table in vars(module).items() if isinstance(table, dict) and name[0] != "_"}
    numbers = [
        (name, adapter, value.tolist() if isinstance(value, Tensor) else value)
        for name, table in tables.items()
        for adapter in live
        if isinstance(value := table.get(adapter), int | float | Tensor)
    ]
    return [module.active_adapters, module.disable_adapters, vars(module).get("merged_adapters"), numbers]


def _live(module: Any) -> list[str] | None:
    """The adapters that act in this layer; None if it is no adapter layer."""
    if not is_peft(module) or not hasattr(module, "disable_adapters"):
        return None
    acting = [*vars(module).get("merged_adapters", ()), *(() if module.disable_adapters else module.active_adapters)]
    return [name for name in acting if any(name in child for child in module.children() if _by_adapter(child))]


def _by_adapter(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleDict | nn.ParameterDict)


def is_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")
