"""A master that keeps tenants apart, and gives each a quota."""

from contextlib import closing

import pytest

from kvlift import ConfigError
from tests.real_mooncake.hosts import BLOCKS, TOKENS, publish
from tests.real_mooncake.servers import MIB, Cluster


@pytest.fixture
def cluster(tmp_path):
    (policy := tmp_path / "tenants.yaml").write_text("version: 1\ntenants:\n  - name: small\n    quota: 2MB\n")
    with closing(Cluster(tmp_path, "--enable_multi_tenants=true", f"--tenant_quota_connector_uri={policy}")) as cluster:
        cluster.owner(64 * MIB)
        yield cluster


def test_an_unknown_tenant_is_refused_at_start(host):
    with pytest.raises(ConfigError, match=r"cluster_tenant: .* knows no tenant 'other'"):
        host(cluster_tenant="other")


def test_a_quota_that_is_used_up_costs_saves_and_no_restart(host, pool):
    saver = host(cluster_tenant="small")
    saver.save(TOKENS[:256], BLOCKS[:16]).result()
    saver.flush()
    reader = host(cluster_tenant="small")
    assert reader.lookup(TOKENS[:256]) == 256
    publish(saver, "too much")
    assert saver.stats().cluster_skipped_chunks
    assert not saver.stats().cluster_restarts
    pool.assert_restores(reader, TOKENS[:256], pool[BLOCKS[:16]], tier="cluster")
