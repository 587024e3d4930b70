"""Reads and writes the tensors of Transformers' cache layers. Nothing else knows where those keep them."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch import Tensor
from transformers import DynamicCache, GenerationMixin

# Transformers renamed this argument of `generate` and `forward`.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _PARAMETERS else "past_key_values"

# These are names, as no release has all the classes. A subclass may hold more than would be restored, so none counts.
PLAIN_LAYERS = frozenset({"DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer"})
KNOWN_LAYERS = PLAIN_LAYERS | {
    "DynamicCompressedLayer",
    "DynamicIndexedLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionLayer",
}


class LayerSlot(NamedTuple):
    """One thing that a cache layer holds: its keys and values, a sparse indexer's keys, or one state.

    `indexer` and `compacted` are both an indexer's keys. Later releases keep the second kind, in which
    a row starts at its first real token, whatever its padding.
    """

    layer: int
    kind: Literal["kv", "indexer", "compacted", "conv", "recurrent"]
    state_index: int = 0
    """A layer may have several states of one kind."""
    window: int | None = None

    @property
    def is_state(self) -> bool:
        return self.kind in ("conv", "recurrent")

    def num_kept(self, num_tokens: int) -> int:
        """How many tokens the layer still holds after it has seen `num_tokens`."""
        if self.window:
            return min(num_tokens, self.window - 1)
        return num_tokens


CacheTensors = dict[LayerSlot, tuple[Tensor, ...]]
"""A state has any shape after its axis of rows. All else is (rows, heads, tokens, width)."""


def read_cache(cache: DynamicCache) -> CacheTensors:
    """Return the layers' tensors, in the order of the layers. They are no copies, and the model overwrites states."""
    tensors_by_slot: CacheTensors = {}
    for index, layer in enumerate(cache.layers):
        tensors_by_slot.update(_read_layer(index, layer))
    return tensors_by_slot


def shapes_and_dtypes(tensors_by_slot: CacheTensors) -> dict[LayerSlot, list[object]]:
    return {slot: [(tensor.shape, tensor.dtype) for tensor in tensors] for slot, tensors in tensors_by_slot.items()}


def write_cache(cache: DynamicCache, tensors_by_slot: CacheTensors, num_tokens: int) -> None:
    """Make an empty cache one that has seen `num_tokens`. It copies states, and takes the other tensors as they are."""
    for slot, tensors in tensors_by_slot.items():
        layer: Any = cache.layers[slot.layer]
        match slot.kind:
            case "kv":
                layer.lazy_initialization(*tensors)
                layer.keys, layer.values = tensors
                if slot.window:
                    layer.cumulative_length = num_tokens
            case "indexer":
                layer.lazy_initialization_indexer(tensors[0])
                layer.indexer_keys = tensors[0][:, 0]
            case "compacted":
                layer.compressed_states["indexer"] = tensors[0][:, 0]
            case "conv":
                layer.update_conv_state(tensors[0], slot.state_index)
                if hasattr(layer, "cumulative_length_linear"):
                    layer.cumulative_length_linear.fill_(num_tokens)
            case "recurrent":
                layer.update_recurrent_state(tensors[0], slot.state_index)


def _read_layer(index: int, layer: Any) -> Iterator[tuple[LayerSlot, tuple[Tensor, ...]]]:
    if getattr(layer, "keys", None) is not None:
        window = getattr(layer, "sliding_window", None)
        yield LayerSlot(index, "kv", window=window), (layer.keys, layer.values)
    # An indexer's keys have no axis of heads, so they are given one.
    indexer_keys = getattr(layer, "indexer_keys", None)
    if indexer_keys is not None:
        yield LayerSlot(index, "indexer"), (indexer_keys[:, None],)
    compacted_keys = getattr(layer, "compressed_states", {}).get("indexer")
    if compacted_keys is not None:
        yield LayerSlot(index, "compacted"), (compacted_keys[:, None],)
    for kind in ("conv", "recurrent"):
        for state_index, state in getattr(layer, f"{kind}_states", {}).items():
            if state is not None:
                yield LayerSlot(index, kind, state_index), (state,)
