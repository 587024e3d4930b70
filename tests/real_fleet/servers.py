"""A real S3 server, and a proxy in front of it that counts requests and injects faults."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.engines import free_port

KEY_ID = "AKIAKVLIFTTEST"
SECRET = "the-tests-own-secret"
READER = "AKIAREADER"
"""A key that may only read and list. Its secret is the same."""
BUCKET = "kvs"


class SeaweedFS:
    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/real_mooncake/isolated"
        identities = [
            {"name": key_id, "actions": actions, "credentials": [{"accessKey": key_id, "secretKey": SECRET}]}
            for key_id, actions in ((KEY_ID, ["Admin", "Read", "Write", "List"]), (READER, ["Read", "List"]))
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        # It also listens on sockets in /tmp that are named after its ports, and that all network namespaces share.
        self.port = 2000 + 4 * secrets.randbelow(1500)
        self._master_port = self.port + 1
        command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=32"]
        command += ["-s3", f"-s3.port={self.port}", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"]
        command += [
            f"-master.port={self._master_port}",
            f"-volume.port={self.port + 2}",
            f"-filer.port={self.port + 3}",
        ]
        with (folder / "weed.log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            self._wait_until_writable()
        except BaseException:
            self.close()
            raise

    def bucket(self, name=BUCKET):
        """A new prefix."""
        return S3Prefix(name, secrets.token_hex(4), self.port)

    def bucket_with_versions(self):
        script = "s3.bucket.create -name versions\ns3.bucket.versioning -name versions -enable\n"
        shell = ["weed", "shell", f"-master=127.0.0.1:{self._master_port}"]
        subprocess.run(shell, input=script, text=True, capture_output=True, check=True, timeout=60)
        return self.bucket("versions")

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def close(self):
        # It would take 30 seconds to end on SIGTERM.
        self.process.kill()
        self.process.wait()
        for port in range(self.port, self.port + 4):
            for path in Path("/tmp").glob(f"seaweedfs-*[-1]{port}.sock"):
                path.unlink(missing_ok=True)

    def _wait_until_writable(self):
        """The first put creates the bucket, and one of the next waits some seconds for a volume."""
        deadline = time.monotonic() + 90
        while True:
            try:
                for number in range(20):
                    self.bucket().write("warm-up", bytes(1 << number))
                return
            except (BaseError, OSError):
                assert self.process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)


def aws_variables(port):
    """With an endpoint and keys, no client asks a metadata address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


def use_endpoint(monkeypatch, port):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in aws_variables(port).items():
        monkeypatch.setenv(name, value)


class S3Prefix:
    """The `bucket` of `tests.support.buckets`."""

    shortest_max_age = 8
    time_resolution = 1

    def __init__(self, bucket, prefix, port):
        self.url = f"s3://{bucket}/{prefix}"
        self.client = S3Store(
            bucket,
            prefix=prefix,
            endpoint=f"http://127.0.0.1:{port}",
            region="us-east-1",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True, "timeout": "30s"},
            retry_config={"max_retries": 0},
        )

    def sizes(self):
        return {meta["path"]: meta["size"] for meta in self.client.list().collect()}

    def read(self, name):
        return bytes(self.client.get(name).bytes())

    def write(self, name, content):
        self.client.put(name, content, use_multipart=False)

    def delete(self, name):
        self.client.delete([name])


class FaultyProxy:
    """`fault` gets each request's method and path. It may wait, or return a status to answer with."""

    def __init__(self, server_port):
        self.port = free_port()
        self.requests = Counter()
        self.fault = lambda method, path: None
        self._server_port = server_port
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=256)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.fault = lambda method, path: 502
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay_requests, args=(client,), daemon=True).start()

    def _relay_requests(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for sock in (client, server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=_relay, args=(server, client), daemon=True).start()
            with client.makefile("rb") as requests:
                while head := b"".join(iter(lambda: requests.readline().lstrip(b"\r\n"), b"")):
                    length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
                    body = requests.read(int(length[1]) if length else 0)
                    method, path = head.decode().split()[:2]
                    self.requests[method] += 1
                    status = self.fault(method, path)
                    if status:
                        client.sendall(b"HTTP/1.1 %d Injected\r\nContent-Length: 0\r\n\r\n" % status)
                    else:
                        server.sendall(head + b"\r\n" + body)
            server.shutdown(socket.SHUT_RDWR)


def _relay(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 20):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
