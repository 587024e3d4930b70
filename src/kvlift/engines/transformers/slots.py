"""Reads and writes the tensors of Transformers' cache layers. Nothing else knows where those keep them."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import DynamicCache, GenerationMixin

# Transformers renamed this argument of `generate` and `forward`.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _PARAMETERS else "past_key_values"

# By name, as no release has them all. A subclass may hold more than would be restored, so none counts.
PLAIN_LAYERS = frozenset({"DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer"})
KNOWN_LAYERS = PLAIN_LAYERS | {
    "DynamicCompressedLayer",
    "DynamicIndexedLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionLayer",
}


class Slot(NamedTuple):
    """One thing that a layer holds.

    `indexer` and `compacted` are both a sparse indexer's keys. Later releases keep the second kind, in which
    a row starts at its first real token, whatever its padding.
    """

    layer: int
    kind: Literal["kv", "indexer", "compacted", "conv", "recurrent"]
    number: int = 0
    window: int | None = None

    @property
    def is_state(self) -> bool:
        return self.kind in ("conv", "recurrent")

    def kept(self, length: int) -> int:
        """How many of `length` tokens the layer keeps."""
        return min(length, self.window - 1) if self.window else length


Contents = dict[Slot, tuple[Tensor, ...]]
"""A state has any shape after its axis of rows. All else is (rows, heads, tokens, width)."""


def read(cache: DynamicCache) -> Contents:
    """The layers' own tensors, in the order of the layers. The model overwrites states in place."""
    return {slot: tensors for index, layer in enumerate(cache.layers) for slot, tensors in _held(index, layer)}


def shapes(contents: Contents) -> dict[Slot, list[object]]:
    return {slot: [(tensor.shape, tensor.dtype) for tensor in tensors] for slot, tensors in contents.items()}


def write(cache: DynamicCache, contents: Contents, length: int) -> None:
    """Make an empty cache one that has seen `length` tokens. Only states are copied."""
    for slot, tensors in contents.items():
        layer: Any = cache.layers[slot.layer]
        match slot.kind:
            case "kv":
                layer.lazy_initialization(*tensors)
                layer.keys, layer.values = tensors
                if slot.window:
                    layer.cumulative_length = length
            case "indexer":
                layer.lazy_initialization_indexer(tensors[0])
                layer.indexer_keys = tensors[0][:, 0]
            case "compacted":
                layer.compressed_states["indexer"] = tensors[0][:, 0]
            case "conv":
                layer.update_conv_state(tensors[0], slot.number)
                if hasattr(layer, "cumulative_length_linear"):
                    layer.cumulative_length_linear.fill_(length)
            case "recurrent":
                layer.update_recurrent_state(tensors[0], slot.number)


def _held(index: int, layer: Any) -> Iterator[tuple[Slot, tuple[Tensor, ...]]]:
    if getattr(layer, "keys", None) is not None:
        yield Slot(index, "kv", window=getattr(layer, "sliding_window", None)), (layer.keys, layer.values)
    if (keys := getattr(layer, "indexer_keys", None)) is not None:
        yield Slot(index, "indexer"), (keys[:, None],)
    if (keys := getattr(layer, "compressed_states", {}).get("indexer")) is not None:
        yield Slot(index, "compacted"), (keys[:, None],)
    for kind in ("conv", "recurrent"):
        for number, state in getattr(layer, f"{kind}_states", {}).items():
            if state is not None:
                yield Slot(index, kind, number), (state,)
