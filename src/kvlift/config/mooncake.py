"""Mooncake's JSON, as written for vLLM, SGLang or Mooncake itself."""

import json
from typing import Any

from kvlift.config import values
from kvlift.config.foreign import ForeignSettings, KeyValues, unique_keys
from kvlift.errors import ConfigError

_SETTING_BY_KEY = {
    "master_server_address": "cluster_master",
    "master_server_addr": "cluster_master",
    "metadata_server": "cluster_metadata",
    "mode": "cluster_mode",
    "global_segment_size": "cluster_segment_size",
    "local_buffer_size": "cluster_buffer_size",
    "protocol": "cluster_protocol",
    "device_name": "cluster_device",
    "rdma_devices": "cluster_device",
    "device_name_per_gpu": "cluster_device_per_gpu",
    "enable_offload": "cluster_offload",
    "enable_ssd_offload": "cluster_offload",
    "ssd_offload_path": "cluster_offload_path",
    "preferred_segment": "cluster_preferred_segment",
    "tenant_id": "cluster_tenant",
    "local_hostname": "cluster_hostname",
}
_OFFLOAD_WORDS = {"enable": True, "disable": False}
_LMCACHE_KEYS = {"chunk_size", "max_local_cpu_size", "remote_url"}
_POINT_TO_POINT = "is Mooncake's old point-to-point prefill/decode file, and has no master_server_address"


def read_mooncake(data: bytes, foreign: ForeignSettings) -> None:
    table = _parse_table(data, foreign.source)
    standalone = table.pop("standalone_storage", None)
    if standalone and foreign.parse("standalone_storage", standalone, values.boolean):
        foreign.add_notice("standalone_storage", "is read as the mode standalone-store: kvlift is a client of its own")
        foreign.add_setting("cluster_mode", "standalone_storage", "standalone-store")
        if table.pop("global_segment_size", None):
            foreign.note_unused("global_segment_size")
    read_mooncake_keys(table, foreign)
    if "cluster_master" in foreign.entries:
        return
    if not _LMCACHE_KEYS.isdisjoint(table):
        raise ConfigError(f"{foreign.source} has LMCache's keys: give its name the suffix .yaml")
    fault = _POINT_TO_POINT if "prefill_url" in table else "has no master_server_address"
    raise ConfigError(f"{foreign.source} {fault}: name a Mooncake Store's master, or write kvlift's own TOML")


def read_mooncake_keys(table: KeyValues, foreign: ForeignSettings) -> None:
    """Read Mooncake's keys, from its JSON or from the `extra_config` of LMCache's YAML."""
    for key, value in table.items():
        # LMCache also accepts each key with this prefix.
        name = _SETTING_BY_KEY.get(key.removeprefix("mooncake_"))
        if name is None:
            foreign.note_unused(key, _SETTING_BY_KEY)
        elif _is_unset(name, value):
            continue
        elif name == "cluster_segment_size":
            _read_segment_size(key, value, foreign)
        elif name == "cluster_buffer_size" and str(value) == "0":
            foreign.add_notice(key, "is unused: kvlift's client needs a buffer")
        elif name == "cluster_device":
            foreign.add_setting(name, key, _devices_of_all_ranks(value))
        elif name == "cluster_offload":
            foreign.add_setting(name, key, _OFFLOAD_WORDS.get(str(value).lower(), value))
        else:
            foreign.add_setting(name, key, value)


def _is_unset(name: str, value: object) -> bool:
    """Null leaves any setting unset. So does a blank string, except that a blank size is an error."""
    if value is None:
        return True
    return not str(value).strip() and not name.endswith("_size")


def _read_segment_size(key: str, value: object, foreign: ForeignSettings) -> None:
    size = foreign.parse(key, value, values.segment_size)
    if foreign.engine != "sglang":
        size *= foreign.ranks
    foreign.add_setting("cluster_segment_size", key, size)
    if size and foreign.ranks > 1 and not foreign.engine:
        foreign.add_notice(key, "is counted for each rank, as by vLLM; SGLang would divide it among them")


def _devices_of_all_ranks(value: Any) -> object:
    """SGLang may map each rank to its devices, in JSON within a string. One client serves all of kvlift's ranks.

    Any other value is returned as it is.
    """
    devices: list[str] = []
    try:
        by_rank = value if isinstance(value, dict) else json.loads(value)
        for rank_devices in by_rank.values():
            devices += values.devices(rank_devices)
    except (TypeError, AttributeError, ValueError, RecursionError):
        return value
    return list(dict.fromkeys(devices))


def _parse_table(data: bytes, source: str) -> KeyValues:
    try:
        table = json.loads(data, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        # Mooncake's guide printed this file with comments, and removing them would not help.
        if '"prefill_url"' in error.doc and '"master_server_addr' not in error.doc:
            raise ConfigError(f"{source} {fault}; it also {_POINT_TO_POINT}") from None
        raise ConfigError(f"{source} {fault}; JSON has no comments, single quotes or trailing commas") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{source} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} can't be read as JSON: {error}") from None
    if not isinstance(table, dict):
        raise ConfigError(f"{source} must be one JSON object, with Mooncake's keys")
    return table
