"""Names a live model by its content: classes, configuration, attributes and every weight in use, adapters included.

A model in memory has no trustworthy name. Its weights may be random, trained further, or edited
through `.data`, which no version counter sees. So every call fingerprints them, which is one read.
Only a change pays for the slower digest, which stored keys depend on.

Values are hashed by their `repr`, so stored keys also depend on what is a list here and what is a tuple.
"""

import hashlib
import json
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvlift.core.namespaces import EngineIdentity, digest
from kvlift.engines.naming.fingerprint import fingerprint
from kvlift.engines.transformers.attributes import AttributesByModule, changed_attributes, default_attributes
from kvlift.engines.transformers.peft_adapters import adapter_settings, members_in_use
from kvlift.engines.transformers.user_code import find_user_code, remote_code_digests

_NUMBER_TYPES = (bool, int, float)
_SLAB_WORDS = 1 << 20  # Bounds the digest's temporaries to a few times 8 MiB.

# SplitMix64's constants, as signed integers.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - (1 << 64)
_SHIFTS_AND_FACTORS = ((30, 0xBF58476D1CE4E5B9 - (1 << 64)), (27, 0x94D049BB133111EB - (1 << 64)))
_LAST_SHIFT = 31


class LiveModelIdentity:
    """Tells models apart that differ by accident. It is no defence against a crafted collision."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._weights_fingerprint = ""
        self._weights_digest = ""
        self._first_weights_digest = ""
        self._default_attributes: AttributesByModule = {}
        self._config_of_defaults = ""
        self._name = ""
        self.engine_identity = EngineIdentity("Transformers", "", {})
        """What the latest name was made of, from which the store explains misses. It is replaced when that changes."""

    def find_user_code(self) -> str | None:
        """Describe code in the model that its name doesn't cover, such as a forward hook. None if there is none."""
        modules, _ = _modules_and_tensors(self._model)
        return find_user_code(modules)

    def current(self) -> str:
        """Return the model's name as it is now: 64 hex digits that are equal for equal models, in any process."""
        model = self._model
        modules, tensors = _modules_and_tensors(model)
        self._update_weights_digest(tensors)
        config_json = model.config.to_json_string(use_diff=False)
        attention = model.config._attn_implementation
        full_config = f"{attention} {config_json}"
        if full_config != self._config_of_defaults:
            self._default_attributes = default_attributes(model)
            self._config_of_defaults = full_config

        structure = [
            *_describe_modules(modules.values()),
            # These two are empty for a model as Transformers builds it.
            *changed_attributes(modules, self._default_attributes),
            *remote_code_digests(modules.values()),
        ]
        class_name = type(model).__name__
        name = _sha256_of_repr((class_name, config_json, attention, structure, self._weights_digest))
        if name != self._name:
            self._name = name
            facts = {"class": class_name, "weights": self._weights_digest, "modules": f"#{digest(structure)}"}
            if self._weights_digest != self._first_weights_digest:
                facts["epoch"] = f"weights #{digest(self._weights_digest)}"
            config_facts = {"attention": attention, "config": json.loads(config_json)}
            self.engine_identity = self.engine_identity._replace(model=facts | config_facts)
        return name

    def _update_weights_digest(self, tensors: dict[str, Tensor]) -> None:
        weights_fingerprint = fingerprint(tensors)
        if weights_fingerprint != self._weights_fingerprint:
            self._weights_digest = _digest_tensors(tensors)
            self._weights_fingerprint = weights_fingerprint
        if not self._first_weights_digest:
            self._first_weights_digest = self._weights_digest


def _modules_and_tensors(model: PreTrainedModel) -> tuple[dict[str, nn.Module], dict[str, Tensor]]:
    """Return each once, under its first name, and parameters before buffers. Stored keys depend on this order."""
    modules: dict[str, nn.Module] = {}
    parameters: dict[str, Tensor] = {}
    buffers: dict[str, Tensor] = {}
    seen_ids = set()
    for name, member in members_in_use(model):
        if id(member) in seen_ids:
            continue
        seen_ids.add(id(member))
        if isinstance(member, nn.Module):
            modules[name] = member
        elif isinstance(member, nn.Parameter):
            parameters[name] = member
        elif isinstance(member, Tensor):
            buffers[name] = member
    return modules, parameters | buffers


def _describe_modules(modules: Iterable[nn.Module]) -> list[object]:
    """Give each module's class and plain numbers, such as a RoPE scale, which can be set behind the config's back."""
    descriptions: list[object] = []
    for module in modules:
        numbers = [
            (name, value) for name, value in vars(module).items() if type(value) in _NUMBER_TYPES and name[0] != "_"
        ]
        descriptions.append((type(module).__name__, numbers, *adapter_settings(module)))
    return descriptions


def _digest_tensors(tensors: dict[str, Tensor]) -> str:
    """Mix each word with its position by SplitMix64, sum each slab on the tensors' device, and hash those sums."""
    device = next(iter(tensors.values())).device
    position_offsets = torch.arange(1, _SLAB_WORDS + 1, device=device) * _GOLDEN_GAMMA
    slab_sums = []
    for tensor in tensors.values():
        for slab in torch.split(_as_words(tensor), _SLAB_WORDS):
            mixed = slab + position_offsets[: len(slab)]
            for shift, factor in _SHIFTS_AND_FACTORS:
                mixed.bitwise_xor_(mixed >> shift)
                mixed.mul_(factor)
            mixed.bitwise_xor_(mixed >> _LAST_SHIFT)
            slab_sums.append(mixed.sum())
    shapes = [(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()]
    return _sha256_of_repr((shapes, torch.stack(slab_sums).tolist()))


def _as_words(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes as int64. That is a view, unless they are strided or don't fill whole words."""
    flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
    raw_bytes = flat.view(torch.uint8)
    if raw_bytes.numel() % 8 or raw_bytes.storage_offset() % 8:
        padding = raw_bytes.new_zeros(-raw_bytes.numel() % 8)
        raw_bytes = torch.cat([raw_bytes, padding])
    return raw_bytes.view(torch.int64)


def _sha256_of_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
