"""Shows one sequence's cache to kvlift as a `PagedKV` whose blocks are whole chunks, in views of the same tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvlift.core.groups import NO_BLOCK
from kvlift.engines.transformers.slots import CacheTensors, LayerSlot
from kvlift.layout import Group, PagedKV


class ChunkSpan(NamedTuple):
    """What one slot holds for some of a sequence's chunks."""

    tensors: tuple[Tensor, ...]
    """The chunks' tokens, one after another. For a state: a row for each chunk, with the state at that chunk's end."""
    chunk_indexes: Sequence[int]


Spans = dict[LayerSlot, ChunkSpan]
"""The slots of one KV group hold the same chunks."""


def as_paged_kv(spans: Spans, num_tokens: int, chunk_tokens: int) -> tuple[PagedKV, dict[str, list[int]]]:
    """Return the spans as KV groups, and each group's block table for the sequence's first `num_tokens`."""
    slots_by_group: dict[str, list[LayerSlot]] = {}
    for slot in spans:
        slots_by_group.setdefault(_group_name(slot), []).append(slot)

    groups = {}
    block_tables = {}
    for name, slots in slots_by_group.items():
        group_spans = [spans[slot] for slot in slots]
        if slots[0].is_state:
            groups[name] = _state_group(group_spans, chunk_tokens)
        else:
            groups[name] = _attention_group(group_spans, chunk_tokens, slots[0].window)
        block_by_chunk = {chunk: block for block, chunk in enumerate(group_spans[0].chunk_indexes)}
        block_tables[name] = [block_by_chunk.get(chunk, NO_BLOCK) for chunk in range(num_tokens // chunk_tokens)]
    return PagedKV(groups), block_tables


def allocate_spans(template: CacheTensors, num_tokens: int, chunk_tokens: int) -> Spans:
    """Return uninitialised room for the chunks that each slot needs in order to go on after `num_tokens`."""
    num_chunks = num_tokens // chunk_tokens
    spans = {}
    for slot, examples in template.items():
        if slot.is_state:
            states = tuple(example.new_empty(example.shape) for example in examples)
            spans[slot] = ChunkSpan(states, [num_chunks - 1])
            continue
        first_token = 0
        if slot.window:
            first_token = max(num_tokens - slot.window, 0)
        chunk_indexes = range(first_token // chunk_tokens, num_chunks)
        tensors = []
        for example in examples:
            _, num_heads, _, width = example.shape
            tensors.append(example.new_empty(1, num_heads, len(chunk_indexes) * chunk_tokens, width))
        spans[slot] = ChunkSpan(tuple(tensors), chunk_indexes)
    return spans


def tensors_after(spans: Spans, num_tokens: int, chunk_tokens: int) -> CacheTensors:
    """Return views of what the layers held after `num_tokens`."""
    tensors_by_slot = {}
    for slot, span in spans.items():
        if slot.is_state:
            row = span.chunk_indexes.index(num_tokens // chunk_tokens - 1)
            tensors_by_slot[slot] = tuple(tensor[row : row + 1] for tensor in span.tensors)
        else:
            stop = num_tokens - span.chunk_indexes[0] * chunk_tokens
            start = stop - slot.num_kept(num_tokens)
            tensors_by_slot[slot] = tuple(tensor[:, :, start:stop] for tensor in span.tensors)
    return tensors_by_slot


def _group_name(slot: LayerSlot) -> str:
    # These names, and the order of groups and layers, are in the keys of what users have stored.
    if slot.is_state:
        return "state"
    if slot.kind != "kv":
        return "indexer"
    if slot.window:
        return f"window-{slot.window}"
    return "full"


def _state_group(spans: Sequence[ChunkSpan], chunk_tokens: int) -> Group:
    num_chunks = len(spans[0].chunk_indexes)
    states: list[Tensor] = []
    for span in spans:
        states.extend(state.reshape(num_chunks, -1) for state in span.tensors)
    return Group(states, axes="block opaque:state", state=True, block_size=chunk_tokens)


def _attention_group(spans: Sequence[ChunkSpan], chunk_tokens: int, window: int | None) -> Group:
    num_chunks = len(spans[0].chunk_indexes)

    def as_blocks(tensor: Tensor) -> Tensor:
        whole_chunks = tensor[0, :, : num_chunks * chunk_tokens]
        return torch.unflatten(whole_chunks, 1, (num_chunks, chunk_tokens))

    layers = [list(map(as_blocks, span.tensors)) for span in spans]
    return Group(layers, axes="head block token dim", window=window)
