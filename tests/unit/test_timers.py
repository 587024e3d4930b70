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


def test_a_load_waits_for_what_is_left_of_those_ahead_of_it():
    timer = LoadTimer(clock=lambda: 0)
    end_load(timer, 100, seconds=1)
    loads = [loading(fraction_done=0.75), loading(), loading()]
    for load in loads:
        timer.add(load, 400, started_at=-4)
    assert [*map(timer.seconds_left, loads)] == pytest.approx([1, 5, 9])
    loads[0].result()
    assert timer.seconds_left(loads[1]) == pytest.approx(4)


@pytest.mark.parametrize(
    ("prefills", "seconds_for_100", "seconds_for_2000"),
    [
        pytest.param([], 0, 0, id="none"),
        pytest.param([(10, 0.03)], 0.03, 0.03, id="only-short"),
        pytest.param([(8000, 0.4)], 0.005, 0.1, id="only-long"),
        pytest.param([(10, 0.03), (500, 0.05), (1000, 0.07), (300, 0.9)], 0.034, 0.11, id="one-outlier"),
        pytest.param([(10, 0.9), (500, 0.05)], 0.05, 0.05, id="short-beside-a-long-one"),
    ],
)
def test_a_first_step_has_a_fixed_cost_and_one_for_each_token(monkeypatch, prefills, seconds_for_100, seconds_for_2000):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(prefill_timer, "time", clock)
    timer, now = prefill_timer.PrefillTimer(), 0
    for num_tokens, seconds in prefills:
        request = SimpleNamespace(request_id="0", num_prompt_tokens=64 + num_tokens, num_computed_tokens=64)
        timer.on_step([request])
        now += seconds
        request.num_output_tokens = 1
        timer.on_step([])
    assert timer.first_step_seconds(100) == pytest.approx(seconds_for_100)
    assert timer.first_step_seconds(2000) == pytest.approx(seconds_for_2000)
