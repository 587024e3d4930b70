"""The two predictions by which a request joins a busy batch: the rest of its load, and its first step."""

from math import inf
from types import SimpleNamespace

import pytest

from kvlift.engines.vllm import prefill_timer
from kvlift.engines.vllm.load_timer import NUM_SAMPLES, LoadTimer
from kvlift.worker.loading import Loaded, Loading


def loading(fraction_done=0.0, tokens=64):
    transfer = SimpleNamespace(fraction_done=lambda: fraction_done)
    return Loading(lambda _: Loaded(tokens), 64, [transfer], range(4))


def end_load(timer, num_bytes, seconds, tokens=64):
    """The timer's clock stands at 0."""
    load = loading(tokens=tokens)
    timer.add(load, num_bytes, started_at=-seconds)
    load.result()


def test_a_load_is_predicted_before_any_of_it_has_arrived_by_the_fastest_recent_one():
    timer, load = LoadTimer(clock=lambda: 0), loading()
    timer.add(load, 1000, started_at=0)
    assert timer.seconds_left(load) == inf
    end_load(timer, 100, seconds=0.001, tokens=0)
    assert timer.seconds_left(load) == inf
    end_load(timer, 100, seconds=1)
    end_load(timer, 100, seconds=5)
    assert timer.seconds_left(load) == pytest.approx(10)
    for _ in range(NUM_SAMPLES):
        end_load(timer, 100, seconds=2)
    assert timer.seconds_left(load) == pytest.approx(20)


def test_only_what_is_left_of_the_first_load_on_the_link_can_be_hidden():
    timer = LoadTimer(clock=lambda: 0)
    end_load(timer, 100, seconds=1)
    loads = [loading(fraction_done=0.75), loading(), loading()]
    for load in loads:
        timer.add(load, 400, started_at=-4)
    assert [*map(timer.seconds_left, loads)] == pytest.approx([1, inf, inf])
    loads[0].result()
    assert [*map(timer.seconds_left, loads[1:])] == pytest.approx([4, inf])


class TimedEngine:
    def __init__(self):
        self.timer = prefill_timer.PrefillTimer()
        self._now = 0

    def monotonic(self):
        return self._now

    def prefill(self, num_tokens, seconds, is_loading=False, num_output_tokens=0):
        request = SimpleNamespace(request_id="0", num_prompt_tokens=64 + num_tokens, num_computed_tokens=64)
        request.num_output_tokens = num_output_tokens
        self.timer.on_step([request], num_tokens, lambda _: is_loading)
        self._now += seconds
        request.num_output_tokens += 1
        self.timer.on_step([], 0, lambda _: False)

    def burst(self, num_requests, tokens_by_step, seconds_per_token, wait_seconds=0):
        """They share each step. As under async scheduling, their outputs come once another step is scheduled."""
        num_prompt_tokens = sum(tokens_by_step)
        requests = [SimpleNamespace(request_id=n, num_prompt_tokens=num_prompt_tokens) for n in range(num_requests)]
        for request in requests:
            request.num_computed_tokens = request.num_output_tokens = 0
        for step, num_tokens in enumerate(tokens_by_step):
            self.timer.on_step([] if step else requests, num_requests * num_tokens, lambda _: False)
            self._now += num_requests * num_tokens * seconds_per_token
            for request in requests:
                request.num_computed_tokens += num_tokens
        self._now += wait_seconds
        self.timer.on_step([], 8192, lambda _: False)
        for request in requests:
            request.num_output_tokens = 1
        self.timer.on_step([], 0, lambda _: False)


@pytest.fixture
def engine(monkeypatch):
    engine = TimedEngine()
    monkeypatch.setattr(prefill_timer, "time", engine)
    return engine


@pytest.mark.parametrize(
    ("prefills", "seconds_for_100", "seconds_for_2000"),
    [
        pytest.param([], 0, 0, id="none"),
        pytest.param([(10, 0.03)], 0.03, 0.03, id="only-short"),
        pytest.param([(8000, 0.4)], 0.005, 0.1, id="only-long"),
        pytest.param([(10, 0.03), (500, 0.05), (1000, 0.07), (300, 0.9)], 0.034, 0.11, id="one-outlier"),
        pytest.param([(10, 0.9), (500, 0.05)], 0.05, 0.05, id="short-after-a-long-one"),
    ],
)
def test_a_first_step_has_a_fixed_cost_and_one_for_each_token(engine, prefills, seconds_for_100, seconds_for_2000):
    for num_tokens, seconds in prefills:
        engine.prefill(num_tokens, seconds)
    assert engine.timer.first_step_seconds(100) == pytest.approx(seconds_for_100)
    assert engine.timer.first_step_seconds(2000) == pytest.approx(seconds_for_2000)


@pytest.mark.parametrize("tokens_by_step", [[256], [500, 500, 24]])
def test_requests_that_share_their_steps_do_not_make_prefills_seem_slower(engine, tokens_by_step):
    engine.burst(16, tokens_by_step, seconds_per_token=1e-4)
    assert engine.timer.first_step_seconds(1000) == pytest.approx(0.1)
    assert engine.timer.rate.seconds_for(1000) == pytest.approx(0.1)


@pytest.mark.parametrize("num_tokens", [30, 300])
def test_a_burst_that_waits_for_a_long_step_does_not_outweigh_other_prefills(engine, num_tokens):
    engine.prefill(10, 0.01)
    engine.prefill(8000, 0.81)
    engine.prefill(8000, 0.81)
    engine.burst(10, [num_tokens], seconds_per_token=1e-4, wait_seconds=0.8)
    assert engine.timer.first_step_seconds(1000) == pytest.approx(0.11)
    assert engine.timer.rate.seconds_for(8000) == pytest.approx(0.81)


def test_a_request_that_resumes_after_preemption_is_not_timed(engine):
    engine.prefill(10, 0.03)
    engine.prefill(10, 0.001, num_output_tokens=5)
    assert engine.timer.first_step_seconds(100) == pytest.approx(0.03)


def test_an_engine_whose_prefills_all_overlap_loads_still_corrects_a_slow_first_one(engine):
    engine.prefill(1000, 5)
    for _ in range(prefill_timer.MAX_UNTIMED_PREFILLS):
        assert engine.timer.first_step_seconds(1000) == pytest.approx(5)
        engine.prefill(1000, 0.5, is_loading=True)
    assert engine.timer.first_step_seconds(1000) == 0
    engine.prefill(1000, 0.1)
    assert engine.timer.first_step_seconds(1000) == pytest.approx(0.1)
