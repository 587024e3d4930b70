"""What the store's policy sees of a real engine's requests, as its trace shows."""

import json

from tests.real_sglang.server import Server
from tests.real_sglang.test_engines import TINY, write_model
from tests.support.real_engines import tokens
from tests.support.waiting import eventually


def test_each_turn_counts_once_whoever_served_its_head(tmp_path):
    path, prompt = tmp_path / "trace.jsonl", []
    with Server(write_model(tmp_path), *TINY, "--chunked-prefill-size", 128, trace_path=path) as server:
        for turn in range(3):
            # Each answer completes a chunk.
            prompt += tokens(256 * (turn + 1) - 2 - len(prompt), seed=turn)
            if turn == 2:
                server.flush()
            answer = server.answer(prompt)
            assert answer.cached == 256 * turn
            prompt += [token for token, _ in answer.scored]
            eventually(lambda lines=turn + 1: path.read_text().count("\n") >= lines)
    turns = [json.loads(line)["hash_ids"] for line in path.read_text().splitlines()]
    assert turns == [turns[-1][:end] for end in (4, 8, 12)]
    assert len(turns[-1]) == 12
