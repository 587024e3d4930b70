"""The processes of a soak: Mooncake's master and an owner, two stores on a small drive, and the first one's clients."""

import mmap
import multiprocessing
import os
import signal
import struct
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from kvlift.client import BlockingClient, StoreDown
from kvlift.units import MIB
from tests.real_mooncake.servers import Cluster
from tests.soak import clients
from tests.soak.erasures import Erasures
from tests.soak.slate import Slate
from tests.support.kv import alive
from tests.support.waiting import eventually

HOST, DISK, POOL = 4 * MIB, 24 * MIB, 192 * MIB
START_SECONDS, MAX_AGE_SECONDS = 120, 3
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
    def __init__(self, name, rig, *flags):
        self.path, self.disk = rig.tmpdir / f"kvlift-{os.getuid()}" / f"{name}.sock", rig.drive / name
        self._log, self.children = rig.logs / f"{name}.log", set()
        self._command = [sys.executable, "-m", "kvlift.cli", "serve", f"--store={self.path}", f"--host-size={HOST}"]
        self._command += [f"--disk-path={self.disk}", *flags]
        path = filter(None, [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")])
        own = {"TMPDIR": str(rig.tmpdir), "SOAK_CLOCK": str(rig.clock_file), "PYTHONPATH": os.pathsep.join(path)}
        self._variables = os.environ | own
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = psutil.Popen(self._command, env=self._variables, stdout=log, stderr=log)
        eventually(lambda: self.survey() or self.process.poll() is not None, START_SECONDS)

    def survey(self):
        with suppress(StoreDown), closing(BlockingClient.connect(self.path)) as store:
            return store.contents()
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
        self.tmpdir, self.clock_file, self.erasures = folder / "tmp", folder / "clock", Erasures()
        self.drive.mkdir()
        self.tmpdir.mkdir()
        self.clock_file.write_bytes(struct.pack("d", 0))
        with ExitStack() as stack:
            self._clock = stack.enter_context(mmap.mmap(stack.enter_context(self.clock_file.open("r+b")).fileno(), 0))
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK * 3 // 2}", "none", self.drive], check=True)
            stack.callback(subprocess.run, ["umount", "-l", self.drive])
            self.cluster = stack.enter_context(
                closing(Cluster(logs, "--enable_offload=false", "--offload_on_evict=false"))
            )
            self.owner = self.cluster.owner(POOL)
            pool = f"--cluster-master={self.cluster.address}", "--cluster-mode=standalone-store"
            self.store = Store("store", self, f"--disk-size={DISK}", *pool)
            stack.callback(self.store.end)
            self.disk = self.store.disk
            # Of its own, since a store with a max_age sends nothing to a pool.
            self.expiring = Store("expiring", self, f"--disk-size={8 * MIB}", f"--max-age={MAX_AGE_SECONDS}s")
            stack.callback(self.expiring.end)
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
        return {"store": self.store.process, "expiring": self.expiring.process, **lasting}

    @property
    def free_bytes(self):
        system = os.statvfs(self.drive)
        return system.f_bavail * system.f_frsize

    def step_clock(self, seconds):
        struct.pack_into("d", self._clock, 0, struct.unpack("d", self._clock)[0] + seconds)

    def pause(self, paused):
        for slate in self.slates:
            slate.paused = paused
