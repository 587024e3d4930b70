"""`generate` for models with DeepSeek's sparse attention, with their latent KV in a `SparseKV`.

The model still computes its queries, latents and top-k. For the length of a call, its attention layers leave the
latents unexpanded, its cache keeps only their count, and an attention function of ours does the rest.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import sdpa_mask

from kvlift.engines.transformers.slots import CACHE_ARGUMENT
from kvlift.errors import LayoutError, UsageError
from kvlift.sparse import Request, SparseKV
from kvlift.sparse.shape import MAX_ROWS, is_within

MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
_ATTENTION = "kvlift_sparse"


class SparseModel:
    """Generates for up to `max_requests` sequences of `max_tokens` each. The keywords are those of its `SparseKV`."""

    def __init__(
        self,
        model: Any,
        *,
        max_tokens: int,
        resident_size: int | str,
        max_requests: int = 1,
        max_queries: int = 1,
        hot_rows: int | None = None,
        page_tokens: int = 64,
    ) -> None:
        config = getattr(model, "config", None)
        if config is None or config.model_type not in MODEL_TYPES:
            found = getattr(config, "model_type", type(model).__name__)
            raise LayoutError(f"sparse decode serves {' and '.join(MODEL_TYPES)} models, not {found}")
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise LayoutError("sparse decode needs the whole model on one device")
        self._model = model
        self._attentions = [layer.self_attn for layer in model.base_model.layers]
        layers, width = len(self._attentions), config.kv_lora_rank + config.qk_rope_head_dim
        sizes = max_requests, max_tokens, page_tokens
        # `SparseKV` names whichever of these is no number.
        rows = max_requests * (max_tokens + page_tokens - 1) if all(is_within(n, 1, MAX_ROWS) for n in sizes) else 0
        self.kv = SparseKV(
            layers=layers,
            row_bytes=width * model.dtype.itemsize,
            top_k=config.index_topk,
            max_requests=max_requests,
            max_tokens=max_tokens,
            host_size=rows * layers * width * model.dtype.itemsize,
            resident_size=resident_size,
            device=model.device,
            dtype=model.dtype,
            max_queries=max_queries,
            hot_rows=hot_rows,
            page_tokens=page_tokens,
            shared_layers=[n for n, own in enumerate(self._attentions) if own.indexer is None],
        )

    def generate(self, *inputs: Any, **arguments: Any) -> Any:
        """`model.generate`, less what `docs/sparse.md` lists."""
        if {"cache", "past_key_values", "prefill_chunk_size"} & arguments.keys() or arguments.get("use_cache") is False:
            raise UsageError("sparse decode keeps the cache itself, and prefills in parts: leave that argument out")
        cache = _SparseCache(self._model.config, self.kv)
        prepare = partial(self._prepare, cache, arguments.get("max_new_tokens"))
        with (
            closing(cache),
            self._attending_to(cache),
            self._model.register_forward_pre_hook(prepare, with_kwargs=True),
        ):
            return self._model.generate(*inputs, **{**arguments, "use_cache": True, CACHE_ARGUMENT: cache})

    def close(self) -> None:
        self.kv.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(
        self, cache: "_SparseCache", new_tokens: int | None, model: Any, inputs: Any, arguments: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Run all but the end of a long prompt in parts. `prefill_chunk_size` would, but not in assisted decoding."""
        if arguments.get(CACHE_ARGUMENT) is not cache:
            raise UsageError("sparse decode can't run the model on a second sequence, as guidance and self-drafting do")
        if arguments.get("output_hidden_states") or arguments.get("output_attentions"):
            raise UsageError("sparse decode returns no hidden states or attention weights: don't ask for them")
        shape, tokens = self.kv._shape, "inputs_embeds" if arguments.get("input_ids") is None else "input_ids"
        batch, length = arguments[tokens].shape[:2]
        # Asking for no more than it needs lets a short request stay on the device.
        cache.open(batch, min(shape.max_tokens, length + new_tokens) if new_tokens else shape.max_tokens)

        def part(start: int, end: int) -> dict[str, Any]:
            spans = {tokens: slice(start, end), "position_ids": slice(start, end)}
            spans["attention_mask"] = slice(end - length or None)
            return {name: arguments[name][:, span] for name, span in spans.items() if arguments.get(name) is not None}

        start, size = 0, max(shape.max_append // shape.page_tokens // batch, 1) * shape.page_tokens
        while length - start > size and (end := min(start + size, length - arguments.get("logits_to_keep", 1))) > start:
            model.base_model(**part(start, end), use_cache=True, **{CACHE_ARGUMENT: cache})
            start = end
        return inputs, arguments | part(start, length)

    @contextmanager
    def _attending_to(self, cache: "_SparseCache") -> Iterator[None]:
        config, usual = self._model.config, self._model.config._attn_implementation
        config._attn_implementation = _ATTENTION
        for attention in self._attentions:
            vars(attention).update(expand_kv=lambda latent, rope: (latent, rope), kvlift_cache=cache)
        try:
            yield
        finally:
            config._attn_implementation = usual
            for attention in self._attentions:
                del attention.expand_kv, attention.kvlift_cache


class _SparseCache(DynamicCache):
    """Holds the indexer's keys as usual, and sends the latents on."""

    def __init__(self, config: Any, kv: SparseKV) -> None:
        super().__init__(config=config)
        self._kv = kv
        self._requests: list[Request] = []
        self._found = torch.empty(0)

    def open(self, batch: int, tokens: int) -> None:
        while len(self._requests) < batch:
            self._requests.append(self._kv.open(tokens))

    def close(self) -> None:
        for request in self._requests:
            request.close()

    def update(self, latent: Tensor, rope: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        (batch, _heads, new, _width), before = latent.shape, int(self.get_seq_length(layer))
        if layer == 0:
            # Assisted decoding has cropped the cache by the drafts that it rejected.
            for request in self._requests:
                request.rollback(request.length - before)
            self._kv.begin(dict.fromkeys(self._requests, new))
        self._kv.append(layer, torch.cat([latent, rope], -1).flatten(0, 2))
        # Transformers reads the length off these, and crops them. With no strides they take no memory.
        own: Any = self.layers[layer]
        own.keys = own.values = latent.new_empty(()).expand(batch, 1, before + new, 1)
        own.is_initialized, own.dtype, own.device = True, latent.dtype, latent.device
        return latent, rope

    def reorder_cache(self, beam_idx: Any) -> None:
        raise UsageError("sparse decode has no beam search: leave num_beams at 1")

    def attend(self, attention: Any, queries: Tensor, positions: Tensor, scale: float) -> Tensor:
        """`queries` are by sequence, head and query; the result is by sequence, query and head."""
        batch, _, count, _ = queries.shape
        if count > self._kv._shape.max_queries:
            # A sequence at a time, so that the device never holds more than one layer of one.
            outputs = [
                _attend(
                    attention,
                    own[None],
                    request.gather(attention.layer_idx)[None],
                    _chosen(top_k[None], request.length),
                    scale,
                )
                for request, own, top_k in zip(self._requests, queries, positions, strict=True)
            ]
            return torch.cat(outputs)
        if attention.indexer is not None:
            self._found = self._kv.resolve(attention.layer_idx, positions.int().contiguous())
        # Each query has keys of its own, so it goes as a sequence of its own.
        rows = self._kv.rows[attention.layer_idx, self._found.clamp(min=0)].flatten(0, 1)
        apart = queries.transpose(1, 2).flatten(0, 1)[:, :, None]
        output = _attend(attention, apart, rows, self._found.flatten(0, 1)[:, None] >= 0, scale)
        return output.reshape(batch, count, *output.shape[2:])


def _attend(attention: Any, queries: Tensor, rows: Tensor, allowed: Tensor, scale: float) -> Tensor:
    latent, rope = torch.split(rows[:, None], [attention.kv_lora_rank, attention.qk_rope_head_dim], -1)
    keys, values = type(attention).expand_kv(attention, latent, rope)
    output = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, allowed[:, None], scale=scale)
    return output.transpose(1, 2)


def _chosen(positions: Tensor, length: int) -> Tensor:
    """A mask by sequence, query and position. Padding marks a column that is then cut off."""
    mask = positions.new_zeros(*positions.shape[:2], length + 1, dtype=torch.bool)
    return mask.scatter_(-1, positions.long() + 1, True)[..., 1:]


def _attention(
    module: Any,
    queries: Tensor,
    _latent: Tensor,
    _rope: Tensor,
    mask: Tensor,
    *,
    scaling: float,
    indices: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    if mask.dtype == torch.bool:
        # Early releases fill a short top-k up with positions that are masked, where later ones write -1.
        indices = indices.where(mask[:, 0].expand(len(indices), -1, -1).gather(-1, indices.long()), -1)
    return module.kvlift_cache.attend(module, queries, indices, scaling), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
