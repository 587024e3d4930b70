"""The request lifecycle. The simulated engine checks each block's contents whenever it computes from it."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvlift.core.groups import NO_BLOCK
from kvlift.core.tiers import TIER_FLAGS
from kvlift.scheduler import job_tracker, lookups
from tests.support.simulated_engine import Engine, group_spec

MODELS = {
    "full": [group_spec(4, 2)],
    "window": [group_spec(4, 4), group_spec(4, 1, reach=6)],
    "short window": [group_spec(4, 2), group_spec(4, 1, reach=2)],
    "state": [group_spec(4, 4, state=True), group_spec(4, 2)],
    "everything": [group_spec(4, 1), group_spec(4, 2, reach=5), group_spec(4, 2, state=True)],
}
PROMPT = [*range(17)]
picks = st.integers(0, 100)


def having(*phases):
    return precondition(lambda self: any(request.phase in phases for request in self.engine.requests))


class Lifecycle(RuleBasedStateMachine):
    @initialize(model=st.sampled_from(sorted(MODELS)), ranks=st.integers(1, 3))
    def start(self, model, ranks):
        self.engine = Engine(MODELS[model], ranks)
        self.engine.serve([0] * 13, step=4)

    def pick(self, number, *phases):
        among = [request for request in self.engine.requests if request.phase in phases]
        return among[number % len(among)]

    @rule(shared=st.integers(0, 14), own=st.lists(st.integers(0, 1), min_size=1, max_size=6), limit=st.integers(0, 60))
    def arrive(self, shared, own, limit):
        self.engine.arrive([0] * (14 - shared) + own, save_limit=60 - limit)

    @having("waiting")
    @rule(number=picks, local=st.integers(0, 2))
    def schedule(self, number, local):
        request, engine = self.pick(number, "waiting"), self.engine
        step = max(own.block_size for own in engine.groups)
        if engine.schedule(request, min(local, (len(request.tokens) - 1) // step) * step) == 0:
            engine.compute(request, 4)
        engine.step(idle=False)

    @having("running")
    @rule(number=picks, tokens=st.sampled_from([4, 1, 3, 8]), steps=st.integers(1, 4))
    def compute(self, number, tokens, steps):
        for _ in range(steps):
            self.engine.compute(self.pick(number, "running"), tokens)
            self.engine.step(idle=False)

    @having("running")
    @rule(number=picks)
    def preempt(self, number):
        self.engine.compute(request := self.pick(number, "running"), 1)
        self.engine.preempt(request)

    @having("waiting", "loading", "running")
    @rule(number=picks)
    def finish_or_abort(self, number):
        self.engine.finish(self.pick(number, "waiting", "loading", "running"))

    @precondition(lambda self: self.engine.copies)
    @rule(ends=st.lists(st.tuples(picks, st.sampled_from([True] * 5 + [False])), min_size=1, max_size=4))
    def end_copies_in_any_order(self, ends):
        for number, works in ends[: len(self.engine.copies)]:
            self.engine.end_copy(number % len(self.engine.copies), works)

    @rule(event=st.sampled_from(["idle", "idle", "evict", "slow", "down", "late", "hurry", "reset"]), number=picks)
    def happen(self, event, number):
        engine, store = self.engine, self.engine.store
        store.slow, store.is_up = event == "slow", event != "down"
        if event == "idle":
            engine.step()
        elif event == "evict" and store.chunks:
            del store.chunks[sorted(store.chunks)[number % len(store.chunks)]]
        elif event == "late":
            engine.now += 2
        elif event == "hurry":
            engine.scheduler.hurry_saves()
        elif event == "reset":
            engine.reset()
            assert all(request.closings for request in engine.requests if request.phase == "finished")

    @invariant()
    def copies_keep_their_blocks_and_their_engine_awake(self):
        blocks = {block for job, _ in self.engine.copies for group in job.groups for block in group.block_ids}
        assert all(self.engine.uses[block] for block in blocks - {NO_BLOCK})
        assert self.engine.scheduler.has_jobs or not self.engine.copies

    @invariant()
    def the_scheduler_names_each_hold(self):
        assert Counter(self.engine.scheduler.held_blocks) == self.engine.holds

    @invariant()
    def a_request_closes_once_and_after_its_load(self):
        for request in self.engine.requests:
            assert request.closings <= (request.phase == "finished")
            if request.closings and request.weights == self.engine.weights:
                assert all(getattr(job, "request_id", None) != request.name for job, _ in self.engine.copies)

    def teardown(self):
        if not (engine := getattr(self, "engine", None)):
            return
        engine.store.is_up, engine.store.slow = True, False
        prompts = [request.tokens[:] for request in engine.requests]
        for request in engine.requests:
            if request.phase != "finished":
                engine.finish(request)
        engine.drain()
        # All that was stored on the way is read back, and so checked.
        for tokens in prompts:
            engine.serve(tokens)
        engine.scheduler.record_gauges()
        readings = engine.scheduler.metrics.take()
        assert (readings["open_requests"], readings["held_blocks"]) == ({"": 0}, {"": 0})
        assert [request.closings for request in engine.requests] == [1] * len(engine.requests)
        assert not engine.uses
        assert not engine.scheduler._jobs.saving
        assert not engine.scheduler._lookups.has_queue


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(max_examples=300, stateful_step_count=60)


def test_every_hit_length_of_a_window_model():
    """Case 15: window 64, blocks of 16, chunks of 32."""
    engine = Engine([group_spec(32, 16), group_spec(32, 16, reach=63)])
    engine.serve([*range(200)], step=50)
    for length in range(1, 201):
        request = engine.arrive(range(length))
        assert engine.schedule(request) == (hit := (length - 1) // 32 * 32)
        for load in engine.step().loads:
            assert [len(group.block_ids) * 16 for group in load.groups] == [hit, min(hit, 64)]
        engine.drain()
        engine.compute(request, 1)
        engine.finish(request)


def test_only_what_a_hit_could_use_is_saved():
    engine = Engine([group_spec(4, 4), group_spec(4, 1, reach=2), group_spec(4, 4, state=True)])
    request = engine.arrive(range(30))
    engine.schedule(request)
    for tokens in (8, 12, 10):
        engine.compute(request, tokens)
    engine.finish(request)
    engine.drain()
    assert sorted(request.stored) == [*((0, n) for n in range(5)), (1, 1), (1, 4), (2, 1), (2, 4)]
    assert {len(labels) for key, labels in engine.store.chunks.items() if key[0] == 1} == {2}
    assert [engine.serve(range(length), save_limit=0) for length in (8, 9, 20, 21, 30)] == [0, 8, 8, 20, 20]


def test_a_refused_save_is_retried_only_from_blocks_that_are_still_held():
    engine = Engine(MODELS["window"])
    request = engine.arrive(PROMPT)
    engine.schedule(request)
    engine.compute(request, 8)
    engine.step()
    engine.end_copy(works=False)
    engine.compute(request, 3)
    engine.compute(request, 5)
    engine.drain()
    assert sorted(request.stored) == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 2), (1, 3)]
    assert engine.serve(PROMPT) == 16


def test_a_reset_closes_what_only_waited_and_frees_blocks_when_their_copies_end():
    engine = Engine(MODELS["full"])
    requests = [engine.arrive([n] * 9) for n in range(2)]
    for request in requests:
        engine.step()
        engine.schedule(request)
        engine.compute(request, 9)
        engine.finish(request)
    assert ([request.closings for request in requests], len(engine.uses)) == ([0, 0], 8)
    engine.reset()
    assert ([request.closings for request in requests], len(engine.uses)) == ([1, 1], 4)
    engine.drain()
    assert not engine.uses
    assert engine.serve([0] * 9) == 0


@pytest.mark.parametrize("steps", [0, 1])
def test_a_preempted_request_returns_while_its_save_is_under_way(steps):
    """Case 21: in the same step, and in the next."""
    engine = Engine(MODELS["window"], ranks=2)
    engine.schedule(request := engine.arrive(PROMPT))
    engine.compute(request, 12)
    assert engine.step().save
    engine.preempt(request)
    for _ in range(steps):
        engine.step()
    assert engine.schedule(request) == 0
    engine.compute(request, len(PROMPT))
    engine.finish(request)
    engine.drain()
    assert (request.closings, engine.uses) == (1, {})
    assert engine.serve(PROMPT) == 16


def test_ranks_agree_on_the_shorter_hit():
    """Case 26."""
    engine = Engine(MODELS["full"], ranks=2)
    engine.serve(PROMPT)
    request = engine.arrive(PROMPT)
    assert engine.schedule(request) == 16
    del engine.store.chunks[[key for key in engine.store.chunks if key[1] == 1][2]]
    engine.drain()
    assert request.phase == "waiting"
    assert engine.schedule(request) == 8


def test_loads_that_keep_failing_end_in_a_recompute():
    engine = Engine(MODELS["full"])
    engine.serve(PROMPT)
    request, hits = engine.arrive(PROMPT), []
    while request.phase == "waiting":
        hits.append(engine.schedule(request))
        if engine.step().loads:
            engine.end_copy(works=False)
    assert hits == [16, 16, 0]


def test_a_hit_that_the_engine_shortens_fails_where_it_cant_be_restored():
    for model, works in (("full", True), ("short window", False), ("state", False)):
        engine = Engine(MODELS[model])
        engine.serve(PROMPT, step=4)
        request = engine.arrive(PROMPT)
        assert engine.scheduler.lookup(request.name, 0, 16) == 16
        tables = [
            [engine.allocate() if index >= engine.needs(n, 10).start else NO_BLOCK for index in range(10)]
            for n in range(2 - works)
        ]
        engine.scheduler.schedule_load(request.name, 10, tables)
        assert bool(engine.step().loads[0].groups) == works


def test_a_second_request_waits_for_the_load_of_its_prefix():
    engine = Engine(MODELS["full"])
    engine.serve(PROMPT)
    first, second = engine.arrive(PROMPT), engine.arrive([*PROMPT[:9], 0])
    assert (engine.schedule(first), engine.schedule(second)) == (16, None)
    engine.drain()
    assert engine.schedule(second) == 8


def test_only_a_lone_request_has_the_engine_wait_for_its_load():
    engine = Engine(MODELS["full"])
    for tokens in (PROMPT, [1] * 9):
        engine.serve(tokens)
    for tokens, overlap_seconds in ((PROMPT, float("inf")), ([1] * 9, 0)):
        engine.schedule(engine.arrive(tokens))
        assert engine.step().loads[0].overlap_seconds == overlap_seconds


def test_a_lookup_is_asked_once_unless_it_gets_old():
    engine = Engine(MODELS["full"])
    engine.store.slow = True
    request, lookup = engine.arrive(PROMPT), lambda: engine.scheduler.lookup("0", 0, 16)
    assert lookup() is lookup() is None
    engine.store.slow = False
    engine.serve(request.tokens)
    assert lookup() == lookup() == 0
    engine.now += 2 * lookups.FRESH_SECONDS
    assert lookup() == 16
    assert engine.scheduler.metrics.total("lookups") == 3


@pytest.mark.parametrize(("limit", "value"), [("AHEAD_CHUNKS", 2 * 4), ("AHEAD_REQUESTS", 3)])
def test_old_lookups_of_queued_requests_are_asked_again_together(limit, value, monkeypatch):
    monkeypatch.setattr(lookups, limit, value)
    engine = Engine(MODELS["full"])
    for _ in range(6):
        engine.arrive(PROMPT)
    engine.serve(PROMPT)
    engine.now += 2 * lookups.FRESH_SECONDS
    engine.scheduler.metrics.take()
    for name, num_lookups in zip("012345", (3, 3, 3, 6, 6, 6), strict=True):
        assert engine.scheduler.lookup(name, 0, 16) == 16
        assert engine.scheduler.metrics.total("lookups") == num_lookups


def test_a_request_far_back_in_the_queue_is_asked_about_as_it_nears_the_front(monkeypatch):
    monkeypatch.setattr(lookups, "AHEAD_REQUESTS", 2)
    engine = Engine(MODELS["full"])
    requests = [engine.arrive([number] * 17) for number in range(5)]
    assert engine.scheduler.metrics.total("lookups") == 2
    for request in requests[:2]:
        assert engine.schedule(request) == 0
        engine.compute(request, 17)
    for step_tokens, num_lookups in ((1, 2), (job_tracker.LONG_STEP_TOKENS, 2), (1, 4), (1, 4)):
        engine.step(idle=False, tokens=step_tokens)
        assert engine.scheduler.metrics.total("lookups") == num_lookups
    for request, num_lookups in zip(requests[2:], (4, 4, 5), strict=True):
        assert engine.schedule(request) == 0
        assert engine.scheduler.metrics.total("lookups") == num_lookups


@pytest.mark.parametrize("local_tokens", [0, 16])
def test_a_request_first_asked_about_at_its_turn_hits_and_saves_nothing_twice(local_tokens, monkeypatch):
    engine = Engine(MODELS["full"])
    engine.serve(PROMPT)
    monkeypatch.setattr(lookups, "AHEAD_REQUESTS", 0)
    request = engine.arrive(PROMPT)
    assert engine.schedule(request, local_tokens) == 16 - local_tokens
    engine.drain()
    engine.compute(request, 1)
    assert not engine.step().save


def test_an_answer_that_would_go_stale_in_the_queue_is_renewed_during_a_long_step():
    engine = Engine(MODELS["full"])
    request = engine.arrive(PROMPT)
    engine.serve(PROMPT)
    engine.now += 0.9 * lookups.FRESH_SECONDS
    for step_tokens in (job_tracker.LONG_STEP_TOKENS, 1):
        engine.step(idle=False, tokens=step_tokens)
    engine.now += 0.9 * lookups.FRESH_SECONDS
    engine.scheduler.metrics.take()
    assert engine.schedule(request) == 16
    assert engine.scheduler.metrics.total("lookups") == 0


def test_a_late_answer_is_kept_for_the_engine_however_long_its_steps_take():
    engine = Engine(MODELS["full"])
    engine.serve(PROMPT)
    engine.store.slow = True
    request = engine.arrive(PROMPT)
    assert engine.schedule(request) is None
    engine.store.slow = False
    engine.scheduler.metrics.take()
    for _ in range(4):
        engine.step(idle=False, tokens=job_tracker.LONG_STEP_TOKENS)
        engine.now += 2 * lookups.FRESH_SECONDS
    assert engine.schedule(request) == 16
    assert engine.scheduler.metrics.total("lookups") == 0


@pytest.mark.parametrize("cause", ["age", "an empty queue"])
def test_a_save_waits_longer_for_the_prefill_of_a_queued_request_until(cause):
    engine = Engine(MODELS["full"])
    request, queued = engine.arrive(range(80)), engine.arrive(PROMPT)
    engine.schedule(request)
    engine.compute(request, 80)
    engine.now += 2 * job_tracker.GATHER_SECONDS
    assert not engine.step(idle=False, tokens=1).save
    if cause == "age":
        engine.now += job_tracker.GATHER_SECONDS_BEFORE_PREFILL
    else:
        engine.finish(queued)
    assert [len(group.digests) for group in engine.step(idle=False, tokens=1).save.groups] == [20]


@pytest.mark.parametrize("cause", ["a long step", "its request's end", "age"])
def test_a_large_save_lets_decode_steps_pass_until(cause):
    engine = Engine(MODELS["full"])
    request = engine.arrive(range(80))
    engine.schedule(request)
    engine.compute(request, 80)
    assert not engine.step(idle=False, tokens=1).save
    engine.now += 2 * job_tracker.GATHER_SECONDS * (cause == "age")
    if cause == "its request's end":
        engine.finish(request)
    save = engine.step(idle=False, tokens=job_tracker.LONG_STEP_TOKENS if cause == "a long step" else 1).save
    assert [len(group.digests) for group in save.groups] == [20]


@pytest.mark.parametrize("cause", ["enough chunks", "idleness", "age", "a want of blocks"])
def test_a_small_save_is_gathered_until(cause):
    engine = Engine(MODELS["full"])
    request = engine.arrive(range(56))
    engine.schedule(request)
    for tokens in (56, 1, 1, 1, 1):
        engine.compute(request, tokens)
        assert not engine.step(idle=False).save
    engine.now += 2 * job_tracker.GATHER_SECONDS * (cause == "age")
    for _ in range(4 * (cause == "enough chunks")):
        engine.compute(request, 1)
    if cause == "a want of blocks":
        engine.scheduler.hurry_saves()
    save = engine.step(idle=cause == "idleness").save
    assert [len(group.digests) for group in save.groups] == [14, 1, 1][: 2 + (cause == "enough chunks")]


def test_saves_are_refused_while_earlier_ones_are_late():
    engine = Engine(MODELS["full"])
    request = engine.arrive(range(8))
    engine.schedule(request)
    engine.compute(request, 8)
    for _ in range(1 + job_tracker.LATE_STEPS):
        engine.step()
    assert engine.scheduler.hurry_saves()
    engine.now += 2 * job_tracker.LATE_SECONDS
    assert not engine.scheduler.hurry_saves()
    for _ in range(8):
        engine.compute(request, 1)
    engine.finish(request)
    assert engine.scheduler.metrics.total("dropped_chunks", "busy") == 2


@pytest.mark.parametrize("model", MODELS)
def test_each_prompt_token_is_counted_once(model):
    """Case 36."""
    engine = Engine(MODELS[model], ranks=2)
    engine.serve(PROMPT, step=4)
    request = engine.arrive([*PROMPT[:13], *[1] * 6])
    for local in (4, 0):
        engine.schedule(request, local)
        engine.drain()
        engine.compute(request, 1)
        engine.preempt(request)
    readings = engine.scheduler.metrics.take()
    assert readings["missed_tokens"] == {"tail": 1 + 3, "absent": 16 + 4}
    assert (readings["engine_tokens"], readings["loaded_tokens"]) == ({"": 4}, {"host": 8})
    assert readings["resumed_tokens"] == {"host": 12}

    engine.store.start_lookup = lambda keys, *_: bytes(
        TIER_FLAGS["disk"] * (key in engine.store.chunks) for key in keys
    )
    engine.serve(PROMPT)
    readings = engine.scheduler.metrics.take()
    assert (readings["loaded_tokens"], readings["missed_tokens"]) == ({"disk": 16}, {"tail": 1})


def test_a_prefix_is_cut_where_the_store_would_refuse_its_keys(monkeypatch):
    monkeypatch.setattr("kvlift.scheduler.scheduler.MAX_KEYS", 9)
    engine = Engine(MODELS["window"], ranks=2)
    assert [engine.serve(PROMPT), engine.serve(PROMPT), len(engine.store.chunks)] == [0, 8, 8]


def test_the_store_hears_last_of_what_the_longest_hit_needs():
    engine = Engine(MODELS["window"])
    engine.serve(PROMPT)
    assert [key[0] for key in engine.store.touched] == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("clustered", [True, False])
def test_a_consumer_waits_for_as_long_as_chunks_keep_coming(clustered):
    producer, consumer = Engine(MODELS["full"]), Engine(MODELS["full"], role="consumer")
    producer.serve(PROMPT)
    coming, consumer.store.lower_tiers = [*producer.store.chunks.items()], ["cluster" if clustered else "disk"]
    request, answers = consumer.arrive(PROMPT), []
    for step in range(6):
        consumer.store.chunks = dict(coming[: min(step, 3)])
        consumer.now += 0.6 * lookups.AWAIT_SECONDS
        for _ in range(2):
            answer = consumer.scheduler.lookup(request.name, 0, 16)
        answers.append(answer)
    assert (answers[:4], answers[-1]) == ([None] * 4 if clustered else [0, 4, 4, 12], 12)


@pytest.mark.parametrize("role", ["producer", "both"])
def test_a_producer_sends_its_saves_as_the_request_ends(role):
    engine = Engine(MODELS["full"], role=role)
    engine.schedule(request := engine.arrive(PROMPT))
    engine.compute(request, len(PROMPT))
    engine.finish(request)
    assert bool(engine.step(idle=False).save) == (role == "producer")


def test_a_chunk_counts_for_the_lowest_tier_of_any_shard():
    engine = Engine(MODELS["full"], ranks=2)
    engine.store.start_lookup = lambda keys, *_: bytes([1, 1, 1, 2, 3, 2, 1, 3])
    engine.schedule(request := engine.arrive(PROMPT), local=6)
    assert engine.scheduler._requests[request.name].loaded_by_tier == {"disk": 2, "cluster": 8}
