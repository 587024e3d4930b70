"""A deployment's objects in the pool: what each chunk is called there, and the calls that go by those names."""

import logging
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from kvlift.core.keys import SPACE_BYTES
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.errors import ConfigError
from kvlift.tiers.adoption import AdoptionTable
from kvlift.tiers.cluster import messages as codes
from kvlift.tiers.cluster.claims import decide_adopters
from kvlift.tiers.cluster.encryption import PoolKeyCheck
from kvlift.tiers.cluster.generations import TENANT_SCOPE_PREFIX, ClearGenerations, SpaceAndTenant
from kvlift.tiers.cluster.marks import ClearMarks
from kvlift.tiers.cluster.membership import PoolMembership
from kvlift.tiers.cluster.messages import PoolReply, Span, raise_on_error
from kvlift.tiers.cluster.names import PoolChunk, name_pattern, name_suffix
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.cluster.state import PoolState, PoolStateFiles
from kvlift.tiers.encryption import NO_KEY_ID
from kvlift.tiers.tier import ChunkMissing

VERIFY_PUTS_SECONDS = 35.0
"""For 30 seconds after a put was cut short, another of that object succeeds without storing it."""

FoundChunks = list[tuple[PoolChunk, int]]
"""For each key that was asked about: how the pool has it, and its size, `UNSIZED` or 0 if absent."""

log = logging.getLogger("kvlift")


class PoolObjects:
    """Every method waits for the pool. `refresh` and `wipe` are for one thread at a time."""

    def __init__(
        self, options: ClusterOptions, membership: PoolMembership, folders: Sequence[Path], key_id: bytes
    ) -> None:
        self._key_id = key_id
        self._options = options
        self._membership = membership
        # Mooncake's tenant is in every name, since a master keeps its tenants apart only if it was started to.
        self._deployment = _short_hash(f"{options.tenant}\n{options.deployment}")
        self._name_prefix = f"kvlift/{self._deployment}/"
        self._state_files = PoolStateFiles(_short_hash(f"{options.master}\n{self._deployment}"), folders)
        state = self._state_files.read()
        self._marks = ClearMarks(f"kvlift-cleared/{self._deployment}/")
        self._generations = ClearGenerations(self._marks, state.clears, state.tenant_clears)
        self._key_check = PoolKeyCheck(f"kvlift-key/{self._deployment}", key_id)
        self._verify_puts_until = 0.0
        self._adopters = state.adopters
        """Of the former spaces that were ever offered here, whichever host's they are."""
        self._adoptions = AdoptionTable()
        """Those of this store's offers that have won."""

    @property
    def naming(self) -> object:
        """A value that changes whenever a whole space's chunks have come to be called otherwise."""
        state = self._state()
        return state.clears, state.adopters, self._adoptions.adopters

    def refuse_unknown_tenant(self) -> None:
        """Raise `ConfigError` if the master doesn't know our tenant, which only a put tells."""
        name = f"kvlift-trial/{self._deployment}/{secrets.token_hex(8)}"
        error = 0
        with suppress(OSError):
            error = self._membership.client.submit("claim", [name, "1"]).result().error
            self._membership.client.submit("erase", [name]).result()
        if error == codes.UNKNOWN_TENANT:
            raise ConfigError(
                f"cluster_tenant: the master at {self._options.shown_master!r} knows no tenant "
                f"{self._options.tenant!r}: name one from its quota policy, or add this one there"
            )

    def refresh(self, offers: Mapping[bytes, bytes]) -> str | None:
        """Exchange clears and adoptions with the pool. If it can't be used, return why."""
        failure = self._membership.check(self._name_prefix)
        if failure:
            return failure
        client = self._membership.client
        with suppress(OSError):
            self._generations.refresh(client)
            candidates = {**offers, **self._adopters}
            if candidates:
                claims_prefix = f"kvlift-adopted/{self._deployment}/"
                self._adopters = decide_adopters(client, claims_prefix, candidates, self._adopters)
            self._key_check.run(client)
        self._state_files.write(self._state())
        self._adoptions = AdoptionTable(dict(self._adopters.items() & offers.items()))
        return None

    def get(self, stored: PoolChunk, spans: Sequence[Span], request_id: str) -> PoolReply:
        """Read a chunk that has been found. Mooncake's errors are left in the reply."""
        return self._membership.client.submit("get", self._names_of([stored]), spans, request_id).result()

    def put(self, stored: PoolChunk, spans: Sequence[Span]) -> int:
        """Return the bytes that were sent, which are none if the pool had the chunk."""
        client = self._membership.client
        try:
            self._generations.watch(client, _spaces_and_tenants([stored]))
            names = self._names_of([stored])
            (sent_bytes,) = _numbers_of(client.submit("put", names, spans).result())
        except (ConnectionError, TimeoutError):
            self._verify_puts_until = time.monotonic() + VERIFY_PUTS_SECONDS
            raise
        if time.monotonic() < self._verify_puts_until and not any(_numbers_of(client.submit("find", names).result())):
            raise ChunkMissing
        if not self._key_check.has_written:
            self._key_check.has_written = True
            with suppress(OSError):
                self._key_check.run(client)
        return sent_bytes

    def find(self, keys: Sequence[bytes], tenant: bytes) -> FoundChunks:
        """Look for each chunk under all names that it may have, in one round trip."""
        client = self._membership.client
        candidates_by_key = [self._candidates(key, tenant) for key in keys]
        candidates = [stored for own_candidates in candidates_by_key for stored in own_candidates]
        pairs = _spaces_and_tenants(candidates)
        # The counts of clears seldom change, so they are read while the master is already looking.
        suffixes = self._suffixes_of(pairs)
        reply = client.submit("find", self._names_with(suffixes, candidates))
        self._generations.watch(client, pairs)
        if self._suffixes_of(pairs) != suffixes:
            reply = client.submit("find", self._names_of(candidates))
        sizes = iter(_numbers_of(reply.result()))
        found = []
        for own_candidates in candidates_by_key:
            best = (own_candidates[0], 0)
            for stored in own_candidates:
                size = next(sizes)
                if size and not best[1]:
                    best = (stored, size)
            found.append(best)
        return found

    def sizes(self, chunks: Sequence[PoolChunk]) -> FoundChunks:
        reply = self._membership.client.submit("size", self._names_of(chunks)).result()
        return list(zip(chunks, _numbers_of(reply), strict=True))

    def erase(self, tenant_by_key: Mapping[bytes, bytes]) -> None:
        client = self._membership.client
        candidates = [stored for key, tenant in tenant_by_key.items() for stored in self._candidates(key, tenant)]
        self._generations.watch(client, _spaces_and_tenants(candidates))
        raise_on_error(client.submit("erase", self._names_of(candidates)).result())

    def wipe(self, spaces: Collection[bytes] | None, tenants: Collection[bytes] | None) -> int:
        """Remove these tenants' chunks in these spaces and in those they adopted, for good. None stands for any.

        Return their number.
        """
        if spaces is not None:
            former_spaces = [former_space for former_space, space in self._adopters.items() if space in spaces]
            spaces = list(dict.fromkeys([*spaces, *former_spaces]))
        if tenants is not None and not self._generations.has_room_for(spaces, tenants):
            log.warning("kvlift clears the whole pool, since it can't keep track of more cleared tenants")
            return self.wipe(None, None)
        is_full_clear = spaces is None and tenants is None
        patterns = [name_pattern(self._name_prefix, spaces, tenants)]
        if is_full_clear and self._generations.tenant_clears:
            patterns.append(f"^{self._marks.name_prefix}{TENANT_SCOPE_PREFIX}")
        num_removed = _numbers_of(self._membership.wipe(patterns))[0]
        client = self._membership.client
        try:
            if tenants is None:
                self._generations.advance(client, spaces)
            else:
                self._generations.advance_tenants(client, spaces, tenants)
        finally:
            self._state_files.write(self._state())
        if is_full_clear:
            self._key_check.forget_pools_key(client)
        return num_removed

    def _candidates(self, key: bytes, tenant: bytes) -> list[PoolChunk]:
        """The ways in which the pool may have a chunk, the best first."""
        candidates = [PoolChunk(key, tenant)]
        # 07e2d2f named no tenants, had other keys for some models, and encrypted nothing.
        if self._key_id == NO_KEY_ID:
            if tenant != UNKNOWN_TENANT:
                candidates.append(PoolChunk(key, UNKNOWN_TENANT))
            for former_key in self._adoptions.former_keys(key):
                candidates.append(PoolChunk(former_key, UNKNOWN_TENANT))
        return candidates

    def _names_of(self, chunks: Sequence[PoolChunk]) -> list[str]:
        return self._names_with(self._suffixes_of(_spaces_and_tenants(chunks)), chunks)

    def _names_with(self, suffixes: Mapping[SpaceAndTenant, str], chunks: Sequence[PoolChunk]) -> list[str]:
        return [self._name_prefix + key.hex() + suffixes[key[:SPACE_BYTES], tenant] for key, tenant in chunks]

    def _suffixes_of(self, pairs: Collection[SpaceAndTenant]) -> dict[SpaceAndTenant, str]:
        suffixes = {}
        for space, tenant in pairs:
            generation = self._generations.generation_of(space, tenant)
            suffixes[space, tenant] = name_suffix(tenant, self._key_id, generation)
        return suffixes

    def _state(self) -> PoolState:
        clears = {scope: count for scope, count in self._generations.clears.items() if count}
        return PoolState(clears, self._adopters, self._generations.tenant_clears)


def _spaces_and_tenants(chunks: Sequence[PoolChunk]) -> set[SpaceAndTenant]:
    return {(key[:SPACE_BYTES], tenant) for key, tenant in chunks}


def _numbers_of(reply: PoolReply) -> list[int]:
    """An error raises `OSError`."""
    raise_on_error(reply)
    return reply.numbers


def _short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
