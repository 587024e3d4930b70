"""A pool that release 07e2d2f filled, under engines whose model has had to change its name since."""

from contextlib import ExitStack, closing
from itertools import count

import pytest

from kvlift.core.context import RequestContext
from kvlift.core.tenants import UNKNOWN_TENANT, tenant_of
from kvlift.core.tiers import ABSENT, TIER_FLAGS
from tests.real_mooncake.hosts import kvlift
from tests.real_mooncake.servers import MIB
from tests.support.former_names import CHUNKS, Engine, save_with_release
from tests.support.waiting import eventually


@pytest.fixture
def engine(cluster, tmp_path):
    """Starts an engine with a store of its own, as on another host."""
    cluster.owner(64 * MIB)
    save_with_release(tmp_path, ["old"], **cluster.settings())
    hosts = count()
    with ExitStack() as engines:
        yield lambda *names: engines.enter_context(closing(Engine(*names, host=next(hosts), **cluster.settings())))


def test_the_first_adopter_hits_on_every_host_and_a_second_on_none(cluster, engine):
    assert engine("new").restored_from() is None
    assert engine("new", "old").restored_from() == "cluster"
    assert engine("another", "old").restored_from() is None
    assert engine("new", "old").restored_from() == "cluster"
    assert cluster.metric("master_key_count") == CHUNKS + 1


def test_a_claim_that_the_pool_has_lost_is_put_again(cluster, engine):
    adopter = engine("new", "old")
    (claim,) = [name for name in cluster.page("get_all_keys") if name.startswith("kvlift-adopted/")]
    cluster.remove(claim)
    eventually(lambda: claim in cluster.page("get_all_keys"))
    assert engine("another", "old").restored_from() is None
    assert adopter.restored_from() == "cluster"


def test_clearing_the_model_takes_what_it_adopted(engine):
    adopter = engine("new", "old")
    assert kvlift("clear", "--store", adopter.store, "--model", "shown", "--json")["cluster_chunks"] == CHUNKS
    assert engine("new", "old").restored_from() is engine("old").restored_from() is None


def test_a_tenant_finds_the_released_names_until_the_chunks_of_unknown_tenants_are_cleared(engine):
    reader = engine("old")
    context = RequestContext(tenant=tenant_of("a"))
    assert reader.client.count_unknown_tenant(None, [])["cluster"] is None
    for cleared_tenant, flag in ((tenant_of("a"), TIER_FLAGS["cluster"]), (UNKNOWN_TENANT, ABSENT)):
        reader.client.clear(None, tenants=[cleared_tenant])
        reader.client.flush()
        assert set(reader.client.lookup(reader.keys, context)) == {flag}
    assert reader.client.gauges()["cluster_erased_chunks"] == CHUNKS
