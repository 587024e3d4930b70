"""A salt reaches the lower tiers' keys, and none of their names."""

from tests.real_mooncake.hosts import BLOCKS, TOKENS, publish
from tests.real_mooncake.servers import MIB

SALT = "../tenant/a"


def test_a_salt_keeps_kv_apart_on_disk_and_in_the_pool(cluster, host, pool, tmp_path):
    """Case 4."""
    cluster.owner(64 * MIB)
    with host(disk_path=tmp_path / "disk") as saver:
        publish(saver, SALT)
    for tier, cache in (("cluster", host()), ("disk", host(disk_path=tmp_path / "disk"))):
        assert [cache.lookup(TOKENS, salt) for salt in ("../tenant/b", None)] == [0, 0]
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], SALT, tier=tier)
    names = [*cluster.page("get_all_keys"), *(str(own.relative_to(tmp_path)) for own in tmp_path.rglob("*"))]
    assert sum("kvlift/" in name for name in names) == 16
    assert not [name for name in names if "tenant" in name]
