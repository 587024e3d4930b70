"""What a planner needs from outside. No method may wait for more than a moment."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol


class Directory(Protocol):
    """Knows which chunks are stored. Keys are given in the order of their prefix, head first."""

    @property
    def up(self) -> bool: ...

    @property
    def clustered(self) -> bool:
        """Whether other hosts may yet store what is missing."""

    def ask(self, keys: list[bytes]) -> Any:
        """Start a lookup, and return what `answer` takes."""

    def answer(self, question: Any) -> bytes | None:
        """For each key 0 or its tier's flag; None if it isn't there yet; empty if it won't come."""

    def promise(self, keys: list[bytes], request: str) -> None:
        """Keep these for a load that is about to start."""

    def touch(self, keys: list[bytes], ends: bool) -> None:
        """These were just used, by a request that `ends` with that or goes on."""


class Pool(Protocol):
    def hold(self, blocks: Sequence[int]) -> None:
        """Keep these blocks from reuse, whatever becomes of their request. Holds are counted."""

    def release(self, blocks: Sequence[int]) -> None: ...


class Prompt(Protocol):
    """The engine's side of one request."""

    length: int

    @property
    def loads(self) -> bool: ...

    @property
    def save_limit(self) -> int:
        """The most leading tokens to save. It may change while the request runs."""

    def hashes(self, epoch: str) -> Iterator[bytes]:
        """Each chunk's prefix hash. One is only asked for once its tokens are known."""

    def saved(self, lane: int, chunks: Sequence[int], digests: Sequence[bytes]) -> None:
        """Every rank has stored these chunks."""

    def closed(self) -> None:
        """The last call: the request has finished, and none of its transfers matters any more."""
