"""`kvlift doctor` before a real pool."""

from kvlift.config import load_settings
from kvlift.tools.doctor import cluster as checked
from tests.real_mooncake.hosts import kvlift
from tests.real_mooncake.servers import MIB


def test_an_empty_pool_a_working_one_and_a_dead_master(cluster):
    def last(**more):
        return [*checked.check(load_settings(cluster.settings(host_size="16MB", **more)))][-1]

    # The first embedded host has nothing to try yet.
    empty = last(cluster_segment_size="16MB")
    assert (empty.status, empty.fact.rpartition(": ")[2]) == ("warning", "0 of 256 tokens came back")

    cluster.owner(64 * MIB)
    report = kvlift("doctor", "--cluster-master", cluster.address, "--cluster-mode", "standalone-store", "--json")
    facts = [found["fact"] for found in report["findings"] if found["status"] == "ok"]
    assert "256 tokens went from the CPU to the cluster tier and back, bit for bit" in facts
    assert cluster.metric("master_key_count") == 4

    cluster.master.kill()
    dead = last()
    assert dead.status == "failure"
    assert cluster.address in dead.fact
