"""The conversations that `benchmarks/agents.py` plays."""

from dataclasses import replace
from itertools import islice
from statistics import median

import pytest

from benchmarks.agent_workload import Conversation, Turn, WorkloadShape, conversations, lifetime

SHAPE = WorkloadShape(
    opening_tokens=200,
    new_tokens=40,
    answer_tokens=20,
    turns=12,
    sub_agent_turns=3,
    think_seconds=4.0,
    max_think_seconds=300.0,
    max_context_tokens=100_000,
)


def draw(count, shape=SHAPE, seed=0, user=0):
    return list(islice(conversations(shape, seed, user), count))


def with_sub_agents(parents):
    return parents + [child for parent in parents for batch in parent.sub_agents.values() for child in batch]


def test_the_seed_and_the_user_decide_the_conversations():
    assert draw(5) == draw(5)
    assert draw(1)[0].history_before(3) == draw(1)[0].history_before(3)
    assert draw(1)[0].turns not in (draw(1, seed=1)[0].turns, draw(1, user=1)[0].turns)


def test_no_two_conversations_share_a_block():
    everyone = with_sub_agents([conversation for user in (1, 11) for conversation in draw(20, user=user)])
    assert len({tuple(conversation.new_text(0)[:16]) for conversation in everyone}) == len(everyone) > 40


def test_a_history_grows_by_each_question_and_answer():
    (conversation,) = draw(1)
    for number, turn in enumerate(conversation.turns):
        prompt = conversation.history_before(number) + conversation.new_text(number)
        history = conversation.history_before(number + 1)
        assert history[: -turn.answer_tokens] == prompt
        assert len(conversation.new_text(number)) == turn.new_tokens


def test_lengths_times_and_sub_agents_have_the_shape_asked_for():
    parents = draw(500)
    turns = [turn for parent in parents for turn in parent.turns[1:]]
    batches = [batch for parent in parents for batch in parent.sub_agents.values()]
    assert [median(column) for column in zip(*turns, strict=True)] == pytest.approx([4, 40, 20], rel=0.1)
    assert median(len(parent.turns) for parent in parents) == pytest.approx(12, abs=1)
    assert sum(turn.think_seconds > 60 for turn in turns) / len(turns) == pytest.approx(0.1, abs=0.02)
    assert max(turn.think_seconds for turn in turns) == 300
    assert len(batches) / len(parents) == pytest.approx(0.44, abs=0.06)
    assert median(map(len, batches)) == 4
    for parent in parents:
        assert len(parent.turns) // 4 <= parent.warm_up_turns() <= 0.75 * len(parent.turns) + 0.5


def test_no_conversation_outgrows_the_context():
    everyone = with_sub_agents(draw(100, replace(SHAPE, max_context_tokens=400)))
    lengths = [sum(turn.new_tokens + turn.answer_tokens for turn in conversation.turns) for conversation in everyone]
    assert 390 < max(lengths) <= 400


def test_a_parent_holds_its_context_while_it_waits_for_its_slowest_sub_agent():
    quick = Conversation("quick", [Turn(0, 9, 1), Turn(1, 5, 5)])
    slow = Conversation("slow", [Turn(0, 19, 1), Turn(3, 5, 5)])
    parent = Conversation("parent", [Turn(0, 90, 10), Turn(2, 5, 5)], {1: [quick, slow]})
    assert lifetime(parent) == (3 + 2, 100 * (3 + 2) + 10 * 1 + 20 * 3)
