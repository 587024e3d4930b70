"""A deployment's objects in the pool: what each chunk is called there, and the calls that go by those names."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from kvlift.core.keys import SPACE_BYTES
from kvlift.errors import ConfigError
from kvlift.tiers.adoption import Adoptions
from kvlift.tiers.cluster import claims
from kvlift.tiers.cluster.generations import EVERY_SPACE, Generations
from kvlift.tiers.cluster.membership import Membership, check
from kvlift.tiers.cluster.messages import UNKNOWN_TENANT, Reply, Verb
from kvlift.tiers.cluster.notes import Notebook, Notes
from kvlift.tiers.cluster.options import Options

Found = list[tuple[bytes, int]]
"""For each key that was asked about: the key under which the pool has it, and its size as `find` gives it."""


class Objects:
    """Every method waits for the pool. `checkup` and `wipe` are for one thread at a time."""

    def __init__(self, options: Options, membership: Membership, folders: Sequence[Path]) -> None:
        self._options, self._membership = options, membership
        # A master keeps tenants apart only if it was started to.
        self._deployment = sha256(f"{options.tenant}\n{options.deployment}".encode()).hexdigest()[:16]
        self._prefix = f"kvlift/{self._deployment}/"
        self._notebook = Notebook(sha256(f"{options.master}\n{self._deployment}".encode()).hexdigest()[:16], folders)
        notes = self._notebook.read()
        self._generations = Generations(f"kvlift-cleared/{self._deployment}/", notes.clears)
        self._takers = notes.takers
        """Of the former spaces that were ever offered here, whichever host's they are."""
        self._adoptions = Adoptions()

    @property
    def naming(self) -> object:
        """It differs whenever some chunk has come to be called otherwise."""
        return self._notes(), self._adoptions.takers

    def refuse_unknown_tenant(self) -> None:
        """Only a put tells."""
        name, error = f"kvlift-trial/{self._deployment}/{secrets.token_hex(8)}", 0
        with suppress(OSError):
            error = self._membership.client.start("claim", [name, "1"]).result().error
            self._membership.client.start("erase", [name]).result()
        if error == UNKNOWN_TENANT:
            raise ConfigError(
                f"cluster_tenant: the master at {self._options.shown_master!r} knows no tenant "
                f"{self._options.tenant!r}: name one from its quota policy, or add this one there"
            )

    def checkup(self, offers: Mapping[bytes, bytes]) -> str | None:
        """Why the pool can't be used. If it can, it has this host's clears and claims afterwards, and we its."""
        if why := self._membership.check(self._prefix):
            return why
        client, claims_prefix = self._membership.client, f"kvlift-adopted/{self._deployment}/"
        with suppress(OSError):
            self._generations.keep(client)
            if candidates := {**offers, **self._takers}:
                self._takers = claims.settle(client, claims_prefix, candidates, self._takers)
        self._notebook.write(self._notes())
        self._adoptions = Adoptions(dict(self._takers.items() & offers.items()))
        return None

    def call(
        self, verb: Verb, keys: Sequence[bytes], spans: Sequence[tuple[int, int]] = (), request: str = ""
    ) -> Reply:
        client, spaces = self._membership.client, {key[:SPACE_BYTES] for key in keys}
        self._generations.watch(client, spaces)
        suffixes = {space: f".{count}" if (count := self._generations.of(space)) else "" for space in spaces}
        names = [self._prefix + key.hex() + suffixes[key[:SPACE_BYTES]] for key in keys]
        return client.start(verb, names, spans, request).result()

    def ask(self, verb: Verb, keys: Sequence[bytes], spans: Sequence[tuple[int, int]] = ()) -> list[int]:
        return check(self.call(verb, keys, spans)).numbers

    def find(self, keys: Sequence[bytes]) -> Found:
        found, adoptions = [*zip(keys, self.ask("find", keys), strict=True)], self._adoptions
        absent = [at for at, (_, size) in enumerate(found) if not size] if adoptions.takers else []
        if candidates := [(at, former_key) for at in absent for former_key in adoptions.former_keys(keys[at])]:
            sizes = self.ask("find", [former_key for _, former_key in candidates])
            for (at, former_key), size in zip(candidates, sizes, strict=True):
                if size:
                    found[at] = former_key, size
        return found

    def sizes(self, stored_keys: Sequence[bytes]) -> Found:
        return [*zip(stored_keys, self.ask("size", stored_keys), strict=True)]

    def erase(self, keys: Sequence[bytes]) -> None:
        self.ask("erase", [own for key in keys for own in (key, *self._adoptions.former_keys(key))])

    def wipe(self, spaces: Collection[bytes] | None) -> int:
        """Remove all chunks of these spaces and those they adopted, or of any, for good. Returns their number."""
        spaces = spaces or ()
        former_spaces = [former_space for former_space, space in self._takers.items() if space in spaces]
        scopes = [space.hex() for space in dict.fromkeys([*spaces, *former_spaces])]
        (count,) = check(self._membership.wipe([f"^{self._prefix}({'|'.join(scopes)})"])).numbers
        try:
            self._generations.advance(self._membership.client, scopes or [EVERY_SPACE])
        finally:
            self._notebook.write(self._notes())
        return count

    def _notes(self) -> Notes:
        return Notes({scope: count for scope, count in self._generations.clears.items() if count}, self._takers)
