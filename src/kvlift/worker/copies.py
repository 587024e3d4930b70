"""Where every load meets the mover: locked chunks are copied to their blocks, and unlocked when the copies end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from kvlift.core.groups import GroupShard
from kvlift.transfer.chunk import StoredChunk
from kvlift.transfer.mover import ChunkBatch, ChunkRead, LoadTransfer, Mover
from kvlift.worker.locked_prefix import LockedPrefix


class DeviceCopies:
    """The copies of one load that are under way."""

    def __init__(self, mover: Mover, fence: object, layers: range | None) -> None:
        """They write only after `fence`. Given `layers`, they write only those, one after another."""
        self.layers = layers
        self.transfers: list[LoadTransfer] = []
        self.num_bytes = 0
        """Of all copies so far, at their size on the device."""
        self._mover = mover
        self._fence = fence
        self._locked_prefixes: list[LockedPrefix] = []
        self._reads: list[ChunkRead] = []
        """They keep the target tensors alive."""

    def hold(self, locked: LockedPrefix) -> LockedPrefix:
        """Keep these chunks locked until `finish`."""
        self._locked_prefixes.append(locked)
        return locked

    def start(
        self,
        shards: Sequence[GroupShard],
        targets: Sequence[ChunkBatch],
        chunks: Sequence[Sequence[StoredChunk]],
        is_head: bool = False,
    ) -> None:
        """Enqueue one transfer, of each shard's chunks to that shard's target blocks.

        A head only keeps the link busy until the rest is ready. If all layers are wanted, its chunks go whole.
        """
        reads = [
            ChunkRead(target, shard_chunks, shard.layer_ids)
            for shard, target, shard_chunks in zip(shards, targets, chunks, strict=True)
            if shard_chunks
        ]
        self._reads += reads
        layers = self.layers
        if is_head and layers and all(read.layer_ids[0] in layers and read.layer_ids[-1] in layers for read in reads):
            layers = None
        self.transfers.append(self._mover.load(reads, layers, self._fence))
        self.num_bytes += sum(len(read.chunks) * self._chunk_bytes(read) for read in reads)

    def finish(self, spin: bool = False) -> None:
        """Wait for the copies, and unlock their chunks. Even if this raises, no copy is under way afterwards."""
        transfers = self.transfers
        self.transfers = []
        try:
            # The last one first: on a GPU it ends last, so nothing is under way any more if a wait raises.
            for transfer in reversed(transfers):
                transfer.wait(spin)
        finally:
            self._reads = []
            while self._locked_prefixes:
                self._locked_prefixes.pop().close(loaded=bool(transfers))

    @contextmanager
    def finishing_on_error(self) -> Iterator[None]:
        """On any exception, Ctrl-C too, end the copies and unlock their chunks. The blocks can then be reused."""
        try:
            yield
        except BaseException:
            with suppress(Exception):
                self.finish()
            raise

    def _chunk_bytes(self, read: ChunkRead) -> int:
        format = read.batch.format
        if self.layers is None:
            return format.kv_bytes
        segments = zip(read.layer_ids, format.segments, strict=True)
        return sum(segment.raw_bytes for layer, segment in segments if layer in self.layers)
