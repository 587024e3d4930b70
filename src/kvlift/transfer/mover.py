"""The interface between a cache and a device: a `Mover` copies chunks between an engine's KV pages and the arena.

A load is one call, `load`. A save is two, because a packed chunk's size depends on its values: `stage` finds the
sizes, the caller gets that much room from the store, and `StagedSave.write` copies into it.

A mover knows nothing of the store. Its caller keeps the chunks' places, and the blocks, from being reused until
`Transfer.wait` has returned or raised.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from kvlift.core.places import Place
from kvlift.layout import Group
from kvlift.transfer.chunk import ChunkFormat, StoredChunk
from kvlift.transfer.codec import Array
from kvlift.transfer.save_layout import SaveLayout


class DeviceError(Exception):
    """The device refused or failed a copy."""


class ChunkBatch(NamedTuple):
    """Where some chunks of one shard are on the device."""

    group: Group
    format: ChunkFormat
    blocks: Array
    """The int32 block ids, as `[chunk, page]`. A load skips those that are -1."""


class ChunkRead(NamedTuple):
    """One shard's part of a load."""

    batch: ChunkBatch
    chunks: Sequence[StoredChunk]
    """One for each row of `batch.blocks`. Each must have passed `ChunkFormat.inspect`."""
    layer_ids: Sequence[int]
    """The model's numbers for the group's layers, ascending."""


class Transfer(Protocol):
    """A load or a save that has been started."""

    def wait(self, spin: bool = False) -> None:
        """Block until every byte has arrived. Even if this raises, no copy is still under way.

        Spinning costs a core for the time, and saves the 0.2 ms that it takes to be woken.
        """


class LoadTransfer(Transfer, Protocol):
    def wait_layer(self, layer_id: int) -> None:
        """Hold back the calling thread's further work on the device until that layer has arrived.

        The thread itself may have to wait for a while. For an id that the load doesn't have, this waits for all.
        """

    def fraction_done(self) -> float:
        """How much of a load by layer is known to have arrived. For one thread at a time."""


class StagedSave(NamedTuple):
    """A save whose sizes are known, so that it can be given exactly the room that it needs."""

    layout: SaveLayout
    write: Callable[[Sequence[Place]], Transfer]
    """Starts copying as many leading chunks as there are places."""


class Mover(Protocol):
    """Copies chunks between one device and the arena. `load` and `fence` may be called from any thread.

    Saves are for one thread at a time, which must write or abandon each before it stages the next. They end in the
    order in which they began.
    """

    loads_beside_model: bool
    """Whether a load by layer leaves the device's cores to the model, and can fail only if the device does."""
    enqueues_layers_in_background: bool
    """Set it if the caller will sleep right after starting a load by layer. A thread then plans the load meanwhile."""

    def prepare(self, group: Group, format: ChunkFormat) -> None:
        """Do now whatever would otherwise slow down the group's first transfer."""

    def attach(self, arena: memoryview | None) -> None:
        """Switch to another arena, or to none. No transfer may be under way."""

    def batch_limit(self, batch: ChunkBatch) -> int:
        """Return the most chunks like these that may be staged at once."""

    def fence(self) -> object:
        """Return a mark behind all the work that the calling thread has queued on the device: on a GPU, an event.

        This doesn't raise if the device has failed. The load or save that is given the fence does.
        """

    def stage(
        self,
        batch: ChunkBatch,
        keys: Sequence[bytes],
        pack: bool,
        fence: object,
        meanwhile: Callable[[], object] | None = None,
    ) -> StagedSave:
        """Wait for `fence`, and work out the sizes of a save. If the device must measure them, run `meanwhile`."""

    def load(self, reads: Sequence[ChunkRead], layers: range | None, fence: object) -> LoadTransfer:
        """Start a load, which writes only after `fence`. Given `layers`, it loads only those layer ids, in order."""

    def close(self) -> None: ...
