"""The settings that shape a store, in the form in which they reach its process."""

import os
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from kvlift.config import DiskWrites, Eviction, Settings
from kvlift.host.numa import NumaNode
from kvlift.store.nodes import nodes_for
from kvlift.store.prefetcher import window_bytes
from kvlift.store.tier_writer import WritePolicy
from kvlift.store.trace_recorder import TraceRecorder
from kvlift.tiers.cluster import ClusterOptions, ClusterTier
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.encryption import ChunkCipher
from kvlift.tiers.object_store import ObjectOptions, ObjectTier
from kvlift.tiers.tier import LocalTier, SharedTier

CONFIG_VARIABLE = "_KVLIFT_STORE_CONFIG"
"""The config goes through the environment: it may hold a password, and any user can read a process's arguments."""


class StoreConfig(msgspec.Struct, frozen=True, dict=True):
    """Paths are bytes, since JSON can't hold a path that isn't valid Unicode."""

    capacity: int
    """The arena's size in bytes."""
    folders: tuple[bytes, ...] = ()
    disk_size: int | None = None
    writes: DiskWrites = "all"
    """Which chunks go to the disk."""
    max_age: float | None = None
    cluster: ClusterOptions | None = None
    objects: ObjectOptions | None = None
    eviction: Eviction = "learned"
    tenant_share: float = 1.0
    trace: tuple[bytes, int] | None = None
    """The trace's path, and its largest size."""
    nodes: tuple[NumaNode, ...] = ()
    """The NUMA nodes among which to split the arena."""
    encryption_key_file: bytes | None = None

    @classmethod
    def of(cls, settings: Settings, capacity: int, num_ranks: int = 1) -> Self:
        trace = None
        if settings.trace_path:
            trace = (os.fsencode(settings.trace_path), settings.trace_size)
        return cls(
            capacity=capacity,
            folders=tuple(os.fsencode(folder) for folder in settings.disk_path or ()),
            disk_size=settings.disk_size,
            writes=settings.disk_writes,
            max_age=settings.max_age,
            cluster=ClusterOptions.of(settings),
            objects=ObjectOptions.of(settings),
            eviction=settings.eviction,
            tenant_share=settings.tenant_share,
            trace=trace,
            nodes=nodes_for(num_ranks),
            encryption_key_file=os.fsencode(settings.encryption_key_file or "") or None,
        )

    @property
    def write_policies(self) -> dict[str, WritePolicy]:
        """By the name of the tier."""
        cluster_policy: WritePolicy = "all" if self.cluster and self.cluster.writes else "none"
        return {"disk": self.writes, "cluster": cluster_policy, "object": "all"}

    def open_trace(self) -> TraceRecorder | None:
        if not self.trace:
            return None
        path, max_bytes = self.trace
        return TraceRecorder(Path(os.fsdecode(path)), max_bytes)

    @cached_property
    def cipher(self) -> ChunkCipher | None:
        """The key file is read once, so all tiers get the same key."""
        if not self.encryption_key_file:
            return None
        return ChunkCipher.from_file(Path(os.fsdecode(self.encryption_key_file)))

    def open_shared_tiers(self, arena_fd: int, arena: memoryview) -> list[SharedTier]:
        """The fastest comes first."""
        tiers: list[SharedTier] = []
        if self.cluster:
            tiers.append(ClusterTier(self.cluster, arena_fd, arena, self._folder_paths, self.cipher))
        if self.objects:
            tiers.append(ObjectTier(self.objects, self.cipher, len(arena), window_bytes(len(arena))))
        return tiers

    def open_tiers(self) -> list[LocalTier]:
        """Open a disk tier for each folder. They divide `disk_size` evenly."""
        folders = self._folder_paths
        cipher = self.cipher
        if self.disk_size:
            tiers = [DiskTier(folder, self.disk_size // len(folders), cipher=cipher) for folder in folders]
        else:
            drives = [_drive_of(folder) for folder in folders]
            tiers = [DiskTier(folder, None, drives.count(_drive_of(folder)), cipher) for folder in folders]
        for tier in tiers:
            tier.neighbours = [other for other in tiers if other is not tier]
        return list(tiers)

    @property
    def _folder_paths(self) -> list[Path]:
        return [Path(os.fsdecode(folder)) for folder in self.folders]


def _drive_of(folder: Path) -> int:
    """The device that a folder is on, or will be on once it is made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return os.stat(nearest).st_dev
