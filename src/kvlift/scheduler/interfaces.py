"""What an engine's adapter gives the `OffloadScheduler`. No method may wait for more than a moment."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from kvlift.core.context import RequestContext


class BlockPool(Protocol):
    def hold(self, block_ids: Sequence[int]) -> None:
        """Keep these blocks from reuse, whatever becomes of their request. Holds are counted."""

    def release(self, block_ids: Sequence[int]) -> None:
        """End one hold on each of these blocks."""


class FreeBlocks(Protocol):
    """The free blocks of the engine's pool, whose KV stays until they are allocated again."""

    margin_blocks: int
    """How many blocks the engine may allocate in the time that a save takes."""

    @property
    def num_free_blocks(self) -> int: ...

    def eviction_order(self) -> Iterator[int]:
        """The free blocks, the next to be allocated first. Any change to the pool makes the iterator invalid."""

    def stamp(self, block_ids: Sequence[int]) -> object:
        """A value that stands for what these blocks hold now. None unless the engine has cached them all."""

    def has_stamp(self, block_ids: Sequence[int], stamp: object) -> bool:
        """Whether none of these blocks has been evicted since `stamp` was taken."""

    def evict_first(self, block_ids: Sequence[int]) -> None:
        """Move those of these blocks that are free to the front of the `eviction_order`."""


class EngineRequest(Protocol):
    """The engine's side of one request."""

    num_prompt_tokens: int
    context: RequestContext

    @property
    def may_load(self) -> bool:
        """False if all its tokens must be computed."""

    @property
    def max_save_tokens(self) -> int:
        """The most leading tokens to save. It may change while the request runs."""

    def digests(self, epoch: str) -> Iterator[bytes]:
        """The prefix hash at the end of each chunk, seeded by `epoch`. One is asked for once its tokens are known."""

    def on_saved(self, group_id: int, chunks: Sequence[int], digests: Sequence[bytes]) -> None:
        """Every rank has stored these chunks."""

    def on_closed(self) -> None:
        """The last call: the request has finished, and none of its transfers matters any more."""
