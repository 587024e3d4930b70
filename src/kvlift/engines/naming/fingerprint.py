"""Naming weights by the bytes that they have in memory now, without copying them off their GPU.

It tells apart weights that differ by accident, and is no defence against a crafted collision.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from hashlib import sha256

import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from kvlift.units import MIB

COPY_BYTES = 16 * MIB
"""A tensor that can't be read in place is copied in parts of at most this size."""
_ALIGNMENT = 16


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """64 hex digits that cover each tensor's name, dtype, shape and bytes. They differ between a CPU and a GPU."""
    headers = [(name, tensor.dtype, *tensor.shape) for name, tensor in tensors.items()]
    total = sha256(ascii(headers).encode())
    parts_by_gpu: dict[torch.device, list[Tensor]] = defaultdict(list)
    for tensor in tensors.values():
        for part, is_copy in _contiguous_parts(tensor):
            if not part.is_cuda:
                total.update(_checksum_on_cpu(part))
            elif is_copy:
                # A copy is read at once, so that only one takes memory at a time.
                total.update(_checksums_on_gpu([part]))
            else:
                parts_by_gpu[part.device].append(part)
    for parts in parts_by_gpu.values():
        total.update(_checksums_on_gpu(parts))
    return total.hexdigest()


def _checksum_on_cpu(part: Tensor) -> bytes:
    flat = part.detach().cpu().as_strided((part.numel(),), (1,))
    return xxh3_64_digest(flat.view(torch.uint8).numpy().data)


def _checksums_on_gpu(parts: list[Tensor]) -> bytes:
    # Imported here because Triton comes only with torch's CUDA builds.
    from kvlift.transfer.cuda.checksums import checksums
    from kvlift.transfer.cuda.driver import driver_for

    memory_ranges = [(part.data_ptr(), part.nbytes) for part in parts]
    return checksums(driver_for(parts[0].device), memory_ranges)


def _contiguous_parts(tensor: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """The tensor's values in contiguous tensors at aligned addresses, each with whether it is a copy."""
    # Quantisation libraries wrap their plain tensors in a subclass that has no memory of its own.
    if hasattr(tensor, "__tensor_flatten__"):
        inner_names = tensor.__tensor_flatten__()[0]
        for name in inner_names:
            yield from _contiguous_parts(getattr(tensor, name))
        return
    if tensor.is_meta or not tensor.numel():
        return
    if not tensor.is_contiguous():
        # It is read in the order of memory, so that a transposed matrix is not copied.
        dims_by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor = tensor.detach().permute(dims_by_stride)
    is_aligned = not tensor.is_cuda or tensor.data_ptr() % _ALIGNMENT == 0
    if tensor.is_contiguous() and is_aligned:
        yield tensor, False
    elif tensor.nbytes <= COPY_BYTES:
        yield tensor.detach().clone(memory_format=torch.contiguous_format), True
    else:
        longest_dim = max(range(tensor.ndim), key=tensor.size)
        for half in tensor.detach().chunk(2, dim=longest_dim):
            yield from _contiguous_parts(half)
