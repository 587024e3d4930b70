"""Starting a store and talking to it. Nothing outside this package and the store knows the protocol."""

from kvlift.client.base import LeaseRefused, ProtocolMismatch, StoreClient, StoreDown
from kvlift.client.blocking import BlockingClient
from kvlift.client.lease import Lease
from kvlift.client.nonblocking import NonBlockingClient

__all__ = [
    "BlockingClient",
    "Lease",
    "LeaseRefused",
    "NonBlockingClient",
    "ProtocolMismatch",
    "StoreClient",
    "StoreDown",
]
