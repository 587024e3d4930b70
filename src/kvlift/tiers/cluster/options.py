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
"""They may hold a password, and any user can read a process's arguments."""
RDMA_DEVICES = Path("/sys/class/infiniband")
NO_RDMA = 'cluster_protocol is rdma, but this host has no RDMA device: add one, or write "tcp"'


class Options(msgspec.Struct, frozen=True):
    master: str
    metadata: str
    hostname: str | None
    protocol: str
    devices: tuple[str, ...]
    segment_size: int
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
        if not settings.cluster_master:
            return None
        special = {
            # All GPUs' KV passes through the one arena, so its client gets all their devices.
            "devices": tuple(dict.fromkeys(settings.cluster_device or settings.cluster_device_per_gpu)),
            "offload_path": os.fsencode(settings.cluster_offload_path or ""),
            # Mooncake can't expire anything.
            "writes": settings.cluster_writes and not settings.max_age,
        }
        values = [special[n] if n in special else getattr(settings, f"cluster_{n}") for n in cls.__struct_fields__]
        return cls(*values)  # type: ignore[arg-type]

    @property
    def shown_master(self) -> str:
        return address_without_secrets(self.master)

    @property
    def topology(self) -> str:
        mode = "standalone-store: this host gives the pool no memory"
        if self.segment_size:
            mode = f"embedded: this host gives the pool {format_size(self.segment_size)}"
        facts = [
            f"{self.protocol}{' on ' * bool(self.devices)}{','.join(self.devices)!r:.200}".removesuffix("''"),
            f"SSD offload {'on' if self.offload else 'off'}",
            f"preferred segment {self.preferred_segment!r}" * bool(self.preferred_segment),
            f"tenant {self.tenant!r}",
            f"deployment {self.deployment!r}",
            "reading only" * (not self.writes),
        ]
        return f"Mooncake at {self.shown_master!r}, {mode}; {', '.join(filter(None, facts))}"

    @property
    def doubts(self) -> list[str]:
        embedded, preferred = bool(self.segment_size), bool(self.preferred_segment)
        mixes = {
            "embedded with offload but no cluster_preferred_segment: only chunks that happen to land with an owner "
            "that has an SSD are offloaded": embedded and self.offload and not preferred,
            "embedded with a cluster_preferred_segment: unless that is this host's, the memory that it gives the pool "
            "may stay idle; consider standalone-store": embedded and preferred,
            "standalone-store without cluster_offload: if its owners have no SSD, the pool holds only what fits "
            "their RAM": not embedded and not self.offload,
            "rdma without a cluster_device: Mooncake chooses the devices, and may choose slow or unconnected "
            "ones": self.protocol == "rdma" and not self.devices,
        }
        return [doubt for doubt, applies in mixes.items() if applies]

    def check_host(self, claimed: int) -> None:
        """`claimed` is memory that is spoken for, though the system still reports it as free."""
        if self.segment_size > (left := max(0, memory.available() - claimed)):
            raise ConfigError(
                f"cluster_segment_size is {format_size(self.segment_size)}, but only {format_size(left)} of memory is "
                "available beside host_size: lower one of them"
            )
        if self.protocol != "rdma":
            return
        if not (present := rdma_devices()):
            raise ConfigError(NO_RDMA)
        if absent := {name for own in self.devices for name in own.split(",")}.difference(present):
            raise ConfigError(f"cluster_device: this host has no {min(absent)!r}; choose from {', '.join(present)}")

    @property
    def address(self) -> str:
        return self.hostname or _address_towards(self.master)

    @property
    def as_guest(self) -> Self:
        """For a further client on this host: it gives no memory, and leaves a given port to the first."""
        host = self.hostname and (self.hostname.partition(":")[0] if self.hostname.count(":") == 1 else self.hostname)
        return msgspec.structs.replace(self, segment_size=0, hostname=host)


def rdma_devices() -> list[str]:
    return sorted(device.name for device in RDMA_DEVICES.glob("*"))


def _address_towards(master: str) -> str:
    # A replicated master is named as in etcd://a:2379;b:2379. Connecting a datagram socket sends nothing.
    first = master.rpartition("://")[2].replace(",", ";").partition(";")[0]
    with suppress(OSError, ValueError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(f"//{first}").hostname or "", 1))
        return str(probe.getsockname()[0])
    return socket.gethostname()
