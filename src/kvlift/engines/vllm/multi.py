"""What vLLM's MultiConnector needs before kvlift can be one of its children."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata

from kvlift.engines.vllm.launch import MODULE, NAME


@dataclass
class Handshakes(KVConnectorHandshakeMetadata):
    by_child: list[Any]


def prepare() -> None:
    # It finds its children's stats classes by name alone.
    with suppress(ValueError):
        KVConnectorFactory.register_connector(NAME, MODULE, NAME)
    # Before 0.35 it carries one child's handshake and gives that to all, which neither we nor NIXL can read.
    if not hasattr(multi_connector, "MultiKVConnectorHandshakeMetadata"):
        multi_connector.MultiConnector.get_handshake_metadata = _gather
        multi_connector.MultiConnector.set_xfer_handshake_metadata_pp_aware = _deal


def _gather(multi: Any) -> Handshakes:
    return Handshakes([child.get_handshake_metadata() for child in multi._connectors])


def _deal(multi: Any, workers: dict[Any, Handshakes]) -> None:
    for number, child in enumerate(multi._connectors):
        if own := {rank: found for rank, each in workers.items() if (found := each.by_child[number]) is not None}:
            child.set_xfer_handshake_metadata_pp_aware(own)
