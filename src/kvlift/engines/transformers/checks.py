"""Refuses whatever makes a token's KV depend on more than the model and the tokens up to it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from kvlift.errors import LayoutError, UsageError

# Arguments of `generate`, outside its GenerationConfig, that leave the KV alone. Any other is refused.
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

# Generation options, each with the one value besides None that can be served.
_FIXED_OPTIONS = {
    "assistant_early_exit": None,
    "cache_implementation": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "output_attentions": False,  # These two would silently lack the restored tokens.
    "output_hidden_states": False,
    "prefill_chunk_size": None,
    "prompt_lookup_num_tokens": None,
    "token_healing": False,
    "use_cache": True,
}


def check_model(model: PreTrainedModel) -> None:
    """Raise LayoutError for a model that can't be served. Models are mutable, so each call asks again."""
    if obstacle := _obstacle(model):
        raise LayoutError(f"PrefixCache can't serve {type(model).__name__}: {obstacle}")


def check_call(model: PreTrainedModel, input_ids: object, arguments: dict[str, Any]) -> Tensor:
    """Return the prompt, or raise UsageError for a call that can't be served."""
    given = {"generation_config": None} | arguments
    options, others = model._prepare_generation_config(**given)  # type: ignore[operator]
    for name, served in _FIXED_OPTIONS.items():
        if (value := getattr(options, name, None)) not in (None, served):
            raise _refusal(f"{name}={value!r}")
    for name, value in others.items():
        if name not in _HARMLESS_ARGUMENTS and value is not None:
            raise _refusal(f"the argument {name!r}")
    if (mode := options.get_generation_mode().value) not in ("greedy_search", "sample"):
        raise _refusal(mode.replace("_", " "))
    if torch.is_autocast_enabled(model.device.type):
        raise _refusal("autocast")
    prompt = _one_prompt(input_ids)
    _check_unpadded(prompt, others.get("attention_mask"), options)
    # Past this length Phi throws away the cache that it was given, whatever its kind of RoPE.
    limit = getattr(model.config, "original_max_position_embeddings", None)
    if limit and model.config.model_type.startswith("phi") and prompt.shape[1] > limit:
        raise _refusal(f"a prompt beyond this model's original_max_position_embeddings of {limit}")
    return prompt


def _one_prompt(input_ids: object) -> Tensor:
    if not isinstance(input_ids, Tensor):
        raise UsageError(f"input_ids must be a tensor of shape (1, tokens), not {type(input_ids).__name__}")
    if input_ids.ndim != 2 or not input_ids.numel() or input_ids.dtype not in (torch.int32, torch.int64):
        found = f"{input_ids.dtype} of shape {tuple(input_ids.shape)}"
        raise UsageError(f"input_ids must be integers of shape (1, tokens), not {found}")
    if len(input_ids) > 1:
        raise _refusal(f"a batch of {len(input_ids)} prompts")
    return input_ids


def _check_unpadded(prompt: Tensor, mask: object, options: GenerationConfig) -> None:
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != prompt.shape or not (mask == 1).all():
            raise _refusal("an attention_mask other than all ones in the shape of the prompt")
        return
    # Given no mask, Transformers masks the padding token, unless that also ends a sequence.
    pad, eos = options.pad_token_id, options.eos_token_id
    if pad is not None and pad not in (eos if isinstance(eos, list) else [eos]) and (prompt == pad).any():
        raise _refusal(f"padding (token {pad} is in the prompt, and there is no attention_mask)")


def _refusal(what: str) -> UsageError:
    return UsageError(f"PrefixCache can't reuse a prefix with {what}; call model.generate for this request")


def _obstacle(model: PreTrainedModel) -> str | None:
    if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
        return "it is not a Transformers model that can generate"
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "it is built on an encoder"  # Some of these attend ahead even when configured as decoders.
    if not model._supports_default_dynamic_cache():  # type: ignore[operator]
        return "it keeps a cache of its own kind"
    text = model.config.get_text_config(decoder=True)
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or not getattr(text, "is_causal", True):
        return "its attention is bidirectional"
    if text.model_type in ("doge", "moshi") or getattr(text, "sliding_window", None) == 1:
        return "its attention over a cached prefix differs from that over a whole prompt"
    if getattr(model, "is_quantized", False):
        return "its weights are quantised"  # Quantisers keep scales where the identity can't see them.
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or model.device.type not in ("cpu", "cuda"):
        return f"its weights are on {', '.join(sorted(map(str, devices)))}, not on the CPU or one CUDA device"
    return next(filter(None, map(_module_obstacle, model.modules())), None)


def _module_obstacle(module: nn.Module) -> str | None:
    attributes = vars(module)
    if module.training:
        return "it is in training mode; call model.eval() first"
    if type(module).__module__.startswith("peft."):
        return "it has PEFT adapters; merge them into the weights first"
    if "rope_deltas" in attributes:
        return "its multimodal RoPE carries positions over from one call to the next"
    if rope := attributes.get("rope_type"):
        for kind in rope.values() if isinstance(rope, dict) else [rope]:
            if "dynamic" in kind or kind == "longrope":
                return f"its {kind!r} RoPE makes a token's KV depend on the length of the whole prompt"
    return None
