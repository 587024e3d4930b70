"""Two real engines, each with a store of its own, that share a bucket or a folder."""

from contextlib import closing

import pytest

from kvlift.client import BlockingClient
from kvlift.core.tenants import tenant_of
from tests.real_vllm.engine import C, Engine, in_child
from tests.support.real_engines import tokens

pytestmark = [pytest.mark.fleet, pytest.mark.cpu]

PROMPT = tokens(6 * C + 1)


@pytest.fixture(params=["s3", "folder"])
def url(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield f"file://{tmp_path}"
        return
    from tests.real_fleet.servers import BUCKET, SeaweedFS, use_endpoint

    with closing(SeaweedFS(tmp_path)) as server:
        use_endpoint(monkeypatch, server.port)
        yield f"s3://{BUCKET}/vllm"


def salted(salt):
    return {"prompt_token_ids": PROMPT, "cache_salt": salt}


def test_a_second_engine_answers_from_the_first_ones_kv(models, url):
    # The folder's turn has a sliding window.
    model = models["llama" if url.startswith("s3") else "window"]

    @in_child
    def first():
        engine = Engine(model, {"object_url": url})
        reference = engine.assert_exact_hit(PROMPT, 6 * C)
        for salt in ("acme", "initech"):
            engine.answer(salted(salt))
        with closing(BlockingClient.connect(engine.kvlift._client._path)) as store:
            store.flush()
        # The engine has timed its prefills, by which the store tells whether a load is worth it.
        assert engine.kvlift._prefill_timer.rate.seconds_for(C) > 0
        return reference

    @in_child
    def second(reference):
        engine = Engine(model, {"object_url": url, "object_loads": "always"})
        answer, counted = engine.replay(PROMPT)
        assert counted["loaded_tokens[object]"] == 6 * C
        assert answer == reference
        engine.assert_zeros_show(PROMPT, reference)
        with closing(BlockingClient.connect(engine.kvlift._client._path)) as store:
            assert store.count_unknown_tenant(None) == {"host": 0, "object": 0}
            store.clear(None, tenants=[tenant_of("acme")])
            store.flush()
        assert engine.replay(salted("acme"))[1]["missed_tokens[absent]"] == 6 * C
        answer, counted = engine.replay(salted("initech"))
        assert (answer, counted["loaded_tokens[object]"]) == (reference, 6 * C)
        engine.assert_clean()

    second(first())
