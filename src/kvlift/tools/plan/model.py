"""Works out the bytes of KV that a token takes from a model's config.json.

The functions below `read_model` raise ValueError with words that follow the file's name in its message.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from kvlift.errors import UsageError
from kvlift.tools.plan import architectures
from kvlift.units import MIB, format_size

MAX_CONFIG_BYTES = 16 * MIB

Config = dict[str, Any]

# A store keeps a window's chunks all along the prefix, so such layers count in full.
_WINDOW_LAYER_TYPES = ("sliding_attention", "chunked_attention")
_ATTENTION_LAYER_TYPES = ("full_attention", "attention", *_WINDOW_LAYER_TYPES)
# A derived model may keep its parent's type, and add state, an indexer, or layers that differ or share their KV.
# The fields that do so begin with one of these.
_UNSUPPORTED_FIELD_PREFIXES = (
    "add_cross_attention",
    "block_configs",
    "block_types",
    "cross_attention_layers",
    "full_attn_idxs",
    "global_head_dim",
    "hybrid_",
    "index_",
    "kv_channels",
    "linear_",
    "mamba",
    "num_kv_shared_layers",
    "per_layer_config",
    "sparse_attention",
    "ssm_",
    "state_size",
)
# All that a config may hold if it names no architecture, like one that a user writes just to give a shape.
_SHAPE_FIELDS = {
    "dtype",
    "head_dim",
    "hf_quant_config",
    "hidden_size",
    "kv_lora_rank",
    "layer_types",
    "n_embd",
    "n_head",
    "n_layer",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "qk_rope_head_dim",
    "quantization_config",
    "text_config",
    "torch_dtype",
    "v_head_dim",
}


class ModelKV(NamedTuple):
    token_bytes: int
    is_fp8: bool
    notices: list[str]


def read_model(path: Path) -> ModelKV:
    """`path` is a config.json or its folder. The KV has the weights' dtype, unless the checkpoint asks for fp8."""
    if path.is_dir():
        path = path / "config.json"
    try:
        config = _read_json(path)
        # ModelOpt's older checkpoints keep this in a file of its own.
        quant_config_path = path.with_name("hf_quant_config.json")
        if quant_config_path.is_file():
            config["hf_quant_config"] = _read_json(quant_config_path)
        return _size_kv(config)
    except ValueError as problem:
        raise UsageError(f"--model: {str(path)!r} {problem}; give --token-size instead") from None


def _read_json(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(MAX_CONFIG_BYTES))
    except OSError as error:
        raise UsageError(f"--model: can't read {str(path)!r}: {error.strerror}; name a config.json") from None
    except (ValueError, RecursionError) as error:
        location = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"--model: {str(path)!r} is not valid JSON{location}; name a config.json") from None
    if not isinstance(config, dict):
        raise ValueError("is not a model's config")
    return config


def _size_kv(outer_config: Config) -> ModelKV:
    text_config = _field_of_type(outer_config, "text_config", dict)
    config = outer_config | text_config
    model_type = _text_model_type(outer_config, text_config)
    _check_plain_kv(config)
    num_layers = _positive_int(config, "num_hidden_layers", "n_layer")
    values_per_token = num_layers * _values_per_layer(config, model_type)

    notices = []
    if _has_sliding_windows(config):
        notices.append("sliding windows count as full attention, so a store may hit more or less than shown")
    if _asks_for_fp8_kv(outer_config) or _asks_for_fp8_kv(text_config):
        notices.append("the checkpoint asks for fp8 KV, so a value counts as one byte")
        return ModelKV(values_per_token, is_fp8=True, notices=notices)
    if "float32" in (config.get("dtype"), config.get("torch_dtype")):
        notices.append(
            f"the weights are float32, so a token counts as {format_size(4 * values_per_token)}; vLLM and SGLang run "
            f"such a model in 16 bits by default, for which give --token-size {2 * values_per_token}"
        )
        return ModelKV(4 * values_per_token, is_fp8=False, notices=notices)
    return ModelKV(2 * values_per_token, is_fp8=False, notices=notices)


def _text_model_type(outer_config: Config, text_config: Config) -> str | None:
    """Return None for a config that gives only a shape."""
    fields = outer_config.keys() | text_config.keys()
    if "model_type" not in fields:
        unknown_fields = fields - _SHAPE_FIELDS
        if unknown_fields:
            raise ValueError(f"has no model_type, and {min(unknown_fields)!r:.80} may change its KV")
        return None
    model_type = _normalised(outer_config.get("model_type"))
    if model_type in architectures.MULTIMODAL:
        usual_text_type = architectures.MULTIMODAL[model_type]
        model_type = _normalised(text_config.get("model_type", usual_text_type))
    if model_type not in architectures.TEXT:
        raise ValueError(f"has the model_type {model_type!r:.80}, whose KV kvlift can't size")
    return model_type


def _check_plain_kv(config: Config) -> None:
    layer_types = _field_of_type(config, "layer_types", list)
    has_other_layer = any(layer_type not in _ATTENTION_LAYER_TYPES for layer_type in layer_types)
    has_other_field = any(value for name, value in config.items() if name.startswith(_UNSUPPORTED_FIELD_PREFIXES))
    if has_other_layer or has_other_field:
        raise ValueError("has layers that keep something else than plain KV")


def _has_sliding_windows(config: Config) -> bool:
    layer_types = _field_of_type(config, "layer_types", list)
    if layer_types:
        return any(layer_type in _WINDOW_LAYER_TYPES for layer_type in layer_types)
    return bool(config.get("sliding_window")) and config.get("use_sliding_window") is not False


def _values_per_layer(config: Config, model_type: str | None) -> int:
    """Count the values that one layer keeps for one token."""
    if model_type in architectures.LATENT or config.get("kv_lora_rank"):
        return _positive_int(config, "kv_lora_rank") + _positive_int(config, "qk_rope_head_dim")

    num_heads = _positive_int(config, "num_attention_heads", "n_head")
    ignores_head_dim = model_type in architectures.HEADS_SPLIT_HIDDEN_SIZE
    if model_type in architectures.NEED_HEAD_DIM or (config.get("head_dim") and not ignores_head_dim):
        key_width = _positive_int(config, "head_dim")
    else:
        key_width = max(1, _positive_int(config, "hidden_size", "n_embd") // num_heads)
    value_width = key_width
    if config.get("v_head_dim"):
        value_width = _positive_int(config, "v_head_dim")
    return (key_width + value_width) * _num_kv_heads(config, model_type, num_heads)


def _num_kv_heads(config: Config, model_type: str | None, num_heads: int) -> int:
    if model_type in architectures.NEED_MULTI_QUERY:
        if config.get("new_decoder_architecture"):
            return _positive_int(config, "num_kv_heads")
        if not isinstance(config.get("multi_query"), bool):
            raise ValueError("has no usable multi_query")
        return 1 if config["multi_query"] else num_heads
    defaults_to_heads = model_type is None or model_type in architectures.KV_HEADS_DEFAULT_TO_HEADS
    if defaults_to_heads and not config.get("num_key_value_heads"):
        return num_heads
    return _positive_int(config, "num_key_value_heads")


def _asks_for_fp8_kv(config: Config) -> bool:
    """vLLM follows such a request with no flag. Raises ValueError if the config asks for any other format of KV."""
    section_names = ("quantization_config", "compression_config", "hf_quant_config")
    sections = [_field_of_type(config, name, dict) for name in section_names]
    nested_sections = [_field_of_type(section, "quantization", dict) for section in sections]
    asks_for_fp8 = False
    for section in sections + nested_sections:
        for name, kv_format in section.items():
            if not name.startswith("kv_cache") or not kv_format:
                continue
            if not _is_fp8(kv_format):
                raise ValueError(f"quantises its KV by {name!r:.80}, in a format that kvlift can't size")
            asks_for_fp8 = True
    return asks_for_fp8


def _is_fp8(kv_format: object) -> bool:
    if isinstance(kv_format, dict):
        return _normalised(kv_format.get("type")) == "float" and _normalised(kv_format.get("num_bits")) == "8"
    return _normalised(kv_format) == "fp8"


def _field_of_type(config: Config, name: str, container_type: type[Any]) -> Any:
    """Return a field that should be a dict or a list. If it is missing or anything else, return an empty one."""
    value = config.get(name)
    if isinstance(value, container_type):
        return value
    return container_type()


def _normalised(value: object) -> str:
    """Return lower-case text that is the same for 8, 8.0 and "8"."""
    return str(value).strip().lower().removesuffix(".0")


def _positive_int(config: Config, *names: str) -> int:
    """Return the first of these fields that is set."""
    values = [config[name] for name in names if config.get(name)]
    if values:
        digits = _normalised(values[0])
        if digits.isdecimal() and 0 < int(digits) < 1 << 20:
            return int(digits)
    raise ValueError(f"has no usable {names[0]}")
