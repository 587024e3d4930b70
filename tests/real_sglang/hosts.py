"""One real SGLang engine on two "hosts" of this machine, each with a TMPDIR, a working folder and a clock."""

import os
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.real_sglang.client import Client, rendezvous
from tests.real_sglang.server import Server
from tests.support.waiting import eventually

CLOCK_OFFSET_SECONDS = 1e6


class Host:
    def __init__(self, node_rank):
        self.node_rank = node_rank
        self.folder = Path(tempfile.mkdtemp())

    def link(self, name, target):
        """Give the host a folder by this name. The engine's arguments name it by that relative path."""
        path = self.folder / name
        path.unlink(missing_ok=True)
        path.symlink_to(target)

    @contextmanager
    def entered(self):
        """Within it, `report`, `zero_store` and the like find this host's store."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TMPDIR", str(self.folder))
            patch.setattr(tempfile, "tempdir", str(self.folder))
            patch.chdir(self.folder)
            yield

    def run(self, function, *arguments):
        with self.entered():
            return function(*arguments)


def two_hosts(model):
    """Each has the model in its folder `model`."""
    hosts = [Host(0), Host(1)]
    for host in hosts:
        host.link("model", model)
    return hosts


class MultiHostServer(Client):
    """Gives each host the same arguments but for its rank and its port. Its metrics are the sum of theirs."""

    def __init__(self, hosts, *flags, inside=lambda: None, **settings):
        self.hosts = hosts
        self.nodes = []
        self._cleanup = ExitStack()
        meeting_point = rendezvous()

        def prepare(host):
            os.environ.update(meeting_point)
            if host.node_rank:
                monotonic = time.monotonic
                time.monotonic = lambda: monotonic() + CLOCK_OFFSET_SECONDS
            inside()

        for host in hosts:
            placement = ["--nnodes", len(hosts), "--node-rank", host.node_rank]
            with host.entered():
                node = Server("model", *placement, *flags, inside=partial(prepare, host), **settings)
            self.nodes.append(node)
            self._cleanup.callback(host.run, node.__exit__)
        for follower in self.nodes[1:]:
            follower.health_path = "health"
        super().__init__(self.nodes[0].url.rpartition(":")[2])

    def metrics_now(self):
        return sum((node.metrics_now() for node in self.nodes), Counter())

    def wait_for(self, metric, values):
        """Wait until the hosts' own /metrics have these values, in the hosts' order."""
        eventually(lambda: [node.metrics_now()[metric] for node in self.nodes] == values, seconds=20)

    def addresses(self):
        return {ip for host, node in zip(self.hosts, self.nodes, strict=True) for ip in host.run(node.addresses)}

    def __enter__(self):
        try:
            for node in self.nodes:
                node.wait_until_up(lambda: all(map(Server.is_alive, self.nodes)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()
