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


def end_prefill(requests, num_tokens, started_at, seconds):
    req = Req(num_tokens)
    req.time_stats.forward_entry_time = started_at
    req.time_stats.prefill_finished_time = started_at + seconds
    # SGLang inserts a request into its tree after its prefill, and again at its end.
    requests.time_prefill(req)
    requests.time_prefill(req)


def seconds_per_token(requests):
    """As a request that arrives now is told."""
    return requests.of(Req()).context.chunk_seconds / CHUNK_TOKENS


@pytest.fixture
def requests():
    return SGLangRequests(CHUNK_TOKENS, on_arrival=lambda _: None)


@pytest.mark.parametrize("token_counts", [[1000], [256] * 16, [30] * 16, [300, 5000]])
def test_requests_that_share_a_batch_do_not_make_prefills_seem_slower(requests, token_counts):
    for started_at in (10, 20):
        for num_tokens in token_counts:
            end_prefill(requests, num_tokens, started_at, sum(token_counts) * SECONDS_PER_TOKEN)
    assert seconds_per_token(requests) == pytest.approx(SECONDS_PER_TOKEN)


def test_a_chunked_request_counts_with_the_batch_in_which_it_began(requests):
    for started_at in (10, 20, 30):
        end_prefill(requests, 700, started_at, 8192 * SECONDS_PER_TOKEN)
        requests.of(Req())
        end_prefill(requests, 30_000, started_at, 30_700 * SECONDS_PER_TOKEN)
    assert seconds_per_token(requests) == pytest.approx(SECONDS_PER_TOKEN)
