"""The methods of SGLang's linker interface. They turn pages and slots into chunks and blocks, and import no SGLang."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.groups import NO_BLOCK
from kvlift.core.hints import RequestHints
from kvlift.engines.sglang.epoch import KeyEpoch
from kvlift.engines.sglang.linker_scheduler import ChunksToSave, LinkerLookup, LinkerScheduler
from kvlift.engines.sglang.miss_reasons import miss_reasons_of_all_ranks
from kvlift.engines.sglang.page_hashes import digests_of, pages_of
from kvlift.engines.sglang.pools import FULL, GROUP_IDS, STATE, CapturedPools
from kvlift.metrics.requests import RequestCounter
from kvlift.transfer.codec import Array
from kvlift.worker import OffloadWorker
from kvlift.worker.loader import LockedHit
from kvlift.worker.loading import Loading, wait_for_layer


class LayerCounter:
    """What the pools call before each layer reads its KV. On a GPU it holds back the stream, and not the thread."""

    def __init__(self, num_layers: int) -> None:
        self.num_layers = num_layers
        self.consumer_index = -1
        self.loads: dict[int, Loading] = {}

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, layer: int) -> None:
        loading = self.loads.get(self.consumer_index)
        if loading:
            wait_for_layer(loading, layer)


class _QueuedLoad(NamedTuple):
    hit: LockedHit
    transfers: Sequence[Any]
    """SGLang's `PoolTransfer` for each pool, which names the slots to fill."""


class LinkerMethods:
    """`rid` is SGLang's id for a request. `transfers` are its `PoolTransfer`s, that of full attention first.

    A transfer's `keys` are the hashes of consecutive pages, and its `device_indices` are their slots in the pool.
    Only the hash of each chunk's last page is read.
    """

    def __init__(
        self,
        worker: OffloadWorker,
        pools: CapturedPools,
        epoch: KeyEpoch | None = None,
        forward_stream: "torch.cuda.Stream | None" = None,
        rank: int = 0,
        log_requests: bool = False,
        first_rank_on_host: int = 0,
    ) -> None:
        self.forward_stream = forward_stream
        self.layer_done_counter = LayerCounter(pools.num_layers)
        self.chunk_tokens = pools.shards[0].spec.chunk_tokens
        self.save_context = NO_REQUEST
        """Of the request that the next `offload` is for. SGLang doesn't name it."""
        self._worker = worker
        self._epoch = epoch or KeyEpoch()
        self._scheduler = LinkerScheduler(worker, max(pools.num_parts))
        self._page_size = pools.page_size
        self._pages_per_chunk = self.chunk_tokens // pools.page_size
        self._is_first_rank = rank == 0
        """Every rank has the same requests, so only one counts their tokens and hints."""
        self._is_first_rank_on_host = rank == first_rank_on_host
        self._request_counter = RequestCounter(worker.metrics, log_requests)
        self._lookups: dict[str, LinkerLookup] = {}
        self._tokens_by_tier: dict[str, Mapping[str, int]] = {}
        self._queued_loads: dict[str, _QueuedLoad] = {}
        self._load_indices = count()
        self._num_loaded_requests: dict[int, int] = {}
        self._pages_on_device = 0
        """How many pages of the next lookup's first chunk the device has already."""
        self._lookup_context = NO_REQUEST

    def expect_lookup(self, num_device_tokens: int, context: RequestContext = NO_REQUEST) -> None:
        """The next lookup is for this request. Its pages follow so many tokens, and so may start within a chunk."""
        self._lookup_context = context
        self._pages_on_device = num_device_tokens // self._page_size % self._pages_per_chunk

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        """Return each number of pages that can be restored."""
        self._worker.wake_store()
        first_chunk_end = self._pages_per_chunk - 1 - self._pages_on_device
        last_pages = transfers[0].keys[first_chunk_end :: self._pages_per_chunk]
        found = self._scheduler.lookup(rid, digests_of(last_pages, self._epoch.load_salt()), self._lookup_context)
        self._lookups[rid] = found
        return [num_chunks * self._pages_per_chunk - self._pages_on_device for num_chunks in found.hit_lengths]

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        """Queue a load of what the latest lookup found, for `start_layer_wise_loading`."""
        page_hashes = transfers[0].keys
        (last_digest,) = digests_of(page_hashes[-1:], self._epoch.load_salt())
        hit = self._scheduler.accept(last_digest, len(page_hashes) * self._page_size)
        if hit is None:
            return False
        self._queued_loads[rid] = _QueuedLoad(hit, transfers)
        self._tokens_by_tier[rid] = hit.tokens_by_tier
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        queued = self._queued_loads.pop(rid, None)
        if queued is None:
            return False
        queued.hit.locked.close()
        return True

    def start_layer_wise_loading(self) -> int:
        """Start all queued loads as one transfer, and return its index."""
        if not self._queued_loads:
            return -1
        queued = [*self._queued_loads.values()]
        self._queued_loads.clear()
        block_ids = [self._target_blocks(load) for load in queued]
        loading = self._scheduler.load([load.hit for load in queued], block_ids, self._fence_behind_forward())
        index = next(self._load_indices)
        self.layer_done_counter.loads[index] = loading
        self._num_loaded_requests[index] = len(queued)
        # SGLang does this only for a plain step of generation, and not for embeddings or a split prefill.
        self.layer_done_counter.set_consumer(index)
        return index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        """Wait until the device is written no more. Only a failing device makes this false."""
        loading = self.layer_done_counter.loads.pop(counter_index, None)
        if loading is None:
            return False
        num_requests = self._num_loaded_requests.pop(counter_index)
        loaded = loading.result()
        if not loaded.tokens:
            self._worker.metrics.record("failed_loads", num_requests)
            return False
        if self._is_first_rank:
            for tier, num_tokens in loaded.by_tier.items():
                self._worker.metrics.record("loaded_tokens", num_tokens, tier)
        return True

    def gather_miss_reasons(self, rids: Sequence[str], reduce_min: Callable[[torch.Tensor], object]) -> None:
        """Have `count_prompt` know why other ranks had no longer hit for these requests. All ranks must call it."""
        lookups = {rid: self._lookups[rid] for rid in rids if rid in self._lookups}
        if not lookups:
            return
        reasons = miss_reasons_of_all_ranks([*lookups.values()], reduce_min)
        for (rid, lookup), reason in zip(lookups.items(), reasons, strict=True):
            self._lookups[rid] = lookup._replace(miss_reason=reason)

    def count_prompt(self, rid: str, num_tokens: int, cached_tokens: int, loaded_tokens: int) -> None:
        """A request has started to compute after its `cached_tokens`, of which we loaded `loaded_tokens`."""
        if not self._is_first_rank:
            return
        tokens_by_tier = self._tokens_by_tier.get(rid, {})
        if sum(tokens_by_tier.values()) != loaded_tokens:
            # SGLang has taken over what was loaded for another request.
            tokens_by_tier = {"host": loaded_tokens}
        lookup = self._lookups.get(rid)
        self._request_counter.count(
            rid,
            num_tokens=num_tokens,
            max_hit_tokens=(num_tokens - 1) // self.chunk_tokens * self.chunk_tokens,
            cached_tokens=cached_tokens,
            tokens_by_tier=tokens_by_tier,
            miss_reason=lookup.miss_reason if lookup else "absent",
        )

    def forget_prompts(self) -> None:
        """Drop what was kept for `count_prompt`. Requests that were not counted will be looked up again."""
        self._lookups.clear()
        self._tokens_by_tier.clear()

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Queue a save. Chunks are counted from each transfer's first page. Always true, since the ranks must agree."""
        pool_names = [transfer.name for transfer in transfers]
        last_pages = [transfer.keys[self._pages_per_chunk - 1 :: self._pages_per_chunk] for transfer in transfers]
        # Waiting for the slots here would keep the scheduler from running ahead of the GPU.
        slots = [transfer.device_indices.to("cpu", non_blocking=True, copy=True) for transfer in transfers]
        events = self._record_events()
        salt = self._epoch.save_salt()

        def await_chunks() -> dict[int, ChunksToSave] | None:
            for event in events:
                if not event.query():
                    event.synchronize()
            if salt is None or salt != self._epoch.save_salt():
                return None
            chunks_by_group = {}
            for pool_name, page_hashes, pool_slots in zip(pool_names, last_pages, slots, strict=True):
                block_ids = self._block_ids(pool_name, pool_slots)
                chunks_by_group[GROUP_IDS[pool_name]] = ChunksToSave(digests_of(page_hashes, salt), block_ids)
            return chunks_by_group

        self._scheduler.save(await_chunks, sum(map(len, last_pages)), self.save_context)
        return True

    def begin_request(self, hints: RequestHints, context: RequestContext) -> None:
        """Count a request's hints, and apply those that come before its lookup. They cover all chunks on the host."""
        if self._is_first_rank:
            self._worker.hints_on_arrival(hints, context)
        elif self._is_first_rank_on_host:
            uncounted_hints = replace(hints, outcomes=Counter())
            self._worker.hints_on_arrival(uncounted_hints, context)

    def end_request(
        self, page_hashes: Sequence[str], hints: RequestHints, context: RequestContext, needs_touch: bool
    ) -> None:
        """A request with these pages has ended. Its last hints are applied after the saves that are queued now."""
        salt = self._epoch.save_salt()
        last_pages = page_hashes[self._pages_per_chunk - 1 :: self._pages_per_chunk]

        def make_digests() -> list[bytes]:
            return [] if salt is None else digests_of(last_pages, salt)

        self._scheduler.end_request(make_digests, hints, context, needs_touch)

    def begin_step(self) -> None:
        """Unlock a hit that was not loaded, and renew the time that lookups may wait."""
        self._scheduler.begin_step()

    def num_completed_offloads(self) -> int:
        return self._scheduler.num_ended_saves()

    def pop_completed_offload(self) -> bool:
        return self._scheduler.pop_save()

    def reset(self) -> None:
        for rid in [*self._queued_loads]:
            self.cancel_queued_load(rid)
        for index in [*self.layer_done_counter.loads]:
            self.finish_layer_wise_loading(index)
        self._scheduler.reset()

    def close(self) -> None:
        self.reset()
        self._scheduler.close()

    def _target_blocks(self, load: _QueuedLoad) -> dict[int, Array]:
        block_ids = {
            GROUP_IDS[transfer.name]: self._block_ids(transfer.name, transfer.device_indices.cpu())
            for transfer in load.transfers
        }
        # The device may have the first pages of the first chunk, and those are left alone.
        num_on_device = load.hit.num_chunks * self._pages_per_chunk - len(block_ids[FULL])
        block_ids[FULL] = np.concatenate([np.full(num_on_device, NO_BLOCK), block_ids[FULL]])
        return block_ids

    def _block_ids(self, pool_name: str, slots: torch.Tensor) -> Array:
        if GROUP_IDS[pool_name] == STATE:
            # A state has one slot, and not one for each token.
            return pages_of(slots, 1)
        return pages_of(slots, self._page_size)

    def _fence_behind_forward(self) -> object:
        """A fence for slots that were just handed out: the step under way may still use them, for their last owner."""
        if self._worker.device.type != "cuda":
            return self._worker.fence()
        with torch.cuda.stream(self.forward_stream):
            return self._worker.fence()

    def _record_events(self) -> list[Any]:
        """Record events behind the scheduler's work, which chose the slots, and the model's, which fills them."""
        if self._worker.device.type != "cuda":
            return []
        scheduler_stream = torch.cuda.current_stream(self._worker.device)
        forward_stream = scheduler_stream if self.forward_stream is None else self.forward_stream
        return [
            stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]
            for stream in (scheduler_stream, forward_stream)
        ]
