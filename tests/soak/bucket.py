"""The bucket that a soak's stores share: a real S3 server, which they reach through a proxy that injects faults."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from kvlift.units import MIB
from tests.real_fleet.servers import BUCKET, FaultyProxy, S3Prefix, SeaweedFS

QUOTA = 24 * MIB
PREFIX = "soak"


class ListedObject(NamedTuple):
    name: str
    size: int
    written_at: float


class ResettingProxy(FaultyProxy):
    def __init__(self, server_port):
        self._clients = set()
        super().__init__(server_port)

    def close_connections(self):
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _relay_requests(self, client):
        self._clients.add(client)
        try:
            super()._relay_requests(client)
        finally:
            self._clients.remove(client)


class SharedBucket:
    """The server is slow to start, so it does that beside the stores, which find the service down at first."""

    url = f"s3://{BUCKET}/{PREFIX}"

    def __init__(self, folder):
        folder.mkdir()
        self.proxy = ResettingProxy(server_port=0)
        starter = ThreadPoolExecutor(1)
        self._starting = starter.submit(SeaweedFS, folder)
        starter.shutdown(wait=False)

    def wait_until_up(self):
        self.server = self._starting.result()
        self.objects = S3Prefix(BUCKET, PREFIX, self.server.port)
        self.proxy._server_port = self.server.port

    def chunks(self):
        listing = self.objects.client.list().collect()
        return [
            ListedObject(meta["path"], meta["size"], meta["last_modified"].timestamp())
            for meta in listing
            if "/chunks/" in meta["path"]
        ]

    def stored_bytes(self):
        return sum(self.objects.sizes().values())

    def close(self):
        self.proxy.close()
        self._starting.result().close()
