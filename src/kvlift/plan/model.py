"""The bytes of KV that a token takes, from a model's config.json."""

import json
from pathlib import Path
from typing import Any

from kvlift.errors import UsageError
from kvlift.units import MIB

MAX_CONFIG = 16 * MIB

# A store keeps a window's chunks all along the prefix, so such layers count in full.
_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "attention")
# Recurrent state, an indexer's keys, and layers that share their KV.
_OTHER_SHAPES: tuple[str, ...] = ("mamba", "ssm_", "state_size", "linear_", "hybrid_", "index_head_dim")
_OTHER_SHAPES += ("num_kv_shared_layers",)
# Layers that differ in shape, or of which only some attend.
_OTHER_SHAPES += ("per_layer_config", "global_head_dim", "block_types", "block_configs", "full_attn_idxs")
_OTHER_SHAPES += ("cross_attention_layers", "kv_channels")


def token_bytes(path: Path) -> int:
    """`path` is that file or its folder. The KV is taken to have the weights' dtype, and at least 16 bits."""
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            return _of_config(json.loads(file.read(MAX_CONFIG)))
    except OSError as error:
        raise UsageError(f"--model: can't read {str(path)!r}: {error.strerror}; name a config.json") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise UsageError(f"--model: {str(path)!r} is not valid JSON; name a config.json") from None
    except ValueError as problem:
        raise UsageError(f"--model: {str(path)!r} {problem}; give --token-size instead") from None


def _of_config(config: Any) -> int:
    if not isinstance(config, dict):
        raise ValueError("is not a model's config")
    if isinstance(text := config.get("text_config"), dict):
        config = config | text
    kinds = config.get("layer_types")
    unusual = any(value and name.startswith(_OTHER_SHAPES) for name, value in config.items())
    if unusual or (isinstance(kinds, list) and any(kind not in _ATTENTION for kind in kinds)):
        raise ValueError("has layers that keep something else than plain KV")

    def number(*names: str) -> int:
        value = str(next(filter(None, map(config.get, names)), None))
        if not (value.isdecimal() and 0 < int(value) < 1 << 20):
            raise ValueError(f"has no usable {names[0]}")
        return int(value)

    if config.get("kv_lora_rank"):
        values = number("kv_lora_rank") + number("qk_rope_head_dim")
    else:
        heads = number("num_attention_heads", "n_head")
        width = number("head_dim") if config.get("head_dim") else max(1, number("hidden_size", "n_embd") // heads)
        shared = config.get("multi_query") and not config.get("new_decoder_architecture")
        kv_heads = number("num_key_value_heads", "num_kv_heads", "num_attention_heads", "n_head")
        values = (width + (number("v_head_dim") if config.get("v_head_dim") else width)) * (1 if shared else kv_heads)
    wide = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return number("num_hidden_layers", "n_layer") * values * (4 if wide else 2)
