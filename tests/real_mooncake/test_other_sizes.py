"""Engines of two tensor-parallel sizes on two hosts of one pool."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from kvlift.client import BlockingClient
from kvlift.scheduler import lookups
from tests.real_mooncake.servers import MIB
from tests.support.buckets import running_store
from tests.support.tp_engine import Engine


def test_each_size_hits_what_the_other_saved_until_the_model_is_cleared(cluster):
    cluster.owner(64 * MIB)
    with ExitStack() as stack:
        stores = [stack.enter_context(running_store(host_size="32MB", **cluster.settings())) for _ in range(2)]
        prefill = Engine(stack, 2, stores[:1])
        decode = Engine(stack, 1, stores[1:])
        assert prefill.serve(3) == {}
        assert decode.serve(5) == {"cluster": 3}
        assert prefill.serve(6) == {"host": 3, "cluster": 2}

        prefill.serve(3, seed=1)
        with closing(BlockingClient.connect(stores[1])) as client:
            client.clear("model")
            client.flush()
        assert decode.serve(3, seed=1) == {}


def test_a_consumer_waits_for_a_producer_of_another_size(cluster, monkeypatch):
    monkeypatch.setattr(lookups, "AWAIT_SECONDS", 30)
    cluster.owner(64 * MIB)
    with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        stores = [stack.enter_context(running_store(host_size="32MB", **cluster.settings())) for _ in range(2)]
        producer = Engine(stack, 2, stores[:1], role="producer")
        consumer = Engine(stack, 1, stores[1:], role="consumer")
        decoding = thread.submit(consumer.serve, 5)
        for num_chunks in (2, 5):
            producer.serve(num_chunks)
        assert decoding.result() == {"cluster": 5}
