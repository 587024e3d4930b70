"""What the scheduler's and the workers' connectors tell each other, in the envelopes that vLLM requires."""

from dataclasses import dataclass
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvlift.cache.rank import Introduction
from kvlift.engines.naming.listing import Listing
from kvlift.engines.vllm.loaded_model import Fingerprint
from kvlift.planner import Orders


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    rank: Introduction
    boot: str
    """Differs between hosts."""
    fingerprint: Fingerprint
    named_by_files: bool
    other_connectors: list[str]
    """The names of the other children of a MultiConnector."""


@dataclass
class Step(KVConnectorMetadata):
    orders: Orders
    adapter_files: list[tuple[str, Listing]]
    """The path of each LoRA adapter whose KV the save may have, and the files that it must still lead to."""


@dataclass
class Reports(KVConnectorWorkerMetadata):
    ended: list[tuple[int, bool]]
    """A job and whether it succeeded, once for each rank."""

    def aggregate(self, other: Self) -> "Reports":
        return Reports(self.ended + other.ended)
