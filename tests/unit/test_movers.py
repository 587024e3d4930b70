"""Every mover writes the same bytes as the CPU's, reads them back, and survives any others."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift import Group
from kvlift.core.places import MAX_RUNS, PAGE
from kvlift.transfer.chunk import ChunkFormat
from kvlift.transfer.codec import FLOATS
from kvlift.transfer.cpu import CpuMover
from kvlift.transfer.places import end_to_end
from tests.support.kv import Bench, bits, gaussian

ROWS = "block token dim"
DTYPES = [getattr(torch, name) for name in FLOATS]
# The interpreter takes a third of a second a tile.
EXAMPLES = 100 if torch.cuda.is_available() else 6


def difficult(shape, dtype, seed, noise, zeros):
    """Scaled rows and channels, with a share of the values replaced by random bits and another by zeros."""
    generator = torch.Generator().manual_seed(seed)
    scales = torch.exp(torch.randn(shape[-1], generator=generator) + torch.randn(*shape[:-1], 1, generator=generator))
    values = (gaussian(shape, torch.float32, seed=seed) * scales).to(dtype)
    chance = torch.rand(shape, generator=generator)
    anything = torch.randint(-(2**15), 2**15, shape, generator=generator).to(bits(values).dtype)
    bits(values)[chance < noise] = anything[chance < noise]
    bits(values)[chance > 1 - zeros] = 0
    return values


def shredded(sizes):
    """Each chunk in as many runs as it can have, far apart and in reverse."""
    lengths = [[(-(-size // PAGE) + n) // MAX_RUNS for n in reversed(range(MAX_RUNS))] for size in sizes]
    top = sum(length + 1 for runs in lengths for length in runs)
    return [sum((((top := top - length - 1), length) for length in runs), ()) for runs in lengths]


def assert_parity(bench, device, layers, tokens, place=end_to_end):
    """Save the first half of the blocks with both movers, then load them into the second."""
    half = len(layers[0]) // 2
    reference = Bench(CpuMover(), len(bench.arena))
    reference.save(Group(layers, ROWS), range(half), tokens, True, place)
    copies = [layer.clone().to(device) for layer in layers]
    group = Group(copies, ROWS)
    bench.arena[:] = 0
    places = bench.save(group, range(half), tokens, True, place)
    assert np.array_equal(bench.arena, reference.arena)
    chunks = bench.load(group, range(half, 2 * half), tokens, places)
    for layer, copy in zip(layers, copies, strict=True):
        assert torch.equal(bits(copy[half:]).cpu(), bits(layer[:half]))
    return [chunk.packed for chunk in chunks]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_movers_store_the_same_bytes_and_restore_every_bit(any_mover, dtype):
    mover, device = any_mover
    bench = Bench(mover, 1 << 18)

    @settings(max_examples=EXAMPLES)
    @given(
        st.sampled_from([(64, 64), (16, 128), (32, 64), (63, 64), (64, 125)]),
        st.integers(0, 1000),
        st.sampled_from([0.02, 0, 0.2]),
        st.sampled_from([0.02, 0, 0.5]),
    )
    def check(shape, seed, noise, zeros):
        assert_parity(bench, device, [difficult((2, *shape), dtype, seed, noise, zeros)], shape[0])

    check()
    assert assert_parity(bench, device, [difficult((2, 64, 64), dtype, 0, 0.01, 0.01)], 64) == [True]


def test_one_job_mixes_packed_and_raw_chunks_and_layers_over_shredded_places(any_mover):
    mover, device = any_mover
    layers = [gaussian((6, 16, 256)), gaussian((6, 16, 132), torch.uint8), gaussian((6, 16, 64), torch.float16)]
    layers[0][1] = difficult((16, 256), torch.bfloat16, 0, noise=1, zeros=0)
    assert assert_parity(Bench(mover, 1 << 18), device, layers, 16, shredded) == [True, False, True]


@pytest.mark.parametrize("min_dma_bytes", [0, 1 << 30], ids=["by DMA", "by kernel"])
@pytest.mark.parametrize("slot_bytes", [6 << 10, 40 << 10], ids=["chunks above a slot", "two to a slot"])
def test_steps_may_be_cut_anywhere_and_be_copied_by_dma_or_kernel(any_mover, slot_bytes, min_dma_bytes):
    mover, device = any_mover
    if isinstance(mover, CpuMover):
        pytest.skip("only the CUDA mover has a ring")
    mover._load_direction = mover._load_direction._replace(slot_bytes=slot_bytes, min_dma_bytes=min_dma_bytes)
    mover._save_direction = mover._save_direction._replace(slot_bytes=slot_bytes, min_dma_bytes=min_dma_bytes)
    layers = [gaussian((6, 16, 64)), *gaussian((3, 6, 16, 64), torch.float32)]
    assert assert_parity(Bench(mover, 1 << 18), device, layers, 16, shredded) == [True] * 3


def test_a_range_of_layers_leaves_the_others_alone(any_mover):
    mover, device = any_mover
    bench, layers = Bench(mover, 1 << 18), gaussian((4, 4, 16, 64), device=device)
    group, expected = Group(layers, ROWS), layers.clone()
    for pack in (False, True):
        places = bench.save(group, [0, 1], 16, pack, shredded)
        layers[:, 2:] = expected[:, 2:] = 0
        expected[1:3, 2:] = layers[1:3, :2]
        bench.load(group, [2, 3], 16, places, range(1, 3))
        assert torch.equal(layers, expected)


def test_blocks_that_are_not_held_are_skipped(any_mover):
    mover, device = any_mover
    bench, whole = Bench(mover, 1 << 18), gaussian((9, 16, 64), device=device)
    group, expected = Group([whole[1:]], ROWS), whole.clone()
    for pack in (False, True):
        whole[7:] = 0
        expected[7:] = whole[3:5]
        bench.load(group, [-1, -1, 6, 7], 64, bench.save(group, range(4), 64, pack))
        assert torch.equal(whole, expected)


def test_a_damaged_chunk_is_refused_or_stays_within_its_blocks(any_mover):
    mover, device = any_mover
    bench, whole = Bench(mover, 1 << 16), gaussian((2, 5, 16, 128), device=device)
    group = Group(whole, ROWS)
    places = bench.save(group, [0], 16, True)
    intact, before = bench.arena.copy(), whole.clone()
    offsets = [*ChunkFormat(group, 16).offsets(intact.tobytes()), bench.load(group, [2], 16, places)[0].size]

    @settings(max_examples=2 * EXAMPLES)
    @given(
        st.one_of(st.sampled_from([*offsets[:2], 64, 104]), st.integers(0, offsets[0]), st.integers(0, offsets[-1])),
        st.sampled_from([1, 4, 8192]),
        st.sampled_from([0x00, 0xFF, 0x7F, 0xDB, None]),
        st.sampled_from([None, range(1), range(1, 2)]),
    )
    def check(start, length, byte, layers):
        bench.arena[:] = intact
        noise = np.random.default_rng(start).integers(0, 256, length, np.uint8)
        bench.arena[start : start + length] = noise if byte is None else byte
        bench.load(group, [2], 16, places, layers)
        assert torch.equal(whole[:, [0, 1, 3, 4]], before[:, [0, 1, 3, 4]])

    check()


@pytest.mark.parametrize("layers", [None, range(5)], ids=["whole", "by layer"])
@pytest.mark.parametrize("place", [end_to_end, shredded])
@pytest.mark.parametrize("pack", [False, True], ids=["raw", "packed"])
@pytest.mark.parametrize(("chunks", "width"), [(2, 180224), (200, 2048)], ids=["chunks above a slot", "many to a slot"])
@pytest.mark.gpu
def test_jobs_many_times_the_ring(chunks, width, pack, place, layers):
    from kvlift.transfer import mover_for

    tensor = torch.randn(5, 2 * chunks, 64, width, dtype=torch.bfloat16, device="cuda")
    bench, group = Bench(mover_for(tensor.device, pin=True), 320 << 20), Group(tensor, ROWS)
    places = bench.save(group, range(chunks), 64, pack, place)
    bench.load(group, range(chunks, 2 * chunks), 64, places, layers)
    bench.mover.close()
    assert torch.equal(tensor[:, :chunks], tensor[:, chunks:])
