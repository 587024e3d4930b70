"""The rules between the cluster's settings."""

from collections.abc import Iterator, Mapping

from kvlift.config.entries import Entry
from kvlift.errors import ConfigError


def settle_cluster(given: Mapping[str, Entry]) -> dict[str, Entry]:
    """`given` with the mode and the segment size in agreement. With the cluster off, its other settings go."""
    cluster = [entry for name, entry in given.items() if name.startswith("cluster_")]
    master = given.get("cluster_master")
    if cluster and not master:
        raise ConfigError(f"{cluster[0]} needs a cluster_master: name Mooncake's master as HOST:PORT")
    if master and master.value is None:
        return {name: entry for name, entry in given.items() if entry is master or entry not in cluster}
    shared, per_gpu = given.get("cluster_device"), given.get("cluster_device_per_gpu")
    if shared and per_gpu and shared.value and per_gpu.value:
        raise ConfigError(f"{shared} and {per_gpu} are both set: keep one")
    return {**given, **_topology(given.get("cluster_mode"), given.get("cluster_segment_size"))}


def cluster_notices(foreign: Mapping[str, Entry], own: Mapping[str, Entry]) -> Iterator[str]:
    given = {**foreign, **own}
    if "cluster_master" in foreign and "cluster_protocol" not in given:
        yield "no protocol is given for the cluster: kvlift takes tcp, as Mooncake does, where vLLM would take rdma"
    if path := given.get("cluster_offload_path"):
        settled = {name: entry.value for name, entry in settle_cluster(given).items()}
        if not settled.get("cluster_offload") or settled.get("cluster_mode") == "standalone-store":
            yield f"{path} is unused: it needs cluster_offload and the mode embedded"


def _topology(mode: Entry | None, size: Entry | None) -> dict[str, Entry]:
    standalone = mode.value == "standalone-store" if mode else size is not None and size.value == 0
    if mode and size and standalone != (size.value == 0):
        fix = 'write 0, or the mode "embedded"' if standalone else 'write a size, or the mode "standalone-store"'
        raise ConfigError(f"{size} contradicts {mode}, which is {mode.value}: {fix}")
    if standalone and not mode:
        return {"cluster_mode": Entry("cluster_mode", "standalone-store", "a segment size of 0")}
    if standalone and not size:
        return {"cluster_segment_size": Entry("cluster_segment_size", 0, "the mode standalone-store")}
    return {}
