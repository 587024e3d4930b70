"""A cache for one sequence that keeps what the model throws away, so that it can be resumed from earlier."""

from math import ceil
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessor, PreTrainedModel

from kvlift.engines.transformers.slots import read, write
from kvlift.engines.transformers.spans import Span, Spans, contents_at

# A snapshot costs a forward pass, and can be as large as the KV of a thousand tokens.
_LAST_SNAPSHOTS, _SPREAD_SNAPSHOTS = 2, 6


class Recorder(DynamicCache):
    """Also holds the tokens that slid out of a window, and snapshots of recurrent state."""

    def __init__(self, model: PreTrainedModel, chunk: int) -> None:
        super().__init__(config=model.config)
        self._chunk = chunk
        self._restored = 0
        self._history: dict[int, list[tuple[Tensor, Tensor]]] = {
            index: [] for index, sliding in enumerate(self.is_sliding) if sliding
        }
        self._snapshots: dict[int, list[Tensor]] = {}

    def restore(self, spans: Spans, end: int) -> None:
        self._restored = end
        write(self, contents_at(spans, end, self._chunk), end)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if (history := self._history.get(layer_idx)) is not None:
            count = key_states.shape[2]
            if count > 1:  # A prompt's tensors are alive anyway, behind the layer's view of their end.
                history.append((keys[:, :, -count:], values[:, :, -count:]))
            else:  # A view would keep a whole window alive for each token.
                history.append((key_states.clone(), value_states.clone()))
        return keys, values

    def stops(self, length: int) -> list[int]:
        """Where a prefill up to `length` pauses for a snapshot, since state can't be rolled back.

        Prompts mostly differ near their end, so those chunk ends come first. The rest are spread evenly.
        """
        ends = range(self._restored + self._chunk, length + 1, self._chunk)
        early, last = ends[:-_LAST_SNAPSHOTS], ends[-_LAST_SNAPSHOTS:]
        step = ceil(len(early) / _SPREAD_SNAPSHOTS) or 1
        return [*early[step - 1 :: step], *last]

    def snapshot(self, end: int, instead_of: int = 0) -> None:
        """Copy the states, which must be those after `end` tokens, a whole number of chunks."""
        self._snapshots.pop(instead_of, None)
        self._snapshots[end] = [tensors[0].clone() for slot, tensors in read(self).items() if slot.is_state]

    def finish(self, end: int) -> Spans:
        """Stop recording. Returns what there is to save before token `end`: nothing, if that was all restored."""
        history, snapshots, self._history, self._snapshots = self._history, self._snapshots, {}, {}
        restored, count = self._restored // self._chunk, end // self._chunk
        if count <= restored:
            return {}
        spans, states = {}, zip(*snapshots.values(), strict=True)
        for slot, tensors in read(self).items():
            if slot.is_state:
                spans[slot] = Span((torch.cat(next(states)),), [at // self._chunk - 1 for at in snapshots])
            elif slot.window:
                pieces = zip(*history.pop(slot.layer), strict=True)
                spans[slot] = Span(tuple(torch.cat(piece, dim=2) for piece in pieces), range(restored, count))
            else:
                spans[slot] = Span(tensors, range(count))
        return spans


class ReplySnapshots(LogitsProcessor):
    """Keeps the state at a reply's latest chunk end. `generate` calls it after each pass, with all tokens so far."""

    def __init__(self, recorder: Recorder, chunk: int, prompt_length: int) -> None:
        self._recorder, self._chunk, self._prompt_length = recorder, chunk, prompt_length

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        end = input_ids.shape[1]
        if end % self._chunk == 0:
            previous = end - self._chunk
            self._recorder.snapshot(end, instead_of=previous if previous > self._prompt_length else 0)
        return scores
