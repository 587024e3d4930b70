"""Drafters that read the target's hidden states. Their KV for a token depends on the tokens after it."""

import pytest

from tests.real_vllm.engine import C, in_child, sampling
from tests.support.real_engines import tokens

HIT = 8 * C


@pytest.mark.parametrize(
    ("method", "num_layers", "window"),
    [("eagle", 1, None), ("eagle3", 1, HIT - C), ("mtp", 1, None), ("mtp", 2, None)],
    ids=["eagle", "eagle3_with_a_window", "mtp", "mtp_with_two_layers"],
)
@in_child
def test_a_host_hit_drafts_as_a_hit_on_the_device_does(tmp_path, method, num_layers, window):
    """Case 16."""
    from tests.real_vllm.drafters import DraftingEngine, token_ids, write_checkpoints

    write_checkpoints(tmp_path, method, num_layers, window)
    engine = DraftingEngine(tmp_path, prefix_cache_retention_interval=None)
    engine.forget()
    # The last chunk is completed while drafts are accepted and rejected.
    prompt = tokens(HIT - 3)
    prompt += token_ids(engine.answer(prompt, sampling(8)))

    reference, counted = engine.draft(prompt, 12)
    assert counted["engine_tokens"] == HIT
    assert reference.num_accepted >= 2
    on_device = engine.workers("pages")[0]
    engine.forget()
    from_host, counted = engine.draft(prompt, 12)
    assert counted["loaded_tokens[host]"] == HIT
    assert from_host == reference
    # One stale token would hardly show in the drafts.
    assert set(engine.workers("pages")[0]) <= set(on_device)

    # Each of the drafter's layers reads one token further ahead.
    first_unread = HIT + num_layers
    for changed, hit in ((first_unread, HIT), (first_unread - 1, HIT - C)):
        engine.forget()
        _, counted = engine.draft([*prompt[:changed], prompt[changed] ^ 1], 1)
        assert counted["loaded_tokens[host]"] == hit

    # The control: only the drafter loses its KV.
    engine.workers("zero_stored_drafter")
    engine.forget()
    zeroed, counted = engine.draft(prompt, 12)
    assert counted["loaded_tokens[host]"] == HIT
    assert zeroed.answer[0] == reference.answer[0]
    assert zeroed.drafts[0] != reference.drafts[0]
    assert zeroed.num_accepted < reference.num_accepted
    engine.assert_clean()
