"""The state machine behind KV events, between a store that changes at random and a model of routers."""

import random
from itertools import takewhile

import pytest

from kvlift.core.groups import KVGroupSpec
from kvlift.core.residency import BELOW_RAM, IN_RAM, RESTORABLE, ResidencyReport
from kvlift.scheduler import announcer
from kvlift.scheduler.announcer import ChunkAnnouncer
from tests.support.router import Router, describer

GROUPS = [KVGroupSpec(64, 16), KVGroupSpec(64, 16, lookback_tokens=32)]
SPACES = [b"full ", b"window "]
# The last is that of a chunk with one shard in RAM, and another on disk.
RESIDENCIES = [0, RESTORABLE | IN_RAM, RESTORABLE | BELOW_RAM, RESTORABLE | IN_RAM | BELOW_RAM, RESTORABLE]


def key_of(group_id, name):
    return SPACES[group_id] + name.encode()


class World:
    def __init__(self):
        self.announcer = ChunkAnnouncer(GROUPS, SPACES)
        self.router = Router()
        self.stored = {}
        self.changed = []
        self.has_overflowed = False
        self.reply = None

    def move(self, key, residency):
        self.stored[key] = residency
        self.changed.append(key)

    def track(self, names, windows=()):
        digests = [name.encode() for name in names]
        self.announcer.track(1, windows, digests, describer(names))
        self.announcer.track_prefix(digests, describer(names))

    def talk(self):
        """Half of a round trip, so that all else can happen while a reply is on its way."""
        if self.reply:
            self.announcer.apply(self.reply)
            self.reply = None
            return
        keys = self.announcer.take_questions() + ([] if self.has_overflowed else self.changed)
        residencies = bytes(self.stored.get(key, 0) for key in keys)
        self.reply = ResidencyReport(keys, residencies, missed_changes=self.has_overflowed)
        self.changed = []
        self.has_overflowed = False

    def step(self):
        self.router.hear(self.announcer.take_announcements())

    def settle(self):
        while self.reply or self.changed or self.has_overflowed or self.announcer.has_questions:
            self.talk()
        while self.announcer.has_announcements:
            self.step()

    def restorable(self, names):
        residencies = [self.stored.get(key_of(0, name), 0) for name in names]
        return len([*takewhile(lambda own: own & IN_RAM, residencies)]), len([*takewhile(bool, residencies)])


@pytest.mark.parametrize("max_chunks", [9, 1000])
def test_routers_end_up_with_what_the_store_can_restore(monkeypatch, max_chunks):
    monkeypatch.setattr(announcer, "MAX_TRACKED_CHUNKS", max_chunks)
    monkeypatch.setattr(announcer, "MAX_REPORTED", 4)
    monkeypatch.setattr(announcer, "CHUNKS_PER_STEP", 3)
    num_hits = 0
    for seed in range(100):
        chance, world = random.Random(seed), World()
        prompts = ["".join(chance.choices("ab", k=chance.randint(1, 6))) for _ in range(4)]
        prefixes = [[prompt[: end + 1] for end in range(len(prompt))] for prompt in prompts]
        # The chunks that have been restorable ever since the engine tracked them.
        followed = set()
        for _ in range(120):
            names, roll = chance.choice(prefixes), chance.random()
            if roll < 0.12:
                for key in [*(key_of(0, name) for name in names), key_of(1, names[-1])]:
                    if not world.stored.get(key) and chance.random() < 0.9:
                        world.move(key, RESTORABLE | IN_RAM)
                world.track(names, [len(names) - 1])
                followed.update(key_of(0, name) for name in names)
            elif roll < 0.35:
                world.move(key_of(chance.random() < 0.2, chance.choice(names)), chance.choice(RESIDENCIES))
            elif roll < 0.6:
                world.talk()
            elif roll < 0.85:
                world.step()
            elif roll < 0.88:
                world.router.held.clear()
                world.announcer.on_router_reset()
            elif roll < 0.89:
                world.announcer.forget_all()
                followed.clear()
            elif roll < 0.92:
                world.has_overflowed = True
            else:
                world.settle()
                for group_id, name, medium in world.router.held:
                    assert world.stored[key_of(group_id, name)] & (IN_RAM if medium == IN_RAM else RESTORABLE)
                known = [*takewhile(lambda name, followed=followed: key_of(0, name) in followed, names)]
                if max_chunks == 1000:
                    assert world.router.match(known) == world.restorable(known), seed
                num_hits += world.router.match(names)[1]
            followed &= {key for key, residency in world.stored.items() if residency}
            assert len(world.announcer._chunks) <= max_chunks

        for key in world.stored:
            world.move(key, 0)
        world.settle()
        assert not world.router.held
        assert not world.announcer._chunks
    assert num_hits > 500


def test_a_prefix_is_one_event_and_only_ram_is_named_while_all_is_there():
    world, names = World(), [*"abcde"]
    for name in names:
        world.move(key_of(0, name), RESTORABLE | IN_RAM)
    world.track(names)
    world.talk()
    world.talk()
    (stored,) = world.announcer.take_announcements()
    assert (stored.is_stored, stored.medium, len(stored.descriptions)) == (True, IN_RAM, 5)


def test_the_least_recently_used_prefix_is_taken_back_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(announcer, "MAX_TRACKED_CHUNKS", 5)
    world = World()
    for names in ("ab", "cd", "ab", "ef"):
        for name in names:
            world.move(key_of(0, name), RESTORABLE | IN_RAM)
        world.track(names)
        world.settle()
    assert [world.router.match(names) for names in ("ab", "cd", "ef")] == [(2, 2), (0, 0), (2, 2)]
