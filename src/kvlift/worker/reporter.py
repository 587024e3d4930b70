"""What a worker tells its store for `kvlift stats`, `top` and `clear`: who it is, and how its requests have fared."""

from collections.abc import Sequence

import torch

from kvlift.client import BlockingClient
from kvlift.core.namespaces import EngineIdentity, real_paths
from kvlift.host import numa
from kvlift.metrics import MetricsRecorder
from kvlift.store.names import MAX_MODELS
from kvlift.worker.shards import DeviceShard


class StatsReporter:
    """Any thread may set `identity`. The `StoreSession` calls the methods, mostly from its background thread."""

    def __init__(
        self,
        shards: Sequence[DeviceShard],
        model: str,
        identity: EngineIdentity | None,
        metrics: MetricsRecorder,
        other_shards: Sequence[DeviceShard],
    ) -> None:
        """`model` is the name that operators see. The `other_shards` are only loaded, but a clear must find them."""
        self.identity = identity
        self._reported_identity: EngineIdentity | None = None
        self._model = model
        self._model_paths = real_paths(model)
        self._spaces = [shard.space for shard in [*shards, *other_shards]][:MAX_MODELS]
        self._layouts = [shard.layout for shard in shards]
        self._device = str(shards[0].device)
        self._numa_node = numa_node_of(shards[0].device)
        self._metrics = metrics

    def report_all(self, client: BlockingClient) -> None:
        """Tell a store that has not heard of this worker yet."""
        self._name_model(client)
        self._reported_identity = None
        self.report_changes(client)

    def report_changes(self, client: BlockingClient) -> None:
        identity = self.identity
        if identity and identity is not self._reported_identity:
            if identity.aliases:
                self._name_model(client)
            client.introduce(identity, self._device, self._layouts, self._numa_node)
            self._reported_identity = identity
        client.report_counters(self._metrics.take_unreported())

    def _name_model(self, client: BlockingClient) -> None:
        served_names = self.identity.aliases if self.identity else ()
        aliases = [name.encode(errors="replace").decode() for name in served_names]
        client.name_model(self._spaces, self._model, [*self._model_paths, *aliases])


def numa_node_of(device: torch.device) -> int | None:
    """The NUMA node that a GPU hangs on. None if there is no choice."""
    if device.type != "cuda" or len(numa.nodes()) < 2:
        return None
    return numa.node_of(numa.pci_address(torch.cuda.get_device_properties(device)))
