"""The interface between a cache and a device: a Mover copies chunks between pages and the arena.

A mover knows nothing of the store. Its caller keeps the chunks' places, and the blocks, from being
reused until `Transfer.wait` has returned or raised.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvlift.core.places import Place
from kvlift.layout import Group
from kvlift.transfer.chunk import ChunkFormat, StoredChunk
from kvlift.transfer.codec import Array
from kvlift.transfer.outline import Outline


class DeviceError(Exception):
    """The device refused or failed a copy."""


class ChunkBatch(NamedTuple):
    """Chunks of one group. `blocks[chunk, page]` are int32 block ids; a load skips those that are -1."""

    group: Group
    format: ChunkFormat
    blocks: Array


class ChunkRead(NamedTuple):
    """A batch to load, from chunks that passed `ChunkFormat.inspect`."""

    batch: ChunkBatch
    chunks: Sequence[StoredChunk]
    layer_ids: Sequence[int]


class Transfer(Protocol):
    def wait(self, spin: bool = False) -> None:
        """Block until every byte has arrived. Even if this raises, no copy is still under way.

        Spinning costs a core for the time, and saves the 0.2 ms that it takes to be woken.
        """

    def wait_layer(self, layer_id: int) -> None:
        """Hold back the calling thread's further work on the device until that layer has arrived."""


class StagedSave(NamedTuple):
    """A save whose size is known, so that it can be given exactly the room it needs."""

    outline: Outline
    write: Callable[[Sequence[Place]], Transfer]
    """Starts copying as many leading chunks as there are places."""


class Mover(Protocol):
    """`load` and `fence` may be called from any thread. Saves end in the order in which they began.

    Saves are for one thread at a time, which must write or abandon each before it stages the next.
    """

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        """Do now whatever would otherwise slow down the group's first transfer."""

    def attach(self, arena: memoryview | None) -> None:
        """Switch to another arena, or to none. No transfer may be under way."""

    def batch_limit(self, batch: ChunkBatch) -> int:
        """The most chunks like these to stage at once."""

    def fence(self) -> object:
        """A mark behind all the work that the calling thread has queued on the device.

        If the device has failed, it is the job that is given this fence that raises.
        """

    def stage(
        self,
        batch: ChunkBatch,
        keys: Sequence[bytes],
        pack: bool,
        fence: object,
        meanwhile: Callable[[], object] | None = None,
    ) -> StagedSave:
        """Wait for `fence`, and work out the sizes of a save. `meanwhile` is run if that means waiting again."""

    def load(self, reads: Sequence[ChunkRead], layers: range | None, fence: object) -> Transfer:
        """Start a load, which writes only after `fence`. Given `layers`, only those, and in order."""

    def close(self) -> None: ...
