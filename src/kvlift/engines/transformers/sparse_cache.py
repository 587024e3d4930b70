"""The Transformers cache of a `SparseModel`, which keeps the latents in a `SparseKV` and attends to them there."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvlift.errors import UsageError
from kvlift.sparse import Request, SparseKV


class SparseLatentCache(DynamicCache):
    """Holds the indexer's keys as usual. Of the latents it keeps only their count."""

    def __init__(self, config: Any, kv: SparseKV) -> None:
        super().__init__(config=config)
        self._kv = kv
        self._requests: list[Request] = []
        self._row_ids = torch.empty(0)
        """Where in `SparseKV.rows` the latest top-k is, or -1 for padding. A layer without an indexer uses it again."""

    def open(self, batch_size: int, max_tokens: int) -> None:
        """Give each sequence a request, unless it has one."""
        while len(self._requests) < batch_size:
            self._requests.append(self._kv.open(max_tokens))

    def close(self) -> None:
        for request in self._requests:
            request.close()

    def update(self, latent: Tensor, rope: Tensor, layer_index: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        batch_size, _heads, num_new, _width = latent.shape
        num_cached = int(self.get_seq_length(layer_index))
        if layer_index == 0:
            # Assisted decoding has cropped the cache by the drafts that it rejected.
            for request in self._requests:
                request.rollback(request.length - num_cached)
            self._kv.begin(dict.fromkeys(self._requests, num_new))
        new_rows = torch.cat([latent, rope], -1).flatten(0, 2)
        self._kv.append(layer_index, new_rows)

        # Transformers reads the length off a layer's keys, and crops them. With no strides, these take no memory.
        placeholder = latent.new_empty(()).expand(batch_size, 1, num_cached + num_new, 1)
        layer: Any = self.layers[layer_index]
        layer.keys = placeholder
        layer.values = placeholder
        layer.is_initialized = True
        layer.dtype = latent.dtype
        layer.device = latent.device
        return latent, rope

    def reorder_cache(self, beam_idx: Any) -> None:
        raise UsageError("sparse decode has no beam search: leave num_beams at 1")

    def attend(self, attention: Any, queries: Tensor, positions: Tensor, scale: float) -> Tensor:
        """`queries` are by sequence, head and query. The result is by sequence, query and head."""
        num_queries = queries.shape[2]
        if num_queries > self._kv._shape.max_queries:
            return self._attend_for_prefill(attention, queries, positions, scale)
        return self._attend_for_decode(attention, queries, positions, scale)

    def _attend_for_prefill(self, attention: Any, queries: Tensor, positions: Tensor, scale: float) -> Tensor:
        """Gather a sequence at a time, so that the device never holds more than one layer of one."""
        outputs = []
        for request, request_queries, top_k in zip(self._requests, queries, positions, strict=True):
            rows = request.gather(attention.layer_idx)
            mask = _positions_to_mask(top_k[None], request.length)
            outputs.append(_attend_to_rows(attention, request_queries[None], rows[None], mask, scale))
            # Otherwise these would stay on the device while the next sequence's are gathered.
            del rows, mask
        return torch.cat(outputs)

    def _attend_for_decode(self, attention: Any, queries: Tensor, positions: Tensor, scale: float) -> Tensor:
        """Bring only the chosen positions to the device."""
        batch_size, _, num_queries, _ = queries.shape
        if attention.indexer is not None:
            self._row_ids = self._kv.resolve(attention.layer_idx, positions.int().contiguous())
        # Each query has keys of its own, so it goes as a sequence of its own.
        rows = self._kv.rows[attention.layer_idx, self._row_ids.clamp(min=0)].flatten(0, 1)
        single_queries = queries.transpose(1, 2).flatten(0, 1)[:, :, None]
        mask = self._row_ids.flatten(0, 1)[:, None] >= 0
        output = _attend_to_rows(attention, single_queries, rows, mask, scale)
        return output.reshape(batch_size, num_queries, *output.shape[2:])


def _attend_to_rows(attention: Any, queries: Tensor, rows: Tensor, mask: Tensor, scale: float) -> Tensor:
    latent, rope = torch.split(rows[:, None], [attention.kv_lora_rank, attention.qk_rope_head_dim], -1)
    # The instance's `expand_kv` is patched to do nothing, so this calls the class's.
    keys, values = type(attention).expand_kv(attention, latent, rope)
    output = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask[:, None], scale=scale)
    return output.transpose(1, 2)


def _positions_to_mask(positions: Tensor, num_tokens: int) -> Tensor:
    """Return a mask by sequence, query and position. Padding, which is -1, marks an extra column that is cut off."""
    mask = positions.new_zeros(*positions.shape[:2], num_tokens + 1, dtype=torch.bool)
    mask.scatter_(-1, positions.long() + 1, True)
    return mask[..., 1:]
