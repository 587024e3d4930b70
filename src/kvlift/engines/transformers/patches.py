"""Every place where kvlift changes an object of Transformers: a model, its config, or a registry.

Importing this module registers the attention implementation "kvlift_sparse". No model uses it outside
`sparse_attention`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

_SPARSE_ATTENTION = "kvlift_sparse"


def copy_generation_config(wrapper: Any, model: PreTrainedModel) -> None:
    """Give a model the generation config that was set on its PeftModel, as `PeftModel.generate` does."""
    if wrapper is not model and "generation_config" in vars(wrapper):
        model.generation_config = wrapper.generation_config


def reset_rope_deltas(model: PreTrainedModel) -> None:
    """Multimodal RoPE takes a filled cache for the last call's, and would shift positions by that call's images."""
    if hasattr(model.base_model, "rope_deltas"):
        vars(model.base_model)["rope_deltas"] = None


class AttendingCache(Protocol):
    def attend(self, attention: Any, queries: Tensor, positions: Tensor, scale: float) -> Tensor:
        """Return one attention layer's output, given the positions that its indexer chose for each query."""


@contextmanager
def sparse_attention(
    model: Any, attentions: Sequence[Any], cache: AttendingCache, before_forward: Callable[..., Any]
) -> Iterator[None]:
    """Patch a model with DeepSeek's sparse attention for the length of a `with` block.

    Its attention layers leave their latents unexpanded and let `cache` attend. `before_forward` is a pre-hook of the
    whole model, which takes keyword arguments too.
    """
    config = model.config
    usual_implementation = config._attn_implementation
    config._attn_implementation = _SPARSE_ATTENTION
    for attention in attentions:
        vars(attention).update(expand_kv=_keep_unexpanded, kvlift_cache=cache)
    try:
        with model.register_forward_pre_hook(before_forward, with_kwargs=True):
            yield
    finally:
        config._attn_implementation = usual_implementation
        for attention in attentions:
            del attention.expand_kv
            del attention.kvlift_cache


def _keep_unexpanded(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rope


def _attend_through_cache(
    attention: Any,
    queries: Tensor,
    _latent: Tensor,
    _rope: Tensor,
    mask: Tensor,
    *,
    scaling: float,
    indices: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """An attention function in Transformers' form. It returns no attention weights."""
    if mask.dtype == torch.bool:
        # Early releases fill a short top-k up with positions that are masked, where later ones write -1.
        mask_by_sequence = mask[:, 0].expand(len(indices), -1, -1)
        is_allowed = mask_by_sequence.gather(-1, indices.long())
        indices = indices.where(is_allowed, -1)
    return attention.kvlift_cache.attend(attention, queries, indices, scaling), None


AttentionInterface.register(_SPARSE_ATTENTION, _attend_through_cache)
AttentionMaskInterface.register(_SPARSE_ATTENTION, sdpa_mask)
