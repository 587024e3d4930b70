"""Engines that kvlift can't serve, each refused in one line."""

from typing import Any

from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

from kvlift.errors import ConfigError


def refuse_unservable(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise ConfigError("kvlift can't serve context parallelism: drop it, or run without kvlift")
    # Data-parallel engines may well be on several hosts, since each has a scheduler of its own.
    if parallel.nnodes_within_dp > 1:
        raise spans_hosts()
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise ConfigError("kvlift can't serve ranks that each run a scheduler: use another executor than torchrun's")
    if _attends_both_ways(config):
        raise ConfigError("kvlift can't serve a model whose tokens attend to later ones: run without kvlift")
    if model.runner_type != "generate" and not config.cache_config.enable_prefix_caching:
        raise ConfigError("kvlift can't serve a model whose prefixes vLLM can't cache either: run without kvlift")
    if (
        model.enable_sleep_mode
        and not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        and not hasattr(KVConnectorBase_V1, "unregister_kv_caches")
    ):
        raise ConfigError("an in-process vLLM 0.32 would fall asleep under kvlift's copies: use 0.33 or later")


def _attends_both_ways(config: Any) -> bool:
    """If so, a prefix's KV depends on what follows it. Only a worker's config has the layers."""
    model = config.model_config
    layers = config.compilation_config.static_forward_context.values()
    return bool(
        getattr(model, "is_diffusion", False)
        or getattr(model.hf_text_config, "is_causal", True) is False
        or config.attention_config.use_non_causal
        or "PrefixLM" in str(config.scheduler_config.scheduler_cls)
        or any("PrefixLM" in base.__name__ for layer in layers for base in type(layer).__mro__)
    )


def spans_hosts() -> ConfigError:
    return ConfigError("kvlift can't serve an engine whose workers span hosts: run without kvlift")
