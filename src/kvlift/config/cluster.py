"""The rules between the cluster's settings."""

from collections.abc import Iterator

from kvlift.config.entries import Entries, SettingEntry
from kvlift.errors import ConfigError

_STANDALONE = "standalone-store"


def resolve_cluster_settings(given: Entries) -> Entries:
    """Check the cluster's settings against each other, and add those that follow from them.

    If the cluster is turned off, its other settings are left out of the result.
    """
    cluster_names = [name for name in given if name.startswith("cluster_")]
    if not cluster_names:
        return given
    master = given.get("cluster_master")
    if not master:
        raise ConfigError(f"{given[cluster_names[0]]} needs a cluster_master: name Mooncake's master as HOST:PORT")
    if master.value is None:
        cluster_names.remove("cluster_master")
        return {name: entry for name, entry in given.items() if name not in cluster_names}

    shared_devices = given.get("cluster_device")
    devices_per_gpu = given.get("cluster_device_per_gpu")
    if shared_devices and devices_per_gpu and shared_devices.value and devices_per_gpu.value:
        raise ConfigError(f"{shared_devices} and {devices_per_gpu} are both set: keep one")
    return given | _implied_mode_or_size(given.get("cluster_mode"), given.get("cluster_segment_size"))


def cluster_notices(foreign: Entries, native: Entries) -> Iterator[str]:
    """What may surprise the user. `foreign` was written for other programs, and `native` for kvlift."""
    given = foreign | native
    if "cluster_master" in foreign and "cluster_protocol" not in given:
        yield "no protocol is given for the cluster: kvlift takes tcp, as Mooncake does, where vLLM would take rdma"
    offload_path = given.get("cluster_offload_path")
    if offload_path:
        resolved = {name: entry.value for name, entry in resolve_cluster_settings(given).items()}
        if not resolved.get("cluster_offload") or resolved.get("cluster_mode") == _STANDALONE:
            yield f"{offload_path} is unused: it needs cluster_offload and the mode embedded"


def _implied_mode_or_size(mode: SettingEntry | None, segment_size: SettingEntry | None) -> Entries:
    """The mode standalone-store and a segment size of 0 mean the same, so each implies the other."""
    is_standalone = mode is not None and mode.value == _STANDALONE
    has_no_segment = segment_size is not None and segment_size.value == 0
    if mode and segment_size and is_standalone != has_no_segment:
        fix = 'write 0, or the mode "embedded"' if is_standalone else 'write a size, or the mode "standalone-store"'
        raise ConfigError(f"{segment_size} contradicts {mode}, which is {mode.value}: {fix}")
    if has_no_segment and not mode:
        return {"cluster_mode": SettingEntry("cluster_mode", _STANDALONE, "a segment size of 0")}
    if is_standalone and not segment_size:
        return {"cluster_segment_size": SettingEntry("cluster_segment_size", 0, "the mode standalone-store")}
    return {}
