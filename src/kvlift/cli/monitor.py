"""A store's /metrics and /health. Both ask it over its socket, so they fail when its clients would."""

import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import prometheus_client as prometheus

from kvlift.client import BlockingClient, StoreDown
from kvlift.errors import ConfigError
from kvlift.metrics import Exporter, MetricsRecorder

TIMEOUT_SECONDS = 2.0


@contextmanager
def monitor(address: str, store: Path) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    try:
        family, *_, place = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", None, type=socket.SOCK_STREAM)[0]
        server_class = type("Server", (ThreadingHTTPServer,), {"address_family": family})
        server = server_class((place[0], int(port)), type("Handler", (_Handler,), {"store": store}))
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"--http: can't listen at {address!r}: {error}; write PORT or HOST:PORT") from None
    with server:
        threading.Thread(target=partial(server.serve_forever, 0.1), name="kvlift-http", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    store: Path
    timeout = TIMEOUT_SECONDS

    def do_GET(self) -> None:
        if (route := self.path.partition("?")[0]) not in ("/health", "/metrics"):
            self._reply(HTTPStatus.NOT_FOUND, b"try /health or /metrics\n")
            return
        try:
            with closing(BlockingClient.connect(self.store, TIMEOUT_SECONDS)) as store:
                store.set_deadline(TIMEOUT_SECONDS)
                found = store.contents()
        except StoreDown as down:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, f"the store doesn't answer: {down}\n".encode())
            return
        # A store without its disk still serves, so that is said but is no failure.
        health = "".join(f"{line}\n" for line in ("ok", *found.problems)).encode()
        self._reply(HTTPStatus.OK, health if route == "/health" else _exposition(found.gauges))

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds."""

    def _reply(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _exposition(report: dict[str, int]) -> bytes:
    registry, recorder = prometheus.CollectorRegistry(), MetricsRecorder()
    classes = {"counter": prometheus.Counter, "gauge": prometheus.Gauge, "histogram": prometheus.Histogram}
    recorder.follow(report)
    makers = {kind: partial(own, registry=registry) for kind, own in classes.items()}
    Exporter("kvlift_", makers, names=report).observe(recorder.take())
    # The registry is made for each scrape, so its times of creation would mean nothing.
    return b"".join(line for line in prometheus.generate_latest(registry).splitlines(True) if b"_created" not in line)
