"""Asking the store about a request, and keeping the answer for as long as it is likely to hold.

A request at the front of the engine's queue is asked about as it arrives. The answer for one further back would be
stale by its turn. That one is asked about once it nears the front, preferably while the GPU is busy with a long step.

The answers of an engine's other hosts take a step or more. All hosts save and use the same chunks, so an *optimistic*
load starts on the first host's answer alone. If another host lacks a chunk, that load fails, and the next one takes
what all of them have.
"""

from collections.abc import Callable
from itertools import dropwhile, islice
from math import inf

from kvlift.client.multi_host import MultiHostClient, SchedulerClient
from kvlift.core.keys import MAX_KEYS
from kvlift.core.match import MatchResult, match_prefix
from kvlift.core.tiers import ABSENT, ON_DEVICE, SAVE_AGAIN
from kvlift.metrics import MetricsRecorder
from kvlift.scheduler.other_sizes import OtherSizes, ShardsBySize
from kvlift.scheduler.request import RequestLookup, RequestPhase, RequestState

FRESH_SECONDS = 1.0
"""How long an answer is used before the store is asked again."""
AHEAD_REQUESTS = 64
"""At most so many queued requests are asked about ahead of their turn."""
AHEAD_CHUNKS = 1024
"""The most chunks that `look_ahead` asks about at once."""
AWAIT_SECONDS = 1.0
"""For a prompt that another host has computed: how long its chunks may stop coming."""
AWAIT_POLL_SECONDS = 0.02
# Tables that translate the flags in a store's answer.
_NEEDS_NO_SAVE = bytes(flag == ON_DEVICE or ABSENT < flag < SAVE_AGAIN for flag in range(256))
_TIER_TO_LOAD_FROM = bytes(ABSENT if flag == ON_DEVICE else flag & ~SAVE_AGAIN for flag in range(256))


class LookupManager:
    def __init__(
        self,
        client: SchedulerClient,
        metrics: MetricsRecorder,
        clock: Callable[[], float],
        awaits_prefill: bool,
        other_sizes: ShardsBySize | None = None,
        recomputes_failed_loads: bool = False,
    ) -> None:
        """An engine `awaits_prefill` if other hosts compute its prompts, and save them to a cluster."""
        self._client = client
        self._queue: dict[RequestState, int] = {}
        """The requests that have yet to start, in the order of arrival, each with the most chunks that it can hit."""
        self._metrics = metrics
        self._clock = clock
        self._awaits_prefill = awaits_prefill
        # The chunks of a prefill elsewhere reach each host at another time.
        self._is_optimistic = recomputes_failed_loads and not awaits_prefill
        self._other_sizes = OtherSizes(other_sizes or {}, client)
        self._hits_expired_at = -inf

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def enqueue(self, request: RequestState, max_chunks: int) -> None:
        """A request has arrived that could hit so many chunks."""
        self._queue[request] = max_chunks
        if len(self._queue) <= AHEAD_REQUESTS:
            self._start(request, max_chunks)

    def dequeue(self, request: RequestState) -> None:
        """The request has started to load or to compute, or was aborted."""
        self._queue.pop(request, None)

    def on_turn(self, request: RequestState) -> None:
        """The engine is about to admit the request. Even one that can't hit needs an answer, to know what to save."""
        if request.lookup is None and request in self._queue and request.engine_request.may_load:
            self._start(request, self._queue[request])
            self.look_ahead(behind=request)

    def look_ahead(self, behind: RequestState | None = None) -> None:
        """Look up the requests at the front of the queue, or else those `behind` a given one.

        A request is left out if its answer will stay fresh for a while.
        """
        requests = iter(self._queue)
        if behind:
            requests = dropwhile(lambda request: request is not behind, requests)
        chunks_left = AHEAD_CHUNKS
        for request in islice(requests, AHEAD_REQUESTS):
            max_chunks = self._queue[request]
            if request is not behind and max_chunks <= chunks_left and self._needs_new_answer(request):
                self._start(request, max_chunks)
                chunks_left -= max_chunks

    def expire_hits(self) -> None:
        """The store may have evicted much at once. So a hit that was found before, but not promised, is stale."""
        self._hits_expired_at = self._clock()

    def match(self, request: RequestState, start_chunk: int, max_chunks: int) -> MatchResult | None:
        """The longest hit, if the engine has all before `start_chunk`. None means ask again later.

        The store is asked to keep the hit for the load that will follow.
        """
        self.poll(request)
        lookup = request.lookup
        is_stale = lookup is not None and self._is_stale(lookup)
        if lookup is None or lookup.num_chunks < max_chunks or is_stale:
            lookup = self._start(request, max_chunks)
            if is_stale:
                # One wait then covers the requests behind it too.
                self.look_ahead(behind=request)
            self.poll(request)
        if lookup.tier_flags is None and self._is_optimistic and not request.awaits_all_hosts:
            self._take_optimistic_answer(request, lookup)
        if lookup.tier_flags is None:
            # However long the engine's next step takes, this answer must still count as fresh after it.
            lookup.time = inf
            return None
        tier_flags = lookup.tier_flags[: max_chunks * len(request.prefix.shards)]
        match = match_prefix(request.prefix, tier_flags, start_chunk)
        if match.num_chunks in request.dropped_chunks and match.num_chunks != request.asked_again_for:
            # The engine has evicted that chunk since the answer, so it has probably saved it again too.
            request.asked_again_for = match.num_chunks
            request.lookup = None
            return self.match(request, start_chunk, max_chunks)
        own_chunks = match.num_chunks
        request.other_size_hit = None
        if own_chunks < max_chunks and any(lookup.probe_flags):
            if not self._other_sizes.ask(request, lookup, own_chunks):
                lookup.time = inf
                return None
            lookup.time = min(lookup.time, self._clock())
            match, request.other_size_hit = self._other_sizes.extend(match, lookup, start_chunk)
        if match.num_chunks < max_chunks and self._more_is_coming(request, lookup):
            if self._clock() > lookup.time + AWAIT_POLL_SECONDS:
                self._start(request, max_chunks)
            return None
        if match.num_chunks > start_chunk and not lookup.is_promised:
            keys = request.prefix.needed_keys(own_chunks, start_chunk)
            if request.other_size_hit:
                keys = keys + request.other_size_hit.prefix.needed_keys(match.num_chunks, own_chunks)
            is_renewal = match.num_chunks <= request.promised_chunks
            self._client.promise(keys[:MAX_KEYS], request.context, is_renewal)
            request.promised_chunks = max(request.promised_chunks, match.num_chunks)
            lookup.is_promised = True
            # The store can then make the promise while the engine finds blocks, and is free for the load's lease.
            self._client.poll()
        return match

    def poll(self, request: RequestState) -> None:
        """Take in the answer to the request's lookup, if it has come."""
        lookup = request.lookup
        if lookup is None or (lookup.tier_flags is not None and not lookup.optimistic_answer):
            return
        answer = self._client.poll_lookup(lookup.pending)
        if answer is None:
            return
        if answer == lookup.failed_answer:
            # All hosts had the chunks, so one has lost some since.
            self._count_failed_load(request)
            request.lookup = None
            return
        if lookup.failed_answer:
            self._metrics.record("failed_optimistic_loads", 1)
        if answer != lookup.optimistic_answer:
            self._accept(request, lookup, answer)
            if lookup.optimistic_answer:
                _correct_optimistic_hit(request, lookup)
        lookup.optimistic_answer = None

    def start_over(self, request: RequestState) -> None:
        """The request has lost its KV: its load has failed, or it was preempted."""
        lookup = request.lookup
        request.lookup = None
        request.promised_chunks = 0
        if request.phase is not RequestPhase.LOADING:
            return
        request.awaits_all_hosts = True
        if lookup and lookup.optimistic_answer:
            # The other hosts have been asked already.
            request.lookup = RequestLookup(lookup.pending, lookup.num_chunks, lookup.time)
            request.lookup.failed_answer = lookup.optimistic_answer
        else:
            self._count_failed_load(request)

    def _start(self, request: RequestState, num_chunks: int) -> RequestLookup:
        self._metrics.record("lookups", 1)
        prefix = request.prefix
        keys = prefix.keys(num_chunks)
        pending = self._client.start_lookup(
            keys, request.context, prefix.lookback_chunks, self._other_sizes.probe_spaces
        )
        request.lookup = RequestLookup(pending, num_chunks, self._clock())
        return request.lookup

    def _count_failed_load(self, request: RequestState) -> None:
        self._metrics.record("failed_loads", 1)
        request.num_failed_loads += 1

    def _take_optimistic_answer(self, request: RequestState, lookup: RequestLookup) -> None:
        if isinstance(self._client, MultiHostClient):
            lookup.optimistic_answer = self._client.optimistic_answer(lookup.pending)
        if lookup.optimistic_answer:
            self._accept(request, lookup, lookup.optimistic_answer)

    def _accept(self, request: RequestState, lookup: RequestLookup, answer: bytes) -> None:
        num_shards = len(request.prefix.shards)
        num_keys = lookup.num_chunks * num_shards
        tier_flags = answer[:num_keys]
        _note_stored_chunks(request, tier_flags, lookup.num_chunks)
        request.dropped_chunks = _dropped_chunks(tier_flags, num_shards)
        lookup.time = min(lookup.time, self._clock())
        lookup.probe_flags = answer[num_keys:]
        lookup.tier_flags = tier_flags.translate(_TIER_TO_LOAD_FROM)

    def _needs_new_answer(self, request: RequestState) -> bool:
        # With a slow store, an engine that is to come back for an answer might otherwise never find one.
        if request.lookup and request.lookup.time == inf:
            return False
        self.poll(request)
        is_fresh = request.lookup and not self._is_older(request.lookup, FRESH_SECONDS / 2)
        return request.engine_request.may_load and not is_fresh

    def _is_stale(self, lookup: RequestLookup) -> bool:
        may_be_evicted = lookup.time < self._hits_expired_at and not lookup.is_promised
        if may_be_evicted and any(lookup.tier_flags or b""):
            return True
        return self._is_older(lookup, FRESH_SECONDS)

    def _is_older(self, lookup: RequestLookup, seconds: float) -> bool:
        """False for as long as it has no answer."""
        return lookup.tier_flags is not None and self._clock() > lookup.time + seconds

    def _more_is_coming(self, request: RequestState, lookup: RequestLookup) -> bool:
        """A prefill host answers before its last chunks have reached the cluster."""
        if not (self._awaits_prefill and "cluster" in self._client.lower_tiers and lookup.tier_flags):
            return False
        if request.num_failed_loads or request.is_counted:
            return False
        answers = [lookup.tier_flags, *(other.tier_flags or b"" for other in lookup.other_sizes.values())]
        num_found = sum(len(tier_flags) - tier_flags.count(ABSENT) for tier_flags in answers)
        if num_found > request.awaited_keys:
            request.awaited_keys = num_found
            request.awaited_since = self._clock()
        return lookup.time < request.awaited_since + AWAIT_SECONDS


def _correct_optimistic_hit(request: RequestState, lookup: RequestLookup) -> None:
    """Another host lacks chunks that the request has not saved, or has served them from a slower tier."""
    request.must_recheck_saves = True
    if request.match and request.loaded_by_tier and lookup.tier_flags:
        end_token = request.num_local_tokens + sum(request.loaded_by_tier.values())
        match = request.match._replace(tier_flags=lookup.tier_flags)
        request.loaded_by_tier = match.tokens_by_tier(request.num_local_tokens, end_token)


def _dropped_chunks(tier_flags: bytes, num_shards: int) -> set[int]:
    if ON_DEVICE not in tier_flags:
        return set()
    return {position // num_shards for position, flag in enumerate(tier_flags) if flag == ON_DEVICE}


def _note_stored_chunks(request: RequestState, tier_flags: bytes, num_chunks: int) -> None:
    """A group's chunk need not be saved if all its shards are stored."""
    shards = request.prefix.shards
    is_stored = tier_flags.translate(_NEEDS_NO_SAVE)
    # Each shard's flags are read as one large integer, so that a single `&` joins all chunks.
    in_all_shards: dict[int, int] = {}
    for index, shard in enumerate(shards):
        in_shard = int.from_bytes(is_stored[index :: len(shards)])
        in_all_shards[shard.group_id] = in_all_shards.get(shard.group_id, in_shard) & in_shard
    for group_id, flags in in_all_shards.items():
        request.is_saved(group_id)[:num_chunks] = flags.to_bytes(num_chunks)
