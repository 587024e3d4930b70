"""The interface between a cache and a device: a Mover copies chunks between pages and the arena.

A mover knows nothing of keys or leases. Its caller keeps the arena's runs, and the blocks, from being
reused until `Transfer.wait` has returned or raised.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kvlift.layout import Group
from kvlift.transfer.chunk import ChunkFormat, Extents
from kvlift.transfer.codec import Array
from kvlift.transfer.places import Places


class DeviceError(Exception):
    """The device refused or failed a copy."""


@dataclass(frozen=True)
class Batch:
    """Chunks of one group. `blocks[chunk, page]` are block ids; a load skips those that are -1."""

    group: Group
    format: ChunkFormat
    blocks: Array


@dataclass(frozen=True)
class Read:
    """A batch to load, from chunks whose headers were found sound."""

    batch: Batch
    places: Places
    extents: Extents
    layer_ids: Sequence[int]


class Transfer(Protocol):
    def wait(self) -> None:
        """Block until every byte has arrived. Even if this raises, no copy is still under way."""

    def wait_layer(self, layer_id: int) -> None:
        """Hold back the calling thread's further work on the device until that layer has arrived."""


class Staged(Protocol):
    """A save whose size is being worked out, so that it can be given exactly the room it needs."""

    def extents(self) -> Extents:
        """Block until the sizes are known."""

    def write(self, places: Places) -> Transfer:
        """Start copying the first `len(places)` chunks. Headers are left to the caller, for afterwards."""


class Mover(Protocol):
    """`load` and `fence` may be called from any thread; `stage` from one, with at most two saves staged."""

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        """Do now whatever would otherwise slow down the group's first transfer."""

    def attach(self, arena: Array | None) -> None:
        """Switch to another arena, or to none. No transfer may be under way."""

    def batch_limit(self, format: ChunkFormat) -> int:
        """The most chunks to stage at once."""

    def fence(self) -> object:
        """A mark behind all the work that the calling thread has queued on the device."""

    def stage(self, batch: Batch, pack: bool, fence: object) -> Staged:
        """Begin a save, which reads its blocks only after `fence`."""

    def load(self, reads: Sequence[Read], layers: range | None) -> Transfer:
        """Start a load, behind the calling thread's queued work. Given `layers`, only those, and in order."""

    def close(self) -> None: ...
