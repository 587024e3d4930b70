"""Sorts a call of `generate`: served, run uncached because token ids don't name its input, or refused."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from kvlift.engines.transformers.forward import accepts
from kvlift.errors import UsageError

# Arguments of `generate`, outside its GenerationConfig, that leave the KV alone.
_HARMLESS_ARGUMENTS = frozenset(
    {
        "attention_mask",
        "logits_processor",
        "negative_prompt_attention_mask",
        "negative_prompt_ids",
        "prefix_allowed_tokens_fn",
        "stopping_criteria",
        "streamer",
        "tokenizer",
    }
)

# These take over the cache or the decoding loop. Any argument that is in neither set is an input of the model.
_REFUSED_ARGUMENTS = frozenset({"assistant_model", "cache", "custom_generate", "past_key_values"})

# Generation options, each with the one value besides None that can be served.
_FIXED_OPTIONS = {
    "assistant_early_exit": None,
    "cache_implementation": None,
    "num_beams": 1,
    "output_attentions": False,  # These two would silently lack the restored tokens.
    "output_hidden_states": False,
    "prefill_chunk_size": None,
    "prompt_lookup_num_tokens": None,
    "token_healing": False,
    "use_cache": True,
}


class Call(NamedTuple):
    ids: Tensor
    mask: Tensor
    prompts: list[Tensor]
    """Each row without its padding, on the CPU."""
    copies: int
    """The sequences to return for each prompt."""

    @property
    def is_single(self) -> bool:
        return len(self.prompts) == self.copies == 1 and len(self.prompts[0]) == self.ids.shape[1]


def parse(model: PreTrainedModel, ids: object, arguments: dict[str, Any]) -> Call | None:
    """The call, or None if it must run uncached. Raises UsageError for a way of decoding that can't be served."""
    given = {"generation_config": None} | arguments
    options, others = model._prepare_generation_config(**given)  # type: ignore[operator]
    extra = {name for name, value in others.items() if value is not None} - _HARMLESS_ARGUMENTS
    if refused := extra & _REFUSED_ARGUMENTS:
        raise _refusal(f"the argument {min(refused)!r}")
    # Transformers repeats some options among the inputs.
    if any(not _marks_only_text(model, name, others[name]) for name in extra.difference(_FIXED_OPTIONS)):
        return None
    _check_options(model, options)
    ids = _checked_ids(model, ids)
    mask = others.get("attention_mask")
    if mask is None:
        mask = _default_mask(ids, options)
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        return None
    width, flags = ids.shape[1], mask.cpu()
    pads = (flags == 0).sum(1)
    left_padded = (flags == (torch.arange(width) >= pads[:, None])).all() and pads.max() < width
    # Without position_ids, padding may shift a row's positions.
    if not left_padded or (pads.any() and not accepts(model, "position_ids")):
        return None
    # GIT takes any cache to begin with an image, and shifts the mask or the positions for it.
    if model.config.model_type == "git":
        return None
    prompts = [row[pad:] for row, pad in zip(ids.cpu(), pads.tolist(), strict=True)]
    return Call(ids, mask, prompts, options.num_return_sequences or 1)


def _marks_only_text(model: PreTrainedModel, name: str, value: object) -> bool:
    """Processors mark image tokens even where there are none. Elsewhere, token types of 0 do change the KV."""
    marks = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    return name == marks and isinstance(value, Tensor) and not value.any()


def _check_options(model: PreTrainedModel, options: GenerationConfig) -> None:
    for name, served in _FIXED_OPTIONS.items():
        if (value := getattr(options, name, None)) not in (None, served):
            raise _refusal(f"{name}={value!r}")
    if (mode := options.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise _refusal(mode.replace("_", " "))
    if torch.is_autocast_enabled(model.device.type):
        raise _refusal("autocast")


def _checked_ids(model: PreTrainedModel, ids: object) -> Tensor:
    if not isinstance(ids, Tensor):
        raise UsageError(f"input_ids must be a tensor of shape (prompts, tokens), not {type(ids).__name__}")
    if ids.ndim != 2 or not ids.numel() or ids.dtype not in (torch.int32, torch.int64):
        found = f"{ids.dtype} of shape {tuple(ids.shape)}"
        raise UsageError(f"input_ids must be integers of shape (prompts, tokens), not {found}")
    # Past this length Phi throws away the cache that it was given, whatever its kind of RoPE.
    limit = getattr(model.config, "original_max_position_embeddings", None)
    if limit and model.config.model_type.startswith("phi") and ids.shape[1] > limit:
        raise _refusal(f"a prompt beyond this model's original_max_position_embeddings of {limit}")
    return ids


def _default_mask(ids: Tensor, options: GenerationConfig) -> Tensor:
    """Given no mask, Transformers masks the padding token, unless that also ends a sequence."""
    pad, eos = options.pad_token_id, options.eos_token_id
    if pad is None or pad in (eos if isinstance(eos, list) else [eos]):
        return torch.ones_like(ids)
    return ids.ne(pad).long()


def _refusal(what: str) -> UsageError:
    return UsageError(f"PrefixCache can't reuse a prefix with {what}; call model.generate for this request")
