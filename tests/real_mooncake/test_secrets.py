"""A password in a URL stays out of Mooncake's own log, and out of `ps`."""

from tests.real_mooncake.hosts import mooncake_children
from tests.support.kv import store_process
from tests.support.waiting import eventually


def test_the_password_of_a_metadata_server_that_is_down_is_not_logged(cluster, pool, capfd, monkeypatch):
    monkeypatch.setenv("MC_TCP_BIND_ADDRESS", "127.0.0.1")
    settings = cluster.settings() | {"cluster_metadata": "http://me:hunter2@127.0.0.1:9/metadata"}
    logged = []
    with pool.cache(**settings):
        eventually(lambda: logged.append(capfd.readouterr().err) or "http://***@127.0.0.1:9" in "".join(logged))
    assert "hunter2" not in "".join(logged)


def test_no_process_has_an_address_among_its_arguments(cluster, host):
    cache = host()
    for process in (store_process(cache), *mooncake_children(cache)):
        assert cluster.address not in " ".join(process.cmdline())
