"""Hints, tenants, expiry and erasure in any order, against a model of who has used and retained what."""

import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from kvlift import protocol
from kvlift.core.hints import retention_name
from kvlift.core.tenants import tenant_of
from kvlift.tiers.clock import clock
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.files import DATA_FILE
from kvlift.tiers.disk.opening import OTHER_FILES
from tests.support.direct_store import DirectStore, context_of, keys_named

CHUNKS, MAX_AGE, NUM_STEPS = 24, 1000, 300


class Chat(NamedTuple):
    salt: str
    session_id: str | None
    topic: int

    @property
    def keys(self):
        """A tenant's chats share a system prompt."""
        return keys_named(self.salt, 1) + keys_named((self.salt, self.topic), 3)

    def context(self):
        return context_of(self.salt, self.session_id)


class Tenants:
    def __init__(self, folder, eviction, share):
        self.folder = folder
        self.disk = folder and DiskTier(folder, OTHER_FILES + 320 * 1024)
        self.store = DirectStore(CHUNKS, self.disk, eviction, share, MAX_AGE)
        self.share, self.num_floods = share, 0
        self.saves = []
        self.users = defaultdict(set)
        """The sessions that have named each chunk since it was last absent."""
        self.retained = {}
        """By name: the salt, the keys and the deadline."""
        self.erased = set()
        """The keys that no request has named since their erasure."""

    def stored(self, keys):
        return {key for key, tier in zip(keys, self.store.tiers(keys), strict=True) if tier}

    def all_keys(self):
        return {*self.store.index.keys, *(self.disk.keys if self.disk else ())}

    def note_erased(self, keys):
        self.erased |= keys
        for _, retained_keys, _ in self.retained.values():
            retained_keys -= keys

    def note_use(self, chat):
        for key in chat.keys:
            self.users[key].add(chat.session_id)

    def start_a_request(self, chat, ends):
        context = chat.context()
        for key in set(chat.keys) - self.stored(chat.keys):
            self.users[key] = {other.session_id for _, other, _ in self.saves if key in other.keys}
        self.note_use(chat)
        self.erased -= set(chat.keys)
        lease, _ = self.store.start_save(chat.keys, context)
        self.saves.append((lease, chat, context))
        if ends or len(self.saves) > 2:
            self.end_a_request(-1)

    def end_a_request(self, which):
        if not self.saves:
            return
        lease, chat, context = self.saves.pop(which)
        self.note_use(chat)
        self.store.finish_save(lease, chat.keys, context)

    def retain(self, chat, lease_id, seconds):
        self.start_a_request(chat, ends=True)
        context = chat.context()
        name = retention_name(context, lease_id)
        num_kept = self.store.hint("retain", name, context, chat.keys, seconds)
        deadline = max(self.store.skipped_seconds + seconds, self.retained.get(name, (0, 0, 0))[2])
        if num_kept:
            self.retained[name] = (chat.salt, set(chat.keys[:num_kept]), deadline)
        else:
            self.retained.pop(name, None)

    def end_a_lease_remotely(self, chat, lease_id, action):
        context, before = chat.context(), self.all_keys()
        name = retention_name(context, lease_id)
        self.retained.pop(name, None)
        self.store.hint(action, name, context)
        gone = before - self.all_keys()
        own_keys = {key for topic in range(3) for key in chat._replace(topic=topic).keys}
        assert gone <= own_keys
        assert not gone or (action == "invalidate" and chat.session_id)
        # Of requests that run together, the store knows only that they have ended.
        running = {other.session_id for _, other, _ in self.saves}
        assert all(self.users[key] - running <= {chat.session_id} for key in gone)
        if action == "invalidate" and lease_id == chat.session_id:
            left = {key for key in own_keys & self.all_keys() if self.users[key] == {chat.session_id}}
            assert left <= self.store.hints.retentions.retained.keys()
        self.erased |= gone

    def invalidate_by_key(self, chat):
        self.store.hint("invalidate", bytes(16), chat.context(), chat.keys)
        self.note_erased(set(chat.keys))

    def prefetch(self, chat):
        was_stored = all(self.store.tiers(chat.keys))
        self.store.hint("prefetch", bytes(16), chat.context(), chat.keys)
        if was_stored and not self.saves and self.share == 1:
            self.store.settle()
            assert self.store.tiers(chat.keys) == [1] * 4

    def clear(self, salt):
        others = self.all_keys() - {key for topic in range(3) for key in Chat(salt, None, topic).keys}
        self.store.send(protocol.ClearRequest(None, [], [tenant_of(salt)]))
        assert self.all_keys() == others
        self.note_erased({key for topic in range(3) for key in Chat(salt, None, topic).keys})

    def time_passes(self, seconds):
        before = self.all_keys()
        self.store.skipped_seconds += seconds
        self.store.settle()
        assert seconds < MAX_AGE or not self.all_keys()
        self.retained = {name: own for name, own in self.retained.items() if own[2] > self.store.skipped_seconds}
        for _, retained_keys, _ in self.retained.values():
            retained_keys -= before - self.all_keys()
        assert self.store.hints.retentions.by_name.keys() >= {
            tenant_of(salt) + name for name, (salt, _, _) in self.retained.items()
        }

    def flood(self):
        index = self.store.index
        for _ in range(4):
            shares, self.num_floods = index.order.shares, self.num_floods + 1
            is_over_share = tenant_of("loud") in shares.over_share
            protected = {key for key in index.keys if index.describe(key).tenant not in shares.over_share}
            protected -= index.order._released.keys()
            keys = keys_named(self.num_floods, 6)
            self.store.request(keys, context_of("loud"))
            assert self.saves or keys[0] in index.keys
            assert not is_over_share or protected <= index.keys.keys()
            self.store.settle()

    def retained_chunks_are_in_ram_and_take_at_most_half(self):
        self.store.settle()
        for _, keys, _ in self.retained.values():
            assert keys <= self.store.index.keys.keys()
        assert len(self.store.hints.retentions.retained) == self.store.hints.retentions.num_pages <= CHUNKS // 2

    def erased_chunks_stay_gone_and_leave_no_bytes(self):
        assert not self.erased & self.all_keys()
        if self.erased and not self.saves:
            self.store.hints.invalidator.scrub_if_due(at_once=True)
            self.store.settle()
            memory = self.store.arena[:] + ((self.folder / DATA_FILE).read_bytes() if self.disk else b"")
            assert not [key for key in self.erased if key[16:] in memory]

    def each_tier_orders_and_counts_all_its_chunks(self):
        index = self.store.index
        assert sorted(index.victims()) == sorted(index.keys)
        if not self.saves:
            assert index.order.shares.pages == Counter(index.describe(key).tenant for key in index.keys)
        if self.disk:
            assert sorted(self.disk._catalog.order.victims()) == sorted(self.disk.keys)
            assert self.disk.shares.pages == Counter(self.disk.describe(key).tenant for key in self.disk.keys)


@pytest.mark.parametrize("has_disk", [False, True])
@pytest.mark.parametrize(("eviction", "share"), [("learned", 0.5), ("learned", 1.0), ("lru", 0.5), ("lru", 1.0)])
def test_any_order_of_calls_keeps_the_rules(tmp_path, monkeypatch, eviction, share, has_disk):
    tenants, real_now = Tenants(tmp_path if has_disk else None, eviction, share), clock.now
    monkeypatch.setattr(clock, "now", lambda: real_now() + tenants.store.skipped_seconds)
    chance = random.Random(f"{eviction} {share} {has_disk}")
    pick = chance.choice
    for _ in range(NUM_STEPS):
        chat, lease_id = Chat(pick("aab"), pick(["x", "x", "y", None]), chance.randrange(3)), pick(["x", "y", "turn"])
        weighted_calls = [
            (6, tenants.start_a_request, chat, pick([True, True, False])),
            (4, tenants.end_a_request, pick([0, -1])),
            (3, tenants.retain, chat, lease_id, pick([100, 3000])),
            (2, tenants.end_a_lease_remotely, chat, lease_id, "release"),
            (6, tenants.end_a_lease_remotely, chat, pick([chat.session_id or "x", lease_id]), "invalidate"),
            (1, tenants.invalidate_by_key, chat),
            (2, tenants.prefetch, chat),
            (0.5, tenants.clear, chat.salt),
            (1, tenants.time_passes, pick([200, 200, MAX_AGE])),
            (1, tenants.flood),
        ]
        ((_, call, *arguments),) = chance.choices(weighted_calls, [weight for weight, *_ in weighted_calls])
        call(*arguments)
        tenants.retained_chunks_are_in_ram_and_take_at_most_half()
        tenants.erased_chunks_stay_gone_and_leave_no_bytes()
        tenants.each_tier_orders_and_counts_all_its_chunks()

    tenants.time_passes(3600)
    retentions = tenants.store.hints.retentions
    assert (retentions.by_name, retentions.retained, retentions.num_pages) == ({}, {}, 0)
