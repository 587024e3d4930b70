"""Joins the caches of single sequences into that of a left-padded batch.

Rows hit at different lengths, and padding in mid-row would count towards a window and run through a
convolution. So each prompt is restored and prefilled alone, and only decoding is batched.
"""

from torch import Tensor

from kvlift.engines.transformers.slots import CacheTensors, LayerSlot


def make_padded_batch(template: CacheTensors, num_rows: int, num_tokens: int) -> CacheTensors:
    """Return a batch whose tokens are all padding. It is all zeros, which is also the state before any token."""

    def zeros_like(slot: LayerSlot, example: Tensor) -> Tensor:
        if slot.is_state:
            return example.new_zeros(num_rows, *example.shape[1:])
        _, num_heads, _, width = example.shape
        return example.new_zeros(num_rows, num_heads, slot.num_kept(num_tokens), width)

    batch = {}
    for slot, examples in template.items():
        batch[slot] = tuple(zeros_like(slot, example) for example in examples)
    return batch


def fill_rows(batch: CacheTensors, rows: slice, sequence: CacheTensors) -> None:
    """Copy one sequence into each of `rows`."""
    for slot, tensors in sequence.items():
        for target, source in zip(batch[slot], tensors, strict=True):
            if slot.is_state:
                target[rows] = source
                continue
            num_tokens = source.shape[2]
            if slot.kind == "compacted":
                target[rows, :, :num_tokens] = source
            else:
                target[rows, :, -num_tokens:] = source
