"""Between one group's block table and its chunks: which blocks a load fills, and which a save can take."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvlift.core.groups import NO_BLOCK, KVGroupSpec, ceil_div


class ChunksToLoad(NamedTuple):
    chunks: range
    block_ids: list[int]


def blocks_of(spec: KVGroupSpec, block_table: Sequence[int], chunks: Iterable[int]) -> list[int]:
    """The blocks that are stored of these chunks."""
    blocks_per_chunk = spec.blocks_per_chunk
    num_stored = spec.stored_blocks_per_chunk
    if isinstance(chunks, range) and num_stored == blocks_per_chunk:
        return [*block_table[chunks.start * blocks_per_chunk : chunks.stop * blocks_per_chunk]]
    block_ids: list[int] = []
    for chunk in chunks:
        end = (chunk + 1) * blocks_per_chunk
        block_ids += block_table[end - num_stored : end]
    return block_ids


def chunks_to_load(
    spec: KVGroupSpec, block_table: Sequence[int], start_token: int, end_token: int
) -> ChunksToLoad | None:
    """What to load for the tokens in this range. None if that would leave one of their blocks unwritten.

    Blocks before `start_token` belong to other requests too, so they are left alone even within a chunk.
    """
    if spec.is_state and end_token % spec.chunk_tokens:
        return None
    hit_chunks = ceil_div(end_token, spec.chunk_tokens)
    start_block = start_token // spec.block_size
    end_block = ceil_div(end_token, spec.block_size)
    to_fill = [NO_BLOCK] * start_block
    to_fill += block_table[start_block:end_block]
    to_fill += [NO_BLOCK] * (hit_chunks * spec.blocks_per_chunk - end_block)
    first_chunk = max(start_token // spec.chunk_tokens, spec.needed_chunks(hit_chunks).start)
    chunks = range(first_chunk, hit_chunks)
    block_ids = blocks_of(spec, to_fill, chunks)
    if _count_blocks(block_ids) != _count_blocks(to_fill):
        return None
    return ChunksToLoad(chunks, block_ids)


def chunks_to_save(
    spec: KVGroupSpec, block_table: Sequence[int], is_saved: bytearray, hit_lengths: Sequence[int]
) -> list[int]:
    """The chunks that hits of these ascending lengths need, that aren't saved, and that are whole in the table."""
    candidates: Iterable[int]
    if spec.lookback_tokens is None or isinstance(hit_lengths, range):
        first_unsaved = (is_saved + b"\0").find(0)
        # A window's freed blocks lead its table, so there is nothing to find among them.
        num_freed = bisect_left(block_table, True, key=lambda block_id: block_id != NO_BLOCK)
        candidates = range(max(first_unsaved, num_freed // spec.blocks_per_chunk), hit_lengths[-1])
    else:
        candidates = sorted({chunk for length in hit_lengths for chunk in spec.needed_chunks(length)})
    unsaved = [chunk for chunk in candidates if not is_saved[chunk]]
    # One check for all of them is much faster, and nearly always enough.
    if _are_whole(spec, block_table, unsaved):
        return unsaved
    return [chunk for chunk in unsaved if _are_whole(spec, block_table, [chunk])]


def _are_whole(spec: KVGroupSpec, block_table: Sequence[int], chunks: Sequence[int]) -> bool:
    return _count_blocks(blocks_of(spec, block_table, chunks)) == len(chunks) * spec.stored_blocks_per_chunk


def _count_blocks(block_ids: list[int]) -> int:
    return len(block_ids) - block_ids.count(NO_BLOCK)
