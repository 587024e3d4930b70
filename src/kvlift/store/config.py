"""The settings that shape a store, in the form in which they reach its process."""

import os
from pathlib import Path
from typing import Self

import msgspec

from kvlift.config import Eviction, Settings, Writes
from kvlift.host.numa import Node
from kvlift.store.nodes import nodes_for
from kvlift.store.recording import Recording
from kvlift.store.tier_writer import WritePolicy
from kvlift.tiers.cluster import ClusterTier, Options
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.tier import LocalTier

CONFIG_VARIABLE = "_KVLIFT_STORE_CONFIG"
"""It may hold a password, and any user can read a process's arguments."""


class StoreConfig(msgspec.Struct, frozen=True):
    capacity: int
    folders: tuple[bytes, ...] = ()
    disk_size: int | None = None
    writes: Writes = "all"
    max_age: float | None = None
    cluster: Options | None = None
    eviction: Eviction = "learned"
    trace: tuple[bytes, int] | None = None
    nodes: tuple[Node, ...] = ()

    @classmethod
    def of(cls, settings: Settings, capacity: int, ranks: int = 1) -> Self:
        folders = tuple(map(os.fsencode, settings.disk_path or ()))
        trace = (os.fsencode(settings.trace_path), settings.trace_size) if settings.trace_path else None
        disk = folders, settings.disk_size, settings.disk_writes
        return cls(capacity, *disk, settings.max_age, Options.of(settings), settings.eviction, trace, nodes_for(ranks))

    @property
    def write_policies(self) -> dict[str, WritePolicy]:
        return {"disk": self.writes, "cluster": "all" if self.cluster and self.cluster.writes else "none"}

    @property
    def _folder_paths(self) -> list[Path]:
        return [Path(os.fsdecode(folder)) for folder in self.folders]

    def open_recording(self) -> Recording | None:
        return Recording(Path(os.fsdecode(self.trace[0])), self.trace[1]) if self.trace else None

    def join_cluster(self, descriptor: int, arena: memoryview) -> ClusterTier | None:
        return ClusterTier(self.cluster, descriptor, arena, self._folder_paths) if self.cluster else None

    def open_tiers(self) -> list[LocalTier]:
        quota = self.disk_size and self.disk_size // len(self.folders)
        folders = self._folder_paths
        drives = [None if quota else _drive(folder) for folder in folders]
        tiers = [DiskTier(folder, quota, drives.count(drive)) for folder, drive in zip(folders, drives, strict=True)]
        for tier in tiers:
            tier.neighbours = [other for other in tiers if other is not tier]
        return [*tiers]


def _drive(folder: Path) -> int:
    return next(os.stat(own).st_dev for own in (folder, *folder.parents) if os.path.exists(own))
