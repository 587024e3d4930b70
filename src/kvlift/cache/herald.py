"""What a client tells its store: who it is, what it was called before, and how its requests have fared."""

import logging
import time
from collections.abc import Mapping, Sequence

import torch

from kvlift import numa
from kvlift.metrics import Recorder
from kvlift.namespaces import Origin, real_paths
from kvlift.store.client import POLL_SECONDS, Connection
from kvlift.store.protocol import MAX_ALIASES, Account, Adopt, Introduce, Name

ADOPT_SECONDS = 15.0
"""How long a client waits for the tiers to adopt its former spaces. They go on trying after that."""

log = logging.getLogger("kvlift")


class Herald:
    """Only `describe` is for the engine's thread. The link does the talking, in the background."""

    def __init__(
        self,
        name: Name,
        origin: Origin | None,
        layouts: Sequence[Mapping[str, object]],
        device: torch.device,
        metrics: Recorder,
        offers: Mapping[bytes, bytes],
    ) -> None:
        self._name, self._origin, self._layouts, self._metrics = name, origin, layouts, metrics
        self._device, self._node = str(device), node_of(device)
        self._real_paths = real_paths(name.model)
        self._adopt = Adopt(dict(offers))
        self._told: Origin | None = None

    def describe(self, origin: Origin) -> None:
        self._origin = origin

    def greet(self, store: Connection) -> None:
        store.tell(self._name_with_aliases())
        self._told = None
        self.update(store)
        if self._adopt.offers:
            self._offer_former_spaces(store)

    def update(self, store: Connection) -> None:
        if not store.welcome.observes:
            return
        if (origin := self._origin) and origin is not self._told:
            if origin.aliases:
                store.tell(self._name_with_aliases())
            store.tell(Introduce.of(origin, self._device, self._layouts, self._node))
            self._told = origin
        if news := self._metrics.take_news():
            store.tell(Account(news))

    def _name_with_aliases(self) -> Name:
        served = [alias.encode(errors="replace").decode() for alias in (self._origin.aliases if self._origin else ())]
        return Name(self._name.spaces, self._name.model, [*self._real_paths, *served][:MAX_ALIASES])

    def _offer_former_spaces(self, store: Connection) -> None:
        """Waits, so that the engine's first lookup finds their chunks."""
        if not store.welcome.adopts:
            log.warning("kvlift: this model's KV from before the upgrade misses until you upgrade the store too")
            return
        deadline = time.monotonic() + ADOPT_SECONDS
        while not store.ask(self._adopt, bool) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


def node_of(device: torch.device) -> int | None:
    """The NUMA node that a GPU hangs on."""
    if device.type != "cuda" or len(numa.nodes()) < 2:
        return None
    return numa.node_of(numa.address_of(torch.cuda.get_device_properties(device)))
