"""Naming weights by the bytes that they have in memory now, without copying them off their device.

It tells apart weights that differ by accident, and is no defence against a crafted collision.
"""

from collections.abc import Iterator, Mapping
from hashlib import sha256

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

SLAB_BYTES = 16 << 20
"""How much of a tensor is read at a time. A GPU needs three times as much to spare, for the length of the call."""

# SplitMix64's constants, as signed integers.
_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
_MULTIPLIERS = 0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64)


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """64 hex digits that cover each tensor's name, dtype, shape and bytes. They differ between a CPU and a GPU."""
    shapes = [(name, str(tensor.dtype), tuple(tensor.shape)) for name, tensor in tensors.items()]
    cpu_hashes: list[int] = []
    device_sums: dict[torch.device, _DeviceSums] = {}
    for tensor in tensors.values():
        for slab in _slabs(tensor):
            if slab.device.type == "cpu":
                cpu_hashes.append(xxh3_64_intdigest(slab.numpy().data))
                continue
            if slab.device not in device_sums:
                device_sums[slab.device] = _DeviceSums(slab.device)
            device_sums[slab.device].add(slab)
    sums = [own.result() for own in device_sums.values()]
    return sha256(ascii((shapes, cpu_hashes, sums)).encode()).hexdigest()


class _DeviceSums:
    """A sum for each slab, in which every 32-bit word is multiplied by a 64-bit factor of its position.

    A changed word always changes the sum. Several changes cancel with a chance of at most 2**-32.
    """

    def __init__(self, device: torch.device) -> None:
        factors = torch.arange(1, SLAB_BYTES // 8 + 1, device=device).mul_(_GOLDEN)
        for multiplier in _MULTIPLIERS:
            factors.bitwise_xor_(factors >> 30).mul_(multiplier)
        self._factors = factors.bitwise_or_(1)
        self._products = torch.empty_like(factors)
        self._sums: list[Tensor] = []

    def add(self, slab: Tensor) -> None:
        if len(slab) % 4 or slab.storage_offset() % 4:
            slab = torch.cat([slab, slab.new_zeros(-len(slab) % 4)])
        for words in torch.split(slab.view(torch.int32), len(self._factors)):
            products = torch.mul(words, self._factors[: len(words)], out=self._products[: len(words)])
            self._sums.append(products.sum())

    def result(self) -> list[int]:
        return torch.stack(self._sums).tolist()


def _slabs(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor's bytes in pieces: views, unless there are gaps between its values."""
    tensor = tensor.detach()
    # Quantisation libraries wrap their plain tensors in a subclass that has no memory of its own.
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _slabs(getattr(tensor, name))
        return
    if tensor.is_meta or not tensor.numel():
        return
    # In the order of memory, so that a transposed matrix is not copied.
    tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_contiguous():
        yield from torch.split(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8), SLAB_BYTES)
    elif tensor.nbytes <= SLAB_BYTES:
        yield from _slabs(tensor.contiguous())
    else:
        for half in tensor.chunk(2, dim=max(range(tensor.ndim), key=tensor.size)):
            yield from _slabs(half)
