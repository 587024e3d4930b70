"""What the store's policy sees of a real engine's requests, as its trace shows."""

import json

import pytest

from tests.real_vllm.engine import C, Engine, in_child, sampling
from tests.support.engines import stores
from tests.support.real_engines import tokens
from tests.support.waiting import eventually


@pytest.mark.parametrize("kind", ["llama", "window"])
def test_each_turn_counts_once_whoever_served_its_head(models, tmp_path, kind):
    @in_child
    def talk():
        engine, prompt = Engine(models[kind], {"trace_path": path}, max_num_batched_tokens=2 * C), []
        for turn in range(3):
            prompt += tokens(4 * C - 4, seed=turn)
            # The second turn hits the engine's own cache, and the third the store.
            answer = engine.replay(prompt, sampling(8))[0] if turn == 2 else engine.answer(prompt, sampling(8))
            prompt += [token for token, _ in answer]
        eventually(lambda: engine.metrics() and path.read_text().count("\n") >= 3)

    path = tmp_path / "trace.jsonl"
    talk()
    eventually(lambda: not stores())
    turns = [json.loads(line)["hash_ids"] for line in path.read_text().splitlines()]
    assert turns == [turns[-1][:end] for end in (4, 8, 12)]
    assert len(turns[-1]) == 12
