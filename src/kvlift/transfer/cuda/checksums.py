"""Checksums of GPU memory, at the speed of that memory: one launch reads any number of tensors."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from kvlift.transfer.cuda.addressing import aligned_pointer, pointer
from kvlift.transfer.cuda.driver import CudaDriver
from kvlift.units import MIB

PIECE_BYTES = MIB
WARPS = 8
PAIRS = 1024
"""The pairs of 64-bit words that a program reads at once."""


@triton.jit
def _mix(state):
    """SplitMix64's output function, which maps different values to different ones."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def checksum_pieces(pieces, sums, PAIRS: tl.constexpr):
    """Each program sums one piece, whose address and size are its row of `pieces`."""
    piece = pointer(pieces, tl.int64) + 2 * tl.program_id(0)
    address = tl.load(piece)
    size = tl.load(piece + 1).to(tl.int32)
    pair = tl.arange(0, PAIRS)[:, None]
    word = tl.arange(0, 2)[None, :]
    # Each position has a state of its own, so that moving a value changes the sum.
    states = _mix((2 * pair + word + 1).to(tl.uint64))
    num_pairs = size // 16
    first_pair = 0
    while first_pair < num_pairs:
        words = aligned_pointer(address + 16 * (first_pair + pair).to(tl.int64), tl.uint64, 16) + word
        states = _mix(states ^ tl.load(words, mask=first_pair + pair < num_pairs, other=0))
        first_pair += PAIRS
    byte = tl.arange(0, 16)
    tail = tl.load(pointer(address, tl.uint8) + 16 * num_pairs + byte, mask=byte < size % 16, other=0)
    tail_sum = tl.sum(_mix(tail.to(tl.uint64) + 256 * byte.to(tl.uint64)))
    tl.store(pointer(sums, tl.uint64) + tl.program_id(0), tl.sum(states) + tail_sum)


def checksums(driver: CudaDriver, spans: Sequence[tuple[int, int]]) -> bytes:
    """Return 8 bytes for each MiB of each span. They are read behind the work on the caller's stream.

    A span is an address, which must be a multiple of 16, and a size.
    """
    addresses, sizes = np.array(spans, np.int64).T
    piece_counts = -(-sizes // PIECE_BYTES)
    first_pieces = piece_counts.cumsum() - piece_counts
    offsets_in_span = PIECE_BYTES * (np.arange(piece_counts.sum()) - np.repeat(first_pieces, piece_counts))
    piece_addresses = np.repeat(addresses, piece_counts) + offsets_in_span
    piece_sizes = np.minimum(np.repeat(sizes, piece_counts) - offsets_in_span, PIECE_BYTES)
    with driver:
        pieces = driver.upload(np.stack([piece_addresses, piece_sizes], axis=1))
        sums = pieces.new_empty(len(pieces))
        kernel = driver.load_kernel(checksum_pieces, WARPS, PAIRS=PAIRS)
        driver.current_stream().launch(kernel, len(pieces), 1, [pieces.data_ptr(), sums.data_ptr()])
    return sums.cpu().numpy().tobytes()
