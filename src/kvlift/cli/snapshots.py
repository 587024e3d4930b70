"""What a store reports about itself at one moment, for `kvlift stats` and `kvlift top`."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from kvlift.cli.stores import PROBE_SECONDS
from kvlift.client import BlockingClient, ProtocolMismatch, StoreDown
from kvlift.core.status import StoreActivity, StoreContents


class StoreSnapshot(NamedTuple):
    contents: StoreContents
    activity: StoreActivity

    def gauges_by_tier(self) -> dict[str, dict[str, int]]:
        """The store's gauges for each tier that it has, without the tier's prefix in their names."""
        by_tier: dict[str, dict[str, int]] = {"host": {}}
        for name, value in self.contents.gauges.items():
            if name.startswith(("disk_", "cluster_", "object_")):
                tier, _, gauge = name.partition("_")
                by_tier.setdefault(tier, {})[gauge] = value
            else:
                by_tier["host"][name] = value
        return by_tier


class FailedSnapshot(NamedTuple):
    reason: str


Snapshots = Mapping[Path, StoreSnapshot | FailedSnapshot]
"""By the store's socket."""


def take_snapshot(client: BlockingClient) -> StoreSnapshot:
    activity = client.activity()
    return StoreSnapshot(client.contents(), activity)


def try_snapshot(path: Path) -> StoreSnapshot | FailedSnapshot:
    """Ask the store at this socket with a short deadline, so that a frozen one doesn't hold up the others."""
    try:
        with closing(BlockingClient.connect(path, PROBE_SECONDS)) as client:
            client.set_deadline(PROBE_SECONDS)
            return take_snapshot(client)
    except ProtocolMismatch as mismatch:
        return FailedSnapshot(str(mismatch))
    except StoreDown as down:
        return FailedSnapshot(f"it doesn't answer: {down}")


def successful(snapshots: Snapshots) -> dict[Path, StoreSnapshot]:
    return {path: snapshot for path, snapshot in snapshots.items() if isinstance(snapshot, StoreSnapshot)}
