from contextlib import ExitStack, closing

import pytest

from tests.real_mooncake.hosts import mooncake_children
from tests.real_mooncake.servers import Cluster
from tests.support.kv import Pool, alive
from tests.support.waiting import eventually


@pytest.fixture
def cluster(tmp_path, request):
    with closing(Cluster(tmp_path, *getattr(request, "param", ()))) as cluster:
        yield cluster


@pytest.fixture
def pool():
    """A raw chunk of it is 256 KiB and a page."""
    return Pool(blocks=256, layers=4, heads=4)


@pytest.fixture
def host(cluster, pool):
    """Makes a cache with a store of its own, as on another machine. Nothing of it may outlive it."""
    children = []

    def start(host_size="32MB", model="test", **settings):
        cache = caches.enter_context(pool.cache(model, host_size, **cluster.settings(**settings)))
        children.extend(mooncake_children(cache))
        start.started.append(cache)
        return cache

    start.started = []
    with ExitStack() as caches:
        yield start
    eventually(lambda: not any(map(alive, children)))
