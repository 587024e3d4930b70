"""Shows Transformers' cache layers to kvlift as pages, in views of the layers' own tensors."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from kvlift.errors import LayoutError
from kvlift.layout import Group, PagedKV

KV = tuple[Tensor, Tensor]  # Each (1, heads, tokens, width).

# Transformers renamed this argument of `generate` and `forward`.
_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE_ARGUMENT = "cache" if "cache" in _PARAMETERS else "past_key_values"


@dataclass(frozen=True)
class Span:
    """One layer's KV for a run of tokens that begins at `start`. A group's layers share their `start`."""

    keys: Tensor
    values: Tensor
    start: int
    window: int | None


def paged(spans: Mapping[int, Span], end: int, block: int) -> tuple[PagedKV, dict[str, list[int]]]:
    """View the spans, up to token `end`, as groups of pages, each with its block table from token 0."""
    by_window: dict[int | None, list[Span]] = {}
    for span in spans.values():
        by_window.setdefault(span.window, []).append(span)
    groups, tables = {}, {}
    for window, members in by_window.items():
        name, start = f"window-{window}" if window else "full", members[0].start
        count = (end - start) // block
        layers = [(_pages(span.keys, count, block), _pages(span.values, count, block)) for span in members]
        groups[name] = Group(layers, axes="head block token dim", window=window)
        tables[name] = [-1] * (start // block) + list(range(count))
    return PagedKV(groups), tables


def _pages(states: Tensor, count: int, block: int) -> Tensor:
    return torch.unflatten(states[0, :, : count * block], 1, (count, block))


def allocate(template: Mapping[int, Span], end: int, block: int) -> dict[int, Span]:
    """Uninitialised room for the whole blocks that each layer needs in order to go on from token `end`."""
    spans = {}
    for index, span in template.items():
        start = max(end - span.window, 0) // block * block if span.window else 0
        keys, values = (t.new_empty(1, t.shape[1], end - start, t.shape[3]) for t in (span.keys, span.values))
        spans[index] = Span(keys, values, start, span.window)
    return spans


class Recorder(DynamicCache):
    """A DynamicCache that also keeps what slides out of a window, so that every chunk can be saved.

    Without it, only the end of a sequence could be resumed, and never a long prompt with a new question.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(config=model.config)
        self._restored = 0
        self._history: dict[int, list[KV]] = {
            index: [] for index, layer in enumerate(self.layers) if type(layer) is DynamicSlidingWindowLayer
        }

    @classmethod
    def probe(cls, model: PreTrainedModel) -> dict[int, Span]:
        """Run one token: a config doesn't reliably say what shapes, dtypes and layers a model caches."""
        recorder = cls(model)
        refusal = f"PrefixCache can't serve {type(model).__name__}"
        # Exact classes, as a subclass may hold state that would not be restored.
        known = (DynamicLayer, DynamicSlidingWindowLayer)
        for index, layer in recorder._layers().items():
            if type(layer) not in known:
                raise LayoutError(f"{refusal}: layer {index} keeps its state in a {type(layer).__name__}")
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        with torch.no_grad():
            model(input_ids=token, use_cache=True, **{CACHE_ARGUMENT: recorder})
        for index, layer in recorder._layers().items():
            if layer.get_seq_length() != 1 or layer.keys.ndim != 4 or recorder._history.get(index) == []:
                raise LayoutError(f"{refusal}: layer {index} doesn't cache one key and value for each token")
        return recorder.finish()

    def restore(self, spans: Mapping[int, Span], end: int) -> None:
        """Adopt the spans as the first `end` tokens, without a copy."""
        self._restored = end
        for index, layer in self._layers().items():
            span, first = spans[index], 0
            if span.window:
                layer.cumulative_length = end
                first = max(end - span.window + 1, 0)
            held = slice(first - span.start, end - span.start)
            layer.lazy_initialization(span.keys, span.values)
            layer.keys, layer.values = span.keys[:, :, held], span.values[:, :, held]

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> KV:
        keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if (history := self._history.get(layer_idx)) is not None:
            count = key_states.shape[2]
            if count > 1:  # A prompt's tensors are alive anyway, behind the layer's view of their end.
                history.append((keys[:, :, -count:], values[:, :, -count:]))
            else:  # A view would keep a whole window alive for each token.
                history.append((key_states.clone(), value_states.clone()))
        return keys, values

    def finish(self) -> dict[int, Span]:
        """Stop recording. Returns all of a full layer, and what a window layer has computed."""
        spans = {}
        for index, layer in self._layers().items():
            if index in self._history:
                pieces = zip(*self._history.pop(index), strict=True)
                keys, values = (torch.cat(states, dim=2) for states in pieces)
                spans[index] = Span(keys, values, self._restored, layer.sliding_window)
            else:
                spans[index] = Span(layer.keys, layer.values, 0, None)
        return spans

    def _layers(self) -> dict[int, Any]:
        # A DummyLayer stands for one that reads another layer's KV. Older releases have no such class.
        return {i: layer for i, layer in enumerate(self.layers) if type(layer).__name__ != "DummyLayer"}
