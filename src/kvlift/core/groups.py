"""KV cache groups, and the shards that each is stored in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NO_BLOCK = -1
"""In a block table: the engine has freed this block, or never had it."""


class KVGroupSpec(NamedTuple):
    """Layers that share a block table, and what a hit needs of them.

    Full attention needs the whole prefix, a sliding window its last tokens, and recurrent layers the state after
    the very last token. So they differ only in how far they look back from the end of a hit.
    """

    chunk_tokens: int
    block_size: int
    lookback_tokens: int | None = None
    """None for full attention, and 1 for recurrent state."""
    is_state: bool = False
    """Recurrent state exists only where the engine says that it has kept a snapshot."""

    @property
    def blocks_per_chunk(self) -> int:
        return self.chunk_tokens // self.block_size

    @property
    def stored_blocks_per_chunk(self) -> int:
        """An engine stores only the last blocks of a chunk that is longer than the window: hits end with a chunk."""
        if self.lookback_tokens is None:
            return self.blocks_per_chunk
        return min(self.blocks_per_chunk, ceil_div(self.lookback_tokens, self.block_size))

    def first_needed_token(self, hit_chunks: int) -> int:
        if self.lookback_tokens is None:
            return 0
        return max(0, hit_chunks * self.chunk_tokens - self.lookback_tokens)

    def needed_chunks(self, hit_chunks: int) -> range:
        """The chunks to load for a hit of this length."""
        return range(self.first_needed_token(hit_chunks) // self.chunk_tokens, hit_chunks)


@dataclass(frozen=True, kw_only=True)
class GroupShard:
    """The layers of one group that one rank holds. Each chunk of a prefix is stored once for each shard.

    It has no tensors, so a scheduler can hold the shards of all its ranks.
    """

    group_id: int
    """An index among the groups that kvlift restores, which need not be the engine's own id."""
    spec: KVGroupSpec
    space: bytes
    """The first half of its chunks' keys."""
    layer_ids: Sequence[int] = ()
    """The numbers under which a load by layer knows its layers."""
    max_chunk_bytes: int = 0
    """The most room that one of its chunks takes in the store."""
    saves: bool = True
    """False if another rank holds the same data, and saves it."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
