"""A store's /metrics and /health. Both ask it over its socket, so they fail when its clients would."""

import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvlift.client import BlockingClient, StoreDown
from kvlift.errors import ConfigError
from kvlift.metrics import METRICS

METRIC_PREFIX = "kvlift_"
TIMEOUT_SECONDS = 2.0
SHUTDOWN_POLL_SECONDS = 0.1


@contextmanager
def monitor(address: str, store: Path) -> Iterator[None]:
    """Serve HTTP at `address`, which is PORT or HOST:PORT, for the length of a `with` block."""
    try:
        server = _MonitorServer(address, store)
    except (OSError, ValueError, OverflowError) as error:
        raise ConfigError(f"--http: can't listen at {address!r}: {error}; write PORT or HOST:PORT") from None
    with server:
        thread = threading.Thread(
            target=server.serve_forever, args=[SHUTDOWN_POLL_SECONDS], name="kvlift-http", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            server.shutdown()


class _StoreCollector(Collector):
    """The declared metrics that one report of a store has. Its counters are totals since the store started."""

    def __init__(self, report: Mapping[str, int]) -> None:
        self._report = report

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        for name, metric in METRICS.items():
            if name not in self._report:
                continue
            if metric.kind == "counter":
                yield CounterMetricFamily(METRIC_PREFIX + name, metric.help, self._report[name])
            else:
                yield GaugeMetricFamily(METRIC_PREFIX + name, metric.help, self._report[name])


class _MonitorServer(ThreadingHTTPServer):
    def __init__(self, address: str, store_path: Path) -> None:
        self.store_path = store_path
        host, _, port = address.rpartition(":")
        host = host.strip("[]") or "127.0.0.1"
        family, _, _, _, socket_address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        # The base class makes its socket in this family.
        self.address_family = family
        super().__init__((str(socket_address[0]), int(port)), _MonitorHandler)


class _MonitorHandler(BaseHTTPRequestHandler):
    server: _MonitorServer
    timeout = TIMEOUT_SECONDS

    def do_GET(self) -> None:
        route, _, _ = self.path.partition("?")
        if route not in ("/health", "/metrics"):
            self._reply(HTTPStatus.NOT_FOUND, b"try /health or /metrics\n")
            return
        try:
            with closing(BlockingClient.connect(self.server.store_path, TIMEOUT_SECONDS)) as client:
                client.set_deadline(TIMEOUT_SECONDS)
                contents = client.contents()
        except StoreDown as down:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, f"the store doesn't answer: {down}\n".encode())
            return
        if route == "/metrics":
            registry = CollectorRegistry()
            registry.register(_StoreCollector(contents.gauges))
            self._reply(HTTPStatus.OK, generate_latest(registry))
        else:
            # A store without its disk still serves, so its problems are listed but are no failure.
            lines = [f"{line}\n" for line in ("ok", *contents.problems)]
            self._reply(HTTPStatus.OK, "".join(lines).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since probes come every few seconds."""

    def _reply(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
