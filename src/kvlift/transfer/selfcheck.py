"""The start-up check: a mover must round-trip marked pages laid out like the engine's, on this very device.

A new engine, torch, Triton or driver that breaks an assumption then stops the start instead of
corrupting hits. The engine's own tensors are never touched.
"""

import mmap
from itertools import product
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import PAGE
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.layout.layer import describe
from kvlift.transfer.chunk import ChunkFormat, StoredChunk, round_up
from kvlift.transfer.codec import FLOATS
from kvlift.transfer.mover import ChunkBatch, ChunkRead, DeviceError, Mover
from kvlift.transfer.places import end_to_end

if TYPE_CHECKING:
    from torch import Tensor


def run(mover: Mover, group: Group, chunk_tokens: int, pack: bool) -> None:
    """Check one layer of each kind in `group`. The mover must have no arena attached."""
    kinds = {
        (axes, *((t.dtype, t.shape, t.stride()) for t in tensors)): (tensors, axes)
        for tensors, axes in zip(group._tensors, group._axes, strict=True)
    }
    for (tensors, axes), packed in product(kinds.values(), {False, pack}):
        try:
            problem = None if _round_trips(mover, group, tensors, axes, chunk_tokens, packed) else "wrong bytes"
        except DeviceError as error:
            problem = str(error)
        if problem:
            raise LayoutError(f"the start-up self-check failed ({problem}) for axes {axes!r}, {describe(tensors[0])}")


def _round_trips(
    mover: Mover, like: Group, tensors: tuple["Tensor", ...], axes: str, chunk_tokens: int, pack: bool
) -> bool:
    import torch

    pages = 1 if like.state else chunk_tokens // like.block_size
    axis = axes.split().index("block")
    copies = [_marked(tensor, axis, 2 * pages + 1) for tensor in tensors]
    group = Group([copies], axes, state=like.state, block_size=like.block_size)
    format = ChunkFormat(group, chunk_tokens)
    # From the last blocks into the first, reversed, with one in between that must stay as it is.
    source, target = np.array([[range(pages + 1, 2 * pages + 1)], [range(pages)[::-1]]], np.int32)
    bits = [copy.view(getattr(torch, f"int{8 * copy.element_size()}")).movedim(axis, 0) for copy in copies]
    expected = [torch.cat([own[pages + 1 :].flip(0), own[pages:]]) for own in bits]

    mover.attach(memoryview(mmap.mmap(-1, round_up(format.raw_size, PAGE))))
    try:
        outline, write = mover.stage(ChunkBatch(group, format, source), [bytes(KEY_BYTES)], pack, mover.fence())
        places = end_to_end(outline.sizes)
        write(places).wait()
        chunks = [*map(StoredChunk, places, outline.sizes, outline.packed)]
        mover.load([ChunkRead(ChunkBatch(group, format, target), chunks, [0])], None, mover.fence()).wait()
    finally:
        mover.attach(None)
    return all(map(torch.equal, bits, expected))


def _marked(tensor: "Tensor", axis: int, blocks: int) -> "Tensor":
    """Random values on `tensor`'s device, with its shape and its order of axes, but only `blocks` blocks."""
    import torch

    shape = [blocks if n == axis else size for n, size in enumerate(tensor.shape)]
    order = sorted(range(tensor.ndim), key=lambda n: -tensor.stride()[n])
    # Our own generator, so that the program's random numbers don't depend on whether it uses kvlift.
    random = np.random.default_rng(0)
    physical = [shape[n] for n in order]
    if str(tensor.dtype).removeprefix("torch.") in FLOATS:
        values = torch.from_numpy(random.standard_normal(physical, np.float32)).to(tensor.dtype)
    else:
        size = prod(physical) * tensor.element_size()
        values = torch.from_numpy(random.integers(0, 256, size, np.uint8)).view(tensor.dtype).view(physical)
    return values.to(tensor.device).permute([order.index(n) for n in range(tensor.ndim)])
