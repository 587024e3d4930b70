"""Refuses a model in which a token's KV depends on more than the weights and the tokens up to it."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from kvlift.engines.transformers import peft_adapters
from kvlift.engines.transformers.forward import extend_cache
from kvlift.engines.transformers.recording_cache import RecordingCache
from kvlift.engines.transformers.slots import KNOWN_LAYERS, PLAIN_LAYERS, CacheTensors
from kvlift.engines.transformers.spans import Spans
from kvlift.errors import LayoutError

# Whether a model goes on correctly from restored state or indexer keys is up to its own code: some ignore
# their state when given several tokens, as Jamba does. So these are served only for the types that the tests cover.
RESUMABLE_MODEL_TYPES = frozenset(
    {
        "bamba",
        "deepseek_v32",
        "falcon_h1",
        "glm_moe_dsa",
        "granitemoehybrid",
        "kimi_linear",
        "lfm2",
        "lfm2_moe",
        "nemotron_h",
        "olmo_hybrid",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_next",
    }
)

# The most by which rounding changes one layer's KV, as a fraction of its norm. One step of bfloat16 is 0.008.
_MAX_ROUNDING_ERROR = 0.02


def check_model(model: PreTrainedModel) -> None:
    """Raise LayoutError for a model that can't be served. Models are mutable, so each call of `generate` asks again."""
    reason = _why_unsupported(model)
    if reason:
        raise _refusal(model, reason)


def probe_cache(model: PreTrainedModel) -> CacheTensors:
    """Return the cache after one token, since a config doesn't reliably say what shapes, dtypes and layers it has."""
    cache = RecordingCache(model, chunk_tokens=1)
    _check_layer_classes(model, cache)
    spans = _record(model, cache, [0])
    tensors_by_slot = {slot: span.tensors for slot, span in spans.items()}

    # Nothing is recorded of a window layer that the model fills behind the cache's back.
    keys_by_layer = {}
    for slot, tensors in tensors_by_slot.items():
        if slot.kind == "kv" and tensors:
            keys_by_layer[slot.layer] = tensors[0]
    for index, layer in enumerate(cache.layers):
        has_one_token = index in keys_by_layer and keys_by_layer[index].shape[2:-1] == (1,)
        if isinstance(layer, DynamicLayer) and not has_one_token:
            raise _refusal(model, f"layer {index} doesn't cache one key and value for each token")
    return tensors_by_slot


def check_causal(model: PreTrainedModel) -> None:
    """Raise LayoutError if the second layer's KV changes with later tokens. A checkpoint's own code needn't say so.

    Deeper layers can't be compared: in a mixture of experts, rounding alone may send a token to another expert.
    """
    common_head = [1, 2, 3]
    head_kv_by_run = []
    for tail in ([4, 5, 6], [7, 8, 9]):
        cache = RecordingCache(model, chunk_tokens=1)
        if len(cache.layers) < 2 or type(cache.layers[1]).__name__ not in PLAIN_LAYERS:
            return
        head_kv: list[Tensor] = []
        for slot, span in _record(model, cache, common_head + tail).items():
            if slot.layer == 1:
                head_kv.extend(tensor[:, :, : len(common_head)].float() for tensor in span.tensors)
        head_kv_by_run.append(head_kv)
    for first, second in zip(*head_kv_by_run, strict=True):
        if (first - second).norm() > _MAX_ROUNDING_ERROR * first.norm():
            raise _refusal(model, "its attention is bidirectional: a token's KV changes with the tokens after it")


def _record(model: PreTrainedModel, cache: RecordingCache, token_ids: list[int]) -> Spans:
    """Run the model on these tokens, and return all that it has cached."""
    extend_cache(model, cache, torch.tensor(token_ids))
    cache.snapshot(len(token_ids))
    return cache.finish(len(token_ids))


def _check_layer_classes(model: PreTrainedModel, cache: RecordingCache) -> None:
    model_type = model.config.get_text_config(decoder=True).model_type
    supported_classes = KNOWN_LAYERS if model_type in RESUMABLE_MODEL_TYPES else PLAIN_LAYERS
    for index, layer in enumerate(cache.layers):
        class_name = type(layer).__name__
        if class_name not in supported_classes:
            reason = f"layer {index} keeps its state in a {class_name}, and this type of model is untested"
            raise _refusal(model, reason)
    if cache.layers and not any(isinstance(layer, DynamicLayer) for layer in cache.layers):
        raise _refusal(model, "it has no attention layer")


def _refusal(model: object, reason: str) -> LayoutError:
    return LayoutError(f"PrefixCache can't serve {type(model).__name__}: {reason}")


def _why_unsupported(model: PreTrainedModel) -> str | None:
    if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
        return "it is not a Transformers model that can generate"
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if model.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return "it is built on an encoder"  # Some of these attend ahead even when configured as decoders.
    if not model._supports_default_dynamic_cache():  # type: ignore[operator]
        return "it keeps a cache of its own kind"
    if _is_configured_bidirectional(model) or _has_noncausal_layer(model):
        return "its attention is bidirectional"
    text_config = model.config.get_text_config(decoder=True)
    if text_config.model_type in ("doge", "moshi", "prophetnet") or getattr(text_config, "sliding_window", None) == 1:
        return "its attention over a cached prefix differs from that over a whole prompt"
    if getattr(model, "is_quantized", False):
        return "its weights are quantised"  # Quantisers keep scales where the identity can't see them.
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or model.device.type not in ("cpu", "cuda"):
        device_names = ", ".join(sorted(map(str, devices)))
        return f"its weights are on {device_names}, not on the CPU or one CUDA device"
    is_resumable = text_config.model_type in RESUMABLE_MODEL_TYPES
    if not is_resumable and any("rope_deltas" in vars(module) for module in model.modules()):
        return "its multimodal RoPE carries positions over from one call to the next"
    for module in model.modules():
        reason = _why_module_unsupported(module)
        if reason:
            return reason
    return None


def _is_configured_bidirectional(model: PreTrainedModel) -> bool:
    text_config = model.config.get_text_config(decoder=True)
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        return True
    if text_config.model_type == "bert-generation" and not text_config.is_decoder:
        return True
    return not getattr(text_config, "is_causal", True)


def _has_noncausal_layer(model: PreTrainedModel) -> bool:
    """Whether a self-attention layer of the text decoder has `is_causal` turned off."""
    # Eager attention ignores that flag, and goes by its mask alone.
    if model.config._attn_implementation == "eager":
        return False
    for name, module in model.get_decoder().named_modules():  # type: ignore[no-untyped-call]
        if not name.endswith((".self_attn", ".attn", ".attention")):
            continue
        attributes = vars(module)
        if attributes.get("is_causal") is False and attributes.get("layer_idx") is not None:
            return True
    return False


def _why_module_unsupported(module: nn.Module) -> str | None:
    if module.training:
        return "it is in training mode; call model.eval() first"
    for rope_type in _rope_types(module):
        if "dynamic" in rope_type or rope_type == "longrope":
            return f"its {rope_type!r} RoPE makes a token's KV depend on the length of the whole prompt"
    return peft_adapters.why_unsupported(module)


def _rope_types(module: nn.Module) -> list[str]:
    """A rotary embedding has one type, or a dict with one for each type of layer. Other modules have none."""
    rope_type = vars(module).get("rope_type")
    if not rope_type:
        return []
    if isinstance(rope_type, dict):
        return list(rope_type.values())
    return [rope_type]
