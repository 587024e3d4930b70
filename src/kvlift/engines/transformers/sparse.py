"""`generate` for models with DeepSeek's sparse attention, with their latent KV in a `SparseKV`.

The model still computes its queries, latents and top-k. For the length of a call, its attention layers leave the
latents unexpanded (see `patches`), and a `SparseLatentCache` stores them and attends to them.
"""

from contextlib import closing
from functools import partial
from typing import Any, Self

from kvlift.engines.transformers import patches
from kvlift.engines.transformers.slots import CACHE_ARGUMENT
from kvlift.engines.transformers.sparse_cache import SparseLatentCache
from kvlift.errors import LayoutError, UsageError
from kvlift.sparse import SparseKV
from kvlift.sparse.shape import MAX_ROWS, is_within

MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
_REFUSED_ARGUMENTS = {"cache", "past_key_values", "prefill_chunk_size"}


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
            model_type = getattr(config, "model_type", type(model).__name__)
            raise LayoutError(f"sparse decode serves {' and '.join(MODEL_TYPES)} models, not {model_type}")
        devices = {parameter.device for parameter in model.parameters()}
        if len(devices) > 1:
            raise LayoutError("sparse decode needs the whole model on one device")
        self._model = model
        self._attentions = [layer.self_attn for layer in model.base_model.layers]

        num_layers = len(self._attentions)
        row_bytes = (config.kv_lora_rank + config.qk_rope_head_dim) * model.dtype.itemsize
        rows_per_layer = 0
        # If one of these is no valid number, `SparseKV` will name it.
        if all(is_within(size, 1, MAX_ROWS) for size in (max_requests, max_tokens, page_tokens)):
            rows_per_layer = max_requests * (max_tokens + page_tokens - 1)
        self.kv = SparseKV(
            layers=num_layers,
            row_bytes=row_bytes,
            top_k=config.index_topk,
            max_requests=max_requests,
            max_tokens=max_tokens,
            host_size=rows_per_layer * num_layers * row_bytes,
            resident_size=resident_size,
            device=model.device,
            dtype=model.dtype,
            max_queries=max_queries,
            hot_rows=hot_rows,
            page_tokens=page_tokens,
            shared_layers=[index for index, attention in enumerate(self._attentions) if attention.indexer is None],
        )

    def generate(self, *inputs: Any, **arguments: Any) -> Any:
        """`model.generate`, less what `docs/sparse.md` lists."""
        if _REFUSED_ARGUMENTS & arguments.keys() or arguments.get("use_cache") is False:
            raise UsageError("sparse decode keeps the cache itself, and prefills in parts: leave that argument out")
        cache = SparseLatentCache(self._model.config, self.kv)
        before_forward = partial(self._before_forward, cache, arguments.get("max_new_tokens"))
        arguments["use_cache"] = True
        arguments[CACHE_ARGUMENT] = cache
        with closing(cache), patches.sparse_attention(self._model, self._attentions, cache, before_forward):
            return self._model.generate(*inputs, **arguments)

    def close(self) -> None:
        self.kv.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _before_forward(
        self, cache: SparseLatentCache, max_new_tokens: int | None, model: Any, inputs: Any, arguments: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Run all but the end of a long prompt in parts, and return the model's arguments for that end.

        Transformers' `prefill_chunk_size` would do that too, but not in assisted decoding.
        """
        if arguments.get(CACHE_ARGUMENT) is not cache:
            raise UsageError("sparse decode can't run the model on a second sequence, as guidance and self-drafting do")
        if arguments.get("output_hidden_states") or arguments.get("output_attentions"):
            raise UsageError("sparse decode returns no hidden states or attention weights: don't ask for them")
        limits = self.kv._shape
        batch_size, num_tokens = arguments[_token_argument(arguments)].shape[:2]
        max_tokens = limits.max_tokens
        if max_new_tokens:
            # Asking for no more than it needs lets a short request stay on the device.
            max_tokens = min(max_tokens, num_tokens + max_new_tokens)
        cache.open(batch_size, max_tokens)

        pages_per_part = max(limits.max_append // limits.page_tokens // batch_size, 1)
        part_tokens = pages_per_part * limits.page_tokens
        start = 0
        while num_tokens - start > part_tokens:
            # The tokens whose logits are wanted are left to the model's own pass.
            end = min(start + part_tokens, num_tokens - arguments.get("logits_to_keep", 1))
            if end <= start:
                break
            part_arguments = _slice_inputs(arguments, start, end, num_tokens)
            model.base_model(**part_arguments, use_cache=True, **{CACHE_ARGUMENT: cache})
            start = end
        return inputs, arguments | _slice_inputs(arguments, start, num_tokens, num_tokens)


def _token_argument(arguments: dict[str, Any]) -> str:
    if arguments.get("input_ids") is None:
        return "inputs_embeds"
    return "input_ids"


def _slice_inputs(arguments: dict[str, Any], start: int, end: int, num_tokens: int) -> dict[str, Any]:
    """Return the model's inputs for the tokens from `start` to `end`, of the `num_tokens` in this pass."""
    sliced = {}
    for name in (_token_argument(arguments), "position_ids"):
        if arguments.get(name) is not None:
            sliced[name] = arguments[name][:, start:end]
    mask = arguments.get("attention_mask")
    if mask is not None:
        # The mask covers the tokens of earlier passes too, so it is cut only at its end.
        num_later_tokens = num_tokens - end
        sliced["attention_mask"] = mask[:, :-num_later_tokens] if num_later_tokens else mask
    return sliced
