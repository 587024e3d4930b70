"""Every mover writes the same bytes as the CPU's, reads them back, and survives any others."""

from hashlib import sha256

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift import Group
from kvlift.core.places import MAX_RUNS, PAGE
from kvlift.transfer.chunk import FRONT, ChunkFormat, Packing, Segment
from kvlift.transfer.codec import FLOATS
from kvlift.transfer.cpu import CpuMover
from kvlift.transfer.places import end_to_end
from tests.support.kv import Bench, bits, gaussian

ROWS = "block token dim"
E4M3 = torch.float8_e4m3fn
DTYPES = [getattr(torch, name) for name in FLOATS if name != "float8_e4m3fn"]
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


def fp8_of_every_kind(rows, channels):
    """e4m3 channels of all scales and means, with a few outliers, and strips of zeros and of random bits."""
    random = np.random.default_rng(0)
    scales = 2 ** random.uniform(-11, 8, channels)
    values = scales * (random.standard_normal((rows, channels)) + 3 * random.standard_normal(channels) ** 3)
    patterns = torch.from_numpy(values.clip(-448, 448)).to(E4M3).view(torch.uint8).numpy()
    is_random = random.random((rows, channels)) < 0.01
    is_random[:, 8:16] = True
    patterns[is_random] = random.integers(0, 256, is_random.sum())
    patterns[:, 20:24] = 0
    return torch.from_numpy(patterns).view(E4M3)


def pack_as_formerly(monkeypatch):
    """Have saves pack e4m3 as they did before it had a codec of its own."""
    monkeypatch.setattr(Segment, "codec", property(lambda segment: segment.former_codec))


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
    return [chunk.packing for chunk in chunks]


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


@pytest.mark.parametrize(
    ("tokens", "block_size", "channels"), [(16, 16, 64), (16, 4, 127), (64, 1, 576), (257, 257, 128), (256, 16, 125)]
)
def test_all_movers_store_the_same_fp8_bytes_and_restore_every_bit(any_mover, tokens, block_size, channels):
    mover, device = any_mover
    if tokens > 16 and device == "cpu" and not isinstance(mover, CpuMover):
        pytest.skip("the interpreter takes over a tenth of a second for each row of a tile")
    values = fp8_of_every_kind(2 * tokens, channels).view(-1, block_size, channels)
    # The second layer keeps the chunk packed, which a tile of so few rows would not.
    layers = [values, torch.zeros(len(values), block_size, 64, dtype=torch.bfloat16)]
    bench = Bench(mover, 1 << 18)
    assert_parity(bench, device, layers, tokens)
    assert FRONT.unpack_from(bench.arena)[2] == 2


def test_fp8_that_an_earlier_release_packed_loads_beside_new_chunks(any_mover, monkeypatch):
    mover, device = any_mover
    random = np.random.default_rng(0)
    patterns = random.integers(40, 64, (4, 16, 128), np.uint8)
    patterns.flat[::29] = random.integers(0, 256, len(patterns.flat[::29]), np.uint8)
    pool = torch.from_numpy(patterns).view(E4M3)
    writer = Bench(CpuMover(), 2 * PAGE)
    with monkeypatch.context() as patch:
        pack_as_formerly(patch)
        places = writer.save(Group([pool], ROWS), [0], 16, True)
    assert sha256(writer.arena).hexdigest()[:16] == "6a0495d765b64a72"
    places += writer.save(Group([pool], ROWS), [1], 16, True, lambda sizes: end_to_end([PAGE, *sizes])[1:])

    pool = pool.to(device)
    bench = Bench(mover, 2 * PAGE)
    bench.arena[:] = writer.arena
    chunks = bench.load(Group([pool], ROWS), [2, 3], 16, places)
    assert [chunk.packing for chunk in chunks] == [Packing.FORMER, Packing.PACKED]
    assert torch.equal(bits(pool[2:]), bits(pool[:2]))


def test_a_damaged_fp8_tile_reads_only_its_chunk_and_writes_only_its_blocks(any_mover, monkeypatch):
    mover, device = any_mover
    pool = gaussian((3, 16, 128), E4M3)
    writer = Bench(CpuMover(), PAGE)
    places = writer.save(Group([pool], ROWS), [0], 16, True)
    bench = Bench(mover, PAGE)
    bench.arena[:] = writer.arena
    # Zeros are the longest codes. The tile's offset and its strips' lengths lead beyond the chunk's end.
    bench.arena[128:] = 0
    bench.arena[128:132] = [0, 15, 0, 0]
    bench.arena[PAGE - 256 : PAGE - 224] = 251
    damaged = pool.clone().to(device)
    if device == "cpu" and not isinstance(mover, CpuMover):
        forbid_reads_behind_the_first_page(mover, monkeypatch)
    assert all(bench.load(Group([damaged], ROWS), [1], 16, places))
    assert torch.equal(bits(damaged[::2]).cpu(), bits(pool[::2]))


def forbid_reads_behind_the_first_page(mover, monkeypatch):
    """Fail if an interpreted kernel reads any of the load ring but its first page."""
    from triton.runtime.interpreter import InterpreterBuilder

    ring = mover._load_ring._memory
    load = InterpreterBuilder.create_masked_load

    def checked_load(builder, pointers, mask, *arguments, **options):
        offsets = pointers.data[mask.data].astype(np.int64) - ring.data_ptr()
        assert not np.any((offsets >= PAGE) & (offsets < len(ring)))
        return load(builder, pointers, mask, *arguments, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)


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
