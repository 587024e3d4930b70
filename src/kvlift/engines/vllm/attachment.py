"""The engine that kvlift is attached to, as its only connector or as a child of a MultiConnector."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvlift.engines.vllm.launch import NAME

if TYPE_CHECKING:
    from kvlift.config import Settings
    from kvlift.engines.vllm.scheduler import ConnectorScheduler


def own_config(config: Any) -> dict[str, Any] | None:
    """kvlift's part of a `VllmConfig`'s `kv_transfer_config`. None if kvlift is not attached."""
    return next((own for own in _connector_configs(config) if own.get("kv_connector") == NAME), None)


def other_connectors(config: Any) -> list[dict[str, Any]]:
    return [own for own in _connector_configs(config) if own.get("kv_connector") != NAME]


def settings_of(config: Any) -> "Settings":
    """`config` is that of an engine which has kvlift."""
    from kvlift.config import load_settings

    own = own_config(config) or {}
    given = own.get("kv_connector_extra_config") or {}
    settings = load_settings(given, source="vLLM's connector config", ranks=ranks_on_host(config), engine="vllm")
    if own.get("kv_role") == "kv_consumer" and "cluster_writes" not in settings.sources:
        return replace(settings, cluster_writes=False)
    return settings


def engine_name(config: Any) -> str:
    """The same for all of an engine's data-parallel ranks."""
    return re.sub(r"(_dp\d+)+$", "", config.kv_transfer_config.engine_id)


def this_run(config: Any) -> str:
    """Never the same after a restart, even if the user has fixed the engine's id."""
    return f"{engine_name(config)} {config.instance_id.partition('_dp')[0]}"


def engine_started_ns(config: Any) -> int:
    """The instance id is the time at which vLLM read its arguments."""
    return int(re.sub(r"\D.*", "", config.instance_id) or 0)


def ranks_on_host(config: Any) -> int:
    return int(config.parallel_config.world_size * max(1, config.parallel_config.data_parallel_size_local))


def schedulers_of(core: Any) -> Iterator["ConnectorScheduler"]:
    """kvlift's half in an `EngineCore`'s scheduler, once that has started."""
    unvisited = [getattr(getattr(core, "scheduler", None), "connector", None)]
    while unvisited:
        connector = unvisited.pop()
        unvisited += getattr(connector, "_connectors", [])
        if scheduler := getattr(connector, "kvlift_scheduler", None):
            yield scheduler


def _connector_configs(config: Any) -> Iterator[dict[str, Any]]:
    unvisited = [vars(config.kv_transfer_config)] if config.kv_transfer_config else []
    while unvisited:
        own = unvisited.pop()
        if own.get("kv_connector") == "MultiConnector":
            unvisited += (own.get("kv_connector_extra_config") or {}).get("connectors", [])
        else:
            yield own
