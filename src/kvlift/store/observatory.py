"""Who uses a store and how they fare, for `kvlift stats` and `top`. `clear` goes by the names given here."""

import socket
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field

from kvlift import protocol
from kvlift.core import status as observed
from kvlift.core.namespaces import digest
from kvlift.store.names import short
from kvlift.store.nodes import SplitArena
from kvlift.store.tiering import TieringManager

_CREDENTIALS = struct.Struct("3i")


@dataclass
class _Member:
    pid: int
    holds: Sized
    name: protocol.ModelNameRequest = field(default_factory=lambda: protocol.ModelNameRequest([], ""))
    run: str = ""
    role: str = ""
    node: int | None = None
    errors: float = 0

    def observe(self, namespace: observed.NamespaceStatus | None) -> observed.ClientStatus:
        name, model = (namespace.id, namespace.model) if namespace else (None, "")
        model = short(self.name.model) or model
        return observed.ClientStatus(self.pid, self.role, model, name, self.node, len(self.holds), int(self.errors))


class Observatory:
    """Clients are known by their sockets, once they have said who they are."""

    def __init__(self, levels: TieringManager, split: SplitArena | None) -> None:
        self._levels, self._names, self._split = levels, levels.names, split
        self._members: dict[socket.socket, _Member] = {}
        self._evictions = 0

    def name(self, sock: socket.socket, holds: Sized, name: protocol.ModelNameRequest) -> None:
        self._member(sock, holds).name = name
        self._names.name(name.spaces, name.model, name.aliases)

    def introduce(self, sock: socket.socket, holds: Sized, said: protocol.IntroduceRequest) -> None:
        member = self._member(sock, holds)
        self._end_run(member)
        member.run, member.role, member.node = said.run or digest(said.fields), said.role, said.node
        self._names.users[member.run] += 1
        self._names.describe(member.run, member.name.spaces, said.fields)

    def account(self, sock: socket.socket, news: Mapping[str, float]) -> None:
        self._levels.activity.add(news)
        self._count_evictions()
        if member := self._members.get(sock):
            member.errors += news.get("errors", 0)

    def leave(self, sock: socket.socket) -> None:
        if member := self._members.pop(sock, None):
            self._end_run(member)

    def observe(self) -> observed.StoreActivity:
        self._count_evictions()
        levels, activity, by_run = self._levels, self._levels.activity, self._namespaces()
        breakers = defaultdict[str, list[bool]](list)
        for guard in levels.guards:
            breakers[f"{guard.tier.name} reads"].append(guard.findable)
            breakers[f"{guard.tier.name} writes"].append(guard.writable)
        namespaces = [*{own.id: own for own in by_run.values()}.values()]
        clients = [own.observe(by_run.get(own.run)) for own in self._members.values()]
        nodes = self._split.observe() if self._split else []
        return observed.StoreActivity(
            activity.age, activity.totals, *activity.recent(), breakers, namespaces, clients, nodes
        )

    def _namespaces(self) -> dict[str, observed.NamespaceStatus]:
        by_run, models = {}, self._names.models
        for run, own in self._names.namespaces().items():
            chunks = defaultdict[str, int](int)
            for tier, tally in self._levels.tallies():
                chunks[tier] += sum(tally.chunks[space] for space in own.spaces)
            # A scheduler alone has no spaces.
            if own.spaces:
                name = digest(sorted(own.fields.items()))[:8]
                by_run[run] = observed.NamespaceStatus(name, models.get(own.spaces[0], ""), own.fields, chunks)
        return by_run

    def _count_evictions(self) -> None:
        """Now and then, since each one is on a save's path."""
        self._levels.activity.add({"evicted_chunks": self._levels.evictions - self._evictions})
        self._evictions = self._levels.evictions

    def _member(self, sock: socket.socket, holds: Sized) -> _Member:
        if sock not in self._members:
            pid, _, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
            self._members[sock] = _Member(pid, holds)
        return self._members[sock]

    def _end_run(self, member: _Member) -> None:
        if member.run:
            self._names.users -= Counter([member.run])
