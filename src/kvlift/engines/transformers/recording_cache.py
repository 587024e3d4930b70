"""A cache for one sequence that keeps what the model throws away, so that it can be resumed from an earlier token."""

from math import ceil
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, LogitsProcessor, PreTrainedModel

from kvlift.engines.transformers.slots import read_cache, write_cache
from kvlift.engines.transformers.spans import ChunkSpan, Spans, tensors_after

# A snapshot costs a forward pass, and can be as large as the KV of a thousand tokens. So a prompt gets one at each of
# its last chunk ends, and only a few that are spread over the rest.
_NUM_LAST_SNAPSHOTS = 2
_MAX_SPREAD_SNAPSHOTS = 6


class RecordingCache(DynamicCache):
    """Also holds the tokens that slid out of a window, and snapshots of recurrent state."""

    def __init__(self, model: PreTrainedModel, chunk_tokens: int) -> None:
        super().__init__(config=model.config)
        self._chunk_tokens = chunk_tokens
        self._num_restored_tokens = 0
        self._window_history: dict[int, list[tuple[Tensor, Tensor]]] = {
            index: [] for index, is_sliding in enumerate(self.is_sliding) if is_sliding
        }
        """By window layer: the keys and values that each forward pass has added."""
        self._snapshots: dict[int, list[Tensor]] = {}
        """By number of tokens: every state after so many, in the order of the slots."""

    def restore(self, spans: Spans, num_tokens: int) -> None:
        """Start from loaded KV. The cache must be empty."""
        self._num_restored_tokens = num_tokens
        write_cache(self, tensors_after(spans, num_tokens, self._chunk_tokens), num_tokens)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        history = self._window_history.get(layer_idx)
        if history is not None:
            num_new = key_states.shape[2]
            if num_new > 1:  # A prompt's tensors are alive anyway, behind the layer's view of their end.
                history.append((keys[:, :, -num_new:], values[:, :, -num_new:]))
            else:  # A view would keep a whole window alive for each token.
                history.append((key_states.clone(), value_states.clone()))
        return keys, values

    def snapshot_positions(self, num_tokens: int) -> list[int]:
        """Return where a prefill up to `num_tokens` pauses for a snapshot, since state can't be rolled back.

        Prompts mostly differ near their end, so the last chunk ends always get one. The rest are spread evenly.
        """
        chunk_ends = range(self._num_restored_tokens + self._chunk_tokens, num_tokens + 1, self._chunk_tokens)
        earlier_ends = chunk_ends[:-_NUM_LAST_SNAPSHOTS]
        last_ends = chunk_ends[-_NUM_LAST_SNAPSHOTS:]
        step = max(1, ceil(len(earlier_ends) / _MAX_SPREAD_SNAPSHOTS))
        return [*earlier_ends[step - 1 :: step], *last_ends]

    def snapshot(self, num_tokens: int) -> None:
        """Copy the states, which must be those after `num_tokens`, a whole number of chunks."""
        states = [tensors[0] for slot, tensors in read_cache(self).items() if slot.is_state]
        self._snapshots[num_tokens] = [state.clone() for state in states]

    def drop_snapshot(self, num_tokens: int) -> None:
        self._snapshots.pop(num_tokens, None)

    def finish(self, num_tokens: int) -> Spans:
        """Stop recording, and return what there is to save of the first `num_tokens`: nothing, if all were restored."""
        window_history = self._window_history
        snapshots = self._snapshots
        self._window_history = {}
        self._snapshots = {}
        num_restored_chunks = self._num_restored_tokens // self._chunk_tokens
        num_chunks = num_tokens // self._chunk_tokens
        if num_chunks <= num_restored_chunks:
            return {}

        snapshot_chunks = [position // self._chunk_tokens - 1 for position in snapshots]
        snapshots_by_slot = zip(*snapshots.values(), strict=True)
        spans = {}
        for slot, tensors in read_cache(self).items():
            if slot.is_state:
                states = torch.cat(next(snapshots_by_slot))
                spans[slot] = ChunkSpan((states,), snapshot_chunks)
            elif slot.window:
                key_and_value_pieces = zip(*window_history.pop(slot.layer), strict=True)
                keys_and_values = tuple(torch.cat(pieces, dim=2) for pieces in key_and_value_pieces)
                spans[slot] = ChunkSpan(keys_and_values, range(num_restored_chunks, num_chunks))
            else:
                spans[slot] = ChunkSpan(tensors, range(num_chunks))
        return spans


class ReplySnapshotter(LogitsProcessor):
    """Keeps the state at a reply's latest chunk end. `generate` calls it after each pass, with all tokens so far."""

    def __init__(self, cache: RecordingCache, chunk_tokens: int, prompt_length: int) -> None:
        self._cache = cache
        self._chunk_tokens = chunk_tokens
        self._prompt_length = prompt_length

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        num_tokens = input_ids.shape[1]
        if num_tokens % self._chunk_tokens == 0:
            previous_chunk_end = num_tokens - self._chunk_tokens
            if previous_chunk_end > self._prompt_length:
                self._cache.drop_snapshot(previous_chunk_end)
            self._cache.snapshot(num_tokens)
        return scores
