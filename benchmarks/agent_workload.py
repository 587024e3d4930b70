"""Seeded conversations of coding agents, for `benchmarks.agents`.

The proportions are those published for InferenceX's AgentX traces. Those give no figure for a turn's new tokens, and no
spread but that of the think time, so the other spreads are guesses.
"""

import math
import random
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

FIRST_TOKEN, VOCABULARY = 10, 1000
"""Prompts use the tokens between these two, which any model has."""
SUB_AGENT_SHARE = 0.44
"""Of the conversations, those that start sub-agents."""
MEDIAN_SUB_AGENTS = 4
THINK_SIGMA = 2.1
"""With it, a tenth of the think times are over 15 times the median."""
NEW_TOKENS_SIGMA = 1.15
ANSWER_SIGMA = 0.8
OTHER_SIGMA = 0.5


@dataclass(frozen=True)
class WorkloadShape:
    """Each field is the median of a log-normal distribution, unless it is a maximum."""

    opening_tokens: int
    new_tokens: int
    answer_tokens: int
    turns: int
    sub_agent_turns: int
    think_seconds: float
    max_think_seconds: float
    max_context_tokens: int


class Turn(NamedTuple):
    think_seconds: float
    """The wait before its request, for a tool or a person. It begins when the sub-agents have ended."""
    new_tokens: int
    answer_tokens: int


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: list[Turn]
    sub_agents: dict[int, list["Conversation"]] = field(default_factory=dict)
    """By the number of the turn that waits for them. They run side by side, each with a fresh context."""

    def new_text(self, turn_number):
        """The tokens that this turn adds to the prompt. The first begin with the name, so no prefix is shared."""
        marker = []
        if turn_number == 0:
            marker = [FIRST_TOKEN + byte for byte in f"{self.name}:".encode()]
        length = max(0, self.turns[turn_number].new_tokens - len(marker))
        return marker + _text(length, f"{self.name} question {turn_number}")

    def history_before(self, turn_number):
        """A context with made-up answers, with which to join the conversation at this turn."""
        history = []
        for number, turn in enumerate(self.turns[:turn_number]):
            history += self.new_text(number)
            history += _text(turn.answer_tokens, f"{self.name} answer {number}")
        return history

    def warm_up_turns(self):
        """How many turns to skip: between a quarter and three quarters of them."""
        fraction = random.Random(f"{self.name} warm-up").uniform(0.25, 0.75)
        return round(fraction * len(self.turns))


def conversations(shape, seed, user):
    """One user's conversations, without end. They don't depend on the other users, or on how fast they are served."""
    for number in count():
        name = f"{seed}.{user}.{number}"
        rng = random.Random(name)
        turns = _draw_turns(rng, shape, shape.turns)
        sub_agents = {}
        if len(turns) > 1 and rng.random() < SUB_AGENT_SHARE:
            num_sub_agents = _draw_count(rng, MEDIAN_SUB_AGENTS, OTHER_SIGMA)
            sub_agents[rng.randrange(1, len(turns))] = [
                Conversation(f"{name}.{child}", _draw_turns(rng, shape, shape.sub_agent_turns))
                for child in range(num_sub_agents)
            ]
        yield Conversation(name, turns, sub_agents)


def mean_live_tokens(shape, num_samples=1000):
    """The context that one user and its sub-agents hold, averaged over time, if the engine answered at once."""
    total_seconds = 0.0
    total_token_seconds = 0.0
    for user in range(num_samples):
        seconds, token_seconds = lifetime(next(conversations(shape, "sample", user)))
        total_seconds += seconds
        total_token_seconds += token_seconds
    return total_token_seconds / total_seconds


def lifetime(conversation):
    """Its length in seconds, and the integral over them of its context and its sub-agents'."""
    seconds = 0.0
    token_seconds = 0.0
    context_tokens = 0
    for number, turn in enumerate(conversation.turns):
        children = [lifetime(child) for child in conversation.sub_agents.get(number, ())]
        wait = turn.think_seconds + max((child_seconds for child_seconds, _ in children), default=0)
        seconds += wait
        token_seconds += wait * context_tokens + sum(child_integral for _, child_integral in children)
        context_tokens += turn.new_tokens + turn.answer_tokens
    return seconds, token_seconds


def _draw_turns(rng, shape, median_turns):
    """The conversation ends early if its context is full."""
    opening_tokens = min(_draw_count(rng, shape.opening_tokens, OTHER_SIGMA), shape.max_context_tokens // 2)
    answer_tokens = min(_draw_count(rng, shape.answer_tokens, ANSWER_SIGMA), shape.max_context_tokens // 4)
    turns = [Turn(0.0, opening_tokens, answer_tokens)]
    context_tokens = opening_tokens + answer_tokens
    for _ in range(_draw_count(rng, median_turns, OTHER_SIGMA) - 1):
        turn = Turn(
            min(shape.think_seconds * rng.lognormvariate(0, THINK_SIGMA), shape.max_think_seconds),
            _draw_count(rng, shape.new_tokens, NEW_TOKENS_SIGMA),
            _draw_count(rng, shape.answer_tokens, ANSWER_SIGMA),
        )
        context_tokens += turn.new_tokens + turn.answer_tokens
        if context_tokens > shape.max_context_tokens:
            break
        turns.append(turn)
    return turns


def _draw_count(rng, median, sigma):
    return max(1, round(rng.lognormvariate(math.log(median), sigma)))


def _text(length, name):
    # With numpy, since the time that this takes would count as time between other requests' tokens.
    return np.random.default_rng(list(name.encode())).integers(FIRST_TOKEN, VOCABULARY, length).tolist()
