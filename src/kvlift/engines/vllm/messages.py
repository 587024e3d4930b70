"""What the scheduler's and the workers' connectors tell each other, in the envelopes that vLLM requires."""

from dataclasses import dataclass
from typing import Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvlift.cache.rank import Introduction
from kvlift.planner import Orders


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    rank: Introduction
    boot: str
    """Differs between hosts."""


@dataclass
class Step(KVConnectorMetadata):
    orders: Orders


@dataclass
class Reports(KVConnectorWorkerMetadata):
    ended: list[tuple[int, bool]]
    """A job and whether it succeeded, once for each rank."""

    def aggregate(self, other: Self) -> "Reports":
        return Reports(self.ended + other.ended)
