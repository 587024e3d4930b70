"""Mooncake's JSON, as written for vLLM, SGLang or Mooncake itself."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvlift.config import values
from kvlift.config.foreign import Reading, unique_keys
from kvlift.errors import ConfigError

_SETTING_OF = {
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
_SWITCHES = {"enable": True, "disable": False}
_POINT_TO_POINT = "is Mooncake's old point-to-point prefill/decode file, and has no master_server_address"


def read_mooncake(data: bytes, reading: Reading) -> None:
    table = _parse(data, reading.source)
    standalone = table.pop("standalone_storage", None) or False
    if reading.parse("standalone_storage", standalone, values.boolean):
        reading.note("standalone_storage", "is read as the mode standalone-store: kvlift is a client of its own")
        reading.take("cluster_mode", "standalone_storage", "standalone-store")
        if table.pop("global_segment_size", None):
            reading.unused("global_segment_size")
    take_mooncake_keys(table, reading)
    if "cluster_master" not in reading.given:
        if table.keys() & {"chunk_size", "max_local_cpu_size", "remote_url"}:
            raise ConfigError(f"{reading.source} has LMCache's keys: give its name the suffix .yaml")
        fault = _POINT_TO_POINT if "prefill_url" in table else "has no master_server_address"
        raise ConfigError(f"{reading.source} {fault}: name a Mooncake Store's master, or write kvlift's own TOML")


def take_mooncake_keys(table: Mapping[str, Any], reading: Reading) -> None:
    for key, value in table.items():
        # LMCache has each key with this prefix too.
        name = _SETTING_OF.get(key.removeprefix("mooncake_"))
        if name is None:
            reading.unused(key, _SETTING_OF)
        elif value is None or (not str(value).strip() and not name.endswith("_size")):
            continue
        elif name == "cluster_segment_size":
            _take_segment(key, value, reading)
        elif name == "cluster_buffer_size" and str(value) == "0":
            reading.note(key, "is unused: kvlift's client needs a buffer")
        elif name == "cluster_device":
            reading.take(name, key, _all_ranks_devices(value))
        elif name == "cluster_offload":
            reading.take(name, key, _SWITCHES.get(str(value).lower(), value))
        else:
            reading.take(name, key, value)


def _take_segment(key: str, value: object, reading: Reading) -> None:
    size = reading.parse(key, value, values.segment_size)
    reading.take("cluster_segment_size", key, size if reading.engine == "sglang" else size * reading.ranks)
    if size and reading.ranks > 1 and not reading.engine:
        reading.note(key, "is counted for each rank, as by vLLM; SGLang would divide it among them")


def _all_ranks_devices(value: Any) -> object:
    """SGLang may map each rank to its devices, in JSON within a string. One client serves all of kvlift's ranks."""
    with suppress(TypeError, AttributeError, ValueError, RecursionError):
        by_rank = value if isinstance(value, dict) else json.loads(value)
        return list(dict.fromkeys(device for own in by_rank.values() for device in values.devices(own)))
    return value


def _parse(data: bytes, source: str) -> dict[str, Any]:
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
