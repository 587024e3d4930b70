"""The bytes of KV that a token takes, from a model's config.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from kvlift.errors import UsageError
from kvlift.tools.plan import architectures
from kvlift.units import MIB, format_size

MAX_CONFIG = 16 * MIB

Config = dict[str, Any]

_FLOAT8 = ("float", "8")
# A store keeps a window's chunks all along the prefix, so such layers count in full.
_WINDOWS = ("sliding_attention", "chunked_attention")
_ATTENTION = ("full_attention", "attention", *_WINDOWS)
# A derived model may keep its parent's type, and add state, an indexer, or layers that differ or share their KV.
_OTHER_SHAPES = (
    *("mamba", "ssm_", "state_size", "linear_", "hybrid_", "index_", "sparse_attention", "num_kv_shared_layers"),
    *("per_layer_config", "global_head_dim", "block_types", "block_configs", "full_attn_idxs"),
    *("cross_attention_layers", "add_cross_attention", "kv_channels"),
)
# All that a config may hold if it names no architecture, as one does that is written by hand.
_BARE_SHAPE = {
    *("num_hidden_layers", "n_layer", "hidden_size", "n_embd", "num_attention_heads", "n_head", "head_dim"),
    *("num_key_value_heads", "v_head_dim", "kv_lora_rank", "qk_rope_head_dim", "layer_types"),
    *("dtype", "torch_dtype", "quantization_config", "hf_quant_config", "text_config"),
}


class ModelKV(NamedTuple):
    token_bytes: int
    is_fp8: bool
    notices: list[str]


def read_model(path: Path) -> ModelKV:
    """`path` is that file or its folder. The KV has the weights' dtype, unless the checkpoint asks for fp8."""
    path = path / "config.json" if path.is_dir() else path
    try:
        config = _read_json(path)
        # ModelOpt's older checkpoints keep this in a file of its own.
        if (beside := path.with_name("hf_quant_config.json")).is_file():
            config["hf_quant_config"] = _read_json(beside)
        return _of_config(config)
    except ValueError as problem:
        raise UsageError(f"--model: {str(path)!r} {problem}; give --token-size instead") from None


def _read_json(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(MAX_CONFIG))
    except OSError as error:
        raise UsageError(f"--model: can't read {str(path)!r}: {error.strerror}; name a config.json") from None
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"--model: {str(path)!r} is not valid JSON{where}; name a config.json") from None
    if not isinstance(config, dict):
        raise ValueError("is not a model's config")
    return config


def _of_config(outer: Config) -> ModelKV:
    text = outer["text_config"] if isinstance(outer.get("text_config"), dict) else {}
    config = outer | text
    kind = _architecture(outer, text)
    layers = config["layer_types"] if isinstance(config.get("layer_types"), list) else []
    unusual = any(value and name.startswith(_OTHER_SHAPES) for name, value in config.items())
    if unusual or any(layer not in _ATTENTION for layer in layers):
        raise ValueError("has layers that keep something else than plain KV")

    values = _number(config, "num_hidden_layers", "n_layer") * _values_in_a_layer(config, kind)
    notices = []
    has_window = config.get("sliding_window") and config.get("use_sliding_window") is not False
    if any(layer in _WINDOWS for layer in layers) or (has_window and not layers):
        notices.append("a store evicts by LRU for a model with sliding windows, and hits a few points less than shown")
    if _asks_for_fp8_kv(outer) or _asks_for_fp8_kv(text):
        return ModelKV(values, True, [*notices, "the checkpoint asks for fp8 KV, so a value counts as one byte"])
    if "float32" in (config.get("dtype"), config.get("torch_dtype")):
        notices.append(
            f"the weights are float32, so a token counts as {format_size(4 * values)}; vLLM and SGLang run such a "
            f"model in 16 bits by default, for which give --token-size {2 * values}"
        )
        return ModelKV(4 * values, False, notices)
    return ModelKV(2 * values, False, notices)


def _architecture(outer: Config, text: Config) -> str | None:
    """The text model's type. None for a bare shape."""
    if "model_type" not in outer | text:
        if unknown := (outer | text).keys() - _BARE_SHAPE:
            raise ValueError(f"has no model_type, and {min(unknown)!r:.80} may change its KV")
        return None
    kind = _word(outer.get("model_type"))
    if kind in architectures.MULTIMODAL:
        kind = _word(text.get("model_type", architectures.MULTIMODAL[kind]))
    if kind not in architectures.TEXT:
        raise ValueError(f"has the model_type {kind!r:.80}, whose KV kvlift can't size")
    return kind


def _values_in_a_layer(config: Config, kind: str | None) -> int:
    if kind in architectures.LATENT or config.get("kv_lora_rank"):
        return _number(config, "kv_lora_rank") + _number(config, "qk_rope_head_dim")

    heads = _number(config, "num_attention_heads", "n_head")
    states_width = config.get("head_dim") and kind not in architectures.HEADS_SPLIT_HIDDEN_SIZE
    if states_width or kind in architectures.NEED_HEAD_DIM:
        key_width = _number(config, "head_dim")
    else:
        key_width = max(1, _number(config, "hidden_size", "n_embd") // heads)
    value_width = _number(config, "v_head_dim") if config.get("v_head_dim") else key_width
    return (key_width + value_width) * _kv_heads(config, kind, heads)


def _kv_heads(config: Config, kind: str | None, heads: int) -> int:
    if kind in architectures.NEED_MULTI_QUERY:
        if config.get("new_decoder_architecture"):
            return _number(config, "num_kv_heads")
        if not isinstance(config.get("multi_query"), bool):
            raise ValueError("has no usable multi_query")
        return 1 if config["multi_query"] else heads
    if not config.get("num_key_value_heads") and (kind is None or kind in architectures.KV_HEADS_DEFAULT_TO_HEADS):
        return heads
    return _number(config, "num_key_value_heads")


def _asks_for_fp8_kv(config: Config) -> bool:
    """vLLM follows such a request with no flag. Raises ValueError for any other format."""
    tables = [config.get(name) for name in ("quantization_config", "compression_config", "hf_quant_config")]
    tables += [table.get("quantization") for table in tables if isinstance(table, dict)]
    requests = [
        (name, value)
        for table in tables
        if isinstance(table, dict)
        for name, value in table.items()
        if name.startswith("kv_cache") and value
    ]
    for name, value in requests:
        is_float8 = isinstance(value, dict) and (_word(value.get("type")), _word(value.get("num_bits"))) == _FLOAT8
        if not is_float8 and _word(value) != "fp8":
            raise ValueError(f"quantises its KV by {name!r:.80}, in a format that kvlift can't size")
    return bool(requests)


def _word(value: object) -> str:
    """The same for 8, 8.0 and "8"."""
    return str(value).strip().lower().removesuffix(".0")


def _number(config: Config, *names: str) -> int:
    value = _word(next(filter(None, map(config.get, names)), None))
    if not (value.isdecimal() and 0 < int(value) < 1 << 20):
        raise ValueError(f"has no usable {names[0]}")
    return int(value)
