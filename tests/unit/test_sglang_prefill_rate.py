"""The speed of SGLang's prefills, by which the store tells whether a slow tier is worth waiting for."""

from types import SimpleNamespace

import pytest

from kvlift.engines.sglang.requests import SGLangRequests

CHUNK_TOKENS = 64
SECONDS_PER_TOKEN = 1e-4


class Req:
    def __init__(self, num_new_tokens=0):
        self.rid = "0"
        self.cache_salt = self.session_id = self.kv_hints = None
        self.sampling_params = SimpleNamespace(custom_params=None)
        self.retracted_stain = False
        self.cached_tokens = 128
        self.origin_input_ids = [1] * (self.cached_tokens + num_new_tokens)
        self.time_stats = SimpleNamespace(scheduler_recv_time=0.0, forward_entry_time=0.0, prefill_finished_time=0.0)


@pytest.mark.parametrize("batches", [[[1000]], [[256] * 16], [[30] * 16], [[300, 5000], [400] * 3, [2000]]])
def test_requests_that_share_a_batch_do_not_make_prefills_seem_slower(batches):
    requests = SGLangRequests(CHUNK_TOKENS, on_arrival=lambda _: None)
    for started_at, token_counts in enumerate(batches, start=1):
        reqs = [Req(num_tokens) for num_tokens in token_counts]
        for req in reqs:
            requests.of(req)
        for req in reqs:
            req.time_stats.forward_entry_time = started_at
            req.time_stats.prefill_finished_time = started_at + sum(token_counts) * SECONDS_PER_TOKEN
            # SGLang inserts a request after its prefill, and again at its end.
            requests.time_prefill(req)
            requests.time_prefill(req)
    assert requests.of(Req()).context.chunk_seconds == pytest.approx(CHUNK_TOKENS * SECONDS_PER_TOKEN)
