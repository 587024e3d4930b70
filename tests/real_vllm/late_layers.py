"""Making one layer of every load arrive late, in an engine that runs in this process."""

import threading

import torch

from kvlift.transfer.cpu import CpuMover
from kvlift.transfer.cuda import group_transfer
from tests.real_vllm.conftest import ON_GPU
from tests.real_vllm.inside import connector_worker

GPU_DELAY_CYCLES = 1_000_000_000
"""About half a second."""


class LazyLoad:
    """Stands in for a GPU's load by layer: a layer arrives only once it is waited for."""

    def __init__(self, mover, reads, layers):
        self._mover = mover
        self._reads = reads
        self._missing = set(layers)
        self._has_ended = threading.Event()

    def wait_layer(self, layer_id):
        for missing in {layer_id} & self._missing if layer_id >= 0 else set(self._missing):
            CpuMover.load(self._mover, self._reads, range(missing, missing + 1), None).wait()
            self._missing.remove(missing)
        if not self._missing:
            self._has_ended.set()

    def wait(self, spin=False):
        assert self._has_ended.wait(120)

    def fraction_done(self):
        return 0.0


def prepare():
    """Call this before the engine starts. Even a tiny model's layers then load one at a time."""
    CpuMover.loads_beside_model = True
    group_transfer.MIN_LAYER_RANGE_BYTES = group_transfer.MIN_BATCHED_DMA_BYTES = 1
    group_transfer.MIN_BATCHED_CHUNK_BYTES = 0


def delay_layer(layer_id):
    """On a CPU, all layers of a load by layer are late."""
    mover = connector_worker().runner.worker._mover

    def load_lazily(reads, layers, fence):
        return LazyLoad(mover, reads, layers) if layers else CpuMover.load(mover, reads, layers, fence)

    if not ON_GPU:
        mover.load = load_lazily
        return
    ring = mover._load_ring

    def enqueue_step(step, fill, drain):
        if layer_id in step.layer_ids:
            with torch.cuda.stream(torch.cuda.ExternalStream(ring.drain_stream.handle)):
                torch.cuda._sleep(GPU_DELAY_CYCLES)
        type(ring).enqueue_step(ring, step, fill, drain)

    ring.enqueue_step = enqueue_step


def record_waits(skipped_id=None):
    """Return a list that gets the id of each layer that a step waits for by itself. One wait may be left out."""
    overlap, waits = connector_worker().overlap, []

    def wait_for_layers(layer_ids):
        waits.extend(layer_ids)
        type(overlap)._wait_for_layers(overlap, [layer_id for layer_id in layer_ids if layer_id != skipped_id])

    overlap._wait_for_layers = wait_for_layers
    return waits
