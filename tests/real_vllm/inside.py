"""What the tests do inside each of vLLM's workers, as its `worker_extension_cls`."""

import hashlib
import statistics
import threading
import time
import timeit
from itertools import count

import numpy as np
import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA
from vllm.model_executor.models.llama import LlamaForCausalLM

from benchmarks.engine_vllm import InWorker
from kvlift.core.places import PAGE
from kvlift.engines.vllm.quantization import unknown_loaders
from kvlift.transfer.chunk import FRONT, MAGIC, ChunkFormat


def connector_worker():
    connector = get_kv_transfer_group()
    return getattr(connector, "_connectors", [connector])[-1]._worker


def stored_chunks():
    return chunks_in(connector_worker().runner.worker._session._store.arena)


def chunks_in(memory):
    """Each chunk in an arena by its key, as long as the arena has evicted none."""
    arena = np.frombuffer(memory, np.uint8)
    fronts = arena.reshape(-1, PAGE)[:, : len(MAGIC)]
    starts = PAGE * np.flatnonzero((fronts == list(MAGIC)).all(1))
    headers = {int(start): FRONT.unpack_from(arena, start) for start in starts}
    return {key: arena[start : start + size] for start, (*_, size, key) in headers.items()}


class Bystander(KVConnectorBase_V1, SupportsHMA):
    """Another connector, which has a handshake, as NIXL does, and no KV."""

    finished = 0

    def get_handshake_metadata(self):
        return "its own"

    def set_xfer_handshake_metadata(self, metadata):
        self.handshake = metadata

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        self.finished += 1
        return False, None

    def pass_by(self, *args, **kwargs):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = pass_by


class ScaledLlama(LlamaForCausalLM):
    """A plugin's model class, which computes other KV from the same checkpoint."""

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        return super().forward(input_ids, 2 * positions, intermediate_tensors, inputs_embeds)


class Inside(InWorker):
    def scale_first_norm(self, factor, rank):
        if self.rank == rank:
            self.get_model().model.layers[0].input_layernorm.weight.data *= factor

    def unknown_loaders(self):
        return [str(loader) for loader in unknown_loaders([*self.get_model().modules()])]

    def wipe_device(self):
        for cache in connector_worker().kv_caches.values():
            cache.zero_()

    def wait_until_pinned(self):
        arena = connector_worker().runner.worker._mover._arena
        arena.join()
        assert all(arena._pinned)

    def fingerprint_ms(self):
        return round(1000 * statistics.median(timeit.repeat(self.kvlift_fingerprint, number=1, repeat=5)), 1)

    def warm_up(self):
        """An eager CPU engine skips this, and its later pipeline stages then lack their buffers."""
        self.model_runner._dummy_run(1)

    def pages(self):
        """A digest of each page that isn't empty."""
        caches = [cache.contiguous().view(torch.uint8).cpu().numpy() for cache in connector_worker().kv_caches.values()]
        return [hashlib.md5(page).hexdigest() for cache in caches for page in cache if page.any()]

    def head_pages(self):
        """A digest of each head's part of each page that isn't empty, with its layer and its number in the model."""
        return [
            (name, self.rank * len(page) + index, hashlib.md5(head).hexdigest())
            for name, cache in connector_worker().kv_caches.items()
            for page in cache.contiguous().view(torch.uint8).cpu().numpy()
            for index, head in enumerate(page)
            if head.any()
        ]

    def filled_pages(self):
        return max(int(cache.flatten(1).any(1).sum()) for cache in connector_worker().kv_caches.values())

    def placeholder_is_empty(self):
        return not any(cache[0].any() for cache in connector_worker().kv_caches.values())

    def zero_store(self, group_id=None):
        """Zero the KV of all stored chunks, or of one group's, and leave their headers good."""
        shards = {
            shard.space: shard
            for shard in connector_worker().runner.worker.shards
            if group_id in (None, shard.group_id)
        }
        for key, chunk in stored_chunks().items():
            if shard := shards.get(key[:16]):
                chunk[shard.format.header_bytes :] = 0

    def damage(self, number):
        """Spoil the header of the chunk that was saved as the `number`th, so that its load fails."""
        [*stored_chunks().values()][number][0] ^= 1

    def stored_keys(self):
        return [*stored_chunks()]

    def refuse_chunks(self, rank):
        """Make one rank find every chunk damaged."""
        if self.rank == rank:
            ChunkFormat.inspect = lambda *_: None

    def fail_every(self, method, period):
        mover, calls = connector_worker().runner.worker._mover, count(1)

        def failing(*args):
            if next(calls) % period == 0:
                raise OSError("an injected fault")
            return getattr(type(mover), method)(mover, *args)

        setattr(mover, method, failing)

    def hold_saves(self):
        """Until `mend`."""
        mover, self._mended = connector_worker().runner.worker._mover, threading.Event()
        mover.stage = lambda *args: self._mended.wait() and type(mover).stage(mover, *args)

    def mend(self):
        getattr(self, "_mended", threading.Event()).set()
        for method in ("stage", "_load"):
            vars(connector_worker().runner.worker._mover).pop(method, None)

    def end_jobs_once_counted(self):
        """Let every job end just after vLLM has read the worker's counters."""
        runner = connector_worker().runner
        take = runner.worker.metrics.take
        runner.worker.metrics.take = lambda: (take(), runner.drain())[0]

    def slow_down(self, method, seconds, rank=None):
        """Delay a mover's saves ("stage") or the copies of its loads ("_load")."""
        mover = connector_worker().runner.worker._mover
        if rank in (None, self.rank):
            real = getattr(type(mover), method)
            setattr(mover, method, lambda *args: (time.sleep(seconds), real(mover, *args))[1])
