"""The jobs that a scheduler sends to every rank. They name chunks and blocks, never places in the store."""

from typing import NamedTuple

from kvlift.core.context import NO_REQUEST, RequestContext


class GroupChunks(NamedTuple):
    """Some chunks of one group, and the engine's blocks that hold them."""

    group_id: int
    digests: list[bytes]
    block_ids: list[int]
    """`KVGroupSpec.stored_blocks_per_chunk` for each chunk. A load skips those that are `NO_BLOCK`."""
    context: RequestContext = NO_REQUEST
    """In a save: of the request that has computed them."""


class OtherSizeTail(NamedTuple):
    """The last chunks of a load, which an engine of another tensor-parallel size has saved."""

    tp_size: int
    num_chunks: int


class LoadJob(NamedTuple):
    job_id: int
    request_id: str
    context: RequestContext
    groups: list[GroupChunks]
    """By group id. All end with the same chunk. Empty if the load can't be done, which makes it fail."""
    overlap_seconds: float
    """How much of the load may be left when the request is scheduled: the time from then until its first step ends.

    Infinite if the engine has no other request.
    """
    tail: OtherSizeTail | None = None


class SaveJob(NamedTuple):
    """The chunks of any number of requests, since each job costs the engine's process a millisecond."""

    job_id: int
    groups: list[GroupChunks]


class StepJobs(NamedTuple):
    """The jobs that start with one step of the engine."""

    loads: list[LoadJob]
    save: SaveJob | None
