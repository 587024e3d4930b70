"""How a store joins a pool, and what it says about that at start."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import msgspec

from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.host import memory
from kvlift.units import format_size
from kvlift.urls import address_without_secrets

OPTIONS_VARIABLE = "_KVLIFT_CLUSTER_OPTIONS"
"""The options go through the environment: they may hold a password, and any user can read a process's arguments."""
RDMA_DEVICES = Path("/sys/class/infiniband")
NO_RDMA = 'cluster_protocol is rdma, but this host has no RDMA device: add one, or write "tcp"'


class ClusterOptions(msgspec.Struct, frozen=True):
    """The `cluster_*` settings, in the form in which they reach the store and its Mooncake processes."""

    master: str
    metadata: str
    hostname: str | None
    protocol: str
    devices: tuple[str, ...]
    segment_size: int
    """The memory that this host gives the pool. With any, the host is *embedded*."""
    buffer_size: int
    offload: bool
    offload_path: bytes
    preferred_segment: str | None
    tenant: str
    deployment: str
    staging_size: int
    staging_ratio: float
    tier_log: bool
    writes: bool

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """None if the settings name no cluster."""
        if not settings.cluster_master:
            return None
        # All GPUs' KV passes through the one arena, so its client gets all their devices.
        devices = settings.cluster_device or settings.cluster_device_per_gpu
        return cls(
            master=settings.cluster_master,
            metadata=settings.cluster_metadata,
            hostname=settings.cluster_hostname,
            protocol=settings.cluster_protocol,
            devices=tuple(dict.fromkeys(devices)),
            segment_size=settings.cluster_segment_size,
            buffer_size=settings.cluster_buffer_size,
            offload=settings.cluster_offload,
            offload_path=os.fsencode(settings.cluster_offload_path or ""),
            preferred_segment=settings.cluster_preferred_segment,
            tenant=settings.cluster_tenant,
            deployment=settings.cluster_deployment,
            staging_size=settings.cluster_staging_size,
            staging_ratio=settings.cluster_staging_ratio,
            tier_log=settings.cluster_tier_log,
            # Mooncake can't expire anything.
            writes=settings.cluster_writes and not settings.max_age,
        )

    @property
    def shown_master(self) -> str:
        return address_without_secrets(self.master)

    @property
    def topology(self) -> str:
        """One line that describes this host's place in the pool."""
        mode = "standalone-store: this host gives the pool no memory"
        if self.segment_size:
            mode = f"embedded: this host gives the pool {format_size(self.segment_size)}"
        network = self.protocol
        if self.devices:
            network += f" on {','.join(self.devices)!r:.200}"
        facts = [network, "SSD offload on" if self.offload else "SSD offload off"]
        if self.preferred_segment:
            facts.append(f"preferred segment {self.preferred_segment!r}")
        facts.append(f"tenant {self.tenant!r}")
        facts.append(f"deployment {self.deployment!r}")
        if not self.writes:
            facts.append("reading only")
        return f"Mooncake at {self.shown_master!r}, {mode}; {', '.join(facts)}"

    @property
    def warnings(self) -> list[str]:
        """A warning for each mix of settings that works, but may not be what was meant."""
        is_embedded = bool(self.segment_size)
        doubts = []
        if is_embedded and self.offload and not self.preferred_segment:
            doubts.append(
                "embedded with offload but no cluster_preferred_segment: only chunks that happen to land with an owner "
                "that has an SSD are offloaded"
            )
        if is_embedded and self.preferred_segment:
            doubts.append(
                "embedded with a cluster_preferred_segment: unless that is this host's, the memory that it gives the "
                "pool may stay idle; consider standalone-store"
            )
        if not is_embedded and not self.offload:
            doubts.append(
                "standalone-store without cluster_offload: if its owners have no SSD, the pool holds only what fits "
                "their RAM"
            )
        if self.protocol == "rdma" and not self.devices:
            doubts.append(
                "rdma without a cluster_device: Mooncake chooses the devices, and may choose slow or unconnected ones"
            )
        return doubts

    def check_host(self, claimed_bytes: int) -> None:
        """Raise `ConfigError` if this host lacks the memory or the RDMA devices.

        `claimed_bytes` is memory that is spoken for, though the system still reports it as free.
        """
        available_bytes = max(0, memory.available() - claimed_bytes)
        if self.segment_size > available_bytes:
            raise ConfigError(
                f"cluster_segment_size is {format_size(self.segment_size)}, but only {format_size(available_bytes)} "
                "of memory is available beside host_size: lower one of them"
            )
        if self.protocol != "rdma":
            return
        present = rdma_devices()
        if not present:
            raise ConfigError(NO_RDMA)
        wanted = {name for names in self.devices for name in names.split(",")}
        absent = wanted.difference(present)
        if absent:
            raise ConfigError(f"cluster_device: this host has no {min(absent)!r}; choose from {', '.join(present)}")

    @property
    def address(self) -> str:
        """Where the pool's other hosts reach this one."""
        return self.hostname or _address_towards(self.master)

    @property
    def as_guest(self) -> Self:
        """The options for a further client on this host: it gives no memory, and leaves a given port to the first."""
        hostname = self.hostname
        # With more colons it is an IPv6 address.
        if hostname and hostname.count(":") == 1:
            hostname, _port = hostname.split(":")
        return msgspec.structs.replace(self, segment_size=0, hostname=hostname)


def rdma_devices() -> list[str]:
    return sorted(device.name for device in RDMA_DEVICES.glob("*"))


def _address_towards(master: str) -> str:
    """The address of the interface through which this host reaches the master."""
    # A replicated master is named as in etcd://a:2379;b:2379.
    _, _, replicas = master.rpartition("://")
    first_replica = replicas.replace(",", ";").split(";")[0]
    with suppress(OSError, ValueError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        master_host = urlsplit(f"//{first_replica}").hostname or ""
        # Connecting a datagram socket sends nothing.
        probe.connect((master_host, 1))
        return str(probe.getsockname()[0])
    return socket.gethostname()
