"""Who uses a store and how they fare, for `kvlift stats` and `top`. `clear` goes by the names given here."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvlift import protocol
from kvlift.core.namespaces import digest
from kvlift.core.status import ClientStatus, NamespaceStatus, StoreActivity
from kvlift.store.connection import ClientConnection
from kvlift.store.names import shown_name
from kvlift.store.nodes import NumaAllocator
from kvlift.store.tiering import TieringManager


@dataclass
class _ClientInfo:
    pid: int
    spaces: list[bytes] = field(default_factory=list)
    model: str = ""
    run: str = ""
    role: str = ""
    num_errors: float = 0
    names_epoch: bool = False
    """Whether its last introduction had an epoch. Some clients of a run, such as vLLM's workers, never know it."""


class ClientRegistry:
    """It lists a client once that has named its model or introduced itself."""

    def __init__(self, tiering: TieringManager, numa_allocator: NumaAllocator | None) -> None:
        self._tiering = tiering
        self._names = tiering.names
        self._numa_allocator = numa_allocator
        self._clients: dict[ClientConnection, _ClientInfo] = {}
        self._counted_evictions = 0

    def set_model(self, client: ClientConnection, request: protocol.ModelNameRequest) -> None:
        info = self._info_of(client)
        info.spaces = request.spaces
        info.model = request.model
        connected_spaces = {space for other in self._clients.values() for space in other.spaces}
        self._names.set_model(request.spaces, request.model, request.aliases, connected_spaces)
        names = {shown_name(name) for name in (request.model, *request.aliases)}
        for tier in self._tiering.shared_tiers:
            tier.set_model(request.spaces, names)

    def introduce(self, client: ClientConnection, request: protocol.IntroduceRequest) -> None:
        info = self._info_of(client)
        self._leave_run(info)
        info.run = request.run or digest(request.fields)
        info.role = request.role
        client.node = request.node
        self._names.clients_by_run[info.run] += 1
        self._names.add_to_namespace(info.run, info.spaces, request.fields, replaces_epoch=info.names_epoch)
        info.names_epoch = "epoch" in request.fields

    def add_counters(self, client: ClientConnection, counters: Mapping[str, float]) -> None:
        self._tiering.activity.add(counters)
        self._count_evictions()
        if client in self._clients:
            self._clients[client].num_errors += counters.get("errors", 0)

    def remove(self, client: ClientConnection) -> None:
        if client in self._clients:
            self._leave_run(self._clients.pop(client))

    def shares_keys(self, scheduler: ClientConnection) -> bool:
        """Whether another engine's scheduler is connected whose ranks have any space that this one's have."""
        if scheduler not in self._clients:
            return False
        own_run = self._clients[scheduler].run
        others = [info for client, info in self._clients.items() if client is not scheduler]
        other_runs = {info.run for info in others if info.role == "scheduler"}
        own_spaces = {space for info in others if info.run == own_run for space in info.spaces}
        return any(info.run in other_runs and not own_spaces.isdisjoint(info.spaces) for info in others)

    def activity(self) -> StoreActivity:
        self._count_evictions()
        breakers: dict[str, list[bool]] = defaultdict(list)
        for executor in self._tiering.executors:
            breakers[f"{executor.tier.name} reads"].append(executor.serves_lookups)
            breakers[f"{executor.tier.name} writes"].append(executor.is_writable)
        namespace_by_run = self._namespace_by_run()
        namespace_by_id = {namespace.id: namespace for namespace in namespace_by_run.values()}
        clients = []
        for client, info in self._clients.items():
            clients.append(_client_status(client, info, namespace_by_run.get(info.run)))
        counters = self._tiering.activity
        recent, recent_seconds = counters.recent()
        return StoreActivity(
            age=counters.age,
            totals=counters.totals,
            recent=recent,
            recent_seconds=recent_seconds,
            breakers=breakers,
            namespaces=list(namespace_by_id.values()),
            clients=clients,
            nodes=self._numa_allocator.status() if self._numa_allocator else [],
            tenants=self._tiering.tenants.largest(),
        )

    def _namespace_by_run(self) -> dict[str, NamespaceStatus]:
        statuses = {}
        model_by_space = self._names.model_by_space
        for run, namespace in self._names.namespaces().items():
            # A scheduler alone has no spaces.
            if not namespace.spaces:
                continue
            chunks_by_tier: dict[str, int] = defaultdict(int)
            for tier_name, tally in self._tiering.tallies():
                chunks_by_tier[tier_name] += sum(tally.chunks[space] for space in namespace.spaces)
            namespace_id = digest(sorted(namespace.fields.items()))[:8]
            model = model_by_space.get(namespace.spaces[0], "")
            statuses[run] = NamespaceStatus(namespace_id, model, namespace.fields, chunks_by_tier)
        return statuses

    def _count_evictions(self) -> None:
        """Evictions are added to the counters only now and then, since each one is on a save's path."""
        num_evictions = self._tiering.num_evictions
        self._tiering.activity.add({"evicted_chunks": num_evictions - self._counted_evictions})
        self._counted_evictions = num_evictions

    def _info_of(self, client: ClientConnection) -> _ClientInfo:
        if client not in self._clients:
            self._clients[client] = _ClientInfo(client.peer_pid())
        return self._clients[client]

    def _leave_run(self, info: _ClientInfo) -> None:
        if info.run:
            # Subtracting a counter also drops the run once it has no clients.
            self._names.clients_by_run -= Counter([info.run])


def _client_status(client: ClientConnection, info: _ClientInfo, namespace: NamespaceStatus | None) -> ClientStatus:
    model = shown_name(info.model)
    namespace_id = None
    if namespace:
        model = model or namespace.model
        namespace_id = namespace.id
    return ClientStatus(info.pid, info.role, model, namespace_id, client.node, len(client.leases), int(info.num_errors))
