"""A real Mooncake master and owners, which a test may kill, freeze and start again."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.engines import free_port

MIB = 1 << 20
CLIENT_TTL = 4
JOIN = """
import os, sys
from mooncake.store import MooncakeDistributedStore

address, master, name = sys.argv[1:]
pool = MooncakeDistributedStore()
assert not pool.setup(address, "P2PHANDSHAKE", 0, 8 << 20, "tcp", "", master)
"""
SPOIL = f"""{JOIN}
data = bytearray(pool.get(name))
data[len(data) // 2] ^= 1
os._exit(bool(pool.remove(name, True) or pool.put(name, bytes(data))))
"""
READ = JOIN + "sys.stdout.buffer.write(pool.get(name)); sys.stdout.flush(); os._exit(0)"
REMOVE = JOIN + "os._exit(bool(pool.remove(name, True)))"


def assert_isolated():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through tests/real_mooncake/isolated"


class Server:
    def __init__(self, folder, program, *arguments, **variables):
        # The binary itself: a wrapper's process would be the wrong one to kill.
        self._command = [Path(find_spec("mooncake").origin).with_name(program), "--logtostderr", *arguments]
        self._variables = os.environ | {"MC_STORE_CLIENT_METRIC": "0"} | {k: str(v) for k, v in variables.items()}
        self._log = folder / f"{program}.log"
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, env=self._variables, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, folder, *flags):
        assert_isolated()
        self._folder, self._owners = folder, []
        # Hosts keep notes on a pool by its master's address, which another test's pool may have had.
        self._variables = pytest.MonkeyPatch()
        self._variables.setenv("XDG_STATE_HOME", str(folder / "state"))
        port, self._metrics_port = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        self.master = Server(
            folder,
            "mooncake_master",
            *("--rpc_address=127.0.0.1", f"--rpc_port={port}", "--rpc_thread_num=2"),
            *("--metrics_host=127.0.0.1", f"--metrics_port={self._metrics_port}"),
            *("--enable_offload=true", "--offload_on_evict=true"),
            *(f"--client_ttl={CLIENT_TTL}", "--default_kv_lease_ttl=2000", *flags),
        )
        self.wait_for("master_key_count", lambda _: True)

    def owner(self, size, staging=None):
        """With a `staging` buffer, it has an SSD."""
        (ssd := self._folder / f"ssd{len(self._owners)}").mkdir()
        segment, before = f"127.0.0.1:{free_port()}", self.metric("master_total_capacity_bytes")
        owner = Server(
            self._folder,
            "mooncake_client",
            *(f"--master_server_address={self.address}", "--metadata_server=P2PHANDSHAKE"),
            *(f"--host={segment}", f"--port={free_port()}", f"--global_segment_size={size}"),
            f"--enable_offload={bool(staging)}".lower(),
            **offload_variables(ssd, staging or 0),
        )
        owner.segment, owner.ssd = segment, ssd
        self._owners.append(owner)
        self.wait_for("master_total_capacity_bytes", lambda now: now >= before + size)
        return owner

    def settings(self, **more):
        mode = {} if "cluster_segment_size" in more else {"cluster_mode": "standalone-store"}
        return {"cluster_master": self.address, **mode, **more}

    def spoil(self, key):
        """Flip one bit of a chunk in the pool."""
        (name,) = [name for name in self.page("get_all_keys") if key.hex() in name]
        subprocess.run([sys.executable, "-c", SPOIL, *self._joining(name)], check=True)

    def read(self, name):
        done = subprocess.run([sys.executable, "-c", READ, *self._joining(name)], check=True, stdout=subprocess.PIPE)
        return done.stdout

    def remove(self, name):
        subprocess.run([sys.executable, "-c", REMOVE, *self._joining(name)], check=True)

    def page(self, route):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self._metrics_port}/{route}", timeout=5) as page:
            return page.read().decode().splitlines()

    def metric(self, name):
        return sum(float(line.split()[-1]) for line in self.page("metrics") if line.startswith(name))

    def wait_for(self, name, condition):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with suppress(OSError):
                if condition(self.metric(name)):
                    return
            time.sleep(0.05)
        raise AssertionError(f"the master's {name} never got there")

    def _joining(self, name):
        return f"127.0.0.1:{free_port()}", self.address, name

    def close(self):
        for server in (*self._owners, self.master):
            server.kill()
        self._variables.undo()


def offload_variables(ssd, staging):
    return {
        "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH": ssd,
        "MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES": staging,
        "MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS": 1,
        # Only full buckets are written.
        "MOONCAKE_OFFLOAD_BUCKET_KEYS_LIMIT": 1,
    }
