"""The search for a prefix in a bucket, and the sweeper that holds a bucket to its quota."""

import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import GroupShard, KVGroupSpec
from kvlift.core.match import match_prefix
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tenants import tenant_of
from kvlift.tiers.object_store import sweeper
from kvlift.tiers.object_store.bucket import ObjectInfo
from kvlift.tiers.object_store.names import ObjectNames, parse_chunk_name
from kvlift.tiers.object_store.objects import ChunkObjects
from kvlift.tiers.object_store.search import PrefixSearch
from kvlift.tiers.object_store.sweeper import BucketSweeper
from kvlift.tiers.tier import LookupQuery


def prefix_of(lookbacks, num_chunks):
    specs = [KVGroupSpec(1, 1, lookback or None) for lookback in lookbacks]
    shards = [GroupShard(group_id=0, spec=spec, space=bytes([index]) * 16) for index, spec in enumerate(specs)]
    return PrefixKeys(shards, [chunk.to_bytes(16) for chunk in range(num_chunks)])


def search(prefix, num_chunks, local, remote, holes=(), max_rounds=100):
    """Return the hit that the result gives, and the size of each round."""
    keys = prefix.keys(num_chunks)
    missing = [position for position in range(len(keys)) if position not in local]
    rounds = []

    def probe(positions):
        if len(rounds) == max_rounds:
            raise TimeoutError
        rounds.append(len(positions))
        return remote

    searching = PrefixSearch(LookupQuery(keys, missing, prefix.lookback_chunks, NO_REQUEST), holes, probe)
    try:
        searching.run()
    except TimeoutError:
        assert max_rounds < 100
    assert not set(searching.result.stored) & set(searching.result.absent)
    return hit_of(prefix, num_chunks, {*local, *searching.result.stored}), rounds


def hit_of(prefix, num_chunks, stored):
    flags = bytes(position in stored for position in range(num_chunks * len(prefix.shards)))
    return match_prefix(prefix, flags).num_chunks


@settings(max_examples=150)
@given(st.integers(1, 4), st.integers(1, 1200), st.data())
def test_the_end_of_full_attention_is_found_exactly(num_shards, num_chunks, data):
    num_keys = num_shards * num_chunks
    local = range(data.draw(st.integers(0, num_keys - 1)))
    remote = range(data.draw(st.integers(0, num_keys)))
    prefix = prefix_of([0] * num_shards, num_chunks)
    hit, rounds = search(prefix, num_chunks, local, remote)
    assert hit == hit_of(prefix, num_chunks, {*local, *remote})
    assert len(rounds) <= 4
    assert max(rounds) <= 16
    # Out of time, it claims no more than there is.
    assert search(prefix, num_chunks, local, remote, max_rounds=2)[0] <= hit


@settings(max_examples=150)
@given(st.lists(st.sampled_from([0, 1, 5, 40]), min_size=1, max_size=3), st.integers(1, 300), st.data())
def test_a_hybrid_hit_ends_at_the_last_state_or_window(lookbacks, num_chunks, data):
    """The bucket has full attention up to some point, and all that a hit needs for two lengths before it."""
    prefix = prefix_of(lookbacks, num_chunks)
    saved_chunks = data.draw(st.integers(max(0, num_chunks - 100), num_chunks))
    longest = data.draw(st.integers(max(0, saved_chunks - 20), saved_chunks))
    remote = {position for position in range(saved_chunks * len(lookbacks)) if not lookbacks[position % len(lookbacks)]}
    remote.update(prefix.needed_positions(longest))
    local = set(prefix.needed_positions(data.draw(st.integers(0, longest))))
    hit, rounds = search(prefix, num_chunks, local, remote)
    assert hit == hit_of(prefix, num_chunks, local | remote)
    assert len(rounds) <= 13


def test_a_hole_is_found_once_a_load_has_met_it():
    prefix = prefix_of([0], 1000)
    remote = set(range(1000)) - {333}
    assert search(prefix, 1000, (), remote)[0] == 1000
    assert search(prefix, 1000, (), remote, holes=prefix.keys(334, 333))[0] == 333


@given(st.binary(min_size=32, max_size=32), st.text())
def test_a_name_is_read_back_and_differs_with_the_secret(key, salt):
    names, others = ObjectNames(b"one"), ObjectNames(b"another")
    tenant = tenant_of(salt)
    parts = parse_chunk_name(names.name_of(key, tenant))
    assert (parts.key_hash, parts.space) == (names.key_hash(key), key[:16].hex())
    assert names.tenant_tag_in(parts) == names.tenant_tag(tenant) != others.tenant_tag(tenant)
    assert others.tenant_tag_in(parts) == "0" * 24
    assert parse_chunk_name(names.name_of(key, tenant) + ".bak") is None


def test_stored_names_never_change():
    assert ObjectNames(bytes(32)).name_of(bytes(range(32)), tenant_of("acme")) == (
        "chunks/e/2/e2413c12e29b0122203128fa2a6f25cb-000102030405060708090a0b0c0d0e0f-6c8e99971a21b1ecd3faba87-a07769d8"
    )


class ListedBucket:
    """Objects without content, in numbers that no real one could be filled with quickly."""

    def __init__(self):
        self.objects = {}
        self.largest_listing = 0

    def list(self, folder):
        listed = [info for name, info in self.objects.items() if name.startswith(folder)]
        self.largest_listing = max(self.largest_listing, len(listed))
        return listed

    def delete(self, names):
        for name in names:
            del self.objects[name]


@pytest.mark.parametrize("num_hosts", [1, 30])
def test_any_number_of_hosts_hold_a_large_bucket_to_its_quota_by_samples(monkeypatch, num_hosts):
    monkeypatch.setattr(sweeper, "MIN_SAMPLE", 20)
    random.seed(0)
    bucket = ListedBucket()
    objects = ChunkObjects(bucket, None, None)
    objects._clock_offset = 0
    objects.names = ObjectNames(b"seeded")
    quota = 1000 * 4096
    hosts = [BucketSweeper(objects, quota, None) for _ in range(num_hosts)]
    sizes = []
    for number in range(4000):
        name = objects.names.name_of(number.to_bytes(32), tenant_of(None))
        bucket.objects[name] = ObjectInfo(name, 4096, time.monotonic())
        host = random.choice(hosts)
        host.unswept_bytes += 4096
        if host.is_due:
            host.after_sweep(host.sweep(evicts=True), host.unswept_bytes)
        sizes.append(len(bucket.objects))
    assert 850 < min(sizes[2000:]) <= max(sizes) < 1200
    assert {host.depth for host in hosts} == {1}
    assert name in bucket.objects
