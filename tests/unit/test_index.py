"""The life of a request in the store: lookups, leases, saves and failures in any order."""

import random

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

from kvlift.core.places import PAGE, PLACE
from kvlift.store.entries import StoreLease
from kvlift.store.index import HostIndex
from kvlift.store.promises import PROMISE_SECONDS

PAGES = 24
PREFIXES = st.builds(
    lambda name, length: [f"{name}{n}".encode() for n in range(length)], st.sampled_from("abcd"), st.integers(1, 5)
)


def pages(place):
    return [page for start, size in zip(place[::2], place[1::2], strict=True) for page in range(start, start + size)]


class Clients(RuleBasedStateMachine):
    """Each page remembers the key last written to it, as the arena's bytes would."""

    leases = Bundle("leases")

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.index = HostIndex(PAGES * PAGE, lambda: self.now)
        self.memory = {}
        self.relied_on = {}

    @rule(target=leases, keys=PREFIXES, size=st.integers(0, 5 * PAGE))
    def start_a_job(self, keys, size):
        lease = StoreLease()
        places = dict(zip(keys, PLACE.iter_unpack(self.index.lease(lease, keys)), strict=True))
        missing = [key for key in keys if not places[key][1]]
        if size:
            reserved = self.index.reserve(lease, missing, [size] * len(missing), size)
            for key, place in zip(missing, PLACE.iter_unpack(reserved), strict=False):
                assert len(pages(place)) == -(-size // PAGE)
                assert not any(page in others for others in self.relied_on.values() for page in pages(place))
                self.memory |= dict.fromkeys(pages(place), key)
                places[key] = place
        self.relied_on[lease] = {page: key for key, place in places.items() for page in pages(place)}
        return lease

    @rule(lease=consumes(leases), commit=st.booleans())
    def end_a_job(self, lease, commit):
        self.index.release(lease, commit)
        del self.relied_on[lease]
        if commit:
            assert all(self.index.lookup([key for key, _ in lease.reserved]))

    @rule(keys=PREFIXES)
    def look_up(self, keys):
        self.index.promise(keys)

    @rule(keys=PREFIXES)
    def find_damage(self, keys):
        self.index.discard(keys[-1])
        assert self.index.lookup(keys[-1:]) == b"\0"

    @rule(size=st.integers(0, PAGES * PAGE))
    def make_room(self, size):
        self.index.make_room(size)

    @rule(seconds=st.sampled_from([1, PROMISE_SECONDS]))
    def time_passes(self, seconds):
        self.now += seconds

    @invariant()
    def leased_pages_hold_what_their_key_says(self):
        for expected in self.relied_on.values():
            assert expected.items() <= self.memory.items()

    @invariant()
    def promises_hold_at_most_half(self):
        assert 0 <= self.index.gauges()["promised_bytes"] <= PAGES * PAGE // 2

    def teardown(self):
        for lease in self.relied_on:
            self.index.release(lease, commit=False)
        self.now += PROMISE_SECONDS
        self.index.make_room(PAGES * PAGE)
        assert {name for name, value in self.index.gauges().items() if value} == {"capacity_bytes"}


TestClients = Clients.TestCase
TestClients.settings = settings(max_examples=150, stateful_step_count=40)


def save(index, keys):
    index.lease(lease := StoreLease(), keys)
    index.reserve(lease, keys, [PAGE] * len(keys), PAGE)
    index.release(lease, commit=True)


def test_a_promise_keeps_the_head_that_fits_its_budget_until_it_lapses():
    now = [0.0]
    index, promised = HostIndex(8 * PAGE, lambda: now[0]), [bytes([n]) for n in range(6)]
    save(index, promised)
    index.promise(promised)
    save(index, [bytes([n]) for n in range(10, 18)])
    assert list(index.lookup(promised)) == [1, 1, 1, 1, 0, 0]
    now[0] += PROMISE_SECONDS
    save(index, [bytes([n]) for n in range(20, 28)])
    assert not any(index.lookup(promised))


def test_a_large_chunk_finds_room_among_scattered_small_ones_in_few_tries(monkeypatch):
    index, small = HostIndex(4096 * PAGE, clock=float), [n.to_bytes(2) for n in range(4096)]
    save(index, small)
    random.Random(0).shuffle(small)
    save(index, small)
    tries, evict = [], index._evictor.evict
    monkeypatch.setattr(index._evictor, "evict", lambda pages, *rest: tries.append(pages) or evict(pages, *rest))
    index.lease(lease := StoreLease(), [b"large"])
    assert index.reserve(lease, [b"large"], [64 * PAGE], PAGE)
    assert len(tries) < 12
