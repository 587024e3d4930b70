"""The start-up check: a mover must save and restore random pages laid out like the engine's, on this very device.

A new engine, torch, Triton or driver that breaks an assumption then stops the start instead of
corrupting hits. The engine's own tensors are never touched.
"""

import mmap
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from kvlift.core.keys import KEY_BYTES
from kvlift.core.places import PAGE
from kvlift.errors import LayoutError
from kvlift.layout import Group
from kvlift.layout.layer import describe
from kvlift.transfer.chunk import ChunkFormat, StoredChunk, pages_per_chunk, round_up
from kvlift.transfer.codec import FLOATS
from kvlift.transfer.mover import ChunkBatch, ChunkRead, DeviceError, Mover
from kvlift.transfer.places import end_to_end

if TYPE_CHECKING:
    from torch import Tensor


def run(mover: Mover, group: Group, chunk_tokens: int, pack: bool) -> None:
    """Check one layer of each layout in `group`, raw and if asked packed. The mover must have no arena attached."""
    layer_by_layout = {}
    for tensors, axes in zip(group._tensors, group._axes, strict=True):
        tensor_layouts = tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors)
        layer_by_layout[axes, tensor_layouts] = (tensors, axes)

    for tensors, axes in layer_by_layout.values():
        for packed in {False, pack}:
            try:
                if _survives_round_trip(mover, group, tensors, axes, chunk_tokens, packed):
                    continue
                problem = "wrong bytes"
            except DeviceError as error:
                problem = str(error)
            raise LayoutError(f"the start-up self-check failed ({problem}) for axes {axes!r}, {describe(tensors[0])}")


def _survives_round_trip(
    mover: Mover, engine_group: Group, tensors: tuple["Tensor", ...], axes: str, chunk_tokens: int, pack: bool
) -> bool:
    """Save a chunk from the last blocks of a stand-in for one layer, and load it into the first blocks, reversed.

    One block lies between the two, and must stay as it is.
    """
    import torch

    num_pages = pages_per_chunk(engine_group, chunk_tokens)
    num_blocks = 2 * num_pages + 1
    block_axis = axes.split().index("block")
    stand_ins = [_random_like(tensor, block_axis, num_blocks) for tensor in tensors]
    group = Group([stand_ins], axes, state=engine_group.state, block_size=engine_group.block_size)
    format = ChunkFormat(group, chunk_tokens)
    source = ChunkBatch(group, format, np.array([range(num_pages + 1, num_blocks)], np.int32))
    target = ChunkBatch(group, format, np.array([range(num_pages)[::-1]], np.int32))

    actual = []
    expected = []
    for tensor in stand_ins:
        # As integers, NaNs compare equal.
        integer_dtype = getattr(torch, f"int{8 * tensor.element_size()}")
        blocks = tensor.view(integer_dtype).movedim(block_axis, 0)
        actual.append(blocks)
        expected.append(torch.cat([blocks[num_pages + 1 :].flip(0), blocks[num_pages:]]))

    mover.attach(memoryview(mmap.mmap(-1, round_up(format.raw_size, PAGE))))
    try:
        staged = mover.stage(source, [bytes(KEY_BYTES)], pack, mover.fence())
        places = end_to_end(staged.layout.sizes)
        staged.write(places).wait()
        chunk = StoredChunk(places[0], staged.layout.sizes[0], staged.layout.packed[0])
        mover.load([ChunkRead(target, [chunk], layer_ids=[0])], None, mover.fence()).wait()
    finally:
        mover.attach(None)
    return all(map(torch.equal, actual, expected))


def _random_like(tensor: "Tensor", block_axis: int, num_blocks: int) -> "Tensor":
    """Return random values on `tensor`'s device, with its shape and its order of axes, but only `num_blocks` blocks."""
    import torch

    shape = list(tensor.shape)
    shape[block_axis] = num_blocks
    outermost_first = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    memory_shape = [shape[axis] for axis in outermost_first]
    # A generator of our own, so that the program's random numbers don't depend on whether it uses kvlift.
    random = np.random.default_rng(0)
    if str(tensor.dtype).removeprefix("torch.") in FLOATS:
        values = torch.from_numpy(random.standard_normal(memory_shape, np.float32)).to(tensor.dtype)
    else:
        random_bytes = random.integers(0, 256, prod(memory_shape) * tensor.element_size(), np.uint8)
        values = torch.from_numpy(random_bytes).view(tensor.dtype).view(memory_shape)
    return values.to(tensor.device).permute([outermost_first.index(axis) for axis in range(tensor.ndim)])
