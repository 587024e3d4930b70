"""Joins the caches of single sequences into that of a left-padded batch.

Rows hit at different lengths, and padding in mid-row would count towards a window and run through a
convolution. So each prompt is restored and prefilled alone, and only decoding is batched.
"""

from torch import Tensor

from kvlift.engines.transformers.slots import Contents, Slot


def padding(template: Contents, rows: int, length: int) -> Contents:
    """A batch of `length` tokens that are all padding. Zeros are also the state before any token."""

    def zeros(slot: Slot, like: Tensor) -> Tensor:
        shape = like.shape[1:] if slot.is_state else (like.shape[1], slot.kept(length), like.shape[3])
        return like.new_zeros(rows, *shape)

    return {slot: tuple(zeros(slot, like) for like in tensors) for slot, tensors in template.items()}


def fill(batch: Contents, rows: slice, sequence: Contents) -> None:
    """Copy one sequence into each of `rows`."""
    for slot, tensors in sequence.items():
        for target, source in zip(batch[slot], tensors, strict=True):
            if slot.is_state:
                target[rows] = source
            elif slot.kind == "compacted":
                target[rows, :, : source.shape[2]] = source
            else:
                target[rows, :, -source.shape[2] :] = source
