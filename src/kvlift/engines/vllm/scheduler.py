"""The connector's half in the scheduler: vLLM's hooks, put in the planner's words."""

import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from vllm.v1.request import RequestStatus

from kvlift.cache.crew import holds
from kvlift.config import Settings
from kvlift.engines.naming.listing import Listing
from kvlift.engines.vllm.adapters import Adapters
from kvlift.engines.vllm.attachment import engine_started_ns, this_run
from kvlift.engines.vllm.checks import spans_hosts
from kvlift.engines.vllm.config_fields import changed_lora_fields
from kvlift.engines.vllm.events import Announcer
from kvlift.engines.vllm.identity import ENGINE, plain
from kvlift.engines.vllm.messages import Handshake, Step
from kvlift.engines.vllm.pool import HeldBlocks
from kvlift.engines.vllm.prompts import Prompt, RequestKeys
from kvlift.engines.vllm.weight_updates import WeightUpdates
from kvlift.metrics import Readings
from kvlift.namespaces import Origin, digest, private
from kvlift.planner import NOT_HELD, Lane, Planner, State
from kvlift.store.directory import StoreDirectory
from kvlift.units import format_size

CHANGES_SECONDS = 1.0

log = logging.getLogger("kvlift")


class Scheduler:
    def __init__(
        self, config: Any, lanes: Mapping[int, Lane], settings: Settings, manager: Any, workers: Sequence[Handshake]
    ) -> None:
        """`workers` are in the order of their ranks."""
        if len({(worker.boot, worker.rank.store) for worker in workers}) > 1:
            raise spans_hosts()
        self._config, self._settings, self._manager, self._group_ids = config, settings, manager, [*lanes]
        self._chunk = next(iter(lanes.values())).rule.chunk_tokens
        rank = workers[0].rank
        shares = {space: share for worker in workers for space, share in worker.rank.spaces.items()}
        spaces = [[space for space, (lane, _) in shares.items() if lane == number] for number in range(len(lanes))]
        if rank.capacity:
            what = holds(rank.capacity, sum(room for _, room in shares.values()), self._chunk, rank.packs)
            log.info("kvlift: %s. That is for the whole host, %s.", what, _each_rank(rank.capacity, len(workers)))

        caching = config.cache_config.enable_prefix_caching
        self._run = this_run(config)
        self._beside_other_connectors = bool(workers[0].other_connectors)
        named_by_files = all(worker.named_by_files for worker in workers)
        fingerprints = [worker.fingerprint for worker in workers]
        self.weights = WeightUpdates(self._run, fingerprints, named_by_files, caching, workers[0].other_connectors)
        self.adapters = Adapters(self._run, engine_started_ns(config), plain(changed_lora_fields(config)))
        self._adapter_files: set[tuple[str, Listing]] = set()
        """Of the adapters whose KV has been offered for the next save."""
        self._blocks = HeldBlocks(manager, self._note_prefix_cache_reset)
        self._directory = StoreDirectory(rank.store)
        role = config.kv_transfer_config.kv_role.removeprefix("kv_")
        self.planner = Planner(
            [*lanes.values()],
            spaces,
            len(workers),
            self._directory,
            self._blocks,
            shares_blocks=caching,
            role=role,
            log_requests=settings.log_requests,
        )
        events = config.kv_events_config
        self._announcer: Announcer | None = None
        if events and events.enable_kv_cache_events:
            self._announcer = Announcer(lanes, spaces, manager.block_pool, self.planner.saving)
        cacheable = manager.kv_cache_config.prefix_cacheable_group_ids
        self._left_alone = [number for number in cacheable if number not in lanes]
        self._requests: dict[str, tuple[Any, Prompt]] = {}
        self._resets, self._accounted = 0, 0.0
        self._enter_epoch()
        self._ask_changes()

    @property
    def busy(self) -> bool:
        return self.planner.busy or self._directory.waiting

    def arrive(self, request: Any) -> None:
        keys = RequestKeys(request, self._run, self.weights, self.adapters)
        lookahead, prompt_only = self._config.num_prefill_lookahead_tokens, self._settings.offload_prompt_only
        prompt = Prompt(request, keys, self._chunk, lookahead, prompt_only, self._announcer)
        self._requests[request.request_id] = request, prompt
        self.planner.arrive(request.request_id, prompt, prompt.hit_limit)

    def lookup(self, request: Any, local: int) -> int | None:
        _, prompt = self._requests[request.request_id]
        self._check_weights()
        prompt.due, limit = 0, prompt.hit_limit
        # From 0.36, vLLM ignores all hits of a request whose load has failed. The planner's second try loads the
        # chunks before the bad one, and it makes no third.
        if self.planner.is_loading(request.request_id) and getattr(request, "has_failed_kv_load", False):
            request.has_failed_kv_load = False
        if getattr(request, "has_failed_kv_load", False) or self._is_prefilled_elsewhere(request):
            limit = 0
        if self._left_alone and limit:
            # A hit claims every group, so it can't be longer than what those that we don't restore have.
            _, hits = self._manager.coordinator.find_longest_cache_hit_per_group(request.block_hashes, limit)
            limit = min(hits[number] for number in self._left_alone)
        return self.planner.lookup(request.request_id, local, limit)

    def admit(self, request: Any, blocks: Any, tokens: int) -> None:
        _, prompt = self._requests[request.request_id]
        self.weights.note_kv(has_media=False)
        prompt.by_tier = self.planner.admit(request.request_id, tokens, self._tables(blocks.get_block_ids()))

    def by_tier(self, request: Any) -> dict[str, int]:
        return self._requests[request.request_id][1].by_tier

    def step(self, output: Any) -> Step:
        scheduled, block_state = output.num_scheduled_tokens, output.kv_connector_block_state
        if scheduled:
            self._check_weights()
            self.weights.note_kv(has_media=self._uses_encoder_outputs(scheduled))
        step = Step(self.planner.orders(idle=not output.total_num_scheduled_tokens), [])
        if step.orders.save:
            step.adapter_files, self._adapter_files = [*self._adapter_files], set()
        # We never load within a step, so this is another connector, which will say only afterwards if it failed.
        for new in output.scheduled_new_reqs if output.has_sync_kv_loads else ():
            self._requests[new.req_id][1].doubt()
        states = {name: own for name, own in block_state.boundary_state_offloads.items() if name in self._requests}
        for name, tokens in (dict.fromkeys(states, 0) | scheduled if states else scheduled).items():
            request, prompt = self._requests[name]
            # This loop runs for every request at every step, and for most of them ends here.
            if request.num_computed_tokens + tokens >= prompt.due or name in states:
                self._advance(request, prompt, tokens, states.get(name, ()))
        if time.monotonic() > self._asked_changes + CHANGES_SECONDS and scheduled:
            self._ask_changes()
        self._directory.poll()
        return step

    def finish(self, request: Any) -> None:
        name = request.request_id
        if name in self._requests:
            _, prompt = self._requests.pop(name)
            self._note_adapter_files(prompt)
            processed = min(request.num_computed_tokens - request.num_in_flight_tokens, prompt.hit_limit)
            self.planner.finish(
                name, prompt.final(processed), partial(self._tables_of, name), self._last_states(request)
            )
            # No more steps may come.
            if not self._requests:
                self._directory.account(self.planner.metrics.take_news)

    def report(self, ended: Sequence[tuple[int, bool]]) -> None:
        for job, ok in ended:
            self.planner.report(job, ok)
        # A worker refuses a save whose adapter has changed, and would refuse each later one.
        if not all(ok for _, ok in ended):
            self.adapters.check_files()
        self._ask_changes()

    def will_free_blocks(self) -> bool:
        return self._blocks.would_free_any and self.planner.hurry()

    def reset(self) -> None:
        self._resets += 1
        self.weights.note_connector_reset()
        log.info("kvlift: the connector was reset, so earlier KV misses, and new KV is this engine's alone")
        self._enter_epoch()

    def take_readings(self) -> Readings:
        self._take_changes()
        self.planner.note_gauges()
        return self.planner.metrics.take()

    def take_events(self) -> list[Any]:
        self._take_changes()
        return self._announcer.take() if self._announcer else []

    def close(self) -> None:
        self._directory.close()

    def _check_weights(self) -> None:
        epoch = self.weights.epoch
        if not self.weights.check():
            return
        self.adapters.note_paths_in_workers(self.weights.ranks[0].adapter_paths)
        if self.weights.epoch != epoch:
            self._enter_epoch()

    def _enter_epoch(self) -> None:
        """Change every key, to those of the present weights and resets."""
        epoch, shown = self.weights.epoch, f"weights #{digest(self.weights.epoch)}"
        if self._resets:
            # Data-parallel ranks are reset together, so counting keeps them on the same keys.
            epoch, shown = f"{self._run} {self._resets} {epoch}", private(self._run)
        self.planner.reset(epoch)
        self._directory.introduce(Origin(ENGINE, self._run, {"epoch": shown} if epoch else {}))
        if self._announcer:
            self._announcer.clear()

    def _note_prefix_cache_reset(self) -> None:
        self.weights.note_prefix_cache_reset()
        uses = [prompt.keys.adapter for _, prompt in self._requests.values()]
        self.adapters.note_prefix_cache_reset(filter(None, uses))

    def _note_adapter_files(self, prompt: Prompt) -> None:
        if (use := prompt.keys.adapter) and use.loaded and prompt.save_limit:
            self._adapter_files.add((use.loaded.lora_path, use.loaded.files.listing))

    def _uses_encoder_outputs(self, scheduled: Mapping[str, int]) -> bool:
        if not self._config.model_config.multimodal_config:
            return False
        return any(self._requests[name][1].keys.has_media for name in scheduled)

    def _is_prefilled_elsewhere(self, request: Any) -> bool:
        """A MultiConnector waits for every child's lookup, even when an earlier child already has all the KV."""
        params = request.kv_transfer_params
        return self._beside_other_connectors and isinstance(params, dict) and bool(params.get("do_remote_prefill"))

    def _advance(self, request: Any, prompt: Prompt, tokens: int, offered: Sequence[tuple[int, int, int]]) -> None:
        if request.status == RequestStatus.RUNNING:
            name, start = request.request_id, request.num_computed_tokens
            states = [
                State(self._group_ids.index(group), block, end)
                for group, block, end in offered
                if group in self._group_ids and self._still_holds(block, request, end)
            ]
            final = prompt.final(start + tokens)
            self._note_adapter_files(prompt)
            prompt.due = self.planner.advance(name, start, final, partial(self._tables_of, name), states)

    def _ask_changes(self) -> None:
        self._asked_changes = time.monotonic()
        # Each transfer's end comes here too, and once a second is enough.
        if self._asked_changes > self._accounted + CHANGES_SECONDS:
            self._accounted = self._asked_changes
            self._directory.account(self.planner.metrics.take_news)
        self._directory.ask_changes(evictions=bool(self._announcer))

    def _take_changes(self) -> None:
        for changed in self._directory.take_changes():
            self.planner.metrics.follow(changed.gauges)
            if self._announcer and changed.evicted is None:
                self._announcer.clear()
            elif self._announcer:
                self._announcer.evicted(changed.evicted or ())

    def _still_holds(self, block: int, request: Any, tokens: int) -> bool:
        """A state that was offered after its step may have been freed, and its block taken, since."""
        pool = self._manager.block_pool
        label = pool.blocks[block].block_hash
        return bool(label and label.startswith(request.block_hashes[tokens // pool.hash_block_size - 1]))

    def _last_states(self, request: Any) -> list[State]:
        """From 0.35, vLLM keeps the last state of an answer for its own cache, but offers it to no connector."""
        states, name = [], request.request_id
        for lane, number in enumerate(self._group_ids):
            own = self._manager.coordinator.single_type_managers[number]
            if getattr(own, "keep_decode_resume_state", False) and hasattr(own, "_decode_resume_block_idx"):
                processed = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
                index = own._decode_resume_block_idx(name, processed, request.num_prompt_tokens)
                blocks = self._tables_of(name)[lane]
                if index is not None and index < len(blocks) and blocks[index] != NOT_HELD:
                    states.append(State(lane, blocks[index], (index + 1) * own.block_size))
        return states

    def _tables_of(self, name: str) -> list[list[int]]:
        return self._tables(self._manager.get_block_ids(name))

    def _tables(self, block_ids: Sequence[list[int]]) -> list[list[int]]:
        null = self._manager.block_pool.null_block.block_id
        return [[NOT_HELD if block == null else block for block in block_ids[number]] for number in self._group_ids]


def _each_rank(capacity: int, ranks: int) -> str:
    return "which has one rank" if ranks == 1 else f"or {format_size(capacity // ranks)} for each of {ranks} ranks"
