"""Runs the model outside `generate`, only to fill a cache."""

import inspect

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from kvlift.engines.transformers.slots import CACHE_ARGUMENT


def forward_accepts(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


@torch.no_grad()
def extend_cache(model: PreTrainedModel, cache: DynamicCache, tokens: Tensor) -> None:
    """Compute those of one sequence's `tokens` that the cache lacks, with the inputs that `generate` would give."""
    num_cached = int(cache.get_seq_length())
    if num_cached == len(tokens):
        return
    input_ids = tokens[None].to(model.device)
    optional_arguments = {
        "attention_mask": torch.ones_like(input_ids),
        "position_ids": torch.arange(num_cached, len(tokens), device=model.device)[None],
        "logits_to_keep": 1,
    }
    arguments = {name: value for name, value in optional_arguments.items() if forward_accepts(model, name)}
    arguments[CACHE_ARGUMENT] = cache
    model(input_ids=input_ids[:, num_cached:], use_cache=True, **arguments)
