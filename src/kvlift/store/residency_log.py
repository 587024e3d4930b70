"""Which chunks have entered or left a tier, for the engines that tell routers so. Without one, nothing is kept."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice

from kvlift.core.keys import SPACE_BYTES
from kvlift.core.residency import BELOW_RAM, IN_RAM, MAX_REPORTED, RESTORABLE, ResidencyReport
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.core.tiers import ABSENT
from kvlift.store.index import HostIndex
from kvlift.tiers.clock import clock
from kvlift.tiers.tier import ClearScope, LocalTier, SharedTier, Tier

MAX_CHANGED = 1 << 16
"""A watcher with more unreported chunks is told that it has missed changes."""
MAX_SHARED_KEYS = 1 << 20
"""For each shared tier. Those that were heard of longest ago then count as gone."""
MIN_SHARED_KEYS = 1 << 10
"""Between these limits there is one for each page of the arena, or else for each key that the tier knows itself."""

_TenantAndSaveTime = tuple[bytes, float]


class _Watcher:
    def __init__(self, groups: list[list[bytes]]) -> None:
        self.groups = groups
        self.group_by_space = {space: group for group in groups for space in group}
        self.changed: dict[bytes, None] = {}
        """The keys of the chunks' first shards, in order."""
        self.missed_changes = True

    def add(self, key: bytes) -> None:
        group = self.group_by_space.get(key[:SPACE_BYTES])
        if not group or self.missed_changes:
            return
        self.changed[group[0] + key[SPACE_BYTES:]] = None
        if len(self.changed) > MAX_CHANGED:
            self.give_up()

    def give_up(self) -> None:
        self.changed = {}
        self.missed_changes = True


class ResidencyLog:
    """A shared tier soon forgets what it has heard, since other hosts change it too. A router needs the last word
    on a chunk for much longer, so this keeps it until the tier, a lookup, a clear or `max_age` says otherwise.
    """

    def __init__(self, index: HostIndex, local_tiers: Sequence[LocalTier], shared_tiers: Sequence[SharedTier]) -> None:
        self._index = index
        self._local_tiers = local_tiers
        self._watchers: dict[object, _Watcher] = {}
        self._shared_keys: dict[Tier, OrderedDict[bytes, _TenantAndSaveTime]] = {}
        self._max_shared_keys = min(MAX_SHARED_KEYS, max(MIN_SHARED_KEYS, index.capacity_pages))
        for local_tier in local_tiers:
            local_tier.on_change = partial(_on_local_change, self._watchers)
        for shared_tier in shared_tiers:
            self._shared_keys[shared_tier] = OrderedDict()
            shared_tier.on_change = partial(self._on_shared_change, shared_tier)

    def report(self, client: object, groups: list[list[bytes]], asked_keys: Sequence[bytes]) -> ResidencyReport:
        """Answer a `protocol.WatchRequest`."""
        watcher = self._watchers.get(client)
        if watcher is None or watcher.groups != groups:
            watcher = self._watchers[client] = _Watcher(groups)
        keys = list(dict.fromkeys([*asked_keys, *islice(watcher.changed, MAX_REPORTED)]))
        for key in keys:
            watcher.changed.pop(key, None)
        residencies = bytes(self._residency(watcher, key) for key in keys)
        report = ResidencyReport(keys, residencies, bool(watcher.changed), watcher.missed_changes)
        watcher.missed_changes = False
        return report

    def remove_watcher(self, client: object) -> None:
        if self._watchers.pop(client, None) and not self._watchers:
            for shared_keys in self._shared_keys.values():
                shared_keys.clear()

    def on_change(self, key: bytes) -> None:
        for watcher in self._watchers.values():
            watcher.add(key)

    def on_commit(self, reserved: Iterable[tuple[bytes, bytes]]) -> None:
        if self._watchers:
            for key, _ in reserved:
                self.on_change(key)

    def on_lookup(self, keys: Sequence[bytes], tier_flags: bytes) -> None:
        """A miss is how this host learns that another has evicted or cleared a chunk."""
        for tier, shared_keys in self._shared_keys.items():
            if not shared_keys:
                continue
            for key, flag in zip(keys, tier_flags, strict=True):
                if flag == ABSENT and key in shared_keys:
                    self._on_shared_change(tier, key, is_stored=False)

    def on_clear(self, scope: ClearScope) -> None:
        any_tenant = scope._replace(tenants=None)

        def is_cleared(key: bytes, tenant: bytes, _saved_at: float) -> bool:
            if tenant == UNKNOWN_TENANT:
                return any_tenant.covers(key, tenant)
            return scope.covers(key, tenant)

        self._forget_shared(is_cleared)

    def on_expiry(self, earliest: float) -> None:
        self._forget_shared(lambda _key, _tenant, saved_at: saved_at < earliest)

    def on_tier_change(self, tier: Tier) -> None:
        """The tier has gone out of use or has come back, which it reports for no single chunk."""
        if tier in self._shared_keys:
            self._shared_keys[tier].clear()
        for watcher in self._watchers.values():
            watcher.give_up()

    def _residency(self, watcher: _Watcher, key: bytes) -> int:
        group = watcher.group_by_space.get(key[:SPACE_BYTES])
        if not group:
            return 0
        residency = RESTORABLE | IN_RAM | BELOW_RAM
        for space in group:
            shard_key = space + key[SPACE_BYTES:]
            shard_residency = 0
            # A chunk that was left to the engine's own cache returns to RAM before that cache evicts it.
            if shard_key in self._index.keys or shard_key in self._index.on_device.dropped:
                shard_residency |= RESTORABLE | IN_RAM
            if self._is_in_shared_tier(shard_key) or any(shard_key in tier.keys for tier in self._local_tiers):
                shard_residency |= RESTORABLE | BELOW_RAM
            residency &= shard_residency
        return residency

    def _is_in_shared_tier(self, key: bytes) -> bool:
        is_stored = False
        for tier, shared_keys in self._shared_keys.items():
            if not tier.problem and (key in shared_keys or key in tier.keys):
                # It may have been loaded since, which tells its tenant and its age.
                self._remember_shared(tier, key)
                is_stored = True
        return is_stored

    def _on_shared_change(self, tier: Tier, key: bytes, is_stored: bool) -> None:
        if not any(key[:SPACE_BYTES] in watcher.group_by_space for watcher in self._watchers.values()):
            return
        was_stored = key in self._shared_keys[tier]
        if is_stored:
            self._remember_shared(tier, key)
        elif was_stored:
            del self._shared_keys[tier][key]
        if is_stored != was_stored:
            self.on_change(key)

    def _remember_shared(self, tier: Tier, key: bytes) -> None:
        shared_keys = self._shared_keys[tier]
        tenant, saved_at = shared_keys.pop(key, (UNKNOWN_TENANT, clock.now()))
        if key in self._index.keys:
            chunk = self._index.describe(key)
            tenant = chunk.tenant
            saved_at = min(saved_at, chunk.saved_at)
        shared_keys[key] = (tenant, saved_at)
        # With less room than the tier has keys, each report would push out a key that the next one puts back.
        while len(shared_keys) > max(self._max_shared_keys, len(tier.keys)):
            oldest_key, _ = shared_keys.popitem(last=False)
            self.on_change(oldest_key)

    def _forget_shared(self, is_gone: Callable[[bytes, bytes, float], bool]) -> None:
        for shared_keys in self._shared_keys.values():
            gone_keys = [key for key, (tenant, saved_at) in shared_keys.items() if is_gone(key, tenant, saved_at)]
            for key in gone_keys:
                del shared_keys[key]
                self.on_change(key)


def _on_local_change(watchers: dict[object, _Watcher], key: bytes, _is_stored: bool) -> None:
    """This is no method, since a cycle of references would keep a folder locked after its store has gone."""
    for watcher in watchers.values():
        watcher.add(key)
