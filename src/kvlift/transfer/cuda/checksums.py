"""Checksums of GPU memory, at the speed of that memory: one launch reads any number of tensors."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl

from kvlift.transfer.cuda.copying import aligned, pointer
from kvlift.transfer.cuda.driver import Driver
from kvlift.units import MIB

PIECE_BYTES = MIB
WARPS, PAIRS = 8, 1024


@triton.jit
def _mix(state):
    """SplitMix64's output function, which maps different values to different ones."""
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


@triton.jit
def checksum_pieces(pieces, sums, PAIRS: tl.constexpr):
    """A program reads one piece, given by its address and size, in pairs of 64-bit words."""
    row = pointer(pieces, tl.int64) + 2 * tl.program_id(0)
    address, size = tl.load(row), tl.load(row + 1).to(tl.int32)
    pair, word = tl.arange(0, PAIRS)[:, None], tl.arange(0, 2)[None, :]
    # Each position has a state of its own, so that moving a value changes the sum.
    states = _mix((2 * pair + word + 1).to(tl.uint64))
    whole_pairs, first = size // 16, 0
    while first < whole_pairs:
        words = aligned(address + 16 * (first + pair).to(tl.int64), tl.uint64, 16) + word
        states = _mix(states ^ tl.load(words, mask=first + pair < whole_pairs, other=0))
        first += PAIRS
    byte = tl.arange(0, 16)
    rest = tl.load(pointer(address, tl.uint8) + 16 * whole_pairs + byte, mask=byte < size % 16, other=0)
    rest_sum = tl.sum(_mix(rest.to(tl.uint64) + 256 * byte.to(tl.uint64)))
    tl.store(pointer(sums, tl.uint64) + tl.program_id(0), tl.sum(states) + rest_sum)


def checksums(driver: Driver, spans: Sequence[tuple[int, int]]) -> bytes:
    """8 bytes for each MiB of each span, read behind the caller's stream.

    A span is an address, which must be a multiple of 16, and a size.
    """
    addresses, sizes = np.array(spans, np.int64).T
    counts = -(-sizes // PIECE_BYTES)
    offsets = PIECE_BYTES * (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))
    piece_sizes = np.minimum(np.repeat(sizes, counts) - offsets, PIECE_BYTES)
    with driver:
        pieces = driver.upload(np.stack([np.repeat(addresses, counts) + offsets, piece_sizes], axis=1))
        sums = pieces.new_empty(len(pieces))
        kernel = driver.kernel(checksum_pieces, WARPS, PAIRS=PAIRS)
        driver.callers_stream().launch(kernel, len(pieces), 1, [pieces.data_ptr(), sums.data_ptr()])
    return sums.cpu().numpy().tobytes()
