"""A load by layer over batched DMA: which bytes it copies, and which thread enqueues them."""

import threading

import numpy as np
import pytest
import torch

from kvlift import Group
from kvlift.core.places import MAX_RUNS, PAGE
from kvlift.transfer.chunk import ENTRY, FRONT, ChunkFormat, StoredChunk
from kvlift.transfer.cpu import CpuMover
from kvlift.transfer.cuda import group_transfer, layer_dmas, load_queue
from kvlift.transfer.cuda.layer_dmas import LayerDmas
from kvlift.transfer.mover import ChunkRead, DeviceError
from kvlift.transfer.places import byte_ranges, end_to_end
from tests.support.kv import Bench, gaussian

ROWS = "block token dim"
PIECE = 4 * PAGE


def scattered_place(random, size):
    """In any number of runs, anywhere."""
    num_pages = -(-size // PAGE)
    cuts = sorted(random.integers(1, num_pages + 1, random.integers(MAX_RUNS)).tolist())
    lengths = [length for length in np.diff([0, *cuts, num_pages]).tolist() if length]
    runs = [(int(random.integers(1000)), length) for length in lengths]
    return sum(runs + [(0, 0)] * (MAX_RUNS - len(runs)), ())


@pytest.mark.parametrize("is_damaged", [False, True], ids=["sound", "damaged"])
def test_the_dmas_carry_each_layer_and_stay_within_a_chunk_a_pinned_piece_and_the_slot(is_damaged, monkeypatch):
    monkeypatch.setattr(layer_dmas, "PIECE_BYTES", PIECE)
    format = ChunkFormat(Group(torch.empty(6, 1, 16, 256, dtype=torch.bfloat16), ROWS), 16)
    random = np.random.default_rng(0)
    for _ in range(100):
        layer_bytes = 128 * random.integers(44, 64, (5, 6))
        bounds = format.header_bytes + np.pad(layer_bytes.cumsum(1), ((0, 0), (1, 0)))
        chunks = [StoredChunk(scattered_place(random, size), size, True) for size in bounds[:, -1].tolist()]
        headers = bytearray(5 * format.header_bytes)
        offsets = np.ndarray((5, 6), "<u4", headers, FRONT.size, (format.header_bytes, ENTRY.size))
        offsets[:] = random.integers(0, 2 ** random.choice([16, 32]), (5, 6)) if is_damaged else bounds[:, :-1]
        bounds[:, 0] = 0
        edges = sorted(random.choice(7, 3, replace=False).tolist())
        layer_ranges = [range(*edges[:2]), range(*edges[1:])]
        dmas = LayerDmas(format, chunks, bytes(headers), layer_ranges)
        in_slot = range(int(random.integers(3)), int(random.integers(3, 6)))
        part_offsets = np.cumsum([0, *dmas.slot_lengths[in_slot]])

        for layers in layer_ranges:
            sources = np.full(part_offsets[-1], -1)
            for arena_offset, slot_offset, size in zip(*dmas.batch(in_slot, layers), strict=True):
                assert arena_offset // PIECE == (arena_offset + size - 1) // PIECE
                assert 0 <= slot_offset < slot_offset + size <= len(sources)
                sources[slot_offset : slot_offset + size] = range(arena_offset, arena_offset + size)
            for index, part in zip(in_slot, np.split(sources, part_offsets[1:-1]), strict=True):
                runs = byte_ranges(chunks[index].place, 0, chunks[index].size)
                in_arena = np.concatenate([np.arange(start, start + length) for start, length in runs])
                assert len(part) >= format.segments[0].min_bytes(format.segments[0].codec)
                assert len(part) < layer_dmas.max_range_bytes(format, range(max(map(len, layer_ranges)))) + 128
                if is_damaged:
                    assert np.isin(part[part >= 0], in_arena).all()
                else:
                    expected = in_arena[bounds[index, layers.start] : bounds[index, layers.stop]]
                    assert np.array_equal(part[: len(expected)], expected)


@pytest.fixture
def by_layer(any_mover, monkeypatch):
    """A CUDA mover that takes each tiny layer in a batch of its own, and leaves all but the first to its thread."""
    mover, device = any_mover
    if isinstance(mover, CpuMover):
        pytest.skip("only the CUDA mover has DMA")
    for name in ("MIN_LAYER_RANGE_BYTES", "MIN_BATCHED_DMA_BYTES"):
        monkeypatch.setattr(group_transfer, name, 1)
    monkeypatch.setattr(group_transfer, "MIN_BATCHED_CHUNK_BYTES", 0)
    monkeypatch.setattr(load_queue, "CALLER_DMAS", 1)
    monkeypatch.setattr(load_queue, "BURST_STEPS", 1)
    return Bench(mover, 1 << 18), gaussian((3, 6, 16, 64), device=device)


def start_load(bench, group, blocks, places, layers):
    batch = bench._batch(group, blocks, 16)
    chunks = [batch.format.inspect(bench.arena.data, place, bench.KEY) for place in places]
    return bench.mover.load([ChunkRead(batch, chunks, range(3))], layers, bench.mover.fence())


def intercept_batches(bench, monkeypatch, before_batch):
    stream = bench.mover._load_ring.fill_stream
    copy_batch = stream.copy_batch
    monkeypatch.setattr(stream, "copy_batch", lambda *arrays: (before_batch(), copy_batch(*arrays)), raising=False)


@pytest.mark.parametrize("pack", [False, True], ids=["raw", "packed"])
def test_the_caller_enqueues_the_first_layer_and_a_thread_the_rest_in_order(by_layer, pack, monkeypatch):
    bench, kv = by_layer
    group, go_on, threads = Group(kv, ROWS), threading.Event(), []
    places = bench.save(group, [0, 1], 16, pack, end_to_end)

    def before_batch():
        threads.append(threading.current_thread().name)
        assert len(threads) == 1 or go_on.wait(60)

    intercept_batches(bench, monkeypatch, before_batch)
    kv[:, 2:] = 0
    first = start_load(bench, group, [2, 3], places, range(3))
    second = start_load(bench, group, [4, 5], places, None)
    first.wait_layer(0)
    assert torch.equal(kv[0, 2:4], kv[0, :2])
    assert first.fraction_done() == pytest.approx(1 / 3)
    assert not kv[1:, 2:].any()
    assert not kv[:, 4:].any()

    go_on.set()
    first.wait_layer(2)
    assert torch.equal(kv[:, 2:4], kv[:, :2])
    second.wait()
    assert torch.equal(kv[:, 4:], kv[:, :2])
    assert threads == ["MainThread", "kvlift-enqueue", "kvlift-enqueue"]


def test_a_caller_that_will_sleep_leaves_all_layers_to_the_thread_but_not_whole_chunks(by_layer, monkeypatch):
    bench, kv = by_layer
    bench.mover.enqueues_layers_in_background = True
    group, threads = Group(kv, ROWS), []
    places = bench.save(group, [0, 1], 16, False, end_to_end)
    intercept_batches(bench, monkeypatch, lambda: threads.append(threading.current_thread().name))
    kv[:, 2:] = 0
    whole = start_load(bench, group, [4, 5], places, None)
    assert whole._outcome
    load = start_load(bench, group, [2, 3], places, range(3))
    for layer in range(3):
        load.wait_layer(layer)
        assert torch.equal(kv[layer, 2:4], kv[layer, :2])
    assert torch.equal(kv[:, 4:], kv[:, :2])
    assert threads == 3 * ["kvlift-enqueue"]
    load.wait()


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("failing_batch", [0, 1])
def test_a_refused_batch_fails_its_load_and_no_other(by_layer, failing_batch, in_background, monkeypatch):
    bench, kv = by_layer
    bench.mover.enqueues_layers_in_background = in_background
    group, batches = Group(kv, ROWS), iter(range(99))
    places = bench.save(group, [0, 1], 16, False, end_to_end)

    def before_batch():
        if next(batches) == failing_batch:
            raise DeviceError("refused")

    intercept_batches(bench, monkeypatch, before_batch)
    with pytest.raises(DeviceError, match="refused"):
        start_load(bench, group, [2, 3], places, range(3)).wait_layer(1)
    start_load(bench, group, [4, 5], places, range(3)).wait()
    assert torch.equal(kv[:, 4:], kv[:, :2])
