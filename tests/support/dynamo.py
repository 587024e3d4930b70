"""Dynamo's real indexer, which listens on every interface: use it only in a network namespace of its own."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx

from tests.support import ROOT
from tests.support.engines import free_port
from tests.support.waiting import eventually

PACKAGE = os.environ.get("DYNAMO_PATH", str(ROOT / ".venv/dynamo"))
"""`make test-fleet` installs it there, apart from the engines' packages."""
_NO_REUSE = {"Connection": "close"}
"""Tests fork, and a connection must not be shared."""


class Indexer:
    def __init__(self, port):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False, headers=_NO_REUSE)

    def is_up(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def match(self, tokens, worker=1, **fields):
        """The leading tokens that are on the GPU, on it or in RAM, and in any tier."""
        answer = (
            self.http.post("/query", json={"model_name": "m", "token_ids": tokens, **fields}).raise_for_status().json()
        )
        found = answer["instances"].get(str(worker), {})
        return tuple(found.get(tier, 0) for tier in ("gpu", "cpu", "disk"))

    def await_match(self, tokens, expected, worker=1, **fields):
        with suppress(AssertionError):
            eventually(lambda: self.match(tokens, worker, **fields) == expected, 20)
        found = self.match(tokens, worker, **fields)
        assert found == expected, f"the indexer says {found}, not {expected}"


@contextmanager
def indexing(block_size, *event_ports):
    """The engines that publish on these ports are the workers 1, 2 and so on."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with make test-fleet"
    port = free_port()
    workers = ",".join(f"{worker}=tcp://127.0.0.1:{own}" for worker, own in enumerate(event_ports, 1))
    command = [sys.executable, "-m", "dynamo.indexer", "--port", str(port), "--block-size", str(block_size)]
    command += ["--model-name", "m", "--workers", workers]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": PACKAGE}) as process:
        try:
            indexer = Indexer(port)
            eventually(lambda: process.poll() is not None or indexer.is_up())
            assert process.poll() is None
            yield indexer
        finally:
            process.kill()
