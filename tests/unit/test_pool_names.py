"""The names of a pool's objects, and the counts of clears in them, for more tenants than a real pool's test has."""

import re
import time
from concurrent.futures import Future
from itertools import product

import pytest

from kvlift.core.tenants import UNKNOWN_TENANT, tenant_of
from kvlift.tiers.cluster import generations as module
from kvlift.tiers.cluster.encryption import CiphertextBuffer
from kvlift.tiers.cluster.generations import ClearGenerations
from kvlift.tiers.cluster.marks import ClearMarks
from kvlift.tiers.cluster.messages import PoolReply
from kvlift.tiers.cluster.names import name_pattern, name_suffix
from kvlift.tiers.cluster.state import PoolState, PoolStateFiles
from kvlift.tiers.encryption import NO_KEY_ID
from kvlift.tiers.tier import ClearScope

SPACES = [b"s" * 16, b"S" * 16]
TENANTS = [UNKNOWN_TENANT, tenant_of("a"), tenant_of(None)]


class ForgetfulPool:
    """It counts the names that it is asked about, and a test can make it lose its marks."""

    def __init__(self):
        self.names = set()
        self.num_asked = 0

    def submit(self, verb, names):
        self.num_asked += len(names)
        if verb == "claim":
            self.names.add(names[0])
        reply = Future()
        reply.set_result(PoolReply(0, numbers=[name in self.names for name in names], text="1"))
        return reply


def new_host():
    return ClearGenerations(ClearMarks(""), {}, {})


@pytest.mark.parametrize("spaces", [None, SPACES[:1]], ids=["all spaces", "one space"])
@pytest.mark.parametrize("tenants", [None, TENANTS[:1], TENANTS[1:2], TENANTS[:2]], ids=["all", "unknown", "a", "both"])
def test_a_pattern_matches_just_the_names_in_its_scope(spaces, tenants):
    pattern = name_pattern("kvlift/d/", spaces, tenants)
    for space, tenant, key_id, generation in product(SPACES, TENANTS, [NO_KEY_ID, b"k" * 8], [(0, 0), (3, 0), (0, 2)]):
        key = space + b"p" * 16
        name = f"kvlift/d/{key.hex()}{name_suffix(tenant, key_id, generation)}"
        assert bool(re.search(pattern, name)) == ClearScope(spaces, tenants).covers(key, tenant), name


def test_no_clear_gives_a_chunk_a_name_that_it_has_had_or_renames_another():
    pool, host = ForgetfulPool(), new_host()
    pairs = list(product(SPACES, TENANTS))
    history = {pair: [host.generation_of(*pair)] for pair in pairs}
    for spaces, tenants in 2 * list(product([SPACES[:1], None], [TENANTS[:1], TENANTS[1:2], None])):
        if tenants:
            host.advance_tenants(pool, spaces, tenants)
        else:
            host.advance(pool, spaces)
        newcomer = new_host()
        newcomer.watch(pool, pairs)
        for (space, tenant), earlier in history.items():
            generation = host.generation_of(space, tenant)
            assert newcomer.generation_of(space, tenant) == generation
            if ClearScope(spaces, tenants).covers(space, tenant):
                assert generation not in earlier
                earlier.append(generation)
            else:
                assert generation == earlier[-1]


def test_state_and_work_follow_the_cleared_tenants_and_not_the_salts(monkeypatch):
    monkeypatch.setattr(module, "MAX_TENANT_SCOPES", 100)
    monkeypatch.setattr(module, "TENANT_SCOPES_PER_REFRESH", 10)
    pool, host = ForgetfulPool(), new_host()
    host.advance_tenants(pool, None, [tenant_of(f"cleared {number}") for number in range(100)])
    assert host.has_room_for(None, [tenant_of("cleared 0")])
    assert not host.has_room_for(None, [tenant_of("one more")])
    start = time.monotonic()
    with monkeypatch.context() as patch:
        for number in range(2000):
            patch.setattr(time, "monotonic", lambda now=start + number / 10: now)
            host.watch(pool, [(SPACES[0], tenant_of(str(number)))])
    assert len(host.tenant_clears) == 100
    assert len(host._tenant_scopes_read_at) < 200

    marks = pool.names
    pool.names = set()
    for _ in range(10):
        pool.num_asked = 0
        host.refresh(pool)
        assert pool.num_asked < 100
    assert pool.names == marks


def test_the_state_files_drop_the_tenants_counts_once_everything_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    files = PoolStateFiles("id", [])
    files.write(PoolState(tenant_clears={"tenant-0-aa": 1}))
    assert files.read().tenant_clears == {"tenant-0-aa": 1}
    files.write(PoolState({"all": 1}, tenant_clears={"tenant-1-bb": 2}))
    assert files.read().tenant_clears == {"tenant-1-bb": 2}


def test_the_buffer_of_ciphertext_gives_out_no_byte_twice(caplog):
    buffer = CiphertextBuffer(100)
    assert [buffer.allocate(size) for size in (40, 40, 30, 20)] == [(0, 40), (40, 40), None, (80, 20)]
    buffer.free((0, 40))
    assert [buffer.allocate(size) for size in (41, 30, 101, 101)] == [None, (0, 30), None, None]
    assert caplog.text.count("lower chunk_tokens") == 1
