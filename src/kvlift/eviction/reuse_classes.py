"""Cuts a prefix into runs, and gives each run a reuse class from what the history knows of its keys.

A run is a stretch of neighbouring keys that were last used together. The runs of one reuse class are expected to be
reused alike, so they share their statistics and their TTL.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from kvlift.core.keys import SPACE_BYTES

CONVERSATION = 0
"""The role of chunks that belong to one conversation."""
LAST_CHUNK = 1
"""The role of a conversation's new last chunk, which the next turn often rewrites."""
SHARED_PREFIX = 2
"""The role of a head from which several conversations branch."""

# Beyond about 8 turns and 32 uses, there are too few runs of each count to tell them apart.
MAX_TURN_BUCKET = 4
MAX_USES_BUCKET = 6


class ReuseClass(NamedTuple):
    """The buckets are counts on a scale of doublings, so they depend neither on a chunk's size nor on the load."""

    role: int
    frequency_bucket: int
    """The conversation's turn. For a shared prefix: how often it has been used."""
    distance_bucket: int
    """The chunks that the request added. For a shared prefix: the time since its last use."""


class LastUse(NamedTuple):
    """What the history remembers of a run."""

    time: int
    role: int
    num_reuses: int
    expiry: int
    """Until when the run was to be kept, for its own sake or for that of the chunks after it."""
    turn: int
    prefix_length: int
    """The number of keys in the whole prefix that the run was part of."""
    overlap_length: int
    """How many of those an earlier request had too."""


class ClassifiedRun(NamedTuple):
    num_keys: int
    reuse_class: ReuseClass
    num_reuses: int = 0
    earlier_expiry: int = 0
    """The latest expiry that earlier requests gave any of its keys."""


class Overlap(NamedTuple):
    """What a prefix has in common with earlier ones, which is its hit if nothing has been evicted. All is in keys."""

    num_keys: int
    shared_ends: list[int]
    """The lengths of its heads from which several conversations branch."""
    error: int
    """A policy that samples keys may have missed up to this many of each length."""
    keys_left_behind: int | None = None
    """How much further the earlier prefix went. None if only a shared head is in common, or nothing."""
    has_same_end: bool = False
    """Whether the earlier prefix's own overlap ended at the same place, as with questions about one document."""


PrefixHistory = Sequence[tuple[int, LastUse | None]]
"""A prefix from its head on, as pairs of a number of keys and their last use. That is None for new keys."""


def classify(history: PrefixHistory, keys_per_chunk: int, now: int) -> tuple[list[ClassifiedRun], int]:
    """Return the prefix's runs, head first, and which turn of its conversation the request is."""
    num_known_keys = 0
    num_new_keys = 0
    deepest_use = None
    for num_keys, last_use in history:
        if last_use:
            num_known_keys += num_keys
            deepest_use = last_use
        else:
            num_new_keys += num_keys

    turn = 0
    previous_turn_time = None
    # A conversation goes on if this repeats most of an earlier request, beyond the head that others have too.
    if deepest_use and deepest_use.role != SHARED_PREFIX and 2 * num_known_keys > deepest_use.prefix_length:
        turn = deepest_use.turn + 1
        previous_turn_time = deepest_use.time
    turn_bucket = min(turn.bit_length(), MAX_TURN_BUCKET)
    growth_bucket = (num_new_keys // keys_per_chunk + 1).bit_length()
    conversation_class = ReuseClass(CONVERSATION, turn_bucket, growth_bucket)

    runs: list[ClassifiedRun] = []
    for num_keys, last_use in history:
        reuse_class = conversation_class
        num_reuses = 0
        expiry = 0
        if last_use:
            num_reuses = last_use.num_reuses + 1
            expiry = last_use.expiry
            if last_use.time != previous_turn_time or last_use.role == SHARED_PREFIX:
                uses_bucket = min(num_reuses.bit_length(), MAX_USES_BUCKET)
                idle_bucket = (now - last_use.time).bit_length() // 2
                reuse_class = ReuseClass(SHARED_PREFIX, uses_bucket, idle_bucket)
        if runs and runs[-1].reuse_class == reuse_class:
            neighbour = runs.pop()
            num_keys += neighbour.num_keys
            num_reuses = max(num_reuses, neighbour.num_reuses)
            expiry = max(expiry, neighbour.earlier_expiry)
        runs.append(ClassifiedRun(num_keys, reuse_class, num_reuses, expiry))

    if history:
        num_tail_keys, tail_use = history[-1]
        if tail_use is None:
            last_chunk_class = ReuseClass(LAST_CHUNK, turn_bucket, growth_bucket)
            _split_off_tail(runs, min(num_tail_keys, keys_per_chunk), last_chunk_class)
    return runs, turn


def find_overlap(history: PrefixHistory, runs: Sequence[ClassifiedRun], stride: int) -> Overlap:
    """`history` and `runs` count the sampled keys, of which there is one for each `stride` keys."""
    run_ends = accumulate(run.num_keys for run in runs)
    shared_ends = [
        stride * end for run, end in zip(runs, run_ends, strict=True) if run.reuse_class.role == SHARED_PREFIX
    ]
    length = sum(num_keys for num_keys, _ in history)
    for num_keys, last_use in reversed(history):
        if not last_use:
            length -= num_keys
        elif last_use.role == SHARED_PREFIX:
            break
        else:
            keys_left_behind = stride * max(0, last_use.prefix_length - length)
            has_same_end = length == last_use.overlap_length
            return Overlap(stride * length, shared_ends, stride - 1, keys_left_behind, has_same_end)
    return Overlap(stride * length, shared_ends, stride - 1)


def _split_off_tail(runs: list[ClassifiedRun], num_keys: int, reuse_class: ReuseClass) -> None:
    """Make the last `num_keys` keys of the last run a run of their own."""
    run = runs.pop()
    if run.num_keys > num_keys:
        runs.append(ClassifiedRun(run.num_keys - num_keys, run.reuse_class, run.num_reuses, run.earlier_expiry))
    runs.append(ClassifiedRun(num_keys, reuse_class))


def num_keys_in_last_chunk(keys: Sequence[bytes]) -> int:
    """Count the keys at the end that belong to one chunk. A chunk has a key for each of its groups and shards."""
    num_keys = 0
    for key in reversed(keys):
        if key[SPACE_BYTES:] != keys[-1][SPACE_BYTES:]:
            break
        num_keys += 1
    return num_keys
