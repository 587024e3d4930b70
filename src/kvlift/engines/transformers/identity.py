"""Names a live model by its content: classes, configuration, attributes and every weight in use, adapters included.

A model in memory has no trustworthy name. Its weights may be random, trained further, or edited
through `.data`, which no version counter sees. So every call fingerprints them, which is one read.
Only a change pays for the slower digest, which stored keys depend on.
"""

import hashlib
import json

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvlift.core.namespaces import EngineIdentity, digest
from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.transformers.adapters import in_use, switches
from kvlift.engines.transformers.attributes import Blueprint, build_blueprint, departures
from kvlift.engines.transformers.patches import checkpoint_code, find_patch

_PLAIN = (bool, int, float)
_SLAB_WORDS = 1 << 20  # Bounds the digest's temporaries to a few times 8 MiB.

# SplitMix64's constants, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))


class Identity:
    """Tells models apart that differ by accident; it is no defence against a crafted collision."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._fingerprint = ""
        self._blueprint: Blueprint = {}
        self._config = self._first_weights = self._weights = self._name = ""
        self.origin = EngineIdentity("Transformers", "", {})
        """The parts of the latest name."""

    def patch(self) -> str | None:
        """Words for code in the model that its name doesn't cover, such as a forward hook."""
        return find_patch(_parts(self._model)[0])

    def current(self) -> str:
        """64 hex digits that are equal for equal models, in any process."""
        model = self._model
        modules, tensors = _parts(model)
        if (found := fingerprint(tensors)) != self._fingerprint:
            self._weights, self._fingerprint = _digest(tensors), found
        self._first_weights = self._first_weights or self._weights
        config, attention = model.config.to_json_string(use_diff=False), model.config._attn_implementation
        if f"{attention} {config}" != self._config:
            self._blueprint, self._config = build_blueprint(model), f"{attention} {config}"

        kind = type(model).__name__
        # The last two are empty for a model as Transformers builds it.
        structure = [
            *_structure([*modules.values()]),
            *departures(modules, self._blueprint),
            *checkpoint_code(modules.values()),
        ]
        if (name := _sha256((kind, config, attention, structure, self._weights))) != self._name:
            parts = {"class": kind, "weights": self._weights, "modules": f"#{digest(structure)}"}
            if self._weights != self._first_weights:
                parts["epoch"] = f"weights #{digest(self._weights)}"
            self._name = name
            self.origin = self.origin._replace(model=parts | {"attention": attention, "config": json.loads(config)})
        return name


def _parts(model: PreTrainedModel) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """Each once, under its first name, and parameters before buffers. Stored keys depend on this order."""
    first: dict[int, tuple[str, object]] = {}
    for name, part in in_use(model):
        first.setdefault(id(part), (name, part))
    tensors = [(name, part) for name, part in first.values() if isinstance(part, Tensor)]
    tensors.sort(key=lambda item: not isinstance(item[1], nn.Parameter))
    return {name: part for name, part in first.values() if isinstance(part, nn.Module)}, dict(tensors)


def _structure(modules: list[nn.Module]) -> list[object]:
    """Each module's class and plain numbers, such as a RoPE scale, which can be set behind the config's back."""
    return [
        (
            type(module).__name__,
            [item for item in vars(module).items() if type(item[1]) in _PLAIN and item[0][0] != "_"],
            *switches(module),
        )
        for module in modules
    ]


def _digest(tensors: dict[str, Tensor]) -> str:
    device = next(iter(tensors.values())).device
    positions = torch.arange(1, _SLAB_WORDS + 1, device=device) * _GOLDEN
    sums = []
    for tensor in tensors.values():
        for slab in torch.split(_words(tensor), _SLAB_WORDS):
            mixed = slab + positions[: len(slab)]
            for shift, factor in _ROUNDS:
                mixed.bitwise_xor_(mixed >> shift).mul_(factor)
            sums.append(mixed.bitwise_xor_(mixed >> 31).sum())
    shapes = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()]
    return _sha256((shapes, torch.stack(sums).tolist()))


def _words(tensor: Tensor) -> Tensor:
    """The tensor's bytes as int64: a view, unless they are strided or don't fill whole words."""
    raw = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if raw.numel() % 8 or raw.storage_offset() % 8:
        raw = torch.cat([raw, raw.new_zeros(-raw.numel() % 8)])
    return raw.view(torch.int64)


def _sha256(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
