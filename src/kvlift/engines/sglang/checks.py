"""What kvlift refuses at start, with the linker and with the storage backend alike."""

import os
from collections.abc import Mapping
from typing import Any

from kvlift.config import Settings, load_settings
from kvlift.engines.sglang.hosts import num_ranks_on_host, spans_hosts
from kvlift.engines.sglang.options import has_option, option
from kvlift.errors import ConfigError

_BIDIRECTIONAL_ATTENTION_TYPES = ("encoder_only", "decoder_bidirectional")


def refuse_unservable_engine() -> None:
    if has_option("use_ray") or "SGLANG_RUN_ID" not in os.environ:
        raise ConfigError("kvlift can't serve an engine that runs on Ray: use --nnodes, or run without kvlift")
    if spans_hosts():
        _refuse_unservable_across_hosts()
    if option("dllm_algorithm"):
        raise ConfigError("kvlift can't serve diffusion models: run without kvlift")


def checked_settings(given: Mapping[str, object], source: str) -> Settings:
    """Read kvlift's settings, and refuse those that SGLang can't honour. Errors name `source` as their place."""
    refuse_unservable_engine()
    settings = load_settings(given, source=source, ranks=num_ranks_on_host(), engine="sglang")
    if settings.offload_prompt_only:
        raise ConfigError("offload_prompt_only can't work in SGLang, which doesn't say where a prompt ends: unset it")
    return settings


def refuse_bidirectional_attention(runner: Any) -> None:
    """In such a model, a prefix's KV depends on the tokens after it. `runner` is the target model's `ModelRunner`."""
    has_bidirectional_layer = any(map(_is_bidirectional, runner.model.modules()))
    if has_bidirectional_layer or getattr(runner.model_config.hf_text_config, "is_causal", True) is False:
        raise ConfigError("kvlift can't serve a model whose tokens attend to later ones: run without kvlift")


def _refuse_unservable_across_hosts() -> None:
    if option("attn_cp_size") > 1 or has_option("enable_kv_cache_sharding"):
        raise ConfigError("kvlift can't serve context parallelism across hosts: drop it, or run without kvlift")
    if has_option("elastic_ep_backend"):
        raise ConfigError("kvlift can't serve --elastic-ep-backend across hosts: drop it, or run without kvlift")


def _is_bidirectional(module: Any) -> bool:
    attention_type = getattr(module, "attn_type", None)
    return getattr(attention_type, "value", None) in _BIDIRECTIONAL_ATTENTION_TYPES
