"""Dynamo's real indexer, fed by a real server: what it says of a prompt must be what kvlift then restores.

An answer of the indexer is three counts of leading tokens: on the GPU, on it or in RAM, and in any tier.
"""

import json
import time
from itertools import count

import pytest

from tests.real_sglang.client import connect
from tests.real_sglang.server import Server
from tests.real_sglang.test_engines import TINY, write_model
from tests.support.dynamo import indexing
from tests.support.engines import free_port
from tests.support.real_engines import tokens
from tests.support.waiting import eventually

pytestmark = pytest.mark.fleet
HIT = 256
PROMPT = tokens(HIT + 1)


def test_the_indexer_knows_what_each_tier_restores(tmp_path):
    port = free_port()
    events = json.dumps({"publisher": "zmq", "endpoint": f"tcp://*:{port}", "format": "dynamo"})
    # Its RAM holds fewer than four of the prompts.
    settings = {"host_size": "2MB", "disk_path": str(tmp_path / "disk"), "disk_size": "64MB", "eviction": "lru"}
    server = Server(write_model(tmp_path / "model"), *TINY, "--kv-events-config", events, **settings)
    with indexing(16, port) as indexer, server:

        def is_heard(probe):
            server.answer(probe)
            time.sleep(0.2)
            return any(indexer.match(probe))

        def flush_store():
            server.flush()
            with connect() as store:
                assert store.flush()

        # ZMQ drops what is published before the indexer has connected. These prompts are shorter than a chunk.
        probes = (tokens(17, seed) for seed in count(1000))
        eventually(lambda: is_heard(next(probes)))

        reference = server.reference(PROMPT, HIT)
        flush_store()
        indexer.await_match(PROMPT, (0, HIT, HIT))
        assert server.replay(PROMPT, "host", HIT) == reference

        for seed in range(1, 5):
            server.answer(tokens(HIT + 1, seed), cache_salt="tenant")
            flush_store()
        indexer.await_match(PROMPT, (0, 0, HIT))
        salted = tokens(HIT + 1, 4)
        indexer.await_match(salted, (0, HIT, HIT), cache_salt="tenant")
        assert indexer.match(salted) == (0, 0, 0)
        assert server.replay(PROMPT, "disk", HIT) == reference
        server.flush()
        indexer.await_match(PROMPT, (0, HIT, HIT))

        with connect() as store:
            store.clear(None)
        indexer.await_match(PROMPT, (0, 0, 0))
        indexer.await_match(salted, (0, 0, 0), cache_salt="tenant")
        server.miss(PROMPT)
