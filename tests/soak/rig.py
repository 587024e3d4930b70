"""The processes of a soak: Mooncake's master and an owner, one `kvlift serve` on a small drive, and its clients."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import psutil

from kvlift.store.client import Connection, StoreDown
from kvlift.store.protocol import Survey, Surveyed
from kvlift.units import MIB
from tests.real_mooncake.servers import Cluster
from tests.soak import clients
from tests.soak.slate import Slate
from tests.support import alive, eventually

HOST, DISK, POOL = 4 * MIB, 24 * MIB, 192 * MIB
START_SECONDS = 120
# Those called mortal are killed again and again. The others live through the whole run, so that leaks add up.
CLIENTS = {
    "cache": (clients.Library, {"model": "dense", "packing": "off"}),
    "hybrid cache": (clients.Library, {"model": "hybrid", "packing": "off"}),
    "scheduler": (clients.Scheduler, {}),
    "claimant": (clients.Claimant, {}),
    "mortal cache": (clients.Library, {"model": "dense", "packing": "on"}),
    "mortal scheduler": (clients.Scheduler, {}),
}

# A client starts without the seconds that importing torch takes.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([clients.__name__])


class Client:
    def __init__(self, name, store, logs):
        self.name, self.slate = name, _processes.RawValue(Slate)
        self._arguments = (*CLIENTS[name], store, self.slate, logs / f"{name}.log")
        self.slate.paused = True
        self.start()

    def start(self):
        self._process = _processes.Process(target=clients.run, args=self._arguments, daemon=True)
        self._process.start()
        self.process = psutil.Process(self._process.pid)

    def end(self, within=0):
        """Returns its exit status, which is that of SIGKILL if it has lived for so long."""
        self._process.join(within)
        self._process.kill()
        self._process.join()
        self.slate.close()
        return self._process.exitcode


class Store:
    def __init__(self, path, disk, master, logs):
        self.path, self._log, self.children = path, logs / "store.log", set()
        self._command = [sys.executable, "-m", "kvlift.cli", "serve", f"--store={path}", f"--host-size={HOST}"]
        self._command += [f"--disk-path={disk}", f"--disk-size={DISK}"]
        self._command += [f"--cluster-master={master}", "--cluster-mode=standalone-store"]
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = psutil.Popen(self._command, stdout=log, stderr=log)
        eventually(lambda: self.survey() or self.process.poll() is not None, START_SECONDS)

    def survey(self):
        with suppress(StoreDown), closing(Connection.to(self.path)) as store:
            return store.ask(Survey(), Surveyed)
        return None

    def end(self, how=signal.SIGKILL):
        """Returns its exit status. Its children are noted, since they must follow."""
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            self.children = {child for child in (*self.children, *self.process.children()) if alive(child)}
            self.process.send_signal(how)
            self.process.wait(START_SECONDS)
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        return self.process.wait()


class Rig:
    def __init__(self, folder, logs):
        self.drive, self.logs = folder / "drive", logs
        self.disk = self.drive / "kv"
        self.drive.mkdir()
        with ExitStack() as stack:
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK * 3 // 2}", "none", self.drive], check=True)
            stack.callback(subprocess.run, ["umount", "-l", self.drive])
            self.cluster = stack.enter_context(
                closing(Cluster(logs, "--enable_offload=false", "--offload_on_evict=false"))
            )
            self.owner = self.cluster.owner(POOL)
            self.store = Store(folder / "store.sock", self.disk, self.cluster.address, logs)
            stack.callback(self.store.end)
            self.clients = {}
            for name in CLIENTS:
                self.clients[name] = Client(name, self.store.path, logs)
                stack.callback(self.clients[name].end)
            self.close = stack.pop_all().close

    @property
    def slates(self):
        return [client.slate for client in self.clients.values()]

    @property
    def survivors(self):
        """By name, the processes whose memory and descriptors count."""
        lasting = {name: client.process for name, client in self.clients.items() if "mortal" not in name}
        return {"store": self.store.process, **lasting}

    @property
    def free_bytes(self):
        system = os.statvfs(self.drive)
        return system.f_bavail * system.f_frsize

    def pause(self, paused):
        for slate in self.slates:
            slate.paused = paused
