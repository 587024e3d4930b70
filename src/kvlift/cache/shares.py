"""The part of an engine's KV that one rank holds: how its chunks are named, and the crew that moves them."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from kvlift import keys
from kvlift.cache.crew import Crew
from kvlift.cache.runs import Run
from kvlift.config import Settings
from kvlift.layout import Group
from kvlift.namespaces import Origin
from kvlift.planner import NOT_HELD, Lane, Stretch
from kvlift.store.launch import EngineStore, NamedStore
from kvlift.store.protocol import Name
from kvlift.transfer.chunk import VERSION, ChunkFormat
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import Batch


class Share:
    """Layers of one lane that this rank holds, and that are stored as one chunk.

    `shard` is any JSON value that says which part of the model they are; a named tuple's names are shown to
    operators, and are not in the key. Ranks with the same data give the same shard, and only one of them `saves`.
    The group's blocks may be equal parts of the lane's.

    `former_model` is what release 07e2d2f gave as `model`, if the chunks that it stored are known to be this model's.
    """

    def __init__(
        self,
        number: int,
        lane: Lane,
        group: Group,
        model: str,
        shard: object,
        saves: bool,
        former_model: str | None = None,
    ) -> None:
        self.lane, self.group, self.saves = number, group, saves
        self.format = ChunkFormat(group, lane.span * lane.rule.block_size)
        self.device = group._tensors[0][0].device
        self._pages = self.format.tokens // group.block_size
        self._split = lane.rule.block_size // group.block_size
        layers = [astuple(segment) for segment in self.format.segments]
        layout = {"shard": shard, "chunk_tokens": lane.rule.chunk_tokens, "reach": lane.rule.reach, "state": lane.state}
        self.space = keys.space([VERSION, model, *layout.values(), layers])
        self.former_space: bytes | None = None
        """The space whose chunks the store should adopt into `space`."""
        if former_model not in (None, model):
            self.former_space = keys.space([VERSION, former_model, *layout.values(), layers])
        self.layout = layout | {"format": VERSION, "layers": [*self.format.segments]}

    def run(self, stretches: Sequence[Stretch]) -> Run:
        own = [stretch for stretch in stretches if stretch.lane == self.lane]
        names = [self.space + digest for stretch in own for digest in stretch.digests]
        blocks = np.array([block for stretch in own for block in stretch.blocks], np.int32)[:, None]
        if self._split > 1:
            blocks = np.where(blocks == NOT_HELD, NOT_HELD, blocks * self._split + np.arange(self._split, dtype="i4"))
        return Run(Batch(self.group, self.format, blocks.reshape(-1, self._pages)), names)

    def run_at(self, digests: Sequence[bytes], blocks: Array) -> Run:
        """For an engine without a planner, whose `blocks` are the group's own."""
        return Run(self.batch(blocks, len(digests)), [self.space + digest for digest in digests])

    def batch(self, blocks: Array, chunks: int) -> Batch:
        """Blocks beyond the last chunk are left out."""
        table = blocks[: chunks * self._pages].astype(np.int32).reshape(chunks, self._pages)
        return Batch(self.group, self.format, table)


def crew_for(
    shares: Sequence[Share], settings: Settings, engine: str, model: str, origin: Origin | None, ranks: int
) -> Crew:
    """The `ranks` that give the same `engine` share a store. `model` is the name that its operator sees."""
    launcher = NamedStore(settings.store) if settings.store else EngineStore(engine, settings, ranks)
    name = Name([share.space for share in shares], model)
    groups, layouts = [(share.group, share.format) for share in shares], [share.layout for share in shares]
    offers = {share.former_space: share.space for share in shares if share.former_space}
    return Crew(shares[0].device, groups, settings, launcher, name, origin, layouts, offers, for_engine=True)
