"""Runs the model outside `generate`, only to fill a cache."""

import inspect

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kvlift.engines.transformers.slots import CACHE_ARGUMENT


def accepts(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


@torch.no_grad()
def extend(model: PreTrainedModel, cache: DynamicCache, tokens: Tensor) -> None:
    """Compute those of one sequence's `tokens` that the cache lacks, with the inputs that `generate` would give."""
    start, ids = int(cache.get_seq_length()), tokens[None].to(model.device)
    if start == len(tokens):
        return
    optional = {
        "attention_mask": torch.ones_like(ids),
        "position_ids": torch.arange(start, len(tokens), device=model.device)[None],
        "logits_to_keep": 1,
    }
    given = {name: value for name, value in optional.items() if accepts(model, name)}
    model(input_ids=ids[:, start:], use_cache=True, **given, **{CACHE_ARGUMENT: cache})


def forget_images(model: PreTrainedModel) -> None:
    """Multimodal RoPE takes a filled cache for the last call's, and would shift positions by that call's images."""
    if hasattr(model.base_model, "rope_deltas"):
        vars(model.base_model)["rope_deltas"] = None
