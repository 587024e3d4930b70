"""Decides whether a call of `generate` is cached, refused, or run uncached because token ids don't name its input."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from kvlift.engines.transformers.forward import forward_accepts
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


class GenerateCall(NamedTuple):
    """A call that can be cached."""

    input_ids: Tensor
    attention_mask: Tensor
    prompts: list[Tensor]
    """Each row without its padding, on the CPU."""
    sequences_per_prompt: int

    @property
    def padded_length(self) -> int:
        return self.input_ids.shape[1]

    @property
    def is_single_sequence(self) -> bool:
        """Whether it decodes one sequence, which has no padding."""
        num_sequences = len(self.prompts) * self.sequences_per_prompt
        return num_sequences == 1 and len(self.prompts[0]) == self.padded_length


def parse_call(model: PreTrainedModel, inputs: object, arguments: dict[str, Any]) -> GenerateCall | None:
    """Return None if the call must run uncached. Raises UsageError for a way of decoding that can't be served."""
    all_arguments = {"generation_config": None, **arguments}
    options, other_arguments = model._prepare_generation_config(**all_arguments)  # type: ignore[operator]
    given_names = {name for name, value in other_arguments.items() if value is not None}
    refused_names = given_names & _REFUSED_ARGUMENTS
    if refused_names:
        raise _refusal(f"the argument {min(refused_names)!r}")
    # Transformers repeats some options among the model's inputs.
    for name in given_names.difference(_HARMLESS_ARGUMENTS, _FIXED_OPTIONS):
        if not _marks_only_text(model, name, other_arguments[name]):
            return None
    _check_options(model, options)
    input_ids = _check_input_ids(model, inputs)

    mask = other_arguments.get("attention_mask")
    if mask is None:
        mask = _default_mask(input_ids, options)
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        return None
    pad_lengths = _left_padding(mask.cpu())
    if pad_lengths is None:
        return None
    # Without position_ids, padding may shift a row's positions.
    if any(pad_lengths) and not forward_accepts(model, "position_ids"):
        return None
    # GIT takes any cache to begin with an image, and shifts the mask or the positions for it.
    if model.config.model_type == "git":
        return None
    prompts = [row[pad_length:] for row, pad_length in zip(input_ids.cpu(), pad_lengths, strict=True)]
    return GenerateCall(input_ids, mask, prompts, sequences_per_prompt=options.num_return_sequences or 1)


def _left_padding(mask: Tensor) -> list[int] | None:
    """Return the length of each row's padding. Return None if a row is masked elsewhere too, or is all padding."""
    padded_length = mask.shape[1]
    pad_lengths = (mask == 0).sum(1)
    left_padded_mask = torch.arange(padded_length) >= pad_lengths[:, None]
    if (mask != left_padded_mask).any() or pad_lengths.max() >= padded_length:
        return None
    return pad_lengths.tolist()


def _marks_only_text(model: PreTrainedModel, name: str, value: object) -> bool:
    """Whether this input is a processor's marks of image tokens, with none marked. It gives those for plain text too.

    Only Gemma 3 calls them `token_type_ids`. In other models, token types of 0 do change the KV.
    """
    marks_name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
    return name == marks_name and isinstance(value, Tensor) and not value.any()


def _check_options(model: PreTrainedModel, options: GenerationConfig) -> None:
    for name, supported_value in _FIXED_OPTIONS.items():
        value = getattr(options, name, None)
        if value not in (None, supported_value):
            raise _refusal(f"{name}={value!r}")
    mode = options.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise _refusal(mode.replace("_", " "))
    if torch.is_autocast_enabled(model.device.type):
        raise _refusal("autocast")


def _check_input_ids(model: PreTrainedModel, input_ids: object) -> Tensor:
    if not isinstance(input_ids, Tensor):
        raise UsageError(f"input_ids must be a tensor of shape (prompts, tokens), not {type(input_ids).__name__}")
    if input_ids.ndim != 2 or not input_ids.numel() or input_ids.dtype not in (torch.int32, torch.int64):
        description = f"{input_ids.dtype} of shape {tuple(input_ids.shape)}"
        raise UsageError(f"input_ids must be integers of shape (prompts, tokens), not {description}")
    # Past this length Phi throws away the cache that it was given, whatever its kind of RoPE.
    max_length = getattr(model.config, "original_max_position_embeddings", None)
    if max_length and model.config.model_type.startswith("phi") and input_ids.shape[1] > max_length:
        raise _refusal(f"a prompt beyond this model's original_max_position_embeddings of {max_length}")
    return input_ids


def _default_mask(input_ids: Tensor, options: GenerationConfig) -> Tensor:
    """Given no mask, Transformers masks the padding token, unless that also ends a sequence."""
    pad_id = options.pad_token_id
    eos_ids = options.eos_token_id if isinstance(options.eos_token_id, list) else [options.eos_token_id]
    if pad_id is None or pad_id in eos_ids:
        return torch.ones_like(input_ids)
    return input_ids.ne(pad_id).long()


def _refusal(feature: str) -> UsageError:
    return UsageError(f"PrefixCache can't reuse a prefix with {feature}; call model.generate for this request")
