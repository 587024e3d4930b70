"""One of vLLM's requests, as the planner sees it."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import count
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from kvlift.engines.vllm.adapters import Adapters
from kvlift.engines.vllm.events import Announcer
from kvlift.engines.vllm.media import first_uuid_offset
from kvlift.engines.vllm.weight_updates import WeightUpdates
from kvlift.keys import DIGEST_BYTES

log = logging.getLogger("kvlift")


class RequestKeys:
    """What a request's keys take from its engine, and whether they still name the KV that it computes."""

    def __init__(self, request: Any, run: str, weights: WeightUpdates, adapters: Adapters) -> None:
        self.run, self._weights, self._adapters = run, weights, adapters
        self.has_media = bool(request.mm_features)
        self.adapter = adapters.use(request.lora_request) if request.lora_request else None
        self.adapter_name = self.adapter.name if self.adapter else ""

    def may_load(self) -> bool:
        return not self._weights.has_hooks and (not self.adapter or self._adapters.is_cacheable(self.adapter))

    def may_save(self) -> bool:
        return self.may_load() and self._weights.may_save(self.has_media)


class Prompt:
    def __init__(
        self,
        request: Any,
        keys: RequestKeys,
        chunk_tokens: int,
        lookahead: int,
        prompt_only: bool,
        announcer: Announcer | None,
    ) -> None:
        """A drafter's KV depends on `lookahead` later tokens."""
        self._request, self.keys, self._announcer = request, keys, announcer
        self._chunk, self._lookahead = chunk_tokens, lookahead
        self.length: int = request.num_prompt_tokens
        # A streaming session takes back tokens that it has already computed.
        keyed = not request.resumable
        # Prompt logprobs, for one, need every token computed.
        skips = getattr(request, "skip_reading_prefix_cache", False) or getattr(
            request, "skip_reading_external_kv", False
        )
        self._wants_loads = keyed and not skips
        most = self.length + (0 if prompt_only else request.max_tokens)
        self._save_limit = min(most, _max_offload_tokens(request, most)) if keyed else 0
        self.by_tier: dict[str, int] = {}
        self.due = 0
        """The computed tokens at which the planner next wants to hear of it."""
        self._doubted_at = -1

    @property
    def loads(self) -> bool:
        return self._wants_loads and self.keys.may_load()

    @property
    def save_limit(self) -> int:
        return self._save_limit if self.keys.may_save() else 0

    @property
    def hit_limit(self) -> int:
        """A token is left to compute, or there would be nothing to sample from."""
        return int(self._request.num_tokens - max(1, self._lookahead))

    def doubt(self) -> None:
        """Another connector is loading its KV, and may report a failure until a step of its own has come back."""
        self._doubted_at = self._request.num_output_tokens

    def final(self, computed: int) -> int:
        """Of `computed` tokens, those whose KV won't change: no unverified draft, and no KV that depends on one."""
        proven = self._request.num_output_tokens > self._doubted_at
        return max(0, min(computed, self._request.num_tokens - self._lookahead)) if proven else 0

    def hashes(self, epoch: str) -> Iterator[bytes]:
        # vLLM's own hashes change with PYTHONHASHSEED, and before 0.35 leave the lookahead out. So we hash the
        # tokens, and take from vLLM all else that it keys a block by: salt, adapter, media and embeddings.
        request, running, media = self._request, sha256(ascii(("vllm", epoch, self.keys.adapter_name)).encode()), 0
        tokens, start, first_uuid = request._all_token_ids, 0, first_uuid_offset(request)
        for end in count(self._chunk + self._lookahead, self._chunk):
            extras, media = generate_block_hash_extra_keys(request, start, end, media)
            span = slice(start, start := end)
            running.update(array.__getitem__(tokens, span) if isinstance(tokens, array) else array("i", tokens[span]))
            running.update(ascii(extras).encode())
            if first_uuid is not None and first_uuid < end:
                running.update(ascii(self.keys.run).encode())
            yield running.digest()[:DIGEST_BYTES]

    def saved(self, lane: int, chunks: Sequence[int], digests: Sequence[bytes]) -> None:
        if self._announcer:
            self._announcer.stored(self._request, lane, chunks, digests)

    def closed(self) -> None:
        log.debug("kvlift is done with the request %r", self._request.request_id)


def _max_offload_tokens(request: Any, default: int) -> int:
    params = request.kv_transfer_params
    value = params.get("max_offload_tokens") if isinstance(params, dict) else None
    if type(value) is int and value >= 0:
        return value
    if value is not None:
        log.warning("kvlift ignores max_offload_tokens=%.40r: it must be a whole number from 0", value)
    return default
