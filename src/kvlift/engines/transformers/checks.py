"""Refuses a model in which a token's KV depends on more than the weights and the tokens up to it."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from kvlift.engines.transformers import adapters
from kvlift.engines.transformers.forward import extend
from kvlift.engines.transformers.recorder import Recorder
from kvlift.engines.transformers.slots import KNOWN_LAYERS, PLAIN_LAYERS, Contents
from kvlift.errors import LayoutError

# Whether a model goes on correctly from restored state or indexer keys is up to its own code: some ignore
# their state when given several tokens. So these are served only for the types that the tests cover.
RESUMABLE = frozenset(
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

# The most by which rounding changes one layer's KV, as a share of its norm. One step of bfloat16 is 0.008.
_ROUNDING = 0.02


def check_model(model: PreTrainedModel) -> None:
    """Raise LayoutError for a model that can't be served. Models are mutable, so each call asks again."""
    if obstacle := _obstacle(model):
        raise _refusal(model, obstacle)


def probe(model: PreTrainedModel) -> Contents:
    """The cache after one token: a config doesn't reliably say what shapes, dtypes and layers a model keeps."""
    cache = Recorder(model, chunk=1)
    known = KNOWN_LAYERS if model.config.get_text_config(decoder=True).model_type in RESUMABLE else PLAIN_LAYERS
    for index, layer in enumerate(cache.layers):
        if (name := type(layer).__name__) not in known:
            raise _refusal(model, f"layer {index} keeps its state in a {name}, and this type of model is untested")
    if cache.layers and not any(isinstance(layer, DynamicLayer) for layer in cache.layers):
        raise _refusal(model, "it has no attention layer")
    extend(model, cache, torch.zeros(1, dtype=torch.long))
    cache.snapshot(1)
    contents = {slot: span.tensors for slot, span in cache.finish(1).items()}
    # Nothing is recorded of a window layer that the model fills behind the cache's back.
    keys = {slot.layer: tensors[0] for slot, tensors in contents.items() if slot.kind == "kv" and tensors}
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer) and (index not in keys or keys[index].shape[2:-1] != (1,)):
            raise _refusal(model, f"layer {index} doesn't cache one key and value for each token")
    return contents


def check_causal(model: PreTrainedModel) -> None:
    """Raise LayoutError if the second layer's KV changes with later tokens. A checkpoint's own code needn't say so.

    Deeper layers can't be compared: in a mixture of experts, rounding alone may send a token to another expert.
    """
    prefixes = []
    for tokens in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8, 9]):
        cache = Recorder(model, chunk=1)
        if len(cache.layers) < 2 or type(cache.layers[1]).__name__ not in PLAIN_LAYERS:
            return
        extend(model, cache, torch.tensor(tokens))
        cache.snapshot(len(tokens))
        spans = [span for slot, span in cache.finish(len(tokens)).items() if slot.layer == 1]
        prefixes.append([tensor[:, :, :3].float() for span in spans for tensor in span.tensors])
    if any((first - second).norm() > _ROUNDING * first.norm() for first, second in zip(*prefixes, strict=True)):
        raise _refusal(model, "its attention is bidirectional: a token's KV changes with the tokens after it")


def _refusal(model: object, obstacle: str) -> LayoutError:
    return LayoutError(f"PrefixCache can't serve {type(model).__name__}: {obstacle}")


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
    is_encoder = text.model_type == "bert-generation" and not text.is_decoder
    if bidirectional or is_encoder or not getattr(text, "is_causal", True) or _has_noncausal_layer(model):
        return "its attention is bidirectional"
    if text.model_type in ("doge", "moshi", "prophetnet") or getattr(text, "sliding_window", None) == 1:
        return "its attention over a cached prefix differs from that over a whole prompt"
    if getattr(model, "is_quantized", False):
        return "its weights are quantised"  # Quantisers keep scales where the identity can't see them.
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or model.device.type not in ("cpu", "cuda"):
        return f"its weights are on {', '.join(sorted(map(str, devices)))}, not on the CPU or one CUDA device"
    if text.model_type not in RESUMABLE and any("rope_deltas" in vars(module) for module in model.modules()):
        return "its multimodal RoPE carries positions over from one call to the next"
    return next(filter(None, map(_module_obstacle, model.modules())), None)


def _has_noncausal_layer(model: PreTrainedModel) -> bool:
    """Of the text decoder's self-attention. Eager attention ignores this flag, and goes by its mask alone."""
    return model.config._attn_implementation != "eager" and any(
        vars(module).get("is_causal") is False and vars(module).get("layer_idx") is not None
        for name, module in model.get_decoder().named_modules()  # type: ignore[no-untyped-call]
        if name.endswith((".self_attn", ".attn", ".attention"))
    )


def _module_obstacle(module: nn.Module) -> str | None:
    attributes = vars(module)
    if module.training:
        return "it is in training mode; call model.eval() first"
    if rope := attributes.get("rope_type"):
        for kind in rope.values() if isinstance(rope, dict) else [rope]:
            if "dynamic" in kind or kind == "longrope":
                return f"its {kind!r} RoPE makes a token's KV depend on the length of the whole prompt"
    return adapters.obstacle(module)
