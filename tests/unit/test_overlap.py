"""Which steps wait for a load that was reported early, and for which of its layers."""

from types import SimpleNamespace

import pytest

from kvlift.engines.vllm.overlap import LayerOrder, LoadOverlap, StepReads
from kvlift.transfer.mover import DeviceError
from kvlift.worker.loading import Loaded, Loading

ALL = -1
HYBRID = LayerOrder(num_layers=4, hooked={"a": 1, "b": 2}, unhooked=[0])
"""Layer 0 is a recurrent state, and layer 3 a drafter's."""


def loading(trace, result=None):
    transfer = SimpleNamespace(wait_layer=trace.append)
    return Loading(lambda _: result, 64, [transfer], range(4))


def step(overlap, trace, graph_mode="eager", hooks="ab", **reads):
    """Return the waits of one step, between the points that it passes."""
    trace.clear()
    overlap.begin_step(StepReads(**{"has_forward": True} | reads))
    trace.append("inputs")
    overlap.begin_forward(graph_mode)
    for name in hooks:
        overlap.begin_layer(name)
        trace.append(name)
    overlap.end_forward()
    return trace


@pytest.fixture
def reported():
    """An engine that has run an eager step, and then has reported a load."""
    overlap, trace = LoadOverlap(HYBRID), []
    step(overlap, trace)
    overlap.add("request", loading(trace))
    return overlap, trace


def test_only_the_first_forward_pass_after_the_scheduler_has_heard_waits(reported):
    assert step(*reported, received_requests=["another"]) == ["inputs", "a", "b"]
    assert step(*reported, None, "", received_requests=["request"], has_forward=False) == ["inputs"]
    assert step(*reported) == [0, "inputs", 1, "a", 2, "b", ALL]
    assert step(*reported) == ["inputs", "a", "b"]


@pytest.mark.parametrize("has_forward", [False, True])
def test_a_copy_of_blocks_waits_for_all_layers(reported, has_forward):
    trace = step(*reported, received_requests=["request"], copies_blocks=True, has_forward=has_forward)
    assert trace == [ALL, "inputs", "a", "b"]


@pytest.mark.parametrize(("graph_mode", "hooks"), [(None, ""), ("piecewise", ""), ("piecewise", "a")])
def test_a_step_waits_for_all_layers_unless_its_graph_mode_has_been_seen_to_call_every_hook(
    reported, graph_mode, hooks
):
    step(*reported, graph_mode, hooks)
    assert step(*reported, graph_mode, hooks, received_requests=["request"]) == [0, "inputs", ALL, *hooks]


def test_a_load_that_has_ended_is_not_waited_for_and_one_that_has_failed_stops_the_engine():
    overlap, trace = LoadOverlap(HYBRID), []
    ended, failed = loading(trace, Loaded(64)), loading(trace, Loaded())
    overlap.add("ended", ended)
    ended.result()
    assert step(overlap, trace, received_requests=["ended"]) == ["inputs", "a", "b"]
    overlap.add("failed", failed)
    failed.result()
    with pytest.raises(DeviceError):
        step(overlap, trace)


def test_a_prefill_hides_a_load_only_if_the_layers_without_a_hook_come_first():
    assert HYBRID.can_hide_load
    assert LayerOrder(1, {"a": 0}, []).can_hide_load
    assert not LayerOrder(3, {"a": 0, "b": 2}, [1]).can_hide_load
    assert not LayerOrder(2, {}, [0, 1]).can_hide_load
