"""The linker's methods, which turn SGLang's page hashes and slots into chunks and blocks. This imports no SGLang.

A chunk is named by the hash of its last page, which stands for all that comes before.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from hashlib import sha256
from itertools import count
from typing import Any

import numpy as np
import torch

from kvlift.cache.crew import Crew
from kvlift.cache.solo import Hit, Restoring, Solo
from kvlift.engines.sglang.epoch import Epoch
from kvlift.engines.sglang.pools import FULL, LANES, STATE, Captured
from kvlift.keys import DIGEST_BYTES
from kvlift.planner import NOT_HELD
from kvlift.planner.outcomes import Outcomes
from kvlift.transfer.codec import Array


def digests(hashes: Iterable[str], salt: str) -> list[bytes]:
    return [sha256((own + salt).encode()).digest()[:DIGEST_BYTES] for own in hashes]


def pages_of(slots: torch.Tensor, page_size: int) -> Array:
    """SGLang names a slot for each token."""
    pages: Array = slots.numpy()[::page_size] // page_size
    return pages


class LayerCounter:
    """What the pools call before each layer reads its KV. On a GPU it holds back the stream, and not the thread."""

    def __init__(self, layers: int) -> None:
        self.num_layers, self.consumer_index = layers, -1
        self.loads: dict[int, Restoring] = {}

    def set_consumer(self, index: int) -> None:
        self.consumer_index = index

    def wait_until(self, layer: int) -> None:
        if load := self.loads.get(self.consumer_index):
            load.wait_layer(layer)


class Bridge:
    def __init__(
        self,
        crew: Crew,
        captured: Captured,
        epoch: Epoch | None = None,
        forward_stream: "torch.cuda.Stream | None" = None,
        rank: int = 0,
        log_requests: bool = False,
    ) -> None:
        self._crew, self._epoch, self._counts_tokens = crew, epoch or Epoch(), rank == 0
        self._solo = Solo(crew, captured.shares, captured.rules, max(captured.copies))
        self._page_size = captured.page_size
        self._span = captured.rules[0].chunk_tokens // captured.page_size
        self._device = captured.shares[0].device
        self._queued: dict[str, tuple[Hit, Sequence[Any]]] = {}
        self._outcomes = Outcomes(crew.metrics, log_requests)
        self._whys: dict[str, str] = {}
        self._tiers: dict[str, Mapping[str, int]] = {}
        self._indices = count()
        self._skipped = 0
        self.forward_stream = forward_stream
        self.layer_done_counter = LayerCounter(captured.layers)

    def expect_lookup(self, on_device: int) -> None:
        """The next lookup's pages follow this many tokens, and so may start within a chunk."""
        self._skipped = on_device // self._page_size % self._span

    def lookup(self, rid: str, transfers: Sequence[Any]) -> list[int]:
        self._crew.link.wake()
        ends = transfers[0].keys[self._span - 1 - self._skipped :: self._span]
        hits, self._whys[rid] = self._solo.lookup(rid, digests(ends, self._epoch.load_salt()))
        return [hit * self._span - self._skipped for hit in hits]

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        hashes = transfers[0].keys
        if hit := self._solo.accept(digests(hashes[-1:], self._epoch.load_salt())[0], len(hashes) * self._page_size):
            self._queued[rid], self._tiers[rid] = (hit, transfers), hit.tokens
        return hit is not None

    def cancel_queued_load(self, rid: str) -> bool:
        if queued := self._queued.pop(rid, None):
            queued[0].claim.close()
        return queued is not None

    def start_layer_wise_loading(self) -> int:
        if not self._queued:
            return -1
        queued, self._queued = self._queued.values(), {}
        blocks = []
        for hit, transfers in queued:
            own = {LANES[pool.name]: self._blocks(pool.name, pool.device_indices.cpu()) for pool in transfers}
            on_device = np.full(hit.chunks * self._span - len(own[FULL]), NOT_HELD)
            blocks.append(own | {FULL: np.concatenate([on_device, own[FULL]])})
        hits, index = [hit for hit, _ in queued], next(self._indices)
        self.layer_done_counter.loads[index] = self._solo.load(hits, blocks, self._behind_forward())
        # SGLang does this only for a plain step of generation, and not for embeddings or a split prefill.
        self.layer_done_counter.set_consumer(index)
        for hit in hits if self._counts_tokens else ():
            for tier, tokens in hit.tokens.items():
                self._crew.metrics.record("loaded_tokens", tokens, tier)
        return index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        load = self.layer_done_counter.loads.pop(counter_index, None)
        return load is not None and load.finish()

    def count_prompt(self, rid: str, tokens: int, cached: int, loaded: int) -> None:
        """A request has started to compute, after so many `cached` tokens, of which we `loaded` some."""
        chunk = self._span * self._page_size
        if self._counts_tokens:
            tiers = self._tiers.get(rid, {})
            # SGLang may have taken over what was loaded for another request.
            tiers = tiers if sum(tiers.values()) == loaded else {"host": loaded}
            why = self._whys.get(rid, "absent")
            self._outcomes.count(rid, tokens, (tokens - 1) // chunk * chunk, cached, tiers, why)

    def forget_prompts(self) -> None:
        """Those that were not counted will be looked up again."""
        self._whys.clear()
        self._tiers.clear()

    def offload(self, transfers: Sequence[Any], session_id: str | None = None) -> bool:
        """Chunks are counted from each transfer's first page. Always true, since the ranks must agree."""
        # Waiting for the slots here would keep the scheduler from running ahead of the GPU.
        slots = [pool.device_indices.to("cpu", non_blocking=True, copy=True) for pool in transfers]
        ends = [pool.keys[self._span - 1 :: self._span] for pool in transfers]
        names, salt, events = [pool.name for pool in transfers], self._epoch.save_salt(), self._events()

        def ready() -> dict[int, tuple[list[bytes], Array]] | None:
            for event in events:
                if not event.query():
                    event.synchronize()
            if salt is None or salt != self._epoch.save_salt():
                return None
            each = zip(names, ends, slots, strict=True)
            return {LANES[name]: (digests(hashes, salt), self._blocks(name, own)) for name, hashes, own in each}

        self._solo.save(ready, sum(map(len, ends)))
        return True

    def num_completed_offloads(self) -> int:
        # SGLang asks this at the start of each step, and tells of steps in no other way.
        self._solo.step()
        return self._solo.ended_saves()

    def pop_completed_offload(self) -> bool:
        return self._solo.pop_save()

    def reset(self) -> None:
        for rid in [*self._queued]:
            self.cancel_queued_load(rid)
        for index in [*self.layer_done_counter.loads]:
            self.finish_layer_wise_loading(index)
        self._solo.reset()

    def close(self) -> None:
        self.reset()
        self._solo.close()

    def _blocks(self, name: str, slots: torch.Tensor) -> Array:
        return pages_of(slots, 1 if LANES[name] == STATE else self._page_size)

    def _behind_forward(self) -> object:
        """A fence for slots that were just handed out: the step under way may still use them, for their last owner."""
        with torch.cuda.stream(self.forward_stream) if self._device.type == "cuda" else nullcontext():
            return self._crew.mover.fence()

    def _events(self) -> list[Any]:
        """Behind the scheduler's work, which chose the slots, and the model's, which fills them."""
        if self._device.type != "cuda":
            return []
        current = torch.cuda.current_stream(self._device)
        streams = current, current if self.forward_stream is None else self.forward_stream
        return [stream.record_event(torch.cuda.Event(blocking=True)) for stream in streams]  # type: ignore[no-untyped-call]
