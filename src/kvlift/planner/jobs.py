"""What a planner sends to every rank. Jobs name chunks and blocks, never places in the store."""

from typing import NamedTuple

NOT_HELD = -1
"""In a block table: the engine has freed this block, or never had it."""


class Stretch(NamedTuple):
    """Chunks of one lane: their prefix hashes, and `Lane.span` blocks for each."""

    lane: int
    digests: list[bytes]
    blocks: list[int]


class Load(NamedTuple):
    id: int
    request: str
    tokens: int
    stretches: list[Stretch]
    """None at all if the load can't be done, which makes it fail."""
    streamed: bool
    """Some of it is below host memory."""
    eager: bool
    """The engine has nothing else to do, so its next step may as well wait for the load on the device."""


class Save(NamedTuple):
    """The chunks of any number of requests, since each job costs the engine's process a millisecond."""

    id: int
    stretches: list[Stretch]


class Orders(NamedTuple):
    loads: list[Load]
    save: Save | None
