"""A deployment's objects in the pool: what each chunk is called there, and the calls that go by those names."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from kvlift.core.keys import SPACE_BYTES
from kvlift.errors import ConfigError
from kvlift.tiers.adoption import AdoptionTable
from kvlift.tiers.cluster.claims import decide_adopters
from kvlift.tiers.cluster.generations import EVERY_SPACE, ClearGenerations
from kvlift.tiers.cluster.membership import PoolMembership
from kvlift.tiers.cluster.messages import UNKNOWN_TENANT, PoolReply, Span, Verb, raise_on_error
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.cluster.state import PoolState, PoolStateFiles

FoundChunks = list[tuple[bytes, int]]
"""For each key that was asked about: the key under which the pool has it, and its size, `UNSIZED` or 0 if absent."""


class PoolObjects:
    """Every method waits for the pool. `refresh` and `wipe` are for one thread at a time."""

    def __init__(self, options: ClusterOptions, membership: PoolMembership, folders: Sequence[Path]) -> None:
        self._options = options
        self._membership = membership
        # The tenant is in every name, since a master keeps tenants apart only if it was started to.
        self._deployment = _short_hash(f"{options.tenant}\n{options.deployment}")
        self._name_prefix = f"kvlift/{self._deployment}/"
        self._state_files = PoolStateFiles(_short_hash(f"{options.master}\n{self._deployment}"), folders)
        state = self._state_files.read()
        self._generations = ClearGenerations(f"kvlift-cleared/{self._deployment}/", state.clears)
        self._adopters = state.adopters
        """Of the former spaces that were ever offered here, whichever host's they are."""
        self._adoptions = AdoptionTable()
        """Those of this store's offers that have won."""

    @property
    def naming(self) -> object:
        """A value that changes whenever some chunk has come to be called otherwise."""
        return self._state(), self._adoptions.adopters

    def refuse_unknown_tenant(self) -> None:
        """Raise `ConfigError` if the master doesn't know our tenant, which only a put tells."""
        name = f"kvlift-trial/{self._deployment}/{secrets.token_hex(8)}"
        error = 0
        with suppress(OSError):
            error = self._membership.client.submit("claim", [name, "1"]).result().error
            self._membership.client.submit("erase", [name]).result()
        if error == UNKNOWN_TENANT:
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
        self._state_files.write(self._state())
        self._adoptions = AdoptionTable(dict(self._adopters.items() & offers.items()))
        return None

    def call(self, verb: Verb, keys: Sequence[bytes], spans: Sequence[Span] = (), request_id: str = "") -> PoolReply:
        """Make a call about these chunks' objects. Mooncake's errors are left in the reply."""
        client = self._membership.client
        spaces = {key[:SPACE_BYTES] for key in keys}
        self._generations.watch(client, spaces)
        suffixes = {space: self._name_suffix(space) for space in spaces}
        names = [self._name_prefix + key.hex() + suffixes[key[:SPACE_BYTES]] for key in keys]
        return client.submit(verb, names, spans, request_id).result()

    def ask(self, verb: Verb, keys: Sequence[bytes], spans: Sequence[Span] = ()) -> list[int]:
        """Make a call about these chunks' objects, and return the reply's numbers. An error raises `OSError`."""
        reply = self.call(verb, keys, spans)
        raise_on_error(reply)
        return reply.numbers

    def find(self, keys: Sequence[bytes]) -> FoundChunks:
        """Look for each chunk under its key, and failing that under its former keys."""
        found = list(zip(keys, self.ask("find", keys), strict=True))
        adoptions = self._adoptions
        if not adoptions.adopters:
            return found
        positions = []
        former_keys = []
        for position, (key, size) in enumerate(found):
            if size:
                continue
            for former_key in adoptions.former_keys(key):
                positions.append(position)
                former_keys.append(former_key)
        if former_keys:
            for position, former_key, size in zip(positions, former_keys, self.ask("find", former_keys), strict=True):
                if size:
                    found[position] = (former_key, size)
        return found

    def sizes(self, stored_keys: Sequence[bytes]) -> FoundChunks:
        return list(zip(stored_keys, self.ask("size", stored_keys), strict=True))

    def erase(self, keys: Sequence[bytes]) -> None:
        stored_keys = []
        for key in keys:
            stored_keys.append(key)
            stored_keys += self._adoptions.former_keys(key)
        self.ask("erase", stored_keys)

    def wipe(self, spaces: Collection[bytes] | None) -> int:
        """Remove all chunks of these spaces and those they adopted, or of any, for good. Return their number."""
        spaces = spaces or ()
        former_spaces = [former_space for former_space, space in self._adopters.items() if space in spaces]
        scopes = [space.hex() for space in dict.fromkeys([*spaces, *former_spaces])]
        reply = self._membership.wipe([f"^{self._name_prefix}({'|'.join(scopes)})"])
        raise_on_error(reply)
        (num_removed,) = reply.numbers
        try:
            self._generations.advance(self._membership.client, scopes or [EVERY_SPACE])
        finally:
            self._state_files.write(self._state())
        return num_removed

    def _name_suffix(self, space: bytes) -> str:
        generation = self._generations.generation_of(space)
        return f".{generation}" if generation else ""

    def _state(self) -> PoolState:
        clears = {scope: count for scope, count in self._generations.clears.items() if count}
        return PoolState(clears, self._adopters)


def _short_hash(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
