"""`generate` for models with DeepSeek's sparse attention, with their latent KV in a `SparseKV`.

The model still computes its queries, latents and top-k. For the length of a call, its attention layers leave the
latents unexpanded, its cache keeps only their count, and an attention function of ours does the rest.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import sdpa_mask

from kvlift.engines.transformers.slots import CACHE_ARGUMENT
from kvlift.errors import LayoutError, UsageError
from kvlift.sparse import Request, SparseKV

MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
_ATTENTION = "kvlift_sparse"
_PAGE_TOKENS = 64


class SparseModel:
    """Generates for up to `max_requests` sequences of `max_tokens` each. `options` go to its `SparseKV`, `kv`."""

    def __init__(self, model: Any, *, max_tokens: int, resident_size: int | str, max_requests: int = 1, **options: Any):
        config = getattr(model, "config", None)
        if config is None or config.model_type not in MODEL_TYPES:
            found = getattr(config, "model_type", type(model).__name__)
            raise LayoutError(f"sparse decode serves {' and '.join(MODEL_TYPES)} models, not {found}")
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise LayoutError("sparse decode needs the whole model on one device")
        self._model, self._max_tokens = model, max_tokens
        self._attentions = [layer.self_attn for layer in model.base_model.layers]
        layers, row_bytes = (
            len(self._attentions),
            (config.kv_lora_rank + config.qk_rope_head_dim) * model.dtype.itemsize,
        )
        if "host_size" not in options:
            page = options.get("page_tokens", _PAGE_TOKENS)
            options["host_size"] = max_requests * (max_tokens + page - 1) * layers * row_bytes
        self.kv = SparseKV(
            layers=layers,
            row_bytes=row_bytes,
            top_k=config.index_topk,
            max_requests=max_requests,
            max_tokens=max_tokens,
            resident_size=resident_size,
            device=model.device,
            dtype=model.dtype,
            shared_layers=[n for n, own in enumerate(self._attentions) if own.indexer is None],
            **options,
        )

    def generate(self, *inputs: Any, **arguments: Any) -> Any:
        """`model.generate`, but for beam search and a cache of the caller's."""
        if {"cache", "past_key_values"} & arguments.keys() or arguments.get("use_cache") is False:
            raise UsageError("sparse decode keeps the cache itself: leave that argument out")
        with ExitStack() as requests:
            cache = _SparseCache(self._model.config, self.kv, self._max_tokens, requests)
            with self._attending_to(cache), self._model.register_forward_pre_hook(self._prefill, with_kwargs=True):
                return self._model.generate(*inputs, **{**arguments, "use_cache": True, CACHE_ARGUMENT: cache})

    def close(self) -> None:
        self.kv.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prefill(self, model: Any, inputs: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Run all but the end of a long prompt in parts. `prefill_chunk_size` would, but not in assisted decoding."""
        tokens = "inputs_embeds" if arguments.get("input_ids") is None else "input_ids"
        batch, length = arguments[tokens].shape[:2]

        def part(start: int, end: int) -> dict[str, Any]:
            spans = {tokens: slice(start, end), "position_ids": slice(start, end)}
            spans["attention_mask"] = slice(end - length or None)
            return {name: arguments[name][:, span] for name, span in spans.items() if arguments.get(name) is not None}

        start, size = 0, max(self.kv.max_append // batch, 1)
        while length - start > size and (end := min(start + size, length - arguments.get("logits_to_keep", 1))) > start:
            model.base_model(**part(start, end), use_cache=True, **{CACHE_ARGUMENT: arguments[CACHE_ARGUMENT]})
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

    def __init__(self, config: Any, kv: SparseKV, tokens: int, stack: ExitStack) -> None:
        super().__init__(config=config)
        self._kv, self._tokens, self._stack = kv, tokens, stack
        self._requests: list[Request] = []
        self._found = torch.empty(0)

    def update(self, latent: Tensor, rope: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        (batch, _heads, new, _width), before = latent.shape, int(self.get_seq_length(layer))
        if layer == 0:
            while len(self._requests) < batch:
                self._requests.append(self._stack.enter_context(self._kv.open(self._tokens)))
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
            context = torch.stack([request.gather(attention.layer_idx) for request in self._requests])
            return _attend(attention, queries, context, _chosen(positions, context.shape[1]), scale)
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
