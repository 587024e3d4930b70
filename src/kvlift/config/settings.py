"""The settings. Each is one field of `Settings`, with its parser, its help and its default."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, get_type_hints

from kvlift.config import values
from kvlift.config.values import DiskWrites, Eviction, Mode, ObjectLoads
from kvlift.units import GIB, MIB


class Setting(NamedTuple):
    """How one setting is read and explained."""

    parse: Callable[[object], object]
    """Raises a ValueError that says what to write instead."""
    help: str

    @property
    def is_switch(self) -> bool:
        return self.parse is values.boolean

    @property
    def is_size(self) -> bool:
        return self.parse in (
            values.host_size,
            values.disk_size,
            values.object_size,
            values.segment_size,
            values.memory_size,
        )


@dataclass(frozen=True)
class Settings:
    """The effective settings. `load_settings` checks values; the constructor trusts them."""

    host_size: Annotated[
        int | None,
        Setting(values.host_size, "RAM for cached KV, at least 1MB; auto is a quarter of what is available."),
    ] = None
    chunk_tokens: Annotated[
        int,
        Setting(values.integer(1, 65536), "Tokens in a stored chunk, 1 to 65536, rounded up to whole blocks."),
    ] = 64
    packing: Annotated[
        Literal["auto", "on", "off"],
        Setting(values.on_off_auto, "Lossless packing: on, off or auto, which is on for GPU KV and off for CPU KV."),
    ] = "auto"
    pin_memory: Annotated[
        bool,
        Setting(values.boolean, "Page-lock the arena for GPU KV. Without it, copies are several times slower."),
    ] = True
    overlap_loads: Annotated[
        bool,
        Setting(values.boolean, "In vLLM, start a request's prefill while its later layers still load from RAM."),
    ] = True
    store: Annotated[
        Path | None,
        Setting(values.path, "Socket of a running store to share. Without it, a cache starts a private store."),
    ] = None
    disk_path: Annotated[
        tuple[Path, ...] | None,
        Setting(values.folders, "A folder for the disk tier. For several drives, a list, or paths joined with commas."),
    ] = None
    disk_size: Annotated[
        int | None,
        Setting(values.disk_size, "The quota of all those folders together; auto is half of each drive's free space."),
    ] = None
    disk_writes: Annotated[
        DiskWrites,
        Setting(
            values.writes, "What goes to disk: all; only what has been hit; or evicted, which adds what is about to be."
        ),
    ] = "all"
    max_age: Annotated[
        float | None,
        Setting(
            values.duration,
            "How long KV is kept after it was saved, or read from a pool, such as 90s, 30m, 12h or 7d.",
        ),
    ] = None
    eviction: Annotated[
        Eviction,
        Setting(values.eviction, "What to evict first: learned, from when prefixes come back, or lru."),
    ] = "learned"
    tenant_share: Annotated[
        float,
        Setting(values.ratio, "The fraction of RAM, and of the disk, above which a salt's chunks go first; 1 is off."),
    ] = 1.0
    trace_path: Annotated[
        Path | None,
        Setting(
            values.absolute_path, "A file to which the store adds an anonymous line for each request, for kvlift plan."
        ),
    ] = None
    trace_size: Annotated[
        int,
        Setting(values.memory_size, "The size of that file at which recording stops."),
    ] = 256 * MIB
    offload_prompt_only: Annotated[
        bool,
        Setting(values.boolean, "In an engine, save no generated tokens. A chat's next turn then computes them again."),
    ] = False
    log_requests: Annotated[
        bool,
        Setting(values.boolean, "Log a line for each request: the tokens matched, their tiers, and why the hit ended."),
    ] = False
    object_url: Annotated[
        str | None,
        Setting(values.object_url, "The object tier that hosts share: s3://bucket/prefix or file:///shared/folder."),
    ] = None
    object_size: Annotated[
        int | None,
        Setting(values.object_size, "Its quota over all hosts; auto is 1TB in a bucket, or half of a folder's room."),
    ] = None
    object_loads: Annotated[
        ObjectLoads,
        Setting(values.object_loads, "When to load from it: faster, unless an engine would compute sooner; or always."),
    ] = "faster"
    encryption_key_file: Annotated[
        Path | None,
        Setting(values.absolute_path, "A file of 64 hexadecimal digits: the key that encrypts all chunks below RAM."),
    ] = None
    cluster_master: Annotated[
        str | None,
        Setting(values.master, "Mooncake's master, as HOST:PORT, which turns the cluster tier on; or off."),
    ] = None
    cluster_metadata: Annotated[
        str,
        Setting(values.address, "Mooncake's metadata service, passed on as written. P2PHANDSHAKE needs none."),
    ] = "P2PHANDSHAKE"
    cluster_mode: Annotated[
        Mode,
        Setting(values.mode, "embedded gives the pool some of this host's RAM; standalone-store gives none."),
    ] = "embedded"
    cluster_segment_size: Annotated[
        int,
        Setting(values.segment_size, "The RAM that this host gives the pool. 0 means standalone-store."),
    ] = 4 * GIB
    cluster_buffer_size: Annotated[
        int,
        Setting(values.memory_size, "The Mooncake client's own buffer, its local_buffer_size."),
    ] = 16 * MIB
    cluster_protocol: Annotated[
        str,
        Setting(values.protocol, "tcp, rdma, or another transport that Mooncake was built with."),
    ] = "tcp"
    cluster_device: Annotated[
        tuple[str, ...],
        Setting(values.devices, "The RDMA devices to use: a list, or names joined with commas."),
    ] = ()
    cluster_device_per_gpu: Annotated[
        tuple[str, ...],
        Setting(values.devices, "In place of cluster_device, a device for each physical GPU, in their order."),
    ] = ()
    cluster_offload: Annotated[
        bool,
        Setting(values.boolean, "The pool moves chunks to its owners' SSDs."),
    ] = False
    cluster_offload_path: Annotated[
        Path | None,
        Setting(values.absolute_path, "This host's folder for that offload, when it is embedded."),
    ] = None
    cluster_preferred_segment: Annotated[
        str | None,
        Setting(values.text_line, "The segment that saves go to first, such as a nearby owner's HOST:PORT."),
    ] = None
    cluster_tenant: Annotated[
        str,
        Setting(values.text_line, "Mooncake's tenant."),
    ] = "default"
    cluster_hostname: Annotated[
        str | None,
        Setting(values.hostname, "The HOST or HOST:PORT at which other hosts reach this one."),
    ] = None
    cluster_staging_size: Annotated[
        int,
        Setting(values.memory_size, "The size of the buffer through which an owner reads its SSD."),
    ] = 1280 * MIB
    cluster_staging_ratio: Annotated[
        float,
        Setting(values.ratio, "The share of that buffer which this host's reads may fill: above 0, at most 1."),
    ] = 0.9
    cluster_tier_log: Annotated[
        bool,
        Setting(values.boolean, "Log, for each batch, what came from the pool's memory and what from its disks."),
    ] = False
    cluster_writes: Annotated[
        bool,
        Setting(values.boolean, "Send saved chunks to the pool. It is off for vLLM's kv_consumer, and under max_age."),
    ] = True
    cluster_deployment: Annotated[
        str,
        Setting(values.deployment, "Hosts that give the same name share entries, and clear only those."),
    ] = "default"

    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """Where each setting that is not a default came from."""
    notices: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """What in the sources is unused, unsupported or read in a way that may surprise. These are already logged."""


SETTINGS: Mapping[str, Setting] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Settings, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
"""By name, from the annotations of `Settings`."""

# Keywords and variables can also name a file of settings. That file can't name another.
SETTINGS_WITH_CONFIG = {
    **SETTINGS,
    "config": Setting(values.path, "A file of settings: kvlift's TOML, Mooncake's JSON or LMCache's YAML."),
}
