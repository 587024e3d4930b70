"""What a client tells its store for `kvlift stats` and `top`: who it is, and how its requests have fared."""

from collections.abc import Mapping, Sequence

import torch

from kvlift import numa
from kvlift.metrics import Recorder
from kvlift.namespaces import Origin
from kvlift.store.client import Connection
from kvlift.store.protocol import Account, Introduce, Name


class Herald:
    """Only `describe` is for the engine's thread. The link does the talking, in the background."""

    def __init__(
        self,
        name: Name,
        origin: Origin | None,
        layouts: Sequence[Mapping[str, object]],
        device: torch.device,
        metrics: Recorder,
    ) -> None:
        self._name, self._origin, self._layouts, self._metrics = name, origin, layouts, metrics
        self._device, self._node = str(device), node_of(device)
        self._told: Origin | None = None

    def describe(self, origin: Origin) -> None:
        self._origin = origin

    def greet(self, store: Connection) -> None:
        store.tell(self._name)
        self._told = None
        self.update(store)

    def update(self, store: Connection) -> None:
        if not store.welcome.observes:
            return
        if (origin := self._origin) and origin is not self._told:
            store.tell(Introduce.of(origin, self._device, self._layouts, self._node))
            self._told = origin
        if news := self._metrics.take_news():
            store.tell(Account(news))


def node_of(device: torch.device) -> int | None:
    """The NUMA node that a GPU hangs on."""
    if device.type != "cuda" or len(numa.nodes()) < 2:
        return None
    return numa.node_of(numa.address_of(torch.cuda.get_device_properties(device)))
