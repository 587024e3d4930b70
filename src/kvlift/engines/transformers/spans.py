"""Shows one sequence's cache to kvlift as pages, a chunk each, in views of the same tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvlift.core.groups import NOT_HELD
from kvlift.engines.transformers.slots import Contents, Slot
from kvlift.layout import Group, PagedKV


class Span(NamedTuple):
    """What a slot holds for some chunks: their tokens in a run, or as rows the state at the end of each."""

    tensors: tuple[Tensor, ...]
    chunks: Sequence[int]


Spans = dict[Slot, Span]
"""The slots of one group hold the same chunks."""


def paged(spans: Spans, end: int, chunk: int) -> tuple[PagedKV, dict[str, list[int]]]:
    """The spans as groups of pages, each with its block table from token 0 to `end`."""
    by_group: dict[str, list[Slot]] = {}
    for slot in spans:
        by_group.setdefault(_group(slot), []).append(slot)
    groups, tables = {}, {}
    for name, slots in by_group.items():
        chunks = spans[slots[0]].chunks
        if slots[0].is_state:
            states = [state.reshape(len(chunks), -1) for slot in slots for state in spans[slot].tensors]
            groups[name] = Group(states, axes="block opaque:state", state=True, block_size=chunk)
        else:
            layers = [[_pages(tensor, len(chunks), chunk) for tensor in spans[slot].tensors] for slot in slots]
            groups[name] = Group(layers, axes="head block token dim", window=slots[0].window)
        blocks = {number: block for block, number in enumerate(chunks)}
        tables[name] = [blocks.get(number, NOT_HELD) for number in range(end // chunk)]
    return PagedKV(groups), tables


def allocate(template: Contents, end: int, chunk: int) -> Spans:
    """Uninitialised room for the chunks that each slot needs in order to go on from token `end`."""
    spans = {}
    for slot, tensors in template.items():
        if slot.is_state:
            spans[slot] = Span(tuple(t.new_empty(t.shape) for t in tensors), [end // chunk - 1])
        else:
            chunks = range(max(end - (slot.window or end), 0) // chunk, end // chunk)
            room = (t.new_empty(1, t.shape[1], len(chunks) * chunk, t.shape[3]) for t in tensors)
            spans[slot] = Span(tuple(room), chunks)
    return spans


def contents_at(spans: Spans, end: int, chunk: int) -> Contents:
    """Views of what the layers held after `end` tokens."""
    contents = {}
    for slot, (tensors, chunks) in spans.items():
        if slot.is_state:
            row = chunks.index(end // chunk - 1)
            contents[slot] = tuple(tensor[row : row + 1] for tensor in tensors)
        else:
            stop = end - chunks[0] * chunk
            contents[slot] = tuple(tensor[:, :, stop - slot.kept(end) : stop] for tensor in tensors)
    return contents


def _group(slot: Slot) -> str:
    # These names, and the order of groups and layers, are in the keys of what users have stored.
    if slot.kind == "kv":
        return f"window-{slot.window}" if slot.window else "full"
    return "state" if slot.is_state else "indexer"


def _pages(tensor: Tensor, count: int, chunk: int) -> Tensor:
    return torch.unflatten(tensor[0, :, : count * chunk], 1, (count, chunk))
