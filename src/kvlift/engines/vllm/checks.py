"""Refusing, each in one line, the engines that kvlift can't serve."""

from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvlift.errors import ConfigError


def refuse_unservable(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    if parallel.prefill_context_parallel_size > 1:
        raise ConfigError("kvlift can't serve prefill context parallelism: drop it, or run without kvlift")
    _refuse_external_launcher(parallel)
    if _attends_both_ways(vllm_config):
        raise ConfigError("kvlift can't serve a model whose tokens attend to later ones: run without kvlift")
    if vllm_config.model_config.runner_type != "generate" and not vllm_config.cache_config.enable_prefix_caching:
        raise ConfigError("kvlift can't serve a model whose prefixes vLLM can't cache either: run without kvlift")
    if _sleeps_without_notice(vllm_config):
        raise ConfigError("an in-process vLLM 0.32 would fall asleep under kvlift's copies: use 0.33 or later")


def refuse_unservable_offline_rank(vllm_config: Any, is_in_process: bool) -> None:
    """For a data-parallel rank that shares experts, and has an `LLM` of its own through which it may be updated.

    The other ranks learn of that through a TCP store between the engine cores, which these two kinds lack.
    """
    # That launcher's ranks are in-process whatever the variable says.
    _refuse_external_launcher(vllm_config.parallel_config)
    if is_in_process:
        raise ConfigError("kvlift can't serve in-process data-parallel ranks: set VLLM_ENABLE_V1_MULTIPROCESSING=1")
    if vllm_config.parallel_config.enable_elastic_ep:
        raise ConfigError("kvlift can't serve elastic expert parallelism in an offline LLM: drop enable_elastic_ep")


def _refuse_external_launcher(parallel: Any) -> None:
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ConfigError("kvlift can't serve ranks that each run a scheduler: use another executor than torchrun's")


def _attends_both_ways(vllm_config: Any) -> bool:
    """Whether a prefix's KV depends on the tokens that follow it."""
    model_config = vllm_config.model_config
    # Only a worker's config has the layers.
    layers = vllm_config.compilation_config.static_forward_context.values()
    return bool(
        getattr(model_config, "is_diffusion", False)
        or getattr(model_config.hf_text_config, "is_causal", True) is False
        or vllm_config.attention_config.use_non_causal
        or "PrefixLM" in str(vllm_config.scheduler_config.scheduler_cls)
        or any(_is_prefix_lm_layer(layer) for layer in layers)
    )


def _is_prefix_lm_layer(layer: object) -> bool:
    return any("PrefixLM" in base.__name__ for base in type(layer).__mro__)


def _sleeps_without_notice(vllm_config: Any) -> bool:
    """Whether vLLM may unmap its KV cache without first letting a connector finish its copies."""
    is_in_process = not envs.VLLM_ENABLE_V1_MULTIPROCESSING
    has_sleep_hook = hasattr(KVConnectorBase_V1, "unregister_kv_caches")
    return bool(vllm_config.model_config.enable_sleep_mode) and is_in_process and not has_sleep_hook
